"""How much did a lossy candidate lose? Its own run against the original's."""

from collections.abc import Iterator

from zoo.tasks.datasets import pieces_of
from zoo.validate.core.findings import Fault, Finding
from zoo.validate.core.runtime import RunFailed
from zoo.validate.measure import quality
from zoo.validate.measure.case import Case


def check(case: Case) -> Iterator[Finding]:
    candidate, reference = case.candidate, case.reference
    if case.rounding is None or "inference" not in case.plan.stages:
        return
    # A port in its own types may be one whose batch does not come first.
    pieces = case.samples.pieces if case.samples else [case.batch] if candidate.is_port else pieces_of(case.batch)
    theirs = quality.outputs_of(candidate.runtime, candidate.weights)
    ours = quality.outputs_of(reference.original, reference.weights)
    try:
        yield quality.measure(case.selection, theirs, ours, pieces, case.rounding)
    except quality.Misfit as misfit:
        yield Fault("inference", "signal to noise", str(misfit))
    except RunFailed as failure:
        ours(pieces[0])  # If this fails too, the samples are at fault.
        yield Fault("inference", "signal to noise", f"the candidate {failure.how}")
