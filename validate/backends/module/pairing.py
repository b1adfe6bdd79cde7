"""Finds which of a candidate's modules and tensors are which of the reference's."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import nn

from zoo.checkpoints.digest import fingerprint
from zoo.models.matching import pair_names
from zoo.models.torch_state import from_torch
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
    keys = cache(lambda key, tensor: key(tensor))

    def inside(name: str, other: str) -> bool:
        scope = modules.get(module_of(name))
        return scope is not None and (not scope or other.startswith(scope + "."))

    def same_role(name: str, other: str) -> bool:
        return name.rpartition(".")[2] == other.rpartition(".")[2]

    def same_name(name: str, other: str) -> bool:
        return by_name.get(name) == other

    for key, rules in (
        (_values, (same_name,)),
        (_values, (inside, same_role)),
        (_values, (inside,)),
        (_values, (same_role,)),
        (_shape, (same_name,)),
        (_shape, (inside, same_role)),
        (_values, ()),
        (_shape, (inside,)),
    ):
        free, taken = defaultdict(list), set(found.values())
        for other in theirs if len(found) < len(ours) else ():
            free[keys(key, theirs[other]) if other not in taken else None].append(other)
        for name in (name for name in ours if name not in found):
            alike = free[keys(key, ours[name])]
            if (match := next((one for one in alike if all(rule(name, one) for rule in rules)), None)) is not None:
                found[name] = match
                alike.remove(match)
    names = {other: name for name, other in found.items()}
    names |= {other: f"{other} (candidate's)" for other in theirs if other not in names}
    same_layers = all(name in found and inside(name, found[name]) for name, _ in reference.named_parameters())
    return Pairing(modules, names, same_layers)


def _shape(tensor: torch.Tensor) -> Hashable:
    return tensor.shape


def _values(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, fingerprint(from_torch(tensor.detach().cpu().double() + 0.0))  # Adding makes -0 into 0.
