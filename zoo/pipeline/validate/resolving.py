"""Makes a subject of whatever is on trial: the model itself, a port, a file of weights or an ONNX file."""

import copy
import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.reading import format_of, open_file, open_path
from zoo.checkpoints.table import GGUF, ONNX
from zoo.errors import BadInput
from zoo.models import qint8, sources
from zoo.models.batch import Batch
from zoo.models.build import Model, build, fit_module
from zoo.models.matching import pair_names
from zoo.models.texts import Texts
from zoo.models.torch_state import to_state_dict
from zoo.options import ONNX_EXECUTOR, STORED, ValidateOptions
from zoo.pipeline.stored_types import in_stored_types
from zoo.pipeline.validate import folders
from zoo.progress import progress
from zoo.tasks.base import Task
from zoo.validate import devices
from zoo.validate.correspondence import Pairing, pair
from zoo.validate.ledger import Finding
from zoo.validate.runtimes.base import Runtime, Setup
from zoo.validate.runtimes.borrowing import starting_weights, tensors_of, widened
from zoo.validate.runtimes.eager import EagerRuntime
from zoo.validate.runtimes.packed import PackedRuntime
from zoo.validate.runtimes.served import ServedRuntime
from zoo.validate.runtimes.table import runtime_of
from zoo.validate.subject import Subject
from zoo.validate.weights.held import EXTRA_STATE, Weight, extra_state_of, held_in


def is_file(candidate: Any) -> bool:
    return isinstance(candidate, str | os.PathLike) and not sources.is_model(candidate)


@progress("reading the candidate")
def resolve(reference: Model, asked: ValidateOptions) -> Subject:
    """Raises Mismatch where a file does not hold this model's weights."""
    candidate = asked.candidate
    if candidate is None:
        return Subject(_runtime(reference.module, asked), starting_weights(reference.module))
    if isinstance(candidate, Subject):
        return candidate
    if isinstance(candidate, nn.Module):
        return of_port(reference, candidate, asked)
    if not is_file(candidate):
        port = build(str(candidate), replace(asked, key=None, map_file=None).model_options(None))
        texts = Texts(port.record) if port.record.library == "hf" else None
        return replace(of_port(reference, port.module, asked), label=str(candidate), texts=texts)
    return replace(_of_files(reference, candidate, asked), label=sources.label(candidate))


def _of_files(reference: Model, candidate: Any, asked: ValidateOptions) -> Subject:
    record = None if sources.is_url(candidate) else folders.record_of(reference, candidate)
    reading = replace(asked, key=None, map_file=None) if asked.checkpoint else asked
    is_in_parts = getattr(getattr(reference.module, "config", None), "is_encoder_decoder", False)
    if is_in_parts and not sources.is_url(candidate) and (parted := of_parts(reference, Path(candidate), reading)):
        return folders.with_its_files(parted, record)
    if (kind := format_of(path := sources.local_path(candidate))) == ONNX:
        return folders.with_its_files(of_graph(reference, path, reading), record)
    # open_path would warn that a GGUF file's tokenizer is skipped, and here it is not.
    with (open_file if kind == GGUF else open_path)(path, reading.key) as checkpoint:
        if checkpoint.format == GGUF:
            from zoo.pipeline.validate.gguf_files import of_gguf

            return of_gguf(reference, checkpoint, asked, partial(of_weights, reference, asked=reading))
        subject = folders.with_its_files(of_weights(reference, checkpoint, reading), record)
        if (own := folders.own_module(reference, subject, checkpoint)) is None:
            return subject
    port = of_port(reference, own, asked)
    return replace(subject, runtime=port.runtime, start=port.start, is_port=True, same_layers=port.same_layers)


def of_port(model: Model, port: nn.Module, asked: ValidateOptions) -> Subject:
    packed = qint8.packed_weights(port)
    plain = qint8.unpacked(port) if packed else port
    pairing = pair(model.module, plain or port)
    tensors = tensors_of(port) | packed
    named = _counterparts(model.module, tensors)
    # A name that the order of the layers alone suggests is not trusted against what the values say.
    named = {
        own: name for own, name in named.items() if pairing.tensors.get(own, name) in (name, f"{own} (candidate's)")
    }
    return Subject(
        _packed(port, plain, pairing, asked) if packed else _runtime(port, asked, pairing),
        {pairing.tensors[name]: tensor for name, tensor in starting_weights(plain or port).items()},
        held_in(tensors, named),
        type(port).__name__,
        is_port=True,
        same_layers=pairing.same_layers,
        extra_state=_renamed(extra_state_of(port), extra_state_of(model.module)),
        config=port.config if hasattr(port, "main_input_name") and port is not model.module else None,
    )


def of_weights(model: Model, checkpoint: Checkpoint, asked: ValidateOptions) -> Subject:
    """The model's own code, on the file's weights."""
    fitted = fit_module(model.record, checkpoint, model.module, asked.map_file)
    found = (*(Finding(note=note) for note in fitted.notes), *_left_out(fitted.weights, checkpoint))
    if qint8.dynamic_layers_in(fitted.weights.entries):
        loaded = replace(
            fitted, module=copy.deepcopy(fitted.module) if fitted.module is model.module else fitted.module
        )
        return replace(of_port(model, loaded.load(), asked), is_port=False, found=found)
    if model.record.library == "hf":
        fitted = replace(fitted, weights=in_stored_types(fitted.weights, checkpoint))
    start, aliases = starting_weights(model.module), _aliases(model.module)
    own = {name: aliases.get(name, name) for name in fitted.weights}
    first = {name: fitted.weights[key] for key, name in reversed(own.items())}
    held = held_in(dict(reversed(first.items())), {name: name for name in first})
    start |= {
        weight.name: weight.values.to(widened(start[weight.name].new_empty(0)).dtype)
        for weight in held
        if weight.name in start
    }
    extra = {name: entry for name, entry in fitted.weights.entries.items() if name.endswith(EXTRA_STATE)}
    state = to_state_dict(Checkpoint(extra))
    return Subject(_runtime(model.module, asked), start, held, extra_state=state, found=found)


