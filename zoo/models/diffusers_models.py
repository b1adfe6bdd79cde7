"""A component of a diffusers pipeline, from its folder. Only classes that ship with the library are built."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.errors import BadInput, Unavailable, blaming, install_hint

_CLASS = "_class_name"


def is_component(folder: Path) -> bool:
    with suppress(BadInput):
        return _CLASS in (found := settings_in(folder)) and "model_type" not in found
    return False


def settings_in(folder: Path) -> dict[str, Any]:
    with blaming(f"can't read the config of {folder}"):
        return dict(json.loads((folder / "config.json").read_bytes()))


def weights_in(folder: Path) -> Path:
    """The file that diffusers takes. An early pipeline has its index beside its one component's weights."""
    names = (
        f"diffusion_pytorch_model.{kind}{index}" for kind in ("safetensors", "bin") for index in (".index.json", "")
    )
    return next((path for name in names if (path := folder / name).is_file()), folder)


def construct(folder: Path, arguments: Mapping[str, Any]) -> Any:
    try:
        import diffusers
    except ImportError:
        raise Unavailable(f"a diffusers model needs that library: {install_hint('diffusion')}") from None
    settings = settings_in(folder)
    kind = getattr(diffusers, str(settings[_CLASS]), None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise BadInput(f"{folder} needs the class {settings[_CLASS]!r}, which is none of diffusers' models.")
    if "quantization_config" in settings:
        raise BadInput(f"{folder} is already quantized by another library. Use its float original.")
    module, unused = cast(Any, kind).from_config(settings, return_unused_kwargs=True, **arguments)
    if unknown := [name for name in arguments if name in unused]:
        raise BadInput(f"the config of {folder} has no setting {unknown[0]!r}")
    return module


def with_todays_names(checkpoint: Checkpoint, module: Any) -> Checkpoint:
    """Early files have other names in their attention blocks."""
    entries = dict(checkpoint.entries)
    module._fix_state_dict_keys_on_load(entries)
    return replace(checkpoint, entries=entries)
