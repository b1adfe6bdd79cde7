"""Follows many training steps. Honest runs drift apart, so each step is judged from the candidate's own state."""

import math
from dataclasses import replace

from zoo.progress import progress
from zoo.validate.core import metrics
from zoo.validate.core.findings import Measurement
from zoo.validate.core.optimizers import step_in_float64
from zoo.validate.core.reference import Following
from zoo.validate.core.report import GAPS, StepResult
from zoo.validate.core.runtime import Setup, Tensors
from zoo.validate.engine.verdict import Verdict, judge
from zoo.validate.measure.trial import Trial
from zoo.validate.policy.judge import Judged, Policy


def follow(trial: Trial, policy: Policy) -> Verdict:
    """Each check at its worst step. It stops at the first step that fails."""
    start, free, steps = trial.setup.weights, trial.reference_setup, trial.case.plan.steps
    worst: dict[object, Judged] = {}
    results: list[StepResult] = []
    with progress("training", steps) as advance:
        for step in range(1, steps + 1):
            verdict = judge(trial, policy)
            if (run := verdict.run) is not None and run.loss:
                free, free_loss = _step_freely(trial, free)
                state = trial.setup.weights | run.buffers | run.updated
                setup = replace(trial.setup, weights=state, optimizer_state=run.optimizer_state, steps_done=step)
                trial = replace(trial, setup=setup, weights={n: state.get(n, w) for n, w in trial.weights.items()})
                results.append(StepResult(step, float(run.loss["loss"]), free_loss, _drift(run.updated, free, start)))
                verdict.judged.insert(0, policy.judge(_growth(results)))
            for row in verdict.rows:
                row.step = None if row.status in GAPS else step
            for one in verdict.judged:
                key = one.rows[0].name if one.rows else one.finding
                worst[key] = max(worst.get(key, one), one, key=_severity)
            if verdict.failed or not results:
                break
            advance(1)
    return replace(verdict, judged=list(worst.values()), steps=results)


def _step_freely(trial: Trial, setup: Setup) -> tuple[Setup, float]:
    run = trial.case.reference.replay(setup, Following(replicas=trial.runtime.replicas))
    weights, state = setup.weights | run.buffers, {}
    for name, gradient in run.gradients.items():
        if name in weights and setup.optimizer:
            earlier = setup.optimizer_state.get(name)
            weights[name], state[name] = step_in_float64(
                setup.optimizer, weights[name], gradient, earlier, setup.steps_done
            )
    moved = replace(setup, weights=weights, optimizer_state=state, steps_done=setup.steps_done + 1)
    return moved, float(run.loss.get("loss", math.nan))


def _drift(updated: Tensors, free: Setup, start: Tensors) -> float:
    def distance(others: Tensors) -> float:
        differences = (free.weights[name] - others[name] for name in updated if name in free.weights)
        return math.hypot(*(metrics.rms(part) * math.sqrt(part.numel()) for part in differences))

    moved = distance(start)
    return distance(updated) / moved if moved else 0.0


def _growth(results: list[StepResult]) -> Measurement:
    first, last = results[0].loss, results[-1].loss
    growth = max(last, 0.0) / max(abs(first), 1.0)
    if not math.isfinite(last):
        growth = metrics.broken(f"it is {'NaN' if math.isnan(last) else 'infinite'}")
    hint = f"the loss exploded from {first:.3g} to {last:.3g}"
    return Measurement("training", "stable loss", {"loss": growth}, hint=hint)


def _severity(judged: Judged) -> float:
    shares = (math.inf if row.fails or row.allowed else (row.error or 0.0) / (row.limit or 1.0) for row in judged.rows)
    return max(shares, default=0.0)
