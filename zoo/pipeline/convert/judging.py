"""Has a new file validated, as `zoo validate` would, before it gets its name."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from zoo.errors import BadInput, CheckFailed, warn
from zoo.flags import given, spelled
from zoo.models.batch import Batch
from zoo.options import ConvertOptions
from zoo.pipeline.convert.result import Conversion, Quality
from zoo.pipeline.convert.sensitivity import most_sensitive
from zoo.pipeline.validate.cases import unused_floors
from zoo.progress import progress
from zoo.tasks.base import Samples, Task
from zoo.validate.backends import table
from zoo.validate.backends.module.opening import of_model
from zoo.validate.core.report import Report, show
from zoo.validate.core.subject import Request, Subject
from zoo.validate.engine.run import validate
from zoo.validate.measure.case import Case, Plan
from zoo.validate.policy import limits
from zoo.validate.policy.judge import Policy


class Judge:
    def __init__(self, task: Task, asked: ConvertOptions, result: Conversion) -> None:
        self.task, self.asked, self.result = task, asked, result
        self.reference = of_model(task.model, Request())

    def open(self, path: Path) -> Subject:
        return table.open_candidate(path, Request(self.asked.device), self.reference)

    @progress("validating the result")
    def approve(
        self, path: Path, batches: Sequence[Batch], rounding: str | None = None, samples: Samples | None = None
    ) -> Report:
        """Raises CheckFailed unless it passes. Batches after the first are for the outputs alone."""
        try:
            with closing(self.open(path)) as candidate:
                plan = Plan(("inference",), rounding=rounding)
                case = Case(self.task, self.reference.standard, candidate, batches[0], plan, self.asked.seed, samples)
                first, *_ = reports = [self._passing(case if one is case.batch else case.on(one)) for one in batches]
        except BadInput as error:
            raise CheckFailed(f"the result does not run, so it was discarded: {error}") from error
        for option in given(self.asked, *unused_floors(first)):
            unused = f"{option} does not apply: this model's outputs are not measured that way"
            if option != "--min-agreement":
                raise BadInput(f"{unused}. Leave it out.")
            warn(unused)
        self.result.checks += _in_words(reports, batches)
        self.result.unchecked = list(map(asdict, first.unchecked))
        if rounding and samples:
            self.result.quality = Quality.of(first.checks, first.quality, samples.description)
        return first

    def _passing(self, case: Case) -> Report:
        heading = Report(self.task.model.record.name, device=str(case.candidate.runtime.device))
        heading.executor = case.candidate.runtime.executor
        report = validate(case, Policy(floors=self.asked.floors), heading).report
        if report.passed:
            return report
        failed, summary = report.failed_checks, report.summary.partition(": ")[2]
        if not (case.samples and all(row.name in limits.FLOORS and row.compared for row in failed)):
            where = f"on a batch of shape {case.batch.shape}"
            raise CheckFailed(f"the result differs from the model {where}, so it was discarded: {summary}")
        quality = Quality.of(report.checks, report.quality, case.samples.description)
        worst = most_sensitive(case, self.asked) if case.rounding == "int8" else ""
        flags = " and ".join(spelled(self.asked, limits.FLOORS[row.name].option) for row in failed)
        raise CheckFailed(
            f"the result has {quality}, so it was discarded.{worst}\n"
            f"Spare layers with --keep-float, or move the limit with {flags}."
        )


def _in_words(reports: Sequence[Report], batches: Sequence[Batch]) -> list[str]:
    """Each check at its worst."""
    rows = [row for report in reports for row in report.checks if row.compared and row.name not in limits.FLOORS]
    worst = {row.name: row for row in sorted(rows, key=lambda row: row.error or 0.0)}
    shapes = " and ".join(str(list(next(iter(batch.tensors.values())).shape)) for batch in batches)
    shown = (
        worst[name]
        for name in dict.fromkeys(row.name for row in rows)
        if name.endswith(("outputs", *limits.GENERATION))
    )
    return [
        f"validated in {reports[0].executor} on {reports[0].device} at {shapes}: {len(worst)} checks passed",
        *(f"{row.name}: off by {show(row.error)} (limit {show(row.limit)})" for row in shown),
    ]
