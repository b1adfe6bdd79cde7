"""The part of a report that says what was judged, and where."""

from zoo.models.build import Model
from zoo.validate import devices
from zoo.validate.case import Case
from zoo.validate.reports.report import Report


def heading_of(reference: Model, case: Case, environment: dict[str, object] | None = None) -> Report:
    """`environment` is that of another machine, whose run is judged here."""
    runtime, options, batch = case.candidate.runtime, case.options, case.batch
    report = Report(reference.record.name, reference.weights, case.candidate.label, str(runtime.device))
    report.precision, report.executor, report.algorithms = runtime.precision, runtime.executor, options.algorithms
    report.batch = f"{batch.shape.replace(';', ' and ')} ({batch.kind})"
    report.mapping, report.tolerances_detail = reference.mapping, case.record.detail
    if "training" in options.checks and not (case.why_not("training") or runtime.why_no_update):
        report.optimizer = str(case.setup("training").optimizer)
    report.notes += filter(None, [case.record.note])
    report.task = case.task.name
    if case.samples and "inference" in options.checks:
        report.notes.append(f"quality is measured on {case.samples.description}")
    if environment is not None:
        report.environment = environment
        return report
    with devices.arithmetic(runtime.device, runtime.precision, options.algorithms) as flags:
        report.environment = devices.environment(runtime.device) | (flags if runtime.device.type == "cuda" else {})
    return report