def of_graph(model: Model, path: Path, asked: ValidateOptions) -> Subject:
    from zoo.validate.runtimes.onnx.cached import CachedRuntime, takes_a_cache

    (graph,), held, found = _graphs(model, [path], asked)
    return Subject(CachedRuntime([graph]) if takes_a_cache(graph) else graph, held=held, found=found)


def of_parts(model: Model, path: Path, asked: ValidateOptions) -> Subject | None:
    """An encoder and a decoder, if that is what the path holds or belongs to."""
    from zoo.validate.runtimes.onnx.cached import CachedRuntime, parts_of

    paths, others = parts_of(path.expanduser())
    if not paths:
        return None
    (encoder, *decoders), held, found = _graphs(model, paths, asked)
    which = Finding(note=f"the candidate is {' and '.join(part.name for part in paths)}")
    beside = Finding.unchecked("other graphs", others, "name one of them as the candidate to judge it")
    return Subject(CachedRuntime(decoders, encoder), held=held, found=(which, *found, beside))


def _graphs(
    model: Model, paths: list[Path], asked: ValidateOptions
) -> tuple[list[Any], tuple[Weight, ...], tuple[Finding, ...]]:
    from zoo.validate.runtimes.onnx.initializers import weights_of
    from zoo.validate.runtimes.onnx.structure import read_graph

    if asked.executor not in ("eager", ONNX_EXECUTOR) or asked.key or asked.map_file:
        raise BadInput("an ONNX file runs in ONNX Runtime as it is: leave --executor, --key and --map out.")
    sessions, held, found = [_session(path, asked) for path in paths], list[Weight](), list[Finding]()
    for path in paths:
        weights, findings = weights_of(path, read_graph(path), partial(_counterparts, model.module))
        file = f"{path.name}: " * (len(paths) > 1)
        held += [replace(one, name=file + one.name, bias_of=one.bias_of and file + one.bias_of) for one in weights]
        found += findings
    return sessions, tuple(held), tuple(found)


def ready_for(batch: Batch, subject: Subject, task: Task, asked: ValidateOptions, held: ExitStack) -> Subject:
    """Under the executor onnxruntime a module becomes a temporary ONNX file."""
    runtime = subject.runtime
    if asked.executor == ONNX_EXECUTOR and isinstance(runtime, EagerRuntime):
        from zoo.converters.onnx import files
        from zoo.converters.onnx.export import export
        from zoo.validate.runtimes.onnx.session import check_precision, require_cuda_provider

        check_precision(asked.precision)
        if runtime.device.type != "cpu":
            require_cuda_provider()  # before the export, which takes a while
        path = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="zoo-")), "export.onnx")
        plain = EagerRuntime(runtime.module, pairing=runtime.pairing, dtype=torch.float32)
        with plain.prepared(Setup(batch, subject.start)):
            files.write(export(runtime.module, batch, axes=task.axes(batch)).graph, path)
        runtime = _session(path, asked)
    return replace(subject, runtime=runtime)


def _runtime(module: nn.Module, asked: ValidateOptions, pairing: Pairing | None = None) -> Runtime:
    device = devices.resolve(asked.device)
    devices.check_precision(device, asked.precision)
    if asked.precision == STORED:
        served = ServedRuntime.of(module, device, asked.algorithms)
        devices.check_precision(device, served.arithmetic)
        return served
    kind = runtime_of("eager" if asked.executor == ONNX_EXECUTOR else asked.executor)
    return kind(module, device, asked.precision, asked.algorithms, pairing, asked.candidate_optimizer)


def _packed(module: nn.Module, plain: nn.Module | None, pairing: Pairing, asked: ValidateOptions) -> Runtime:
    if asked.device not in ("auto", "cpu") or (asked.executor, asked.precision) != ("eager", "fp32"):
        raise BadInput(
            "torch runs qint8 layers only eagerly on the CPU: leave --device, --executor and --precision out."
        )
    return PackedRuntime(module, plain, pairing)


def _session(path: Path, asked: ValidateOptions) -> Runtime:
    from zoo.validate.runtimes.onnx.session import OnnxRuntime

    return OnnxRuntime(path, devices.resolve(asked.device), asked.precision, asked.algorithms)


def _left_out(weights: Checkpoint, file: Checkpoint) -> Iterable[Finding]:
    kind = "entries of the file"
    yield Finding.unchecked(
        kind, dict.fromkeys([*file.skipped, *weights.skipped]), "they are none of the model's weights"
    )
    if file.other_sets:
        yield Finding.unchecked(
            "other sets of weights", file.other_sets, f"only {listing([file.key or 'one'])} was asked for"
        )


def _aliases(module: nn.Module) -> dict[str, str]:
    """Every name of a tensor, to its first. Tied tensors have several."""
    first = {id(tensor): name for name, tensor in tensors_of(module).items()}
    every = chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    return {name: first[id(tensor)] for name, tensor in every}


def _counterparts(module: nn.Module, names: Iterable[str]) -> dict[str, str]:
    aliases = _aliases(module) | {name: name for name in qint8.packed_weights(module)}
    return {own: aliases[name] for name, own in pair_names(names, aliases).items()}


def _renamed(theirs: dict[str, object], ours: dict[str, object]) -> dict[str, object]:
    names = {own: name for name, own in pair_names(theirs, ours).items()}
    return {names.get(own, own): state for own, state in theirs.items()}
