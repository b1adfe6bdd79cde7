import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from zoo.cli import parameters
from zoo.cli.main import SWEEP_FOLDER
from zoo.cli.output import say, say_json, say_table, say_to_stderr, say_verdict
from zoo.options import ValidateOptions
from zoo.options.validate import ABOUT_A_SERVER
from zoo.validate.core.report import show

_SETTINGS = ("model", "device", "precision", "executor")
EXAMPLES = ("zoo sweep resnet18 'mnist*' --out nightly",)


@parameters.with_flags(ValidateOptions, without=("save_run", "run", "repro", "base", *ABOUT_A_SERVER))
def command(
    models: Annotated[
        list[str] | None,
        Argument(
            metavar="MODEL...", help="Models, or patterns such as 'vgg*'.", autocompletion=parameters.models_and_files
        ),
    ] = None,
    *,
    everything: Annotated[bool, Option("--all", help="Every model of `zoo list`.")] = False,
    out: Annotated[
        str, Option(metavar="DIR", help="Results and reports go here. Default: ./zoo-sweep.", show_default=False)
    ] = SWEEP_FOLDER,
    jobs: Annotated[int, Option(metavar="N", help="How many run at once, one to a GPU.")] = 1,
    timeout: Annotated[float | None, Option(metavar="S", help="Fail a job after this many seconds.")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run the jobs on this Dask cluster.")] = None,
    baseline: Annotated[str | None, Option(metavar="DIR", help="Show what got worse since that sweep.")] = None,
    fresh: Annotated[bool, Option("--fresh", help="Reuse no saved result.")] = False,
    keywords: parameters.Keywords,
    as_json: parameters.Json = False,
) -> int:
    """Validate many models, each in its own process. --device, --executor and --precision take lists with commas."""
    from zoo.pipeline.sweep.plan import plan
    from zoo.pipeline.sweep.run import sweep
    from zoo.progress import progress

    planned, folder = plan(models or (), everything, keywords), Path(out).expanduser()
    with progress("sweeping", len(planned)) as advance:

        def announce(result: dict[str, Any], done: int) -> None:
            if sys.stderr.isatty():
                say_to_stderr(
                    f"[{done}/{len(planned)}] {' '.join(result[name] for name in _SETTINGS)}: {_outcome(result)}"
                )
            advance(1)

        earlier = Path(baseline).expanduser() if baseline else None
        summary = sweep(
            planned,
            folder,
            at_once=jobs,
            timeout=timeout,
            scheduler=scheduler,
            baseline=earlier,
            fresh=fresh,
            announce=announce,
        )
    if as_json:
        say_json(summary)
    else:
        _render(summary, folder, [job.local_command for job in planned])
    return 0 if summary["passed"] else 1


def _render(summary: dict[str, Any], folder: Path, commands: list[str]) -> None:
    results = summary["results"]
    rows = (
        (*(result[name] for name in _SETTINGS), result["weights"], _outcome(result), _nearest(result))
        for result in results
    )
    say_table((*_SETTINGS, "weights", "result", "nearest to its limit"), rows)
    say()
    failed = [(result, command) for result, command in zip(results, commands, strict=True) if not result["passed"]]
    for result, command in failed:
        say(f"{result['model']}: {result['summary']}")
        say(f"  repeat with: {command}")
    if summary["worse"] is not None:
        say("worse than the baseline:" if summary["worse"] else "nothing is worse than the baseline")
        for change in summary["worse"]:
            say(f"  {' '.join(change[name] for name in _SETTINGS)}: {change['what']}")
    for path in dict.fromkeys(path for result in results for path in result["written"]):
        say(f"wrote {path}")
    say(f"wrote report.html, results.json and junit.xml in {folder}")
    say_verdict(
        f"FAILED: {len(failed)} of {len(results)} jobs" if failed else f"passed: {len(results)} of {len(results)} jobs"
    )


def _outcome(result: dict[str, Any]) -> str:
    return ("passed" if result["passed"] else "FAILED") + (" (reused)" if result["reused"] else "")


def _nearest(result: dict[str, Any]) -> str:
    measured = [
        check for check in result["checks"] if check["error"] is not None and check["limit"] and not check["unit"]
    ]
    if not measured:
        return ""
    check = max(measured, key=lambda check: check["error"] / check["limit"])
    return f"{check['stage']} {check['name']}: {show(check['error'])} of {show(check['limit'])}"
