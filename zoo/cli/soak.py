from typing import Annotated

from typer import Option

from zoo.cli import parameters
from zoo.cli.output import say, say_json, say_table, say_verdict
from zoo.options import ABOUT_THE_VERDICT, ValidateOptions
from zoo.plain import human_size

EXAMPLES = ("zoo soak mnist_cnn --random-weights --data digits/ --min-accuracy 0.9",)


@parameters.with_flags(
    ValidateOptions, without=(*ABOUT_THE_VERDICT, "candidate", "checks", "executor"), steps=200, optimizer="adam"
)
def command(
    model: parameters.Model,
    *,
    keywords: parameters.Keywords,
    max_memory: Annotated[
        str | None, Option(metavar="4GB", help="A limit on peak memory: the process's, or on a GPU torch's there.")
    ] = None,
    min_accuracy: Annotated[float | None, Option(metavar="SHARE", help="A floor for the held-out accuracy.")] = None,
    as_json: parameters.Json = False,
) -> int:
    """Train for many steps, and check that the model learns and does not leak."""
    asked = ValidateOptions(**keywords)
    from zoo.pipeline.names import check_names

    check_names(model, keywords)
    from zoo.pipeline.soak import soak

    report = soak(model, asked, max_memory, min_accuracy)
    if as_json:
        say_json(report.to_dict())
        return 0 if report.passed else 1
    say(f"{report.model} on {report.device}: {report.steps} steps of {report.optimizer} on {report.data}\n")
    rows = ((check["name"], "passed" if check["passed"] else "FAILED", check["detail"]) for check in report.checks)
    say_table(("check", "result", "found"), rows)
    say(f"\npeak memory: {human_size(report.peak_memory_bytes)}")
    if report.held_out_accuracy is not None:
        say(f"held-out accuracy: {report.held_out_accuracy:.1%}")
    failed = [check["name"] for check in report.checks if not check["passed"]]
    say_verdict(f"FAILED: {', '.join(failed)}" if failed else f"passed: {len(report.checks)} checks")
    return 0 if report.passed else 1
