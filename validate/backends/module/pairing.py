"""Which of a port's modules are which of the reference's. That follows from their names and from the map of weights."""

from collections import defaultdict
from dataclasses import dataclass, field

from torch import nn

from zoo.models.matching import pair_names
from zoo.validate.backends.module.state import tensors_of
from zoo.validate.core.metrics import module_of
from zoo.validate.core.weight_map import WeightMap


@dataclass(frozen=True)
class Pairing:
    modules: dict[str, str] = field(default_factory=dict)  # the reference's name to the candidate's
    tensors: WeightMap = field(default_factory=WeightMap)
    sides: tuple[nn.Module, nn.Module] | None = None  # the reference and the candidate, until the weights are mapped

    @property
    def in_the_reference(self) -> dict[str, str]:
        """The reverse of `modules`."""
        return {own: name for name, own in self.modules.items()}

    @classmethod
    def by_name(cls, reference: nn.Module, candidate: nn.Module) -> "Pairing":
        names = pair_names(dict(candidate.named_modules()), dict(reference.named_modules()))
        return cls({"": ""} | names, sides=(reference, candidate))

    def following(self, tensors: WeightMap) -> "Pairing":
        assert self.sides
        return Pairing(_paired(*self.sides, self.modules, tensors), tensors)


def _paired(reference: nn.Module, candidate: nn.Module, by_name: dict[str, str], tensors: WeightMap) -> dict[str, str]:
    """Two modules are a pair only if they hold the same weights. Without the same name, they must be of one class."""
    ours, theirs = dict(reference.named_modules()), dict(candidate.named_modules())
    needed, held = parameters_by_module(reference), held_by_module(candidate, tensors)
    whole = {name for name in ours if not list(ours[name].children())}
    reordered = set(map(module_of, tensors.rearranged))  # Such a layer may take its input in another layout too.
    fitting = {
        name: own
        for name, own in by_name.items()
        if not name or (needed[name] == held[own] and not (name in whole and own in reordered))
    }
    if all(name in fitting for name in ours if needed[name]):
        return fitting
    # Layers have moved, so an equal name alone says little.
    found = {name: own for name, own in fitting.items() if needed[name] or repr(ours[name]) == repr(theirs[own])}
    free = defaultdict(list)
    for own in theirs.keys() - found.values() - reordered:
        free[type(theirs[own]), held[own]].append(own)
    for name in (name for name in whole if needed[name] and name not in found):
        if len(alike := free[type(ours[name]), needed[name]]) == 1:
            found[name] = alike.pop()
    return {"": ""} | {name: found[name] for name in ours if name in found}


def parameters_by_module(module: nn.Module) -> dict[str, frozenset[str]]:
    names = {id(tensor): name for name, tensor in tensors_of(module).items()}
    return {name: frozenset(names[id(one)] for one in part.parameters()) for name, part in module.named_modules()}


def held_by_module(candidate: nn.Module, tensors: WeightMap) -> dict[str, frozenset[str]]:
    """The reference's tensors that the parameters of each of the candidate's modules stand for."""
    return {
        name: frozenset().union(*map(tensors.origins, own)) for name, own in parameters_by_module(candidate).items()
    }
