"""The part of a report that says what was judged, and where."""

from zoo.checkpoints.checkpoint import listing
from zoo.models.build import Model
from zoo.validate.core.report import Report
from zoo.validate.devices import accelerators, flags
from zoo.validate.measure.case import Case
from zoo.validate.policy.records import Record


def heading_of(
    model: Model, case: Case, record: Record, algorithms: str, environment: dict[str, object] | None = None
) -> Report:
    """`environment` is that of another machine, whose run is judged here."""
    runtime, batch = case.candidate.runtime, case.batch
    report = Report(model.record.name, model.weights, case.candidate.label, runtime.device_name)
    report.precision, report.executor, report.algorithms = runtime.precision, runtime.executor, algorithms
    shapes = listing([f"{name} {list(held.shape)}" for name, held in batch.tensors.items()], 4)
    report.batch, report.task = f"{shapes} ({batch.kind})".lstrip(), case.task.name
    report.mapping, report.tolerances_detail, report.optimizer = model.mapping, record.detail, str(case.optimizer)
    report.attention = runtime.attention
    report.notes += filter(None, [record.warning])
    if case.samples and "inference" in case.plan.stages:
        report.notes.append(f"quality is measured on {case.samples.description}")
    if environment is None:
        with flags.arithmetic(runtime.device, runtime.precision, algorithms) as read_back:
            environment = accelerators.environment(runtime.device)
            environment |= read_back if accelerators.is_gpu(runtime.device) else {}
    elif changes := _other_versions(environment):
        report.notes.append(f"the run was made with {', '.join(changes)}")
    report.environment = environment
    return report


def _other_versions(made_with: dict[str, object]) -> list[str]:
    here = accelerators.versions()
    return [f"{name} {made_with[name]} (here {own})" for name, own in here.items() if made_with.get(name, own) != own]
