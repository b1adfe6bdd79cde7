from typing import Annotated

from typer import Option

from zoo.cli import parameters
from zoo.cli.output import say, say_json, say_lines, say_table, say_verdict
from zoo.options import ValidateOptions
from zoo.validate.core.report import Report, show
from zoo.validate.reports.text import in_brief, remarks_of, source_of, table_of, verdict_of

EXAMPLES = (
    "zoo validate resnet18 --device gpu",
    "zoo validate resnet18 --candidate int8.onnx",
    "zoo validate net.py:make --checkpoint weights.pt --out parity",
    "zoo validate smollm2_135m --server http://127.0.0.1:8080",
)
_ALWAYS = ("model", "candidate", "run", "attention", "batch")


@parameters.with_flags(ValidateOptions)
def command(
    model: parameters.Model,
    *,
    keywords: parameters.Keywords,
    out: Annotated[
        str | None, Option(metavar="DIR", help="Write results.json, junit.xml and report.html here.")
    ] = None,
    verbose: Annotated[bool, Option("--verbose", help="Show every check, figure and note.")] = False,
    as_json: parameters.Json = False,
) -> int:
    """Check inference and a training step against the same model in float64."""
    from zoo.pipeline.jobs import Job, run_and_report

    report = run_and_report(Job(model, keywords), out)
    if as_json:
        say_json(report.to_dict())
    else:
        render(report, verbose)
    return 0 if report.passed else 1


def render(report: Report, verbose: bool) -> None:
    if report.mapping and verbose:
        say_table(("file's layer", "model's layer"), report.mapping.items())
        say()
    found = report.environment
    hardware = f" ({found['gpu']}, driver {found['driver']}, cuDNN {found['cudnn']})" if "gpu" in found else ""
    facts = {
        "model": f"{report.model}, weights: {report.weights}",
        "task": report.task,
        "candidate": report.candidate,
        "run": found and f"{report.device}{hardware}, {report.precision}, {report.executor}, torch {found['torch']}",
        "attention": report.attention,
        "batch": report.batch,
        "optimizer": report.optimizer,
        "limits": report.tolerances_detail and f"{report.tolerances}: {report.tolerances_detail}",
    }
    say_lines(f"{name + ':':11}{text}" for name, text in facts.items() if text and (verbose or name in _ALWAYS))
    say()
    shown_rows, remarks = (report, remarks_of(report)) if verbose else in_brief(report)
    if shown_rows.checks:
        say_table(*table_of(shown_rows))
        say()
    for check in report.checks:
        if len(check.failures) > 1 and check.name == "exact" and verbose:
            say(f"{check.stage}: {len(check.failures)} of {check.compared} tensors differ from the eager run's:")
            say_lines(f"  {name}" for name in check.failures)
    if report.steps and verbose:
        every = max(len(report.steps) // 10, 1)
        shown = [step for step in report.steps if step.step in (1, len(report.steps)) or step.step % every == 0]
        losses = ((step.step, f"{step.loss:.6g}", f"{step.reference_loss:.6g}", show(step.drift)) for step in shown)
        say_table(("step", "loss", "float64 on its own", "drift"), losses)
        say()
    for remark in remarks:
        say(remark)
    for path in report.written:
        say(f"wrote {path}")
    verdict, details = verdict_of(report)
    for line in (*source_of(report), *details):
        say(line)
    say_verdict(verdict)
