"""A batch for a graph, from what its inputs declare. What they leave open is asked for, never guessed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput
from zoo.models.onnx.model import Input
from zoo.options.shared import check_values

PAST, PRESENT, BRANCH = "past_key_values.", "present.", "use_cache_branch"
_OF_TOKENS = ("attention_mask", "token_type_ids", "position_ids", "cache_position", "encoder_attention_mask", BRANCH)
_FEW_VALUES = 8  # A float input with fewer and no batch is a setting, such as a speed.


class LeftOpen(BadInput):
    """The graph does not say enough about an input."""


@dataclass
class Filling:
    model: str
    inputs: Mapping[str, Input]
    sizes: dict[str, int] = field(default_factory=dict)  # of named axes

    @property
    def first(self) -> Input | None:
        """The one that --input-shape is about."""
        own = [
            one for one in self.inputs.values() if not follows_from_tokens(one.name) or "input_ids" not in self.inputs
        ]
        return next((one for one in own if one.shape is None or not _is_fixed(one.shape[1:])), next(iter(own), None))

    def sample_shape(self, asked: tuple[int, ...] | None) -> tuple[int, ...]:
        if (one := self.first) is None:
            return ()
        if asked and one.shape is not None:
            fits = len(asked) == len(one.shape) - 1
            if not fits or any(
                isinstance(own, int) and own != size for own, size in zip(one.shape[1:], asked, strict=True)
            ):
                raise BadInput(
                    f"{one.name} of {self.model} is {_shown(one)}, so a sample can't have the shape {list(asked)}."
                )
        if asked or (one.shape is not None and _is_fixed(one.shape[1:])):
            return asked or tuple(int(size or 0) for size in (one.shape or ())[1:])
        example = ",".join(str(size) if isinstance(size, int) else "N" for size in (one.shape or (0, None))[1:])
        raise LeftOpen(
            f"{self.model} leaves a size open: {one.name} is {_shown(one)}. "
            f"Give one sample's shape with --input-shape {example}, or a batch with --inputs FILE."
        )

    def filled(self, known: Mapping[str, Any], size: int, seed: int | None) -> dict[str, torch.Tensor]:
        """Every input, in the graph's order. Without a seed, only those that follow from tokens are made."""
        found = {name: torch.as_tensor(known[name]) for name in self.inputs if name in known}
        if "input_ids" in found:
            found |= {
                name: self._of_tokens(one, found)
                for name, one in self.inputs.items()
                if follows_from_tokens(name) and name not in found and name != "encoder_attention_mask"
            }
        for name, held in found.items():
            self._bind(self.inputs[name], tuple(held.shape))
        missing = [name for name in self.inputs if name not in found and name != "encoder_attention_mask"]
        if missing and seed is None:
            raise BadInput(f"--inputs lacks {listing(missing)}. {self.model} takes {self.described}.")
        chance = torch.Generator().manual_seed(seed or 0)
        found |= {name: self.noise(self.inputs[name], self._shape(self.inputs[name], size), chance) for name in missing}
        if "encoder_attention_mask" in self.inputs and "encoder_attention_mask" not in found:
            found["encoder_attention_mask"] = torch.ones(
                self._shape(self.inputs["encoder_attention_mask"], size)
            ).long()
        return {name: found[name] for name in self.inputs}

    def noise(self, one: Input, shape: tuple[int, ...], chance: torch.Generator) -> torch.Tensor:
        check_values(1, shape)
        self._bind(one, shape)
        is_a_setting = (
            one.shape is not None and len(one.shape) < 2 and _is_fixed(one.shape) and np.prod(shape) < _FEW_VALUES
        )
        if one.dtype.kind not in "iub" and not (is_a_setting and len(self.inputs) > 1):
            return torch.randn(shape, generator=chance)
        if one.rows or (one.dtype.kind in "iub" and one.dtype.itemsize == 1):
            low, high = (
                (0, one.rows)
                if one.rows
                else (0, 2)
                if one.dtype == bool
                else (np.iinfo(one.dtype).min, np.iinfo(one.dtype).max + 1)
            )
            return torch.from_numpy(torch.randint(low, high, shape, generator=chance).numpy().astype(one.dtype))
        raise LeftOpen(
            f"{self.model} does not say which values {one.name} may have. Give a batch with --inputs FILE, "
            f"such as an .npz with {self.described}."
        )

    @property
    def described(self) -> str:
        return listing([f"{one.name} {_shown(one)}" for one in self.inputs.values()])

    def _shape(self, one: Input, batch: int) -> tuple[int, ...]:
        declared = [size if isinstance(size, int) else self.sizes.get(size or "") for size in one.shape or ()]
        sizes = [batch if at == 0 and size is None else size for at, size in enumerate(declared)]
        if one.shape is None or None in sizes:
            raise LeftOpen(
                f"{self.model} leaves a size open: {one.name} is {_shown(one)}. Give a batch with --inputs FILE, "
                f"such as an .npz with {self.described}."
            )
        return tuple(size or 0 for size in sizes)

    def _bind(self, one: Input, shape: tuple[int, ...]) -> None:
        self.sizes |= {name: size for name, size in zip(one.shape or (), shape, strict=False) if isinstance(name, str)}

    def _of_tokens(self, one: Input, known: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """What transformers' models assume for an input that is left out. The cache starts empty."""
        tokens = known["input_ids"]
        earlier = next(
            (held.shape[2] for name, held in known.items() if name.startswith(PAST) and "encoder" not in name), 0
        )
        if one.name.startswith(PAST):
            if one.shape is None or len(one.shape) != 4 or not _is_fixed(one.shape[1::2]):
                raise BadInput(f"{self.model} does not say how many heads {one.name} has, and of what size")
            length = one.shape[2] if isinstance(one.shape[2], int) else 0
            return torch.zeros(len(tokens), int(one.shape[1] or 0), length, int(one.shape[3] or 0))
        positions = torch.arange(earlier, earlier + tokens.shape[-1])
        return {
            "attention_mask": torch.ones(*tokens.shape[:-1], earlier + tokens.shape[-1], dtype=torch.long),
            "token_type_ids": torch.zeros_like(tokens),
            "position_ids": positions.expand(tokens.shape).clone(),
            "cache_position": positions,
            BRANCH: torch.tensor([bool(earlier)]),
        }[one.name]


def follows_from_tokens(name: str) -> bool:
    return name in _OF_TOKENS or name.startswith(PAST)


def _is_fixed(sizes: tuple[Any, ...]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _shown(one: Input) -> str:
    sizes = (
        "of any shape"
        if one.shape is None
        else f"[{', '.join('?' if size is None else str(size) for size in one.shape)}]"
    )
    return f"{one.dtype.name} {sizes}"
