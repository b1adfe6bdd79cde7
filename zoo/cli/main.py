"""The entry point: finds the command, and turns every failure into a short message and an exit status."""

import gc
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer

import zoo
from zoo import progress
from zoo.cli import helping, interrupts, output
from zoo.errors import InternalError, Unavailable, ZooError, ZooWarning, brief, from_os_error, of_the_machine

# Each is a module of this package, with EXAMPLES and a function `command` that returns the exit status.
COMMANDS = ("list", "pull", "inspect", "convert", "diff", "validate", "bench", "soak", "sweep", "completion")
SWEEP_FOLDER = "zoo-sweep"
INTERNAL_ERROR = InternalError.exit_status
INTERRUPTED = interrupts.STATUS
READER_GONE = 141
_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # At Python's 700, a tenth of an import or a trace goes to the collector.


def main(arguments: Sequence[str]) -> int:
    output.keep_secrets_of(arguments)
    with warnings.catch_warnings():
        if not os.environ.get("ZOO_DEBUG"):
            warnings.simplefilter("ignore")
            logging.getLogger("torch.utils._pytree").disabled = True  # It warns of torchao, which transformers imports.
        warnings.simplefilter("default", ZooWarning)
        warnings.showwarning = _show_warning
        try:
            return _dispatch(list(arguments) or ["--help"])
        except (KeyboardInterrupt, typer.Abort):
            message, status = "interrupted", INTERRUPTED
        except BrokenPipeError:
            raise
        except Exception as error:
            if os.environ.get("ZOO_DEBUG"):
                traceback.print_exc()
            message, status = ("interrupted", INTERRUPTED) if interrupts.pressed else _explain(error)
        output.say_to_stderr(f"error: {message}")
        if "--json" in arguments:
            with suppress(Unavailable):  # The status and stderr still tell.
                output.say_json({"passed": False, "error": message, "exit_status": status})
        return status


def run() -> None:
    progress.enabled = True
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    output.prepare_streams()
    try:
        with interrupts.handled():
            status = main(sys.argv[1:])
    except BrokenPipeError:
        status = READER_GONE  # such as `head`
    output.drop_unwritten()
    gc.freeze()  # At exit, Python would take most of a second to walk torch's objects.
    sys.exit(status)


def _dispatch(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        output.say(f"zoo {zoo.__version__}")
        return 0
    if "_ZOO_COMPLETE" in os.environ:
        from zoo.cli import completion

        return completion.answer(_group(COMMANDS))
    _withdraw_earlier_reports(arguments)
    # Only the command asked for is imported: start-up is most of a small conversion's time.
    group = _group([arguments[0]] if arguments[0] in COMMANDS else COMMANDS)
    try:
        with group.make_context("zoo", arguments, help_option_names=["-h", "--help"]) as context:
            return group.invoke(context) or 0
    except typer.Exit as done:
        return done.exit_code


def _group(names: Sequence[str]) -> Any:
    advice = "Start with `zoo validate resnet18`. `zoo COMMAND --help` has examples."
    app = typer.Typer(add_completion=False, rich_markup_mode=None, help=zoo.__doc__, epilog=advice)
    app.callback()(lambda: None)
    for name in names:
        module = import_module(f"zoo.cli.{name}")
        command = output.stdout_for_results_only()(progress.showing(f"zoo {name}")(module.command))
        summary = module.command.__doc__.partition(". ")[0].rstrip(".") + "."
        app.command(name, cls=helping.Command, epilog="\n".join(module.EXAMPLES), short_help=summary)(command)
    return typer.main.get_command(app)


def _withdraw_earlier_reports(arguments: list[str]) -> None:
    """Before the options are parsed, so that not even a wrong one leaves an earlier pass in --out."""
    if arguments[0] not in ("validate", "sweep") or {"-h", "--help"} & set(arguments):
        return
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    given = {flag: Path(value).expanduser() for flag, value in pairwise(words) if flag in ("--out", "--baseline")}
    out = given.get("--out", Path(SWEEP_FOLDER) if arguments[0] == "sweep" else None)
    if out and out.is_dir():
        from zoo.validate.reports import files

        files.withdraw(out, given.get("--baseline"))


def _explain(error: Exception) -> tuple[str, int]:
    if not hasattr(error, "format_message"):
        error = of_the_machine(error) or (from_os_error(error) if isinstance(error, OSError) else error)
    if isinstance(error, ZooError):
        return str(error), error.exit_status
    if hasattr(error, "format_message"):  # The parser's usage errors, whose classes typer keeps private.
        context = getattr(error, "ctx", None)
        return f"{error.format_message()} See `{context.command_path if context else 'zoo'} --help`.", 2
    return f"{brief(error)}\nThis is a fault in zoo. Set ZOO_DEBUG=1 for the traceback.", INTERNAL_ERROR


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    output.say_to_stderr(f"warning: {message}")
