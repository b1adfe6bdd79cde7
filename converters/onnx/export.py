"""Exports a module with torch's dynamo exporter, as a graph with a dynamic batch and readable names."""

import ast
import io
import logging
import os
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import onnx
import onnx_ir
import torch
from torch import nn

from zoo.converters.onnx.coverage import Coverage, Search, describe
from zoo.converters.onnx.epsilons import keeping_epsilons
from zoo.converters.onnx.refusal import refuse_other_sizes
from zoo.converters.onnx.rewrites import skipping_other_operators
from zoo.converters.onnx.tracing import Derive, Outputs, Trace, Tracer
from zoo.converters.onnx.translations import TRANSLATIONS
from zoo.errors import BadInput, CheckFailed, Unavailable, ZooError, brief, is_out_of_memory
from zoo.models.batch import RESULT_OF, Batch
from zoo.models.paging import return_free_memory
from zoo.tasks.media.base import Axes

OPSETS = range(13, 29)
_EXPORT_BATCH = 2  # A size of 1 would be baked in.
_WRAPPED = "model"


@dataclass
class Export:
    graph: onnx.ModelProto
    axes: Axes  # that vary, apart from the batch
    notes: list[str] = field(default_factory=list)  # for the user
    other_sizes: Batch | None = None  # one sample, at other sizes than those of the trace and of the batch
    fixed_batch: Batch | None = None  # where the first axis does not vary: one that the graph takes


def export(
    module: nn.Module,
    batch: Batch,
    opset: int | None = None,
    axes: Axes | None = None,
    required: Axes | None = None,
    derive: Derive | None = None,
    wrappers: str = _WRAPPED,
    may_be_fixed: bool = False,
    counted: Collection[str] = (),
) -> Export:
    """The batch and the `required` axes vary, and so do `axes` where the model allows it.

    The graph refuses the sizes at which it would not be the model. If the batch's own or a single sample are among
    them, or if the first axis is no batch, that is an error, unless that axis `may_be_fixed`. A graph that
    is fixed to one sample has only the `counted` outputs, since others may be lists with an entry for each sample.
    """
    required = required or {}
    wanted = {name: required.get(name, {}) | (axes or {}).get(name, {}) for name in batch.tensors}
    has_more = any(named.keys() - required.get(name, {}).keys() for name, named in wanted.items())
    fixed = batch if batch.kind == "inputs" else batch.rows(slice(1))  # One sample at a time serves any batch.

    def with_most_axes(given: Batch, outputs: Outputs, has_batch: bool) -> Export:
        notes = []
        if has_more:
            try:
                return _export(module, given, opset, wanted, outputs, wrappers, has_batch)
            except (BadInput, CheckFailed) as error:
                notes.append(f"more axes were tried, and stay fixed: {error}")
        made = _export(module, given, opset, required, outputs, wrappers, has_batch)
        return replace(made, notes=[*notes, *made.notes])

    notes = []
    if batch.size:
        try:
            return with_most_axes(batch, Outputs(derive, ()), has_batch=True)
        except (BadInput, CheckFailed) as error:
            if not may_be_fixed:
                raise
            notes.append(f"the first axis is no batch that can vary: {error}")
    elif not may_be_fixed:
        raise BadInput("an ONNX export needs inputs whose first dimension is the batch")
    made = with_most_axes(fixed, Outputs(derive, () if fixed is batch else counted), has_batch=False)
    return replace(made, notes=[*notes, *made.notes], fixed_batch=fixed)


