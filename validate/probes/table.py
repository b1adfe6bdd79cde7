"""Every probe, by the name that `--probe` takes. It runs a trial's candidate in another way, and yields findings."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from zoo.validate.core.findings import Finding
from zoo.validate.measure.trial import Trial
from zoo.validate.probes import batches, generation, training
from zoo.validate.probes.running import on_other_batches

_OF_INFERENCE = {
    "second call": batches.second_call,
    "batch sizes": batches.batch_sizes,
    "other sizes": batches.other_sizes,
    "varied inputs": batches.varied_inputs,
    "large inputs": batches.large_inputs,
    "strided inputs": batches.strided_inputs,
}
_OF_OTHER_SHAPES = ("batch sizes", "other sizes")
PROBES: dict[str, Callable[[Trial], Iterable[Finding]]] = {
    "generation": generation.probe,
    **{name: partial(on_other_batches, name, derive) for name, derive in _OF_INFERENCE.items()},
    "second step": training.second_step,
    "strided step": training.strided_step,
    "frozen step": training.frozen_step,
    training.DROPOUT: training.dropout,
}


def probed(trial: Trial, has_failed: bool) -> Iterator[Finding]:
    """The model's own code on a CPU gets only `generation`, unless a later run is to be judged against this one."""
    case, runtime = trial.case, trial.runtime
    is_other_code = case.candidate.is_port or not runtime.is_baseline or case.plan.is_saved or bool(case.plan.probes)
    is_finest = trial.is_float_copy or not case.candidate.float_copy
    goes_on = is_other_code and is_finest and runtime.takes_probes and not (trial.setup.steps_done or has_failed)
    for name, probe in PROBES.items():
        is_asked = case.plan.probes is None or name in case.plan.probes
        is_possible = goes_on and (runtime.takes_other_shapes or name not in _OF_OTHER_SHAPES)
        if is_asked and (is_possible or name == "generation"):
            yield from probe(trial)
