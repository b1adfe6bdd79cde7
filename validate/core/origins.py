"""What a candidate's tensor may stand for: one of the reference's, or a value that its code computes from them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True, eq=False)
class Origin:
    name: str  # of the reference's tensor that it mostly is
    values: torch.Tensor
    covers: tuple[str, ...]  # all of the reference's tensors that go into it
    solve: Callable[[torch.Tensor], torch.Tensor] | None = None  # what `name` would be, for other values
    is_computed: bool = False
    norm: str | None = None  # the variance of the batch norm that is folded in
    matrix: str | None = None  # of a bias


@dataclass
class Survey:
    """What one run of the reference shows about its tensors."""

    computed: list[Origin] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    groups: dict[str, int] = field(default_factory=dict)  # by matrix
    input_sizes: dict[str, float] = field(default_factory=dict)  # by matrix: the root mean square of what it is given


def stored_origins(weights: Mapping[str, torch.Tensor], saved: Collection[str]) -> dict[str, Origin]:
    def origin(name: str) -> Origin:
        matrix = name.removesuffix("bias") + "weight" if name.endswith("bias") else None
        return Origin(name, weights[name], (name,), torch.detach, name not in saved, matrix=matrix)

    return {name: origin(name) for name in weights}