@contextmanager
def exporting() -> Iterator[None]:
    try:
        # transformers would assert that a text has as many image tokens as its images need, which ONNX can't.
        with (
            _quiet(),
            patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"),
            patch("torch.fx.config.do_not_emit_stack_traces", True, create=True),  # The graph keeps none.
        ):
            yield
    except (ZooError, OSError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise Unavailable("out of memory while exporting to ONNX") from error
        raise BadInput(f"the model can't be exported to ONNX: {_reason(error)}") from error


def as_onnx(tracer: Tracer, trace: Trace, opset: int | None) -> onnx_ir.Model:
    if opset is not None and opset not in OPSETS:
        raise BadInput(f"--opset takes {OPSETS[0]} to {OPSETS[-1]}, not {opset}.")
    if not (output_names := list(tracer.run(tracer.sizes))):
        raise ValueError("it returns no tensors")
    output_names = [RESULT_OF * (name in tracer.inputs) + name for name in output_names]
    with keeping_epsilons(), skipping_other_operators():
        program: Any = torch.onnx.export(
            trace.program,
            input_names=list(tracer.inputs),
            output_names=output_names,
            dynamic_shapes=(tuple(axes or None for axes in tracer.axes),),
            opset_version=opset,
            custom_translation_table=TRANSLATIONS,
            dynamo=True,
            verbose=False,
        )
    for name, size in trace.fixed.items():
        raise ValueError(f"its code fixes the {name} size at {size}")
    model: onnx_ir.Model = program.model
    if opset is not None and model.opset_imports[""] != opset:
        raise BadInput(f"the exporter can't write this model in opset {opset}; it gave {model.opset_imports['']}.")
    return model


def finished(model: onnx_ir.Model, wrappers: str) -> onnx.ModelProto:
    _rename(model, wrappers)
    return onnx_ir.to_proto(model)


def fixed_axes(graph: onnx.ModelProto) -> list[str]:
    """As `--dynamic` names them. Those of a cache are its heads and their size, which no input could change."""
    shapes = {item.name: item.type.tensor_type.shape.dim for item in graph.graph.input}
    return [
        f"{name}:{at} is {size.dim_value}"
        for name, shape in shapes.items()
        for at, size in enumerate(shape)
        if size.dim_value and not name.startswith("past_key_values.")
    ]


def _export(
    module: nn.Module,
    batch: Batch,
    opset: int | None,
    axes: Axes,
    outputs: Outputs,
    wrappers: str,
    has_batch: bool,
) -> Export:
    one = {"batch": 1} if has_batch else {}
    with exporting():
        whole = Tracer(module, batch.resized(_EXPORT_BATCH) if has_batch else batch, axes, has_batch=has_batch)
        example = whole.plain.batch.with_tensors(
            whole.samples({n: _traced(n, size) for n, size in whole.sizes.items()})
        )
        tracer = Tracer(module, example, dict(zip(whole.inputs, whole.axes, strict=True)), outputs, has_batch)
        given = tracer.sizes_of(batch)
        trace = tracer.trace(tracer.sizes)
        traced_guards = trace.guards()
        model = as_onnx(tracer, trace, opset)
        if not tracer.sizes:
            return Export(finished(model, wrappers), axes)
        needed = [given | one, given]
        coverage = Search(tracer, trace, traced_guards, model, needed).coverage()
    for sizes in needed:
        if not coverage.accepts(sizes):
            raise CheckFailed(
                f"a graph traced at {describe(tracer.sizes)} is not the model at {describe(sizes)}, so none was "
                f"written: {coverage.why_refused(sizes)}"
            )
    _rename(model, wrappers)
    return_free_memory()
    if not coverage.complete:
        refuse_other_sizes(model, tracer.axes, coverage.accepted)
    smaller = ({name: max(size * share // 8, 1) for name, size in given.items()} | one for share in (4, 5, 6, 8))
    sizes = next((one for one in smaller if coverage.accepts(one) and tracer.takes(one, batch)), given)
    other_sizes = replace(batch.with_tensors(tracer.samples(sizes, batch)), labels=None)
    return Export(onnx_ir.to_proto(model), axes, _notes(coverage), other_sizes)


def _traced(name: str, size: int) -> int:
    """A text is traced below its length, which may be the longest that the model takes."""
    return size - 2 if name.endswith("sequence") and size > 5 else size if size > 1 else 3


def _notes(coverage: Coverage) -> list[str]:
    first_of_each = {refusal.reason: refusal.sizes for refusal in reversed(coverage.refusals)}
    notes = [
        f"the graph refuses some sizes, such as {describe(sizes)}, where {reason}"
        for reason, sizes in reversed(first_of_each.items())
    ]
    if not coverage.complete and not notes:
        notes.append("the model tests its input sizes, so the graph does too, and refuses any that no trace covers")
    if coverage.by_outputs_alone:
        places = ", and at ".join(map(describe, coverage.by_outputs_alone))
        notes.append(f"the model runs other code than the graph at {places}; on the sample inputs their outputs agree")
    return notes


def _rename(model: onnx_ir.Model, wrappers: str) -> None:
    """Nodes are named after their layers. The exporter's stack traces go: they hold this machine's paths."""
    graph, counts = model.graph, Counter[str]()
    annotated: list[Any] = [model, graph, *graph.inputs, *graph.initializers.values()]
    for value in list(graph.initializers.values()):
        value.name = str(value.name).removeprefix(wrappers + ".")
    for node in onnx_ir.traversal.RecursiveGraphIterator(graph):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        layer = scopes[-1].removeprefix(wrappers).lstrip(".") if scopes else ""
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
    if "conflicts between user-specified ranges" in str(error):
        return "its code fixes a size, as a Python loop over that axis does"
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
