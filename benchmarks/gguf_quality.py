"""zoo's GGUF files beside llama-quantize's, all judged by llama-perplexity against the float32 file.

Usage: python benchmarks/gguf_quality.py [REPO [MODE ...]] [--batch 16] [--autoround PYTHON]

With BLAS, llama.cpp rounds no activations in batches of 32 or more. A smaller --batch shows what generation gets.

It needs llama.cpp's programs on PATH. The importance matrix comes from Python's documentation, zoo calibrates on text
that the model samples, and both are judged on Debian's licence texts. zoo's files must pass `zoo validate`.

--autoround is a Python that has the package auto-round. It tunes at its default 200 steps, on as many tokens of the
same documentation as the importance matrix has. Its own data set has 32 times as many.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from language_texts import documentation, licences
from measuring import ZOO, measure

PEERS = {"q8_0": ["Q8_0"], "q4_0": ["Q4_0"], "q4_k": ["Q4_K_M", "--token-embedding-type q8_0 Q4_K_S"]}
THREADS = os.environ.get("OMP_NUM_THREADS", "2")
WINDOW = ["--ctx-size", 512, "--threads", THREADS]  # llama-perplexity scores the second half of each.


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def quietly(*command):
    return ["sh", "-c", '"$@" 2>/dev/null', "sh", *command]


def timed(*command):
    return measure({command[0]: command}, 1)[command[0]]


def report(label, costs, path, base, batch):
    against = ["--kl-divergence-base", base, "--kl-divergence", "--ubatch-size", batch]
    told = run("llama-perplexity", "--model", path, *against, *WINDOW)
    kl, error = re.search(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", told).groups()
    top1 = float(re.search(r"Same top p:\s+(\S+)", told)[1])
    seconds, peak = sum(cost.median for cost in costs), max(cost.peak_bytes for cost in costs)
    row = f"{path.stat().st_size / 1e6:.2f} | {float(kl):.4f} ± {float(error):.4f} | {top1:.1f}%"
    print(f"| {label} | {row} | {seconds:.0f} s | {peak / 2**20:,.0f} MiB |", flush=True)


def with_autoround(python, repo, mode, folder):
    text, samples = documentation(), Path(folder, "samples.json")
    samples.write_text(json.dumps([text[start : start + 3000] for start in range(0, 16 * 3000, 3000)]))
    kind, out = {"q4_k": "q4_k_s"}.get(mode, mode), Path(folder, f"autoround-{mode}")
    options = f"--format gguf:{kind} --nsamples 16 --seqlen 512 --device_map cpu --disable_trust_remote_code".split()
    cost = timed(*quietly(python, "-m", "auto_round", repo, *options, "--dataset", samples, "--output_dir", out))
    return [cost], next(out.rglob("*.gguf"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("modes", nargs="*", default=["q8_0", "q4_0"])
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--autoround", metavar="PYTHON")
    repo, modes, batch, autoround = vars(parser.parse_args()).values()
    with tempfile.TemporaryDirectory() as scratch:
        names = ("f32.gguf", "out.gguf", "logits", "imatrix.gguf", "test.txt", "calibration.txt")
        exact, out, base, matrix, test, calibration = (Path(scratch, name) for name in names)
        test.write_text(licences())
        calibration.write_text(documentation())
        run(*ZOO, "convert", f"hf:{repo}", exact, "--dtype", "fp32")
        run("llama-perplexity", "--model", exact, "--file", test, "--kl-divergence-base", base, "--chunks", 12, *WINDOW)
        weigh = quietly("llama-imatrix", "--model", exact, "--file", calibration, "-o", matrix, "--chunks", 16, *WINDOW)
        print("| File | MB | KL | Top-1 | Time | Peak memory |\n|---|---|---|---|---|---|")
        weighing = timed(*weigh)
        for mode in modes:
            for kind in PEERS[mode]:
                *options, name = kind.split()
                if kind == PEERS[mode][0]:
                    cost = timed(*quietly("llama-quantize", exact, out, name, THREADS))
                    report(f"llama.cpp {kind}", [cost], out, base, batch)
                if mode != "q8_0":
                    cost = timed(*quietly("llama-quantize", "--imatrix", matrix, *options, exact, out, name, THREADS))
                    report(f"llama.cpp {kind}, importance matrix", [weighing, cost], out, base, batch)
            cost = timed(*ZOO, "convert", f"hf:{repo}", out, "--quantize", mode, "--force")
            report(f"zoo {mode}", [cost], out, base, batch)
            run(*ZOO, "validate", f"hf:{repo}", "--candidate", out)
            if autoround and mode != "q8_0":
                report(f"AutoRound {mode}", *with_autoround(autoround, repo, mode, scratch), base, batch)


if __name__ == "__main__":
    main()
