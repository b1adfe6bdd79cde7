"""Validating SmolLM2-135M as Q8_0, beside `llama-perplexity --kl-divergence` with its base run, on 2,048 tokens."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from language_texts import licences
from measuring import ZOO, measure

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = """
run() { llama-perplexity --ctx-size 512 --threads "${OMP_NUM_THREADS:-2}" --kl-divergence-base "$0/logits" "$@" 2>&1; }
run --model "$0/f32.gguf" --file "$0/text" --chunks 4 && run --model "$0/q8.gguf" --kl-divergence
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--earlier", metavar="CHECKOUT", help="another checkout of zoo, to time too")
    parser.add_argument("--keep", help="a folder for the GGUF files")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(asked.keep or scratch)
        if not (folder / "q8.gguf").exists():
            subprocess.run([*ZOO, "convert", MODEL, folder / "f32.gguf", "--dtype", "fp32"], check=True)
            subprocess.run(["llama-quantize", folder / "f32.gguf", folder / "q8.gguf", "Q8_0"], capture_output=True)
        (folder / "text").write_text(licences())
        validate = [*ZOO, "validate", MODEL, "--candidate", folder / "q8.gguf"]
        commands = {"zoo": validate, "llama-perplexity": ["sh", "-c", PEER, folder]}
        commands |= {"the other checkout": ["env", "--chdir", asked.earlier, *validate]} if asked.earlier else {}
        for name, cost in measure(commands, asked.rounds).items():
            print(f"| {name} | {cost} |")


if __name__ == "__main__":
    main()
