"""The status of figures that have a standard error: a fine-tune's share, and a server's KL."""

from collections.abc import Iterator
from dataclasses import replace

from zoo.checkpoints.checkpoint import listing
from zoo.tasks.figures import KL, Figure, shown
from zoo.validate.core.findings import Divergence, FineTune
from zoo.validate.core.report import FAILED, INCONCLUSIVE, NOT_OBSERVED, PASSED, Check
from zoo.validate.policy import limits

FINE_TUNE, LONG, REPEATED, AT_ONCE = CHECKS = "fine-tune", "long prompt", "repeated prefix", "concurrent requests"
LEAST_SHARE, MOST_SHARE = 0.9, 1.5  # An adapter that was merged twice has 2.
BLURRED_SHARE = 0.5  # Rounding blurs predictions towards halfway, also where the weights hold all of the change.
ERRORS, LAYER_ERRORS = 4, 5  # standard errors beyond which it is no chance
KL_TIMES, GROUP_TIMES, LEAST_KL = 3, 5, 1e-8


def of_a_fine_tune(found: FineTune) -> Iterator[tuple[Check, Figure]]:
    """Where one of the two shares is too noisy to say, the other decides."""
    sides = {stage: one for stage, one in (("weights", found.weights), ("inference", found.predictions)) if one}
    shown_in = [stage for stage, one in sides.items() if one.value >= LEAST_SHARE and _range(one)[0] > 0]
    is_shown = bool(shown_in)
    for stage, figure in sides.items():
        row = Check(
            stage, FINE_TUNE, PASSED, figure.name.rpartition(" ")[2], figure.value, LEAST_SHARE, "floor", "share", 1
        )
        low, high = _range(figure)
        if stage == "inference" and "weights" in shown_in and high >= BLURRED_SHARE:
            high = max(high, LEAST_SHARE)
        layers = found.layers if stage == "weights" else {}
        row.failures = [name for name, one in layers.items() if _is_off(*_range(one, LAYER_ERRORS))]
        if row.failures or _is_off(low, high) or (not is_shown and figure.value < LEAST_SHARE and high < 1):
            row.status, row.reason = FAILED, "it has the change more than once" if low > MOST_SHARE else None
        elif not is_shown:
            row.status = INCONCLUSIVE if found.has_to_show else NOT_OBSERVED
            error = shown(figure.standard_error or 0, "share")
            row.reason = f"rounding hides so small a change: the share's standard error is {error}"
        elif figure.value < LEAST_SHARE:
            row.allowances = ["blurred share"]
        if row.failures:
            told = listing([f"{name} ({shown(layers[name].value, 'share')})" for name in row.failures], 4)
            row.reason = f"{len(row.failures)} of the {len(layers)} layers that it changes are off: {told}"
        if row.failures and not _is_off(low, high):
            row.tensor, row.error = row.failures[0], layers[row.failures[0]].value
        yield row, figure


def of_a_server(found: Divergence, max_kl: float | None) -> tuple[Check, Figure]:
    """A group of a few texts is noisier than the short chats, and has to be worse than they are."""
    figure, most = found.figure, limits.FLOORS[KL].of("int8")
    derived = min(max(KL_TIMES * found.honest, LEAST_KL), most) if max_kl is None else max_kl
    if found.usual is not None:
        derived = max(GROUP_TIMES * found.usual, derived * (GROUP_TIMES / KL_TIMES if max_kl is None else 1))
    figure = replace(figure, limit=derived)
    source = "derived" if max_kl is None else "ceiling"
    row = Check(
        "inference",
        figure.name,
        PASSED,
        f"the mean of {found.tokens} tokens",
        figure.value,
        derived,
        source,
        "nats",
        found.tokens,
    )
    if not figure.passed:
        row.status, row.reason = FAILED, found.hint or None
    return row, figure


def _range(figure: Figure, errors: float = ERRORS) -> tuple[float, float]:
    return figure.value - errors * (figure.standard_error or 0), figure.value + errors * (figure.standard_error or 0)


def _is_off(low: float, high: float) -> bool:
    return not (high >= LEAST_SHARE and low <= MOST_SHARE)
