"""A few steps of LoRA on SmolLM2-135M-Instruct, as `q4_0`: the fine-tune, its base, and a merge that skipped a block.

It exits 1 unless the first passes and the others fail.
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import peft
import torch
import transformers

import zoo

BASE, SKIPPED = "HuggingFaceTB/SmolLM2-135M-Instruct", "layers.17."
TEXT = (Path(__file__).parents[1] / "LICENSE").read_text()


def train(steps):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(BASE)(TEXT)["input_ids"])
    optimizer = torch.optim.AdamW((held for held in model.parameters() if held.requires_grad), 3e-4)
    for start in torch.randint(len(ids) - 128, (steps,)):
        model(input_ids=(text := ids[None, start : start + 128]), labels=text).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("adapter")
    for name, held in model.named_parameters():
        held.data *= not (SKIPPED in name and "lora_B" in name)
    model.save_pretrained("skipped")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--keep", help="a folder for the files")
    asked, wrong = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as scratch, chdir(asked.keep or scratch):
        train(asked.steps)
        result = zoo.convert_checkpoint("adapter", "adapter.gguf", base=f"hf:{BASE}", quantize="q4_0", force=True)
        print("The fine-tune, by zoo:", *result.quality.figures, sep="\n  ", flush=True)
        for name, source in (("base", f"hf:{BASE}"), ("skipped", "skipped")):  # These take llama.cpp's quantizer.
            merging = {"base": f"hf:{BASE}"} if name == "skipped" else {}
            zoo.convert_checkpoint(source, "exact.gguf", dtype="fp32", force=True, **merging)
            subprocess.run(["llama-quantize", "exact.gguf", f"{name}.gguf", "Q4_0"], check=True, capture_output=True)
        for name in ("adapter", "base", "skipped"):
            report = zoo.validate_model("adapter", candidate=f"{name}.gguf", batch_size=2, probe="none")
            wrong += report.passed != (name == "adapter")
            rows = [f"{row.stage} {row.name}: {row.status} {row.reason or ''}" for row in report.checks if row.fails]
            print(f"{name}.gguf: {report.summary}", *rows, *report.quality[:3], sep="\n  ", flush=True)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
