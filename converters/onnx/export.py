"""Exports a module with torch's dynamo exporter, as a graph with a dynamic batch and readable names."""

import ast
import io
import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from typing import Any

import onnx
import onnx_ir
import torch
from torch import nn
from torch.utils import _pytree as pytree

from zoo.errors import BadInput, Unavailable, brief, is_out_of_memory
from zoo.models.batch import Batch, named_outputs

OPSETS = range(13, 29)
_EXPORT_BATCH = 2  # A size of 1 would be baked in.
_WRAPPED = "model"


@dataclass
class Export:
    graph: onnx.ModelProto
    dynamic_length: bool


def export(module: nn.Module, batch: Batch, opset: int | None = None, tokens: bool = False) -> Export:
    """With `tokens`, the length is dynamic too, where the model allows it."""
    if opset is not None and opset not in OPSETS:
        raise BadInput(f"--opset takes {OPSETS[0]} to {OPSETS[-1]}, not {opset}.")
    if not batch.size:
        raise BadInput("an ONNX export needs inputs whose first dimension is the batch")
    example = batch.resized(_EXPORT_BATCH)
    attempts = [(example.shortened(2), True)] if tokens and example.length > 5 else []
    for sample, dynamic_length in [*attempts, (example, False)]:
        try:
            with _quiet():
                model = _export(module, sample, opset, dynamic_length)
            break
        except Exception as error:
            if is_out_of_memory(error):
                raise Unavailable("out of memory while exporting to ONNX") from error
            if not dynamic_length:
                raise BadInput(f"the model can't be exported to ONNX: {_reason(error)}") from error
    if opset is not None and model.opset_imports[""] != opset:
        raise BadInput(f"the exporter can't write this model in opset {opset}; it gave {model.opset_imports['']}.")
    _rename(model)
    return Export(onnx_ir.to_proto(model), dynamic_length)


class _Plain(nn.Module):
    """Takes and returns plain tensors."""

    def __init__(self, module: nn.Module, batch: Batch) -> None:
        super().__init__()
        self.model, self.batch, self.training = module, batch, False

    def named(self, tensors: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
        given = iter(tensors)
        inputs = pytree.tree_map_only(torch.Tensor, lambda _: next(given), self.batch.inputs)
        return named_outputs(replace(self.batch, inputs=inputs).feed(self.model))

    def forward(self, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return tuple(self.named(tensors).values())


def _export(module: nn.Module, batch: Batch, opset: int | None, dynamic_length: bool) -> onnx_ir.Model:
    plain, tensors = _Plain(module, batch), tuple(tensor.clone() for tensor in batch.tensors.values())
    with torch.no_grad():
        output_names = list(plain.named(tuple(map(torch.clone, tensors))))
    if not output_names:
        raise ValueError("it returns no tensors")
    shapes: list[dict[int, str] | None] = []
    for name, tensor in batch.tensors.items():
        dynamic = {0: "batch"} if tensor.shape[:1] == (batch.size,) else None
        if dynamic and dynamic_length and tensor.ndim == 2:
            dynamic[1] = "decoder_sequence" if name.startswith("decoder_") else "sequence"
        shapes.append(dynamic)
    program: Any = torch.onnx.export(
        plain,
        (tensors,),
        input_names=list(batch.tensors),
        output_names=output_names,
        dynamic_shapes=(tuple(shapes),),
        opset_version=opset,
        dynamo=True,
        verbose=False,
    )
    model: onnx_ir.Model = program.model
    for value, dynamic in zip(model.graph.inputs, shapes, strict=True):
        for axis, name in (dynamic or {}).items():
            if value.shape is not None and isinstance(value.shape[axis], int):
                raise ValueError(f"its code fixes the {name} size of {value.name} at {value.shape[axis]}")
    return model


def _rename(model: onnx_ir.Model) -> None:
    """Nodes are named after their layers. The exporter's stack traces go: they hold this machine's paths."""
    graph, counts = model.graph, Counter[str]()
    annotated: list[Any] = [model, graph, *graph.inputs, *graph.initializers.values()]
    for value in list(graph.initializers.values()):
        value.name = str(value.name).removeprefix(_WRAPPED + ".")
    for node in onnx_ir.traversal.RecursiveGraphIterator(graph):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        layer = scopes[-1].removeprefix(_WRAPPED).lstrip(".") if scopes else ""
        weight = node.inputs[1] if node.op_type == "Conv" else None
        if weight is not None and weight.is_initializer() and str(weight.name).endswith(".weight"):
            layer = str(weight.name).removesuffix(".weight")  # also where batch norm was folded in
        name = f"{layer}/{node.op_type}".lstrip("/")
        node.name = f"{name}_{counts[name]}".removesuffix("_0")
        counts[name] += 1
        annotated += [node, *node.outputs]
    for holder in annotated:
        holder.metadata_props.clear()


def _reason(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if "data-dependent" in str(error).lower() or "DataDependent" in type(error).__name__:
        return "its Python code branches on a tensor's values, which one graph can't follow"
    return brief(error)


@contextmanager
def _quiet() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
