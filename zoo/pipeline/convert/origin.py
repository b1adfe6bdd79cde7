"""What a conversion starts from: weights, and where there is one, the model that they belong to."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.digest import Provenance, weights_digest
from zoo.errors import BadInput
from zoo.flags import given
from zoo.models import registry, sources
from zoo.models.records import ModelRecord
from zoo.models.sources import Source
from zoo.options import ConvertOptions

if TYPE_CHECKING:
    from torch import nn

    from zoo.models.build import Model


@dataclass
class Origin:
    weights: Checkpoint
    provenance: Provenance
    model: "Callable[[], Model] | None" = None  # built on first use: plain copies need no torch
    mapping: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    record: ModelRecord | None = None  # of a model that has a name
    module: "nn.Module | None" = None  # the caller's own, where that is the source
    as_saved: bool = False  # The names are those of the model's own file, which need not be the module's.
    adapter: Path | None = None  # the folder of the adapter that was merged
    base: str | None = None  # that the weights were fine-tuned from

    def note_weights(self, module: "nn.Module") -> None:
        """For a quantizer that moves values, after which they no longer show whose they are."""
        from zoo.models.sketches import sketches_of

        self.provenance.weights = sketches_of(dict(module.named_parameters()))


def open_origin(
    model: str | None, file: Source | None, asked: ConvertOptions, opened: ExitStack, is_graph: bool = False
) -> Origin:
    """Where there is a model, the weights have its module's names."""
    if file is None:
        return _of_model(str(model), asked, opened)
    if asked.random_weights:
        raise BadInput("the file and --random-weights both choose the weights: give one of them.")
    weights = opened.enter_context(sources.open_file_source(file, asked.key, to_merge=bool(asked.base)))
    notes: list[str] = []
    adapter = weights.paths[0].parent if asked.base else None
    if asked.base:
        from zoo.pipeline.convert import merging

        base = merging.open_base(weights, model, asked, opened)
        weights, notes = merging.merged(weights, base, asked, is_graph)
    provenance = provenance_of(file, model, weights, asked)
    if asked.base and model and (record := registry.resolve(model)).library == "hf":
        asked = replace(asked, model_args=merging.changed_settings(record, base, weights) | dict(asked.model_args))
    if asked.dtype or asked.quantize:
        from zoo.checkpoints.encodings.table import gathered

        weights = gathered(weights)
    if asked.strip_prefix:
        weights = weights.without_prefix(asked.strip_prefix)
    if model is None:
        return Origin(weights, provenance, notes=notes)
    from zoo.models import build, pretrained
    from zoo.models.stored_types import in_stored_types

    record = pretrained.completed(registry.resolve(model))
    fitted = build.fit_checkpoint(record, weights, asked.model_options(str(file)))
    load = cache(lambda: build.Model(record, fitted.load().eval(), sources.label(file)))
    typed = in_stored_types(fitted.weights, weights) if record.library == "hf" else fitted.weights
    return Origin(typed, provenance, load, fitted.mapping, notes + fitted.notes, record, adapter=adapter)


def of_module(module: "nn.Module", asked: ConvertOptions, opened: ExitStack, is_graph: bool) -> Origin:
    """Its model is the module itself, in float32 and eval mode. Closing `opened` gives it back as it was."""
    import torch

    from zoo.models.build import Model
    from zoo.models.torch_state import from_state_dict
    from zoo.validate.backends.module.state import borrowed, require_values

    if not isinstance(module, torch.nn.Module):
        raise BadInput(f"the source is a {type(module).__name__}: give a MODEL, a path or a torch.nn.Module.")
    if found := given(asked, "model", "checkpoint", "base", "key", "map_file", "model_args", "random_weights"):
        raise BadInput(f"a module has its own weights and layers, so {found[0]} does not apply.")
    require_values(module)
    weights = from_state_dict(module.state_dict())
    if not (weights or is_graph):
        raise BadInput(f"the {type(module).__name__} has no weights.")
    opened.enter_context(torch.inference_mode(False))
    opened.enter_context(torch.random.fork_rng(devices=[]))

    @cache
    def load() -> Model:
        opened.enter_context(borrowed(module, {}, torch.device("cpu"), torch.float32))
        return Model.of_module(module.eval())

    provenance = Provenance(type(module).__name__, weights_digest(weights), asked.for_provenance)
    return Origin(_stripped(weights, asked), provenance, load, module=module)


def in_float32(inputs: Any) -> Any:
    """A half-precision module runs in float32 here, so its inputs do too."""
    import torch
    from torch.utils._pytree import tree_map_only

    from zoo.validate.core.runtime import widened

    return tree_map_only(torch.Tensor, widened, inputs)


def provenance_of(file: Source, model: str | None, weights: Checkpoint, asked: ConvertOptions) -> Provenance:
    options = asked.for_provenance
    if model:
        options["model"] = public_name(model)
    if asked.base:
        options["base"] = public_name(asked.base) if sources.is_model(asked.base) else sources.label(asked.base)
    return Provenance(sources.label(file), weights.paths, options)


def public_name(model: str) -> str:
    """A factory's file or a model's folder, without the folders of this machine."""
    if not sources.is_model(model):
        return f"hf:{sources.label(model)}"
    library, _, path = model.partition(":")
    if library.lower() == "hf" and Path(path).is_dir():
        return f"hf:{sources.label(path)}"
    return model.rpartition("/")[2] if ".py:" in model.lower() else model


def _of_model(name: str, asked: ConvertOptions, opened: ExitStack) -> Origin:
    from zoo.pipeline.load import published_state, state_of

    record, options = registry.resolve(name), asked.model_options(None)

    @cache
    def load() -> "Model":
        from zoo.models.build import build

        return build(record.name, options)

    if (weights := published_state(record, options)) is not None:
        provenance = Provenance(record.name, opened.enter_context(weights).paths, asked.for_provenance)
    else:
        weights = state_of(load(), options)
        provenance = Provenance(public_name(record.name), weights_digest(weights), asked.for_provenance)
    return Origin(_stripped(weights, asked), provenance, load, record=record)


def _stripped(weights: Checkpoint, asked: ConvertOptions) -> Checkpoint:
    if not asked.strip_prefix:
        return weights
    if asked.quantize:
        raise BadInput("with --strip-prefix the weights no longer fit the model: quantize first, then strip.")
    return weights.without_prefix(asked.strip_prefix)
