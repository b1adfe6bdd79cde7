"""A port that renames, joins, cuts up or transposes tensors: how they are paired, and the map that follows."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from zoo.validate.core.forms import Form, Part
from zoo.validate.core.metrics import module_of
from zoo.validate.core.origins import Origin
from zoo.validate.core.reference import Reference
from zoo.validate.core.runtime import Tensors
from zoo.validate.core.stored import Weight
from zoo.validate.core.subject import Subject
from zoo.validate.core.weight_map import WeightMap
from zoo.validate.weights import rows
from zoo.validate.weights.assignment import Match, Matcher, Step
from zoo.validate.weights.counterparts import Counterparts
from zoo.validate.weights.effects import Effects
from zoo.validate.weights.equals import steps_of, told_apart


def is_refactored(candidate: Subject, origins: Mapping[str, Origin]) -> bool:
    shapes = {weight.counterpart: weight.values.shape for weight in candidate.stored or ()}
    saved = (origin for origin in origins.values() if not origin.is_computed)
    return candidate.has_own_names and any(shapes.get(origin.name) != origin.values.shape for origin in saved)


class RefactorMatcher(Matcher):
    """A name may come from the order of the layers alone, so all that fits by its values is paired first."""

    def __init__(self, theirs: Sequence[Weight], stored: dict[str, Origin], effects: Effects) -> None:
        super().__init__(theirs, stored, effects.survey)
        self.effects, self.rows = effects, rows.Rows(stored.values())
        self.steps = cache(partial(steps_of, effects.case))
        self.matrices: dict[str, list[str]] = defaultdict(list)  # by the candidate's modules
        for weight in (weight for weight in theirs if weight.is_matrix):
            self.matrices[module_of(weight.name)].append(weight.name)

    def match_all(self) -> tuple[list[Match], list[Weight]]:
        matches, unpaired = super().match_all()
        return told_apart(matches, self.stored, self.steps), unpaired

    def _steps(self, matrices: list[Weight], vectors: list[Weight]) -> list[Step]:
        stored_only, every = Counterparts(self.stored, list), self.counterparts

        def if_fair(find: Callable[[Weight], Match | None]) -> Callable[[Weight], Match | None]:
            def among_the_stored(weight: Weight) -> Match | None:
                self.counterparts = stored_only  # Zeros are also what folding a fresh norm gives.
                match, self.counterparts = find(weight), every
                return match if match and match.fair else None

            return among_the_stored

        def by_a_free_name(weight: Weight) -> Match | None:
            return None if weight.counterpart in self.covered else self._by_name(weight)

        by_value: list[Step] = [(matrices, self._by_value), (matrices, self._by_rows)]
        of_vectors: list[Step] = [(vectors, self._by_its_matrix), (vectors, self._by_value)]
        of_constants: list[Step] = [(matrices, self._by_its_matrix), (matrices, self._by_its_gradient)]
        steps = [(self.theirs, self._by_name), *by_value, *of_constants, *of_vectors, (vectors, self._by_rows)]
        fair = [(weights, if_fair(find)) for weights, find in steps]
        last: list[Step] = [(matrices, self._by_shape), *of_vectors, (self.theirs, self._by_name)]
        return [*fair, (self.theirs, by_a_free_name), *reversed(by_value), *last]

    def _by_rows(self, weight: Weight) -> Match | None:
        """Rows in another order are right only if the code takes them so, and only the batch can show that."""
        forms = self.rows.forms_of(weight)
        return self._best(weight, [form for form in forms if rows.keeps_order(form) or self._is_reached(form)])

    def _by_its_gradient(self, weight: Weight) -> Match | None:
        """A matrix that starts as zeros has no rows to go by, and its gradient has."""
        if weight.values.any() or (gradient := self.steps()[0].results.get(weight.name)) is None:
            return None
        forms = self._rows_of_gradients.forms_of(replace(weight, values=gradient))
        parts = [tuple(replace(part, origin=self.stored[part.origin.name]) for part in form.parts) for form in forms]
        return self._best(weight, [replace(form, parts=own) for form, own in zip(forms, parts, strict=True)])

    @cached_property
    def _rows_of_gradients(self) -> rows.Rows:
        gradients = self.steps()[1].results
        zeros = (one for name, one in self.stored.items() if name in gradients and not one.values.any())
        return rows.Rows(replace(one, values=gradients[one.name]) for one in zeros)

    def _by_its_matrix(self, weight: Weight) -> Match | None:
        siblings = (self.matches[name] for name in self.matrices[module_of(weight.name)] if name in self.matches)
        forms = [form for one in siblings for form in rows.following(weight, one.form, self._biases.get)]
        return self._best(weight, forms) if "weight" not in weight.name.rpartition(".")[2] else None

    def _is_reached(self, form: Form) -> bool:
        assert form.order is not None
        if any(part.origin.name not in self._reached for part in form.parts):
            return False
        seen = form.filled(lambda origin: self._reached[origin.name])
        return bool((seen.mT if form.side_by_side else seen).reshape(len(form.order), -1).any(1).all())

    @cached_property
    def _reached(self) -> Tensors:
        return self.effects.reached([name for name, origin in self.stored.items() if origin.values.ndim > 1])

    @cached_property
    def _biases(self) -> dict[Origin, Origin]:
        return {self.stored[one.matrix]: one for one in self.stored.values() if one.matrix in self.stored}


def mapped(
    candidate: Subject, matches: Sequence[Match], origins: Mapping[str, Origin], reference: Reference
) -> Subject:
    """Only tensors that hold each of the reference's values once can carry its gradients."""
    if not candidate.has_own_names:
        return candidate
    forms = {
        match.weight.name: match.form
        for match in matches
        if match.weight.name in candidate.weights
        if all(origins.get(part.origin.name) is part.origin for part in match.form.parts)
    }
    shares: dict[str, float] = defaultdict(float)
    for part in (part for form in forms.values() for part in form.parts):
        shares[part.origin.name] += part.share
    forms = {own: form for own, form in forms.items() if all(abs(shares[p.origin.name] - 1) < 1e-9 for p in form.parts)}
    taken = {part.origin.name for form in forms.values() for part in form.parts}
    named = {weight.name: weight.counterpart for weight in candidate.stored or ()}
    for own, name in (reference.counterparts(candidate.weights) | named).items():
        is_resized = own in forms and forms[own].shape != candidate.weights[own].shape
        if own in candidate.weights and name and (is_resized or (own not in forms and name not in taken)):
            forms[own] = Form((Part(Origin(name, candidate.weights[own], ())),), candidate.weights[own].shape)
            taken.add(name)
    weight_map = WeightMap.of(forms, [own for own in candidate.weights if own not in forms])
    candidate.runtime.adopt(weight_map)
    return replace(candidate, weights=weight_map.to_reference(candidate.weights), has_own_names=False)
