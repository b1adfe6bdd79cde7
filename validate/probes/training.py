"""What one step with dropout off does not show: a second step, another layout, and the dropout itself."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from zoo.validate.core import metrics
from zoo.validate.core.findings import Finding, Gap
from zoo.validate.core.runtime import RunFailed, Setup
from zoo.validate.measure import deviations
from zoo.validate.measure.trial import Trial
from zoo.validate.probes import batches
from zoo.validate.probes.running import compared

DROPOUT = "dropout"


def second_step(trial: Trial) -> Iterator[Finding]:
    if trial.stage == "training":
        earlier = batches.other_values(trial, trial.setup.batch)
        yield from _as_before(
            trial, "second step", "after a step on other values", replace(trial.setup, earlier=earlier)
        )


def strided_step(trial: Trial) -> Iterator[Finding]:
    if (
        trial.stage == "training"
        and trial.runtime.sees_layouts
        and trial.setup.batch.is_dense
        and (batch := batches.strided(trial.setup.batch))
    ):
        yield from _as_before(trial, "strided step", "inputs in another layout", replace(trial.setup, batch=batch))


def frozen_step(trial: Trial) -> Iterator[Finding]:
    """Batch norm over a few values can make a step so sensitive that it would hide a fault between layers."""
    if trial.stage == "training" and trial.runtime.can_repeat and not trial.setup.freeze_norm and trial.run.buffers:
        errors = trial.errors["gradients"]
        if metrics.worst(errors) > trial.bounds("gradients").most / 10 and not trial.is_coarse:
            setup = replace(trial.setup, freeze_norm=True, optimizer=None)
            yield from compared(trial, "frozen step", [("with --freeze-norm", setup)], "gradients")


def _as_before(trial: Trial, name: str, label: str, setup: Setup) -> Iterator[Finding]:
    """Gradients that are those of the first step, which has been judged, need no reference."""
    if not trial.runtime.can_repeat:
        return
    setup = replace(setup, optimizer=None)
    with suppress(RunFailed):
        errors = deviations.gradients(trial.runtime.run(setup).gradients, trial.run.gradients, trial.weights, {})
        if (error := metrics.worst(errors)) <= trial.bounds(name).least:
            yield trial.measured(name, {label: error})
            return
    yield from compared(trial, name, [(label, setup)], "gradients")


def dropout(trial: Trial) -> Iterator[Finding]:
    """Each dropout scales its values by a factor that follows from its rate, so both sides need no shared mask."""
    runtime, case = trial.runtime, trial.case
    if trial.stage != "training" or not case.reference.original.shows_dropout:
        return
    setup = replace(trial.setup, objective=None, optimizer=None, marks_dropout=True)
    is_other_code = runtime.shows_dropout and (case.candidate.is_port or case.plan.is_saved)
    for _, variation in [("", setup)] * is_other_code if runtime.can_repeat else runtime.saved_probes(DROPOUT, setup):
        yield from _with_dropout(trial, variation)


def _with_dropout(trial: Trial, setup: Setup) -> Iterator[Finding]:
    try:
        ours = trial.case.reference.original.run(replace(setup, weights=trial.weights)).draws
    except RunFailed as failure:
        yield Gap.of_check("training", DROPOUT, f"with dropout on, the model {failure.how}")
        return
    try:
        theirs = trial.runtime.run(setup).draws
    except RunFailed as failure:
        yield trial.measured(DROPOUT, {"with dropout on": metrics.broken(f"the candidate {failure.how}")})
        return
    rates = [Counter(rate for _, rate in side if rate is not None) for side in (ours, theirs)]
    raw = [[kind for kind, rate in side if rate is None] for side in (ours, theirs)]
    trials = {"rates": replace(trial, setup=setup, is_watched=False)}
    if any(rates[one] - rates[1 - one] and len(raw[1 - one]) > len(raw[one]) for one in (0, 1)):
        yield Gap.of_check("training", DROPOUT, "one side draws its own masks, where the other calls dropout")
    elif rates[0] != rates[1] or bool(raw[0]) != bool(raw[1]):
        why = f"the candidate has {_shown(rates[1], raw[1])}, and the model has {_shown(rates[0], raw[0])}"
        yield trial.measured(DROPOUT, {"rates": metrics.broken(why)}, trials=trials)
    elif ours and [kind for kind, _ in ours] == [kind for kind, _ in theirs]:
        yield from compared(trial, DROPOUT, [("with dropout on", setup)])
    elif ours or trial.case.plan.is_saved or not trial.runtime.can_repeat:  # A later run is to see that there was none.
        yield trial.measured(DROPOUT, {"rates": 0.0}, trials=trials)


def _shown(rates: Counter[float], raw: list[str]) -> str:
    parts = [f"{count} of rate {rate:g}" for rate, count in sorted(rates.items())]
    return ", ".join(parts + [f"{len(raw)} other random draws"] * bool(raw)) or "no dropout"
