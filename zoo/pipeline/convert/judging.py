"""Has a new file validated, as `zoo validate` would, before it gets its name."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from zoo.errors import BadInput, CheckFailed, minding_the_machine, warn
from zoo.flags import given, spelled
from zoo.models import paging
from zoo.models.batch import Batch
from zoo.models.build import Model
from zoo.models.matching import Mismatch
from zoo.options import BatchOptions, ConvertOptions
from zoo.options.convert import INT8_MODES
from zoo.pipeline.convert.result import Conversion, Quality
from zoo.pipeline.convert.sensitivity import most_sensitive
from zoo.pipeline.validate import memory
from zoo.pipeline.validate.bases import base_of
from zoo.pipeline.validate.cases import task_for, unused_floors
from zoo.progress import progress
from zoo.tasks.base import Samples
from zoo.validate.backends import table
from zoo.validate.backends.module.opening import of_model
from zoo.validate.core.report import Report, show
from zoo.validate.core.subject import Request, Subject
from zoo.validate.engine.run import validate
from zoo.validate.measure.case import Case, Plan
from zoo.validate.policy import limits
from zoo.validate.policy.judge import Policy


class Judge:
    """Raises CheckFailed, or notes in `result` what it saw and what it did not."""

    report: Report  # the latest

    def __init__(
        self,
        model: Model | Subject,
        asked: ConvertOptions,
        result: Conversion,
        base: str | None,
        batch: BatchOptions | None = None,
    ) -> None:
        self.asked, self.result = asked, result
        self.reference = model if isinstance(model, Subject) else of_model(model, Request())
        self.task = task_for(self.reference, batch or asked)
        self.base = base_of(base, self.reference, has_to_show=False) if base else None

    def approve(
        self, path: Path, batches: Sequence[Batch], rounding: str | None = None, samples: Samples | None = None
    ) -> None:
        with self.opened(path) as candidate:
            self.passing(candidate, batches, rounding, samples)

    @contextmanager
    def opened(self, path: Path, opener: Callable[[Path, Subject], Subject] | None = None) -> Iterator[Subject]:
        size = memory.weights_in(self.reference)
        paging.return_free_memory()
        with minding_the_machine(), progress("validating the result"), paging.for_a_model_of(size):
            with _discarding():
                request = Request(self.asked.device, allowed=("llama.cpp",))
                subject = (
                    opener(path, self.reference) if opener else table.open_candidate(path, request, self.reference)
                )
            with closing(subject):
                yield subject

    def passing(
        self,
        candidate: Subject,
        batches: Sequence[Batch],
        rounding: str | None = None,
        samples: Samples | None = None,
        stages: tuple[str, ...] = ("inference",),
    ) -> None:
        """Batches after the first are for the outputs alone."""
        plan = Plan(stages, rounding=rounding)
        case = Case(self.task, self.reference.standard, candidate, batches[0], plan, self.asked.seed, samples)
        case = replace(case, base=self.base if rounding and self.base and self.base.weights else None)
        with _discarding():
            self.report, *_ = reports = [self._judged(case if one is case.batch else case.on(one)) for one in batches]
        for option in given(self.asked, *unused_floors(self.report)):
            unused = f"{option} does not apply: this model's outputs are not measured that way"
            if option != "--min-agreement":
                raise BadInput(f"{unused}. Leave it out.")
            warn(unused)
        self.result.checks += _in_words(reports, batches)
        self.result.unchecked = list(map(asdict, self.report.unchecked))
        if rounding and samples:
            self.result.quality = Quality.of(self.report.checks, self.report.quality, samples.description)

    def _judged(self, case: Case) -> Report:
        runtime = case.candidate.runtime
        heading = Report(self.task.model.record.name, device=str(runtime.device), executor=runtime.executor)
        report = validate(case, Policy(floors=self.asked.floors), heading).report
        if not (failed := report.failed_checks):
            return report
        floors = [row for row in failed if row.name in limits.FLOORS and row.compared and case.samples]
        faults = replace(report, checks=[row for row in failed if row not in floors])
        fault = faults.summary.partition(": ")[2]
        # Wrong weights or settings explain a loss, and no limit would let them pass.
        if not (floors and case.samples) or failed[0].stage == "weights":
            where = f" on a batch of shape {case.batch.shape}" * (failed[0].stage != "weights")
            raise CheckFailed(f"the result differs from the model{where}, so it was discarded: {fault}")
        quality = Quality.of(report.checks, report.quality, case.samples.description)
        worst = most_sensitive(case, self.asked) if self.asked.quantize in INT8_MODES else ""
        flags = " and ".join(dict.fromkeys(spelled(self.asked, limits.FLOORS[row.name].option) for row in floors))
        advice = f"It also fails in {fault}" if faults.checks else f"{flags} would move the limit."
        raise CheckFailed(
            f"the result has {quality}, so it was discarded.{worst}\nSpare layers with --keep-float. {advice}"
        )


@contextmanager
def _discarding() -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        how = "is not the model" if isinstance(error, Mismatch) else "does not run"
        raise CheckFailed(f"the result {how}, so it was discarded: {error}") from error


def _in_words(reports: Sequence[Report], batches: Sequence[Batch]) -> list[str]:
    """Each check at its worst."""
    rows = [row for report in reports for row in report.checks if row.compared and not row.unit]
    worst = {row.name: row for row in (*rows, *sorted(rows, key=lambda row: row.error or 0.0))}
    ran = [row for row in worst.values() if row.name.endswith(("outputs", *limits.GENERATION))]
    same = [row.name for row in worst.values() if row.stage == "weights"]
    shapes = " and ".join(str(list(held.shape)) for batch in batches if ran for held in [*batch.tensors.values()][:1])
    return [
        *[f"compared with the model's: {', '.join(same)}"] * bool(same),
        *[f"validated in {reports[0].executor} on {reports[0].device} at {shapes}: {len(worst)} checks passed"]
        * bool(ran),
        *(f"{row.name}: off by {show(row.error)} (limit {show(row.limit)})" for row in ran),
    ]
