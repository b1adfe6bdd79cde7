"""Every kind of candidate, the ways in which each is made from a module, and how small a fault it must show."""

import copy
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import onnx
import torch
from onnxruntime import quantization
from safetensors.torch import save_file

import zoo
from planted.honest import HONEST
from zoo.converters.onnx import float16, smaller
from zoo.converters.onnx.static import quantize_static


def rewritten(name, module, drawn):
    return {"candidate": HONEST[name](SimpleNamespace(copy=lambda: module, image_size=drawn.inputs.ndim == 4))}


def cast(dtype, module, drawn):
    return {"candidate": module.to(dtype)}


def weights_file(dtype, module, drawn):
    save_file({name: held.contiguous() for name, held in module.to(dtype).state_dict().items()}, "model.safetensors")
    return {"candidate": "model.safetensors"}


def int8_weights(module, drawn):
    torch.save(module.state_dict(), "float.pt")
    zoo.convert_checkpoint("float.pt", "int8.safetensors", quantize="int8-weights", min_snr=0, force=True)
    return {"candidate": "int8.safetensors"}


def packed(as_file, module, drawn):
    quantized = torch.ao.quantization.quantize_dynamic(module)
    torch.save(quantized.state_dict(), "packed.pt")
    return {"candidate": "packed.pt" if as_file else quantized}


def exported(module, drawn, fold=True):
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(module, (drawn.inputs,), "model.onnx", dynamo=False, do_constant_folding=fold, **names)
    return {"candidate": "model.onnx"}


def changed_graph(change, module, drawn):
    graph = onnx.load(exported(module, drawn)["candidate"])
    result = change(graph, drawn)
    onnx.save(result if isinstance(result, onnx.ModelProto) else graph, "changed.onnx")
    return {"candidate": "changed.onnx"}


def in_float16(graph, drawn):
    return float16.halved(graph, [{"x": drawn.calibration.numpy()}], ())[0]


def by_onnx_runtime(quantize, module, drawn, **options):
    """With 7-bit weights, as ONNX Runtime advises: 8 overflow on x86 without VNNI."""
    if quantize is quantization.quantize_static:
        feeds = iter([{"x": drawn.calibration.numpy()}])
        options["calibration_data_reader"] = SimpleNamespace(get_next=lambda: next(feeds, None))
    logging.disable(logging.WARNING)
    quantize(exported(module, drawn)["candidate"], "quantized.onnx", reduce_range=True, **options)
    logging.disable(logging.NOTSET)
    return {"candidate": "quantized.onnx"}


def saved(make, module, drawn):
    zoo.validate_model(drawn.module, inputs=drawn.inputs, device="cpu", save_run="saved.run", **make(module, drawn))
    return {"run": "saved.run", "inputs": None}


@dataclass(frozen=True)
class Kind:
    ways: dict[str, Callable]  # each gives the keywords of validate_model
    in_weights: float  # the change in a tensor that must be caught, as a share of its largest value
    in_outputs: float | None  # the change in the outputs that must be caught; None where it has no code of its own
    only_matrices: bool = False  # Other tensors count by their effect on the outputs.

    def must_catch(self, planted):
        if planted.in_tensor and self.in_weights < math.inf and (planted.in_matrix or not self.only_matrices):
            return planted.in_tensor >= self.in_weights
        return planted.in_outputs >= (self.in_outputs or math.inf)

    def make(self, way, module, drawn):
        return self.ways[way](copy.deepcopy(module), drawn)


_STATIC = partial(by_onnx_runtime, quantization.quantize_static, activation_type=quantization.QuantType.QUInt8)
_OPERATORS = quantization.QuantFormat.QOperator
KINDS = {
    "Module": Kind({name: partial(rewritten, name) for name in HONEST}, 1e-4, 1e-4),
    "Half-precision module": Kind(
        {"fp16": partial(cast, torch.float16), "bf16": partial(cast, torch.bfloat16)}, 1e-2, 1e-4
    ),
    "Weights file, fp32": Kind({"fp32": partial(weights_file, torch.float32)}, 1e-5, None),
    "Weights file, fp16 or bf16": Kind(
        {"fp16": partial(weights_file, torch.float16), "bf16": partial(weights_file, torch.bfloat16)}, 1e-2, None
    ),
    "int8 file or module": Kind(
        {"zoo's": int8_weights, "torch's file": partial(packed, True), "torch's module": partial(packed, False)},
        4e-2,
        None,
    ),
    "ONNX": Kind({"folded": exported, "plain": partial(exported, fold=False)}, 1e-3, 1e-4),
    "Quantized or fp16 ONNX": Kind(
        {
            "zoo's fp16": partial(changed_graph, in_float16),
            "zoo's int8 weights": partial(changed_graph, lambda graph, _: smaller.with_int8_weights(graph, ())),
            "zoo's dynamic": partial(changed_graph, lambda graph, _: smaller.with_dynamic_int8(graph, ())),
            "dynamic": partial(
                by_onnx_runtime, quantization.quantize_dynamic, weight_type=quantization.QuantType.QUInt8
            ),
            "QDQ": _STATIC,
            "QDQ by channel": partial(_STATIC, per_channel=True),
            "integer operators": partial(_STATIC, quant_format=_OPERATORS, per_channel=True),
        },
        1e-1,
        1.5e-1,
        only_matrices=True,
    ),
    "ONNX from `int8-static`": Kind(
        {
            "zoo's static": partial(
                changed_graph,
                lambda graph, drawn: quantize_static(graph, [{"x": drawn.calibration.numpy()}], (), False, True),
            )
        },
        math.inf,
        1.5e-1,
    ),
    "Saved run": Kind(
        {
            "of a port": partial(saved, partial(rewritten, "other operators")),
            "of an ONNX file": partial(saved, exported),
        },
        1e-3,
        1e-4,
    ),
}
