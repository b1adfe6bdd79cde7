"""One validation as plain data, so that it can be sent to another process, saved, and repeated."""

import os
import shlex
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from importlib import import_module
from pathlib import Path
from typing import Any

from zoo.checkpoints import collector
from zoo.errors import ZooError
from zoo.flags import default_of, spelled
from zoo.options import ValidateOptions
from zoo.pipeline.names import check_names
from zoo.plain import finite
from zoo.redaction import Redactor, public_arguments, public_url
from zoo.validate.core.report import Report

Result = dict[str, Any]  # a report's dictionary, with the job's command and duration; or an error in its place
_DEFAULTS = {item.name: default_of(item) for item in fields(ValidateOptions)}
# A quarter of a validation's time goes to page faults, unless torch asks for large pages. It reads this at its start.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": os.environ.get("THP_MEM_ALLOC_ENABLE", "1")}


@dataclass(frozen=True)
class Job:
    model: str
    options: Mapping[str, Any]  # the keywords of validate_model

    @property
    def settings(self) -> dict[str, Any]:
        return {name: self.options.get(name, _DEFAULTS[name]) for name in ("device", "precision", "executor")}

    @property
    def words(self) -> list[str]:
        """The command line that runs it, with its secrets."""
        words = ["zoo", "validate", self.model]
        for name, value in self.options.items():
            flag = spelled(ValidateOptions, name)
            if name == "model_args":
                words += [word for key, given in value.items() for word in (flag, f"{key}={given!r}")]
            elif name in ("output", "allow", "probe"):
                words += [word for given in value for word in (flag, given)]
            elif value is not None and value is not False and value != _DEFAULTS.get(name):
                text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
                words += [flag] if value is True else [flag, text]
        return words

    @property
    def redactor(self) -> Redactor:
        return Redactor(self.words, self.options.get("model_args"))

    @property
    def local_command(self) -> str:
        """For this machine's terminal, with the paths that work here."""
        hidden = {"model_args": public_arguments(self.options.get("model_args") or {})}
        return shlex.join(map(public_url, Job(self.model, {**self.options, **hidden}).words))

    @property
    def command(self) -> str:
        """As it is published."""
        redactor, names = self.redactor, self.options.get("output", ())
        return shlex.join(word if word in names else redactor(word) for word in shlex.split(self.local_command))

    def check_options(self) -> None:
        ValidateOptions(**self.options)

    def validate(self) -> Report:
        self.check_options()
        check_names(self.model, self.options)
        if "torch" not in sys.modules:  # after the options are checked: importing it is slow
            with collector.for_good():
                import_module("torch._dynamo")  # as every optimizer does
        from zoo.pipeline.validate.run import validate_model

        return validate_model(self.model, **self.options)

    def result(self, report: Report, seconds: float, **outcome: Any) -> Result:
        """All that the reports and a sweep's files hold of a job comes from here."""
        found = {"passed": report.passed, "summary": report.summary, **asdict(report), "error": None, **outcome}
        ran = {"job": self.settings, "command": self.command, "seconds": round(seconds, 1)}
        return dict(self.redactor(finite(found))) | ran | {"written": self.redactor(report.written)}

    def failure(self, message: str, exit_status: int, seconds: float = 0.0) -> Result:
        outcome = {"summary": f"FAILED: {message}", "error": message, "exit_status": exit_status}
        return self.result(Report(self.model, **self.settings), seconds, **outcome)


def run_and_report(job: Job, out: str | None) -> Report:
    """With `out`, an error is written there too, so that an earlier run's pass is not left standing."""
    os.environ.update(HUGE_PAGES)
    if out is None:
        return job.validate()
    from zoo.validate.reports import files

    folder, started = files.prepare(Path(out).expanduser()), time.monotonic()
    try:
        report = job.validate()
    except ZooError as error:
        files.write_reports(
            folder, files.summary_of([job.failure(str(error), error.exit_status, time.monotonic() - started)])
        )
        raise
    report.written += map(
        str, files.write_reports(folder, files.summary_of([job.result(report, time.monotonic() - started)]))
    )
    return report
