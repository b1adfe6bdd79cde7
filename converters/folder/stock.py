"""What only transformers can say about a folder: the names and settings that it saves."""

import copy
import json
from pathlib import Path
from typing import Any

import torch

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.huggingface.configs import Config
from zoo.checkpoints.huggingface.model_config import DTYPE_KEYS
from zoo.errors import BadInput, blaming
from zoo.models.matching import pair_names
from zoo.models.records import ModelRecord
from zoo.models.torch_state import to_state_dict
from zoo.models.transformers_models import outline, quiet, transformers, without_kernels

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
    module: Any = outline(record, {})
    state = module.state_dict(keep_vars=True)
    own = {saved: name for name, saved in pair_names(weights, state).items()}
    return [
        name
        for group in copies
        for name in group
        if own.get(name) in module.all_tied_weights_keys
        and any(own.get(other) == module.all_tied_weights_keys[own[name]] for other in group)
    ]


def _settings(config: Any) -> Config:
    def lasting(table: Config) -> Config:
        return {
            key: lasting(value) if isinstance(value, dict) else value
            for key, value in table.items()
            if key not in _OF_A_LOAD
        }

    return lasting(json.loads(config.to_json_string(use_diff=False)))
