"""SmolLM2-135M-Instruct in llama-server: honest settings must pass, and each fault must fail with its cause."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from llama_server import serving

import zoo

MODEL = "smollm2_135m"
HONEST = {"F16": ("F16",), "Q8_0": ("Q8_0",)}
FAULTS = {
    "F16 with a four-bit cache": ("cache", "F16", "-ctk", "q4_0", "-ctv", "q4_0", "--flash-attn", "on"),
    "F16 with a rotary base of 10,000": ("rotary base is 10,000", "F16", "--rope-freq-base", 10000),
    "Q4_0": ("weights have about four bits", "Q4_0"),
    "F16 with another chat template": ("chat template", "F16", "--no-jinja", "--chat-template", "zephyr"),
}


def files_in(folder):
    if not (folder / "F16.gguf").exists():
        zoo.convert_checkpoint(MODEL, folder / "F16.gguf", dtype="fp16")
    for kind in ("Q8_0", "Q4_0"):
        subprocess.run(
            ["llama-quantize", folder / "F16.gguf", folder / f"{kind}.gguf", kind], check=True, capture_output=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--honest", type=int, nargs=2, default=[4, 16], help="runs of F16 and of Q8_0")
    parser.add_argument("--faulty", type=int, default=3, help="runs of each fault")
    parser.add_argument("--long", type=int, help="tokens of the long prompt, in place of zoo's choice")
    parser.add_argument("--keep", help="a folder for the GGUF files")
    asked, wrong = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as scratch:
        files_in(folder := Path(asked.keep or scratch))
        for name, (cause, kind, *options) in ({name: (None, *own) for name, own in HONEST.items()} | FAULTS).items():
            with serving(folder / f"{kind}.gguf", "--ctx-size", 8192, *options) as url:
                for seed in range(
                    asked.first_seed, asked.first_seed + (asked.faulty if cause else asked.honest[kind != "F16"])
                ):
                    report = zoo.validate_model(MODEL, server=url, seed=seed, input_shape=asked.long and (asked.long,))
                    is_right = cause in report.summary and not report.passed if cause else report.passed
                    wrong += not is_right
                    print(
                        f"{name}, seed {seed}: {'right' if is_right else 'WRONG'}:",
                        *report.quality,
                        sep="  ",
                        flush=True,
                    )
                    print(f"    {report.summary}", flush=True) if cause or not is_right else None
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
