"""int4-weights as ONNX and as a folder, beside ONNX Runtime's own quantizer, against transformers in float32.

Usage: python benchmarks/int4_quality.py [REPO [FOLDER_TO_KEEP_THE_FILES_IN]]

ONNX Runtime's quantizer gets zoo's float graph, and its token table is made int8 as zoo's is, so the sizes are equal.
Like llama-perplexity, this scores the second half of 12 windows of 512 tokens, of Debian's licence texts.
"""

import sys
import tempfile
from pathlib import Path

from language_texts import licences
from measuring import ZOO, measure

STOCK = """
import logging, sys, onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from zoo.converters.onnx.tables import quantize_tables
logging.disable()
quantizer = MatMulNBitsQuantizer(onnx.load(sys.argv[1]), block_size=32, is_symmetric=sys.argv[3] == "symmetric")
quantizer.process()
quantize_tables(quantizer.model.model.graph, ())
onnx.save(quantizer.model.model, sys.argv[2])
"""
WINDOWS, LENGTH = 12, 512


def predictor(path):
    import onnxruntime
    import torch
    import transformers

    if not str(path).endswith(".onnx"):
        model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        return torch.no_grad()(lambda ids: model(ids).logits[0, LENGTH // 2 :].log_softmax(-1))
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def predict(ids):
        given = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(LENGTH)[None]}
        feed = {
            item.name: given[item.name] if item.name in given else torch.zeros(1, item.shape[1], 0, item.shape[3])
            for item in session.get_inputs()
        }
        logits = session.run(["logits"], {name: held.numpy() for name, held in feed.items()})[0]
        return torch.tensor(logits[0, LENGTH // 2 :]).log_softmax(-1)

    return predict


def main(repo="HuggingFaceTB/SmolLM2-135M-Instruct", kept=None):
    with tempfile.TemporaryDirectory() as scratch:
        folder, convert = Path(kept or scratch), [*ZOO, "convert", f"hf:{repo}"]
        stock = [sys.executable, "-c", STOCK, folder / "float.onnx"]
        commands = {
            "float.onnx": [*convert, folder / "float.onnx", "--kv-cache"],
            "onnxruntime-symmetric.onnx": [*stock, folder / "onnxruntime-symmetric.onnx", "symmetric"],
            "onnxruntime-zero-points.onnx": [*stock, folder / "onnxruntime-zero-points.onnx", "zero points"],
            "zoo.onnx": [*convert, folder / "zoo.onnx", "--kv-cache", "--quantize", "int4-weights"],
            "zoo-folder": [*convert, f"{folder}/zoo-folder/", "--quantize", "int4-weights"],
        }
        costs = measure(commands, 1)
        import torch
        import transformers

        ids = transformers.AutoTokenizer.from_pretrained(repo)(licences(), return_tensors="pt").input_ids
        windows = ids[:, : WINDOWS * LENGTH].split(LENGTH, 1)
        exact = torch.cat(list(map(predictor(repo), windows)))
        print("| File | MB | KL | Top-1 | Time and peak memory |\n|---|---|---|---|---|")
        for name, cost in costs.items():
            path = folder / name
            found = torch.cat(list(map(predictor(path), windows)))
            each = (exact.exp() * (exact - found)).sum(-1)
            top1 = (exact.argmax(-1) == found.argmax(-1)).float().mean()
            size = sum(file.stat().st_size for file in (path.glob("*.safetensors") if path.is_dir() else [path]))
            kl = f"{each.mean():.4f} ± {each.std() / len(each) ** 0.5:.4f}"
            print(f"| {name} | {size / 1e6:.2f} | {kl} | {top1:.1%} | {cost} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
