"""`zoo convert` to ONNX beside a script that calls `torch.onnx.export`, with free axes, and one `assert_close`."""

import argparse
import sys
import tempfile

from measuring import ZOO, measure

# The class, and the output that is compared.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", "last_hidden_state"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", "logits"),
}
STOCK = """
import sys, onnxruntime, torch, transformers
repo, path, kind, output = sys.argv[1:]
model = getattr(transformers, kind).from_pretrained(repo, dtype=torch.float32).eval()
model.config.use_cache = False
given = dict(transformers.AutoTokenizer.from_pretrained(repo)(["The cat sat on the mat."] * 2, return_tensors="pt"))
free = {name: {0: "batch", 1: "sequence"} for name in given}
torch.onnx.export(model, (), path, kwargs=given, dynamic_shapes=free, verbose=False)
session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
found = session.run(None, {name: held.numpy() for name, held in given.items()})[0]
with torch.no_grad():
    torch.testing.assert_close(torch.from_numpy(found), model(**given)[output], rtol=1e-3, atol=1e-3)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of a model's name")
    asked = parser.parse_args()
    print("| Model | Stock | zoo | Times the time | Times the memory |\n|---|---|---|---|---|")
    for repo in (repo for repo in MODELS if asked.only in repo):
        with tempfile.TemporaryDirectory() as folder:
            commands = {
                "stock": [sys.executable, "-W", "ignore", "-c", STOCK, repo, f"{folder}/stock.onnx", *MODELS[repo]],
                "zoo": [*ZOO, "convert", f"hf:{repo}", f"{folder}/zoo.onnx", "--force", "--device", "cpu"],
            }
            stock, ours = measure(commands, asked.rounds).values()
        ratios = f"{ours.median / stock.median:.2f} | {ours.peak_bytes / stock.peak_bytes:.2f}"
        print(f"| {repo} | {stock} | {ours} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
