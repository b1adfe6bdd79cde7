"""What only transformers can say about a folder: the names and settings that it saves, and whether it loads one."""

import copy
import json
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.huggingface import model_files
from zoo.checkpoints.huggingface.configs import Config
from zoo.checkpoints.huggingface.model_config import DTYPE_KEYS, float_types, read_config
from zoo.errors import BadInput, CheckFailed, blaming
from zoo.models import build
from zoo.models.matching import pair_names
from zoo.models.records import ModelRecord
from zoo.models.torch_state import to_state_dict, to_torch
from zoo.models.transformers_models import quiet, transformers, without_hub_kernels, without_kernels
from zoo.options import ModelOptions

# They describe one load of the model. zoo builds its modules without a cache.
_OF_A_LOAD = (*DTYPE_KEYS, "_name_or_path", "transformers_version", "use_cache")


def check_class(module: torch.nn.Module) -> None:
    kind = type(module)
    if not isinstance(module, transformers.PreTrainedModel) or getattr(transformers, kind.__name__, None) is not kind:
        raise BadInput(
            f"{kind.__name__} is not one of transformers' own models, so no config describes it. "
            "Give the model inside it, or write a file of weights."
        )


def save(module: Any, weights: Checkpoint, folder: Path) -> None:
    """With `weights`, which have the module's names. Saving changes a model's configs, so a stand-in is saved."""
    twin = copy.copy(module)
    twin.config = copy.deepcopy(module.config)
    if module.can_generate():
        twin.generation_config = copy.deepcopy(module.generation_config)
    with quiet(), blaming(f"transformers can't save this {type(module).__name__}"):
        twin.save_pretrained(folder, state_dict=to_state_dict(weights))


def changed_config(published: Config, module: Any, arguments: Config) -> Config:
    """The published settings keep their spelling, which older loaders know, unless the module has others."""
    with quiet():
        before = _settings(type(module.config).from_dict(without_kernels(published)))
    changes = {key: value for key, value in _settings(module.config).items() if before.get(key, ...) != value}
    changes |= {key: arguments[key] for key in ("use_cache",) if key in arguments}
    stale = ("num_labels", "_num_labels") if "id2label" in changes else ()
    return {key: value for key, value in published.items() if key not in stale} | changes


def spare_names(record: ModelRecord, copies: list[list[str]], weights: Checkpoint) -> list[str]:
    """Those of the copies that the model's class ties to another of their group."""
    with torch.device("meta"):
        module: Any = build.construct(record, ModelOptions())
    state = module.state_dict(keep_vars=True)
    own = {saved: name for name, saved in pair_names(weights, state).items()}
    return [
        name
        for group in copies
        for name in group
        if own.get(name) in module.all_tied_weights_keys
        and any(own.get(other) == module.all_tied_weights_keys[own[name]] for other in group)
    ]


def check_loads(folder: Path, module: Any, weights: Checkpoint) -> str:
    """`weights` have the module's names."""
    name, config = type(module).__name__, read_config(folder / model_files.CONFIG)
    wide = reduce(torch.promote_types, [getattr(torch, dtype) for dtype in float_types(weights)] or [torch.float32])
    try:
        with quiet(), without_hub_kernels(), blaming("from_pretrained refuses it"):
            settings = type(module.config).from_dict(without_kernels(config))
            loaded, found = type(module).from_pretrained(folder, config=settings, dtype=wide, output_loading_info=True)
    except BadInput as error:
        raise CheckFailed(f"the folder was discarded, as {error}") from error
    state, meant = loaded.state_dict(), _settings(module.config)
    wrong = sorted({*found["missing_keys"], *found["unexpected_keys"], *(state.keys() ^ weights.keys())})
    wrong = wrong or [key for key, tensor in weights.items() if not _equal(state[key], to_torch(tensor))]
    wrong += [key for key, value in _settings(loaded.config).items() if meant.get(key, value) != value]
    if wrong := [key for key in wrong if key != "architectures"]:
        raise CheckFailed(f"the folder was discarded: from_pretrained does not give the model's {listing(wrong)}")
    return f"loaded by {name}.from_pretrained: every tensor and setting is the model's"


def _equal(loaded: torch.Tensor, meant: torch.Tensor) -> bool:
    return loaded.shape == meant.shape and torch.allclose(loaded, meant.to(loaded.dtype), 0, 0, equal_nan=True)


def _settings(config: Any) -> Config:
    def lasting(table: Config) -> Config:
        return {
            key: lasting(value) if isinstance(value, dict) else value
            for key, value in table.items()
            if key not in _OF_A_LOAD
        }

    return lasting(json.loads(config.to_json_string(use_diff=False)))
