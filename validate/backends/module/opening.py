"""Makes a subject of a module: the model itself, or a port of it."""

import os
from dataclasses import replace
from functools import partial

from torch import nn
from torch.export import ExportedProgram

from zoo.errors import BadInput
from zoo.models import qint8, torchao
from zoo.models.build import Model, build
from zoo.models.matching import pair_names
from zoo.models.texts import Texts
from zoo.options import ONNX_EXECUTOR, STORED
from zoo.validate.backends.module.executors.exported import ExportedRuntime, is_exported
from zoo.validate.backends.module.executors.packed import PackedRuntime, TorchaoRuntime
from zoo.validate.backends.module.executors.served import ServedRuntime
from zoo.validate.backends.module.executors.table import runtime_of
from zoo.validate.backends.module.pairing import Pairing
from zoo.validate.backends.module.reference.standard import ModuleReference
from zoo.validate.backends.module.state import extra_state_of, starting_weights, tensors_of
from zoo.validate.core.runtime import Runtime
from zoo.validate.core.stored import stored_in
from zoo.validate.core.subject import Request, Subject
from zoo.validate.devices import accelerators
from zoo.validate.settings import config, tokenizer


def of_source(
    given: nn.Module | ExportedProgram | str | os.PathLike[str], request: Request, reference: Subject | None
) -> Subject:
    given = given.module() if isinstance(given, ExportedProgram) else given
    if isinstance(given, nn.Module):
        return of_port(reference, given, request) if reference else of_model(Model.of_module(given), request)
    model = build(os.fspath(given), request.building, as_stored=reference is None)
    if reference is None:
        return of_model(model, request)
    port = replace(of_port(reference, model.module, request), label=str(given))
    is_published = model.record.library == "hf" and reference.model.record.library != "onnx"
    return port.checked_by(partial(tokenizer.check, reference.model, Texts(model.record))) if is_published else port


def of_model(model: Model, request: Request) -> Subject:
    if torchao.quantized_in(model.module):
        raise BadInput("the model is quantized by torchao, so it has no float64 form. Give it as the candidate.")
    standard = ModuleReference(model.module)
    return Subject(runtime_for(model.module, request), standard.weights, reference=standard, model=model)


def of_port(reference: Subject, port: nn.Module, request: Request) -> Subject:
    module, standard, packed = reference.model.module, reference.standard, qint8.packed_weights(port)
    decoded = {name: torchao.decoded(name, held) for name, held in torchao.quantized_in(port).items()}
    plain = qint8.unpacked(port) if packed else port
    if decoded:
        plain = torchao.with_values(port, {name: values for name, (values, _) in decoded.items()})
    in_float = port if plain is None else plain
    tensors, pairing = tensors_of(in_float if decoded else port) | packed, Pairing.by_name(module, in_float)
    stored = stored_in(tensors, standard.counterparts(tensors))
    stored = tuple(replace(one, encoding=decoded[one.name][1]) if one.name in decoded else one for one in stored)
    if packed or decoded:
        runtime = _packed(port, plain, pairing, request) if packed else TorchaoRuntime.of(port, plain, pairing, request)
    else:
        runtime = runtime_for(port, request, pairing)
    state = extra_state_of(port)
    names = {own: name for name, own in pair_names(state, standard.extra_state).items()}
    subject = Subject(
        runtime,
        starting_weights(in_float),
        stored,
        type(port).__name__,
        is_port=True,
        has_own_names=True,
        extra_state={names.get(own, own): value for own, value in state.items()},
    )
    has_its_own = hasattr(port, "main_input_name") and port is not module and reference.model.record.library != "onnx"
    return subject.checked_by(partial(config.check, module, port.config)) if has_its_own else subject


def runtime_for(module: nn.Module, request: Request, pairing: Pairing | None = None) -> Runtime:
    device = accelerators.resolve(request.device)
    accelerators.check_precision(device, request.precision)
    if request.precision == STORED:
        return ServedRuntime.of(module, device, request.algorithms)
    kind = runtime_of("eager" if request.executor == ONNX_EXECUTOR else request.executor)
    if is_exported(module):
        if request.executor != "eager":
            raise BadInput("the module is an exported graph already: leave --executor out.")
        kind = ExportedRuntime
    return kind(module, device, request.precision, request.algorithms, pairing, request.make_optimizer)


def _packed(module: nn.Module, plain: nn.Module | None, pairing: Pairing, request: Request) -> Runtime:
    if request.device not in ("auto", "cpu") or (request.executor, request.precision) != ("eager", "fp32"):
        raise BadInput(
            "torch runs qint8 layers only eagerly on the CPU: leave --device, --executor and --precision out."
        )
    return PackedRuntime(module, plain, pairing)
