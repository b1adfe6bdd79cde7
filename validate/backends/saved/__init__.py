"""What another machine computed, from `--save-run`."""

from collections.abc import Iterator

import torch

from zoo.validate.backends.saved.file import SavedRun, SavedRuntime
from zoo.validate.core.findings import Finding, Gap, Note
from zoo.validate.core.objective import Objective
from zoo.validate.core.report import NOT_APPLICABLE
from zoo.validate.core.stored import stored_in
from zoo.validate.core.subject import Meaning, Request, Source, Subject
from zoo.validate.policy.allowances import ROUNDING

RUNS_IN_FLOAT64 = False


class _LossOfVersion1(Objective):
    """Its gradients are those of a loss that counted padding and masks."""

    def unpadded(self, outputs: dict[str, torch.Tensor], kept: torch.Tensor | None) -> dict[str, torch.Tensor]:
        return outputs

    def unmasked(self, output: torch.Tensor) -> torch.Tensor:
        return output


def recognises(source: Source) -> bool:
    return isinstance(source.given, SavedRun)


def open_subject(source: Source, request: Request, reference: Subject | None) -> Subject:
    assert reference
    saved: SavedRun = source.given
    made, own = saved.settings, reference.standard.weights
    weights, is_first = own | saved.own_weights, saved.version == 1
    return Subject(
        SavedRuntime(saved),
        weights,
        # Version 1 holds the candidate's differing weights, and no verdict on them.
        stored_in(weights, {name: name for name in own}) if is_first and made.candidate else None,
        f"a saved run of {made.candidate or made.model}",
        is_port=made.candidate is not None,
        meaning=None if is_first else Meaning(saved.decoded, made.slack / ROUNDING.times),
        objective=_LossOfVersion1 if is_first else Objective,
    ).with_findings(*_carried(saved))


def _carried(saved: SavedRun) -> Iterator[Finding]:
    yield Note("each layer was judged where the run was made; the end-to-end checks were computed here")
    yield from saved.checks
    yield from (Gap.whole(gap.what, gap.why, gap.kind != NOT_APPLICABLE) for gap in saved.unchecked)
