"""Carries weights, gradients and updates between a port's names and layout and the reference's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from zoo.validate.core.forms import Form, as_it_is

Tensors = dict[str, torch.Tensor]
State = dict[str, Tensors]  # an optimizer's, by parameter
_OWN = " (candidate's)"


@dataclass(frozen=True)
class WeightMap:
    """By the candidate's names. Each value of a reference's tensor that it names is in exactly one place."""

    renamed: Mapping[str, str] = field(default_factory=dict)
    rearranged: Mapping[str, Form] = field(default_factory=dict)  # transposed, joined or cut up

    @classmethod
    def of(cls, forms: Mapping[str, Form], unpaired: list[str]) -> "WeightMap":
        plain = {own: form.origin.name for own, form in forms.items() if _is_a_rename(form)}
        others = {own: form for own, form in forms.items() if own not in plain}
        return cls(plain | {own: own + _OWN for own in unpaired}, others)

    def origins(self, own: str) -> set[str]:
        """The reference's tensors that one of the candidate's holds, whole or in part."""
        if own in self.rearranged:
            return {part.origin.name for part in self.rearranged[own].parts}
        return set() if (name := self.renamed.get(own, own)).endswith(_OWN) else {name}

    def to_reference(self, tensors: Mapping[str, torch.Tensor]) -> Tensors:
        """A part that is not among them, as one without a gradient, counts as zeros."""
        found = {}
        for own, held in tensors.items():
            if own not in self.rearranged:
                found[self.renamed.get(own, own)] = held
                continue
            form = self.rearranged[own]
            for part, piece in zip(form.parts, form.pieces(held.detach().to_dense()), strict=True):
                if (name := part.origin.name) not in found:
                    found[name] = held.new_zeros(part.origin.values.shape)
                found[name].view(-1)[part.places.to(held.device)] = piece.flatten()
        return found

    def to_candidate(self, tensors: Mapping[str, torch.Tensor]) -> Tensors:
        found = {self._own_names.get(name, name): held for name, held in tensors.items() if name not in self._in_parts}
        for own, form in self.rearranged.items():
            if self.origins(own) <= tensors.keys():
                found[own] = form.filled(lambda one: tensors[one.name]).clone(memory_format=torch.contiguous_format)
        return found

    def state_to_reference(self, state: State) -> State:
        return self._each_kind(state, self.to_reference, lambda own: self.origins(own) or {own + _OWN})

    def state_to_candidate(self, state: State) -> State:
        return self._each_kind(state, self.to_candidate, self._holders)

    def _each_kind(self, state: State, move: Callable[[Tensors], Tensors], names: Callable[[str], set[str]]) -> State:
        """A count of steps belongs to each part."""
        moved: State = {}
        for key in dict.fromkeys(key for held in state.values() for key in held):
            given = {name: held[key] for name, held in state.items() if key in held}
            counts = {other: held for name, held in given.items() if not held.ndim for other in names(name)}
            for name, held in (counts | move({name: held for name, held in given.items() if held.ndim})).items():
                moved.setdefault(name, {})[key] = held
        return moved

    def _holders(self, name: str) -> set[str]:
        return self._in_parts.get(name) or {self._own_names.get(name, name)}

    @cached_property
    def _own_names(self) -> dict[str, str]:
        return {name: own for own, name in self.renamed.items()}

    @cached_property
    def _in_parts(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for own in self.rearranged:
            for name in self.origins(own):
                found.setdefault(name, set()).add(own)
        return found


def _is_a_rename(form: Form) -> bool:
    return len(form.parts) == 1 and form.parts[0].arrange is as_it_is and form.shape == form.origin.values.shape
