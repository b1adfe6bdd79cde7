"""Finds which of a candidate's modules and tensors are which of the reference's."""

from dataclasses import dataclass, field

import torch
from torch import nn

from zoo.models.matching import pair_names
from zoo.validate.backends.module.state import tensors_of
from zoo.validate.core.metrics import module_of


@dataclass
class Pairing:
    modules: dict[str, str] = field(default_factory=dict)  # the reference's name to the candidate's
    tensors: dict[str, str] = field(default_factory=dict)  # the candidate's name to the reference's
    same_layers: bool = True  # False once weights have moved between layers, as when batch norm is folded in


def pair(reference: nn.Module, candidate: nn.Module) -> Pairing:
    ours, theirs = tensors_of(reference), tensors_of(candidate)
    modules = {"": ""} | pair_names(dict(candidate.named_modules()), dict(reference.named_modules()))
    by_name = pair_names(theirs, ours)
    found = dict(by_name) if len(by_name) == len(ours) else {}

    def inside(name: str, other: str) -> bool:
        scope = modules.get(module_of(name))
        return scope is not None and (not scope or other.startswith(scope + "."))

    def equal(name: str, other: str) -> bool:
        return torch.equal(ours[name].detach().cpu().double(), theirs[other].detach().cpu().double())

    def same_role(name: str, other: str) -> bool:
        return name.rpartition(".")[2] == other.rpartition(".")[2]

    for fits in (
        lambda name, other: by_name.get(name) == other and equal(name, other),
        lambda name, other: inside(name, other) and same_role(name, other) and equal(name, other),
        lambda name, other: inside(name, other) and equal(name, other),
        lambda name, other: same_role(name, other) and equal(name, other),
        lambda name, other: by_name.get(name) == other,
        lambda name, other: inside(name, other) and same_role(name, other),
        equal,
        inside,
    ):
        free = [other for other in theirs if other not in set(found.values())] if len(found) < len(ours) else []
        for name in (name for name in ours if name not in found):
            alike = (other for other in free if theirs[other].shape == ours[name].shape and fits(name, other))
            if (other := next(alike, None)) is not None:
                found[name] = other
                free.remove(other)
    names = {other: name for name, other in found.items()}
    names |= {other: f"{other} (candidate's)" for other in theirs if other not in names}
    same_layers = all(name in found and inside(name, found[name]) for name, _ in reference.named_parameters())
    return Pairing(modules, names, same_layers)
