"""The steps after the encoder that a sentence-transformers model lists in modules.json. None of its code runs."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.nn import functional

from zoo.checkpoints.arrays import dequantized
from zoo.checkpoints.reading import open_path
from zoo.download import hub
from zoo.errors import BadInput, Unavailable, blaming
from zoo.models.records import HubFile, ModelRecord
from zoo.models.torch_state import to_torch

Step = Callable[[torch.Tensor], torch.Tensor]
_INDEX = "modules.json"
_ACTIVATIONS: dict[str, Step] = {
    "Identity": lambda values: values,
    "Tanh": torch.tanh,
    "ReLU": torch.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
    "Sigmoid": torch.sigmoid,
}


class UnknownStep(BadInput):
    pass


def _weighted(tokens: torch.Tensor, weights: torch.Tensor, power: float = 1.0) -> torch.Tensor:
    total = weights.sum(1, keepdim=True).clamp(min=1)
    return (tokens * weights[..., None]).sum(1) / (total if power == 1 else total.sqrt())


def _places(mask: torch.Tensor) -> torch.Tensor:
    return torch.ones_like(mask).cumsum(1)


def _at(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    return tokens.gather(1, scores.argmax(1)[:, None, None].expand(-1, 1, tokens.shape[2]))[:, 0]


# In the order in which several are joined, each with its switch in older configs.
_POOLINGS: dict[str, tuple[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]] = {
    "cls": ("cls_token", _at),
    "max": ("max_tokens", lambda tokens, mask: tokens.masked_fill(mask[..., None] == 0, -6e4).amax(1)),
    "mean": ("mean_tokens", _weighted),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda tokens, mask: _weighted(tokens, mask, 0.5)),
    "weightedmean": ("weightedmean_tokens", lambda tokens, mask: _weighted(tokens, mask * _places(mask))),
    "lasttoken": ("lasttoken", lambda tokens, mask: _at(tokens, mask * _places(mask))),
}


@dataclass(frozen=True)
class SentenceSteps:
    poolings: tuple[str, ...]
    after: tuple[Step, ...] = ()
    weights: tuple[torch.Tensor, ...] = ()  # those that they apply
    normalizes: bool = False  # at the end

    def __call__(self, tokens: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """In the type of the tokens."""
        weights = torch.ones_like(tokens[..., 0]) if mask is None else mask.to(tokens)
        values = torch.cat([_POOLINGS[name][1](tokens, weights) for name in self.poolings], 1)
        for step in self.after:
            values = step(values)
        return values

    @classmethod
    def of(cls, record: ModelRecord) -> "SentenceSteps | None":
        listed = [(kind, folder) for kind, folder in listed_steps(record) if kind not in ("Transformer", "Dropout")]
        if not listed:
            return None
        if unknown := [kind for at, (kind, _) in enumerate(listed) if kind not in (_AFTER if at else ["Pooling"])]:
            raise UnknownStep(f"zoo does not know the step {unknown[0]} in its {_INDEX}")
        with blaming(f"can't read the steps that the {_INDEX} of {record.name} lists"):
            poolings = poolings_of(_json(record, listed[0][1] / "config.json"))
            weighted = (folder for kind, folder in listed if kind in ("Dense", "LayerNorm"))
            weights = tuple(tensor for folder in weighted for tensor in weights_of(record, folder).values())
            after = tuple(_AFTER[kind](record, folder) for kind, folder in listed[1:])
            return cls(poolings, after, weights, listed[-1][0] == "Normalize")


def lists_steps(record: ModelRecord) -> bool:
    """Whether it is a model for sentence embeddings. Offline, a list that was never fetched counts as none."""
    try:
        return any(kind == "Pooling" for kind, _ in listed_steps(record))
    except Unavailable:
        return False


def step_folders(record: ModelRecord) -> list[str]:
    """Of the steps whose weights are applied here. Only a model folder shows those among its own."""
    listed = listed_steps(record) if Path(record.architecture).is_dir() else []
    return [str(folder) for kind, folder in listed if kind in _AFTER]


def listed_steps(record: ModelRecord) -> list[tuple[str, PurePosixPath]]:
    if record.library != "hf" or _file(record, PurePosixPath(_INDEX)) is None:
        return []
    with blaming(f"can't read the {_INDEX} of {record.name}"):
        entries = _json(record, PurePosixPath(_INDEX))
        named = {entry.get("name", at): entry for at, entry in enumerate(entries)}  # A namesake replaces a step.
        return [(_kind_of(entry["type"]), PurePosixPath(entry.get("path", ""))) for entry in named.values()]


def _kind_of(class_path: str) -> str:
    """A repo's own class keeps its whole name, since it may do anything."""
    return class_path.rpartition(".")[2] if class_path.startswith("sentence_transformers.") else class_path


def poolings_of(settings: dict[str, Any]) -> tuple[str, ...]:
    switched = [name for name, (switch, _) in _POOLINGS.items() if settings.get(f"pooling_mode_{switch}")]
    named = settings.get("pooling_mode") or switched or "mean"
    names = (named,) if isinstance(named, str) else tuple(named)
    if not names or set(names) - _POOLINGS.keys():
        raise UnknownStep(f"zoo does not know the pooling {named!r}")
    return names


def _dense(record: ModelRecord, folder: PurePosixPath) -> Step:
    settings, weights = _json(record, folder / "config.json"), weights_of(record, folder)
    named = settings.get("activation_function") or "torch.nn.Tanh"
    activation = _ACTIVATIONS.get(named.rpartition(".")[2]) if named.startswith("torch.nn.") else None
    if activation is None or settings.get("use_residual") or weights.keys() - {"linear.weight", "linear.bias"}:
        raise UnknownStep(f"zoo does not know the kind of dense step in {folder}")
    given = [weights["linear.weight"], *([weights["linear.bias"]] if settings.get("bias", True) else [])]
    return lambda values: activation(functional.linear(values, *(held.to(values) for held in given)))


def _layer_norm(record: ModelRecord, folder: PurePosixPath) -> Step:
    gain, shift = (weights_of(record, folder)[f"norm.{name}"] for name in ("weight", "bias"))
    return lambda values: functional.layer_norm(values, gain.shape, gain.to(values), shift.to(values))


_AFTER: dict[str, Callable[[ModelRecord, PurePosixPath], Step]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda record, folder: functional.normalize,
}


def weights_of(record: ModelRecord, folder: PurePosixPath) -> dict[str, torch.Tensor]:
    path = _file(record, folder / "model.safetensors") or _required(record, folder / "pytorch_model.bin")
    with open_path(path) as file:
        return {name: to_torch(dequantized(tensor)) for name, tensor in file.items()}


def _json(record: ModelRecord, name: PurePosixPath) -> Any:
    return json.loads(_required(record, name).read_bytes())


def _required(record: ModelRecord, name: PurePosixPath) -> Path:
    if (path := _file(record, name)) is None:
        raise UnknownStep(f"it lacks {name}, which its {_INDEX} needs")
    return path


def _file(record: ModelRecord, name: PurePosixPath) -> Path | None:
    if name.is_absolute() or ".." in name.parts:
        raise BadInput(f"the {_INDEX} of {record.name} points outside the model, to {name}")
    if (folder := Path(record.architecture)).is_dir() or not isinstance(record.weights, HubFile):
        return folder / name if (folder / name).is_file() else None
    try:
        return hub.fetch(replace(record.weights, filename=str(name), sha256=None))
    except hub.NoSuchFile:
        return None
