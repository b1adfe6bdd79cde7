"""The peak memory of validating Llama models with random weights, beside a plain float64 run of the same batch.

--quantizing is the peak of making them q4_0 or an int4 folder, and --candidates of judging their int8 file, and a copy.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import ZOO, measure

# width, inner width, layers, heads, key heads and vocabulary
SIZES = {
    "empty": (64, 128, 1, 2, 2, 1000),
    "100M": (768, 2048, 12, 12, 4, 32000),
    "1B": (2048, 5632, 21, 32, 4, 32000),
    "1B-text": (2048, 5632, 21, 32, 4, 49152),  # with the tokenizer of WITH_TOKENIZER, which a GGUF file needs
    "3B": (3072, 8192, 28, 24, 8, 128256),
}
WITH_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOUR_BITS = {"q4_0": "q4.gguf", "int4-weights": "int4/"}
PLAIN = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float64)
with torch.no_grad():
    model(torch.zeros(8, 16, dtype=torch.long))
"""


def write(name, dtype, folder):
    """A layer at a time. It runs in a process of its own, whose memory no measured one inherits."""
    import torch
    import transformers
    from safetensors.torch import save_file

    keys = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    config = transformers.LlamaConfig(
        **dict(zip(keys, SIZES[name], strict=True)), tie_word_embeddings=True, dtype=dtype
    )
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {key: held.shape for key, held in transformers.LlamaForCausalLM(config).named_parameters()}
    generator = torch.Generator().manual_seed(0)
    pool = (0.02 * torch.randn(2**24 + 43, generator=generator)).to(getattr(torch, dtype))

    def drawn(shape):
        start = int(torch.randint(len(pool), (), generator=generator))
        values = torch.cat(
            [pool[start:], *[pool] * (shape.numel() // len(pool) + (start + shape.numel() % len(pool) > len(pool)))]
        )
        return values[: shape.numel()].view(shape) + (len(shape) == 1)

    save_file({key: drawn(shape) for key, shape in shapes.items()}, Path(folder, "model.safetensors"))
    if name.endswith("-text"):
        transformers.AutoTokenizer.from_pretrained(WITH_TOKENIZER).save_pretrained(folder)


def peaks(name, dtype, stages, with_peer):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, __file__, "--write", name, dtype, folder], check=True)
        commands = {"zoo": [*ZOO, "validate", folder, "--device", "cpu", "--checks", stages]}
        commands |= {"plain": [sys.executable, "-c", PLAIN, folder]} if with_peer else {}
        return Path(folder, "model.safetensors").stat().st_size, measure(commands, 1)


def quantizing(name, mode):
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        subprocess.run([sys.executable, __file__, "--write", name, "bfloat16", source], check=True)
        convert = [*ZOO, "convert", source, f"{scratch}/{FOUR_BITS[mode]}", "--quantize", mode, "--device", "cpu"]
        # Random weights have no best token, so they can't agree on one.
        cost = measure({"zoo": [*convert, "--min-agreement", 0]}, 1)["zoo"]
        return Path(source, "model.safetensors").stat().st_size, cost


def candidates(name):
    """The bytes of both sides' weights, and the cost, for each kind. Random weights agree on no best token."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        subprocess.run([sys.executable, __file__, "--write", name, "bfloat16", source], check=True)
        subprocess.run([sys.executable, __file__, "--write", name, "bfloat16", f"{scratch}/bf16"], check=True)
        subprocess.run(
            [*ZOO, "convert", source, f"{scratch}/int8.safetensors", "--quantize", "int8-weights"], check=True
        )
        kinds = ("int8.safetensors", "", ["--min-agreement", "0"]), ("bf16", "model.safetensors", [])
        for candidate, file, floors in kinds:
            size = sum(path.stat().st_size for path in (source / "model.safetensors", Path(scratch, candidate, file)))
            judge = [*ZOO, "validate", source, "--candidate", Path(scratch, candidate), "--checks", "inference"]
            yield candidate, size, measure({"zoo": [*judge, "--device", "cpu", *floors]}, 1)["zoo"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inference", nargs="*", default=["100M", "1B", "3B"], choices=SIZES)
    parser.add_argument("--training", nargs="*", default=["100M", "1B"], choices=SIZES)
    parser.add_argument("--quantizing", nargs="*", default=FOUR_BITS, choices=FOUR_BITS, help="modes, for the 1B model")
    parser.add_argument("--candidates", nargs="*", default=["1B"], choices=SIZES)
    parser.add_argument("--write", nargs=3, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.write:
        return write(*asked.write)

    gib = 2**30
    print(
        "| Inference, bf16 weights | Stored | Peak | Above the weights | Time | Plain float64 run |\n"
        + "|---" * 6
        + "|"
    )
    for name in asked.inference:
        size, costs = peaks(name, "bfloat16", "inference", with_peer=name != "3B")
        peak, plain = (
            costs["zoo"].peak_bytes,
            f"{costs['plain'].peak_bytes / gib:.2f} GiB" if "plain" in costs else "not run",
        )
        figures = " | ".join(f"{value / gib:.2f} GiB" for value in (size, peak, peak - size))
        print(f"| {name} | {figures} | {costs['zoo'].median:.0f} s | {plain} |", flush=True)
    for mode in asked.quantizing:
        size, cost = quantizing("1B-text", mode)
        above = (cost.peak_bytes - size) / gib
        print(f"\n1B to {mode}, from {size / gib:.2f} GiB: {cost}, which is {above:.2f} GiB above the weights")
    for name in asked.candidates:
        for kind, size, cost in candidates(name):
            print(f"\n{name} as {kind}: {cost}, {(cost.peak_bytes - size) / gib:.2f} GiB above both sides' weights")
    if not asked.training:
        return
    empty = peaks("empty", "float32", "training", with_peer=False)[1]["zoo"].peak_bytes
    print(
        f"\n| Training, float32 weights | Stored | Peak | Above an empty run's {empty / gib:.2f} GiB | Time |\n"
        + "|---" * 5
        + "|"
    )
    for name in asked.training:
        size, costs = peaks(name, "float32", "training", with_peer=False)
        peak = costs["zoo"].peak_bytes
        figures = f"{size / gib:.2f} GiB | {peak / gib:.2f} GiB | {(peak - empty) / size:.1f} times the weights"
        print(f"| {name} | {figures} | {costs['zoo'].median:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
