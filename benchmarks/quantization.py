"""Static int8 beside ONNX Runtime's own quantizer at each of its settings, on the same samples.

With --images, the test images are those of a folder, such as ImageNet's. Calibration is then done twice: on the
shipped photographs, and on other images of that folder (two folds, so that every image is tested once, unseen).
"""

import argparse
import contextlib
import itertools
import logging
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization as stock

import zoo
from zoo.models.build import build
from zoo.options import BatchOptions, ModelOptions
from zoo.pipeline.convert.photographs import with_shipped_photographs
from zoo.tasks.base import Samples
from zoo.tasks.datasets import calibration_and_test
from zoo.tasks.media import pictures
from zoo.tasks.media.images import Picture
from zoo.tasks.media.text import takes_tokens
from zoo.tasks.table import task_of
from zoo.validate.devices import accelerators

METHODS = ("MinMax", "Percentile", "Entropy")


class Reader(stock.CalibrationDataReader):
    def __init__(self, batch):
        self.feeds = iter(map(feed_of, batch.pieces(1)))

    def get_next(self):
        return next(self.feeds, None)


def feed_of(batch):
    return {name: tensor.numpy() for name, tensor in batch.tensors.items()}


def session_of(path, exact_sums=False):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(exact_sums)))
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def logits_of(path, batch):
    """With kernels that can't overflow, as on a CPU with VNNI. The stock recipes would otherwise suffer without it."""
    has_integer_kernels = any("Quantize" in node.op_type for node in onnx.load(path).graph.node)
    logits = session_of(path, has_integer_kernels).run(None, feed_of(batch))[0]
    mask = batch.inputs.get("attention_mask")
    return logits[mask.numpy() == 1] if mask is not None and logits.ndim == 3 else logits


def speed_up(path, float_path, batch):
    """The median of rounds that alternate between the two files, at batch 1."""
    feed, sessions, ratios = feed_of(batch.rows([0])), [session_of(float_path), session_of(path)], []
    for _ in range(5):
        medians = []
        for session in sessions:
            seconds = []
            for _ in range(10):
                started = time.perf_counter()
                session.run(None, feed)
                seconds.append(time.perf_counter() - started)
            medians.append(statistics.median(seconds[3:]))
        ratios.append(medians[0] / medians[1])
    return statistics.median(ratios)


def with_zoo(name, task, mode="int8-static"):
    def quantize(path, calibration):
        from zoo.converters.onnx.static import quantize_static

        if mode != "int8-static":
            return zoo.convert_checkpoint(name, path, quantize=mode, force=True, min_snr=0, min_agreement=0)
        graph = onnx.load(path.with_name("float.onnx"))
        if calibration.kind == "data":
            calibration = with_shipped_photographs(task, Samples([calibration], "")).pieces[0]
        quantize_static(graph, feed_of(calibration), (), reduce_range=False, are_typical=calibration.kind == "data")
        onnx.save(graph, path)

    return quantize


def with_stock(method, weighted_only):
    def quantize(path, calibration):
        stock.quantize_static(
            path.with_name("float.onnx"),
            path,
            Reader(calibration),
            per_channel=True,
            activation_type=stock.QuantType.QUInt8,
            op_types_to_quantize=["Conv", "Gemm", "MatMul"] if weighted_only else None,
            calibrate_method=stock.CalibrationMethod[method],
            extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
        )

    return quantize


def settings_for(task, folder):
    """For each way to calibrate: its name, and pairs of calibration and test samples."""
    calibration = calibration_and_test(task, BatchOptions(), calibrates=True)[0]
    if folder is None or takes_tokens(task.module):
        samples, description = task.shipped("test")
        test = task.batch_of(samples, task.medium.shipped_kind)
        return {f"{calibration.description}; tested on {description}": [(calibration.pieces[0], test)]}
    paths = [path for path in sorted(folder.iterdir()) if pictures.is_image(path)][:128]
    halves = [paths[0::2], paths[1::2]]

    def load(chosen):
        return task.batch_of(list(map(Picture, chosen)), "data")

    return {
        f"shipped photographs; tested on {len(paths)} images": [(calibration.pieces[0], load(paths))],
        f"{len(halves[0])} of those images; tested on the others, both ways": [
            (load(one), load(other)) for one, other in (halves, halves[::-1])
        ],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50", "distilbert"])
    parser.add_argument("--images", type=Path)
    parser.add_argument("--methods", nargs="*", default=METHODS, choices=METHODS, help="ONNX Runtime's calibrations")
    parser.add_argument("--modes", nargs="*", default=["int8-weights", "int8-dynamic"], help="zoo's other modes")
    asked = parser.parse_args()
    logging.disable(logging.WARNING)
    print(accelerators.environment(accelerators.CPU))
    print("| Model | Calibration | Recipe | dB | Top-1 agreement | Speed | MB |\n|---|---|---|---|---|---|---|")
    for name in asked.models:
        with tempfile.TemporaryDirectory() as folder:
            float_path, path = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            zoo.convert_checkpoint(name, float_path)
            task = task_of(build(name, ModelOptions()), BatchOptions())
            recipes = {"zoo int8-static": with_zoo(name, task)}
            for method, weighted_only in itertools.product(asked.methods, (False, True)):
                operators = "weighted operators" if weighted_only else "all operators"
                recipes[f"ONNX Runtime {method}, {operators}"] = with_stock(method, weighted_only)
            uncalibrated = {f"zoo {mode}": with_zoo(name, task, mode) for mode in asked.modes}
            for setting, folds in settings_for(task, asked.images).items():
                exact = np.concatenate([logits_of(float_path, test) for _, test in folds]).astype(np.float64)
                for recipe, quantize in (recipes | uncalibrated).items():
                    try:
                        with contextlib.redirect_stdout(sys.stderr):  # The stock quantizer prints as it goes.
                            found = [(quantize(path, seen), logits_of(path, test))[1] for seen, test in folds]
                    except Exception as error:
                        print(f"| {name} | {setting} | {recipe} | fails: {str(error)[:60]!r} | | | |", flush=True)
                        continue
                    found = np.concatenate(found)
                    snr = 10 * math.log10(np.square(exact).sum() / np.square(found - exact).sum())
                    agreement = (found.argmax(-1) == exact.argmax(-1)).mean()
                    figures = f"{snr:.1f} | {agreement:.0%} | {speed_up(path, float_path, folds[0][1]):.1f}x"
                    print(
                        f"| {name} | {setting} | {recipe} | {figures} | {path.stat().st_size / 1e6:.0f} |", flush=True
                    )
                uncalibrated = {}


if __name__ == "__main__":
    main()
