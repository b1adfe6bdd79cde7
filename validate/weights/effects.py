"""What the outputs say about weights: how far other values move them, and which of them this batch reaches."""

import math
from collections.abc import Collection
from functools import cache, cached_property

from zoo.models.paging import in_float32
from zoo.validate.core.runtime import RunFailed, Runtime, Setup, Tensors
from zoo.validate.measure import quality
from zoo.validate.measure.case import Case
from zoo.validate.policy.allowances import MUCH_FURTHER_DB

_CLOSEST_DB = 120  # float32 itself


class Effects:
    def __init__(self, case: Case) -> None:
        self.case, self.reference = case, case.reference
        weights = {name: in_float32(held) for name, held in self.reference.weights.items()} | self.reference.packed
        self.setup = Setup(case.batch, weights, seed=case.seed)
        self.survey = cache(lambda: self.reference.survey(self.setup))

    def of(self, changed: Tensors) -> float:
        """The signal-to-noise ratio of the original with these weights, against itself."""
        return self._of_run(self.reference.original, self.reference.weights | changed)

    def matter(self, changed: Tensors) -> bool:
        """Whether these weights alone would move the original much further than the candidate is from it."""
        return self.of(changed) < self.of_the_candidate - MUCH_FURTHER_DB

    def of_rounding(self, decoded: Tensors) -> float:
        """A relative error. A quantizer fits its corrections to the rounding of weights and of activations alike."""
        ratio, case, candidate = self.of(decoded), self.case, self.case.candidate
        if candidate.float_copy and candidate.runtime.arithmetic == "int8":
            own, in_float = (case.paired(one, candidate.weights) for one in (candidate.runtime, candidate.float_copy))
            if in_float.found.keys() == in_float.exact.keys():
                ratio = min(ratio, quality.snr_db(case.task, own.found, in_float.found, case.batch))
        return float(10 ** (-max(ratio, 0) / 20))

    def reached(self, names: Collection[str]) -> Tensors:
        """For those that a judged output depends on: whether this batch reaches each element."""
        candidate, outputs = self.case.candidate, list(self.case.original_outputs)
        if not names:
            return {}
        try:
            judged = self.case.paired(candidate.float_copy or candidate.runtime, candidate.weights).exact
        except RunFailed:
            judged = self.case.original_outputs  # Its trial reports that.
        return self.reference.influence(self.setup, names, [name for name in outputs if name in judged] or outputs[:1])

    @cached_property
    def of_the_candidate(self) -> float:
        return self.of_the_candidate_with(self.case.candidate.weights)

    def of_the_candidate_with(self, weights: Tensors) -> float:
        candidate = self.case.candidate
        try:
            return min(self._of_run(candidate.float_copy or candidate.runtime, weights), _CLOSEST_DB)
        except RunFailed:
            return -math.inf

    def _of_run(self, runtime: Runtime, weights: Tensors) -> float:
        paired = self.case.paired(runtime, weights)
        return quality.snr_db(self.case.task, paired.found, paired.exact, self.case.batch)
