"""`--dtype fp16` beside ONNX Runtime's own converter, both judged in true float16.

It exits 1 if zoo's graph fails, or has under 95% of its matrix products' work or of its weights' bytes in float16.
"""

import argparse
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

import zoo
from zoo.models.onnx.graph import Graph, read_graph, reads
from zoo.models.onnx.walking import Walker
from zoo.options import BatchOptions
from zoo.pipeline.validate.cases import task_for
from zoo.tasks.datasets import make_batch
from zoo.validate.backends import table
from zoo.validate.backends.onnx.feeding import feeds_of
from zoo.validate.backends.onnx.kernels import Kernels
from zoo.validate.backends.onnx.providers import Provider
from zoo.validate.core.subject import Request

MODELS = {
    "resnet18": False,
    "minilm": False,
    "t5_small": True,
    "whisper_tiny": True,
    "smollm2_135m": True,
}  # with a cache?
LEAST_SHARE = 0.95


class Counting(Walker):
    """Multiplications in matrix products and convolutions, by type."""

    def __init__(self, graph, work):
        super().__init__(graph.constants)
        self.kernels, self.work = Kernels(graph, Provider()), work

    def compute(self, node, operands, values):
        results = self.kernels.run(node, {one: values[one] for one in reads(node) if one not in self.constants})
        if node.op_type in ("MatMul", "Gemm", "Conv"):
            terms = operands[1][0].size if node.op_type == "Conv" else operands[0].shape[-1]
            self.work[results[0].dtype] += results[0].size * terms
        return results


def shares(model, dest):
    """Of the work on one batch, and of the weights' bytes."""
    reference, work, stored = table.open_reference(model, Request()), Counter(), Counter()
    batch = make_batch(task_for(reference, BatchOptions()), BatchOptions(batch_size=2))
    for name, feeds in feeds_of(table.open_candidate(dest, Request(), reference).runtime, [batch]).items():
        path = next(dest.parent.rglob(name)) if dest.is_file() else next(dest.rglob(name))
        graph = Graph(read_graph(path), path)
        counting = Counting(graph, work)
        counting.walk(graph.nodes, graph.outputs, counting.scope({one: feeds[0][one.name] for one in graph.inputs}))
        for held in (held for held in graph.constants.values() if held.dtype.kind == "f"):
            stored[held.dtype] += held.nbytes
    return [counts[np.dtype(np.float16)] / counts.total() for counts in (work, stored)]


def by_onnx_runtime(source, dest):
    shutil.copytree(source, dest) if source.is_dir() else shutil.copy(source, dest)
    for path in dest.rglob("*.onnx") if dest.is_dir() else [dest]:
        onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)


def row(model, maker, dest, passed, figures, culprit=None):
    work, weights = shares(model, dest)
    verdict = "passed" if passed else f"failed, at {culprit}" if culprit else "failed"
    print(f"| {model} | {maker} | {work:.1%} | {weights:.1%} | {figures} | {verdict} |", flush=True)
    return passed and min(work, weights) >= LEAST_SHARE


def measured(model, folder):
    ending = "/" if MODELS[model] else ".onnx"
    exact, ours, theirs = (f"{folder}/{name}{ending}" for name in ("exact", "ours", "theirs"))
    quality = zoo.convert_checkpoint(model, ours, dtype="fp16", kv_cache=MODELS[model]).quality
    figures = [f"{quality.snr_db:.1f} dB", *(str(one) for one in quality.figures if one.limit is not None)]
    is_met = row(model, "zoo", Path(ours), quality.passed, "; ".join(figures))
    zoo.convert_checkpoint(model, exact, kv_cache=MODELS[model])
    by_onnx_runtime(Path(exact), Path(theirs))
    try:
        report = zoo.validate_model(model, candidate=theirs, device="cpu", probe="none")
    except zoo.BadInput as error:
        print(f"| {model} | ONNX Runtime | | | | does not load: {error} |", flush=True)
        return is_met
    ratio = next(check for check in report.checks if check.name == "signal to noise")
    figures = [f"{ratio.error or 0:.1f} dB", *(str(one) for one in report.quality if one.limit is not None)]
    row(model, "ONNX Runtime", Path(theirs), report.passed, "; ".join(figures), report.culprit)
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--keep", help="a folder for the graphs")
    asked, met = parser.parse_args(), []
    warnings.simplefilter("ignore")
    print("| Model | Converter | Work in float16 | Bytes in float16 | Quality | Verdict |\n|---|---|---|---|---|---|")
    for model in asked.models:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(asked.keep or scratch, model)).mkdir(parents=True)
            met.append(measured(model, folder))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
