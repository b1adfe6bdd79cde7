"""Builds the module that a MODEL names, with its weights."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.reading import open_path
from zoo.errors import BadInput, blaming, warn
from zoo.models import diffusers_models, pretrained, registry, sources
from zoo.models.factories import find_factory
from zoo.models.fitting import Fit, fit
from zoo.models.matching import Mismatch
from zoo.models.records import ModelRecord
from zoo.models.torch_state import from_state_dict
from zoo.options import ModelOptions
from zoo.progress import progress

# The published weights of these two were trained with auxiliary heads and another input scaling.
_INCEPTION_ARGUMENTS = {"aux_logits": True, "transform_input": True, "init_weights": False}


@dataclass
class Model:
    record: ModelRecord
    module: nn.Module
    weights: str  # where they came from, in words
    mapping: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_module(cls, module: nn.Module) -> "Model":
        return cls(ModelRecord(type(module).__name__, "factory", "", registered=False), module, "the module's own")

    def companion(self, name: str) -> Any:
        """Its own tokenizer, image_processor or feature_extractor, if it has one."""
        if self.record.library != "hf":
            return None
        from zoo.models import transformers_models

        return getattr(transformers_models, name)(self.record)


@progress("building the model")
def build(name: str, options: ModelOptions, as_stored: bool = False) -> Model:
    """`as_stored` is for zoo's own runtimes, which can use a transformers model's weights where they lie."""
    record = replace(pretrained.completed(registry.resolve(name)), without_head=options.without_head)
    if record.library == "onnx":
        raise BadInput(f"{name} is an ONNX graph, and this needs a torch module.")
    if options.checkpoint:
        with sources.open_file_source(options.checkpoint, options.key) as checkpoint:
            fitted = fit_checkpoint(record, checkpoint, options)
            for note in fitted.notes:
                warn(note)
            return Model(record, fitted.load().eval(), sources.label(options.checkpoint), fitted.mapping)
    if record.library == "factory" and not record.registered:
        return Model(
            record, _for_inference(construct(record, options)), f"as the factory made them, seed {options.seed}"
        )
    if options.random_weights:
        return Model(record, construct(record, options).eval(), f"random, seed {options.seed}")
    path = pretrained.pull(record)
    if record.library == "hf":
        from zoo.models import transformers_models

        with _seeded(options.seed):
            module = transformers_models.load(record, path, options.model_args, as_stored)
        return Model(record, module.eval(), "pretrained")
    with open_path(path) as checkpoint:
        module = construct(record, options)
        if record.library == "diffusers":
            checkpoint = diffusers_models.with_todays_names(checkpoint, module)
        return Model(record, _with_pretrained(module, checkpoint, options).eval(), "pretrained")


def fit_checkpoint(record: ModelRecord, checkpoint: Checkpoint, options: ModelOptions) -> Fit:
    """The class count of a fine-tuned head is read from the file."""
    argument, record = _class_count_argument(record), replace(record, without_head=options.without_head)
    try:
        return fit_module(record, checkpoint, construct(record, options), options.map_file)
    except Mismatch as error:
        if not (error.class_count and argument) or argument in options.model_args:
            raise
        try:
            resized = construct(record, options, {argument: error.class_count})
            fitted = fit_module(record, checkpoint, resized, options.map_file)
        except BadInput:
            raise error from None
        fitted.notes.append(f"the file's head has {error.class_count} classes, so the model is built with as many")
        return fitted


def construct(record: ModelRecord, options: ModelOptions, more_arguments: dict[str, Any] | None = None) -> nn.Module:
    """The architecture, with seeded random weights."""
    arguments = {**record.arguments, **options.model_args, **(more_arguments or {})}
    with blaming(f"can't build {record.name}"), _seeded(options.seed):
        module = _builder(record)(**arguments)
    if isinstance(module, torch.export.ExportedProgram):
        module = module.module()
    if not isinstance(module, nn.Module):
        raise BadInput(f"{record.name} returned a {type(module).__name__}, not a torch.nn.Module")
    return module


def fit_module(record: ModelRecord, checkpoint: Checkpoint, module: nn.Module, map_file: str | None) -> Fit:
    try:
        return fit(checkpoint, module, map_file)
    except Mismatch as error:
        if record.library != "hf" or error.class_count or map_file:
            raise
        from zoo.models import transformers_models

        return transformers_models.fit_saved_names(checkpoint, module, error)


def _with_pretrained(module: nn.Module, checkpoint: Checkpoint, options: ModelOptions) -> nn.Module:
    if "num_classes" in options.model_args:
        own, count = from_state_dict(module.state_dict()), options.model_args["num_classes"]
        head = [name for name in own if name in checkpoint and checkpoint[name].shape != own[name].shape]
        if head and all(own[name].shape[:1] == (count,) for name in head):
            warn(f"the head for {count} classes is new: {listing(head)} hold seeded random values")
            checkpoint = checkpoint.mapped(lambda name, tensor: own[name] if name in head else tensor)
    return fit(checkpoint, module).load()


def _for_inference(module: nn.Module) -> nn.Module:
    with suppress(NotImplementedError):  # An exported one has its mode for good.
        module.eval()
    return module


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _builder(record: ModelRecord) -> Callable[..., Any]:
    name = record.architecture
    if record.library == "timm":
        import timm

        return lambda **arguments: timm.create_model(name, pretrained=False, **arguments)
    if record.library == "torchvision":
        from torchvision import models

        defaults: dict[str, Any] = dict(_INCEPTION_ARGUMENTS) if name in ("googlenet", "inception_v3") else {}
        if "weights_backbone" in inspect.signature(models.get_model_builder(name)).parameters:
            defaults["weights_backbone"] = None
        return lambda **arguments: models.get_model(name, weights=None, **(defaults | arguments))
    if record.library == "hf":
        from zoo.models import transformers_models

        return lambda **arguments: transformers_models.construct(record, arguments)
    if record.library == "diffusers":
        return lambda **arguments: diffusers_models.construct(Path(name), arguments)
    return find_factory(name)


def _class_count_argument(record: ModelRecord) -> str | None:
    if record.library != "factory":
        return {"hf": "num_labels", "diffusers": None}.get(record.library, "num_classes")
    with blaming(f"can't build {record.name}"):
        parameters = inspect.signature(find_factory(record.architecture)).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return "num_classes" if "num_classes" in parameters or open_ended else None
