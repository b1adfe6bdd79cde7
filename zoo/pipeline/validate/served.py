"""`--server`: has what a server writes or embeds judged."""

from dataclasses import replace

from torch import nn

from zoo.errors import BadInput
from zoo.options import ValidateOptions
from zoo.pipeline.validate import bases, cases, subjects
from zoo.validate.core import ledger
from zoo.validate.core.findings import Divergence, Finding, Gap, Note
from zoo.validate.core.report import PositionResult, Report
from zoo.validate.policy.judge import Policy
from zoo.validate.servers import embedding
from zoo.validate.servers.connection import Connection
from zoo.validate.servers.generating import Examination
from zoo.validate.servers.protocol import Server

_UNSEEN = Gap.whole("weights and layers", "a server shows only its answers", applies=False)


def validate_server(model: str | nn.Module, asked: ValidateOptions, policy: Policy) -> Report:
    connection = Connection(str(asked.server), asked.server_timeout)
    server = Server(connection, asked.server_model, model if isinstance(model, str) else "")
    reference = subjects.reference_of(model, asked)
    task = cases.task_for(reference, replace(asked, input_shape=None))
    if reference.model.record.library != "hf" or task.name not in ("generate", "describe", "embed"):
        raise BadInput("--server is for a language or embedding model of transformers, given by its name or folder.")
    asked.refuse(("max_kl", "input_shape") if task.name == "embed" else ("min_cosine",), f"the task is {task.name}")
    base = bases.base_of(asked.base, reference) if asked.base is not None else None

    def passes(finding: Finding) -> bool:
        return not any(row.fails for row in policy.judge(finding).rows)

    if task.name == "embed":
        findings = embedding.findings(server, task, reference.standard, base)
    else:
        tokens = asked.input_shape[0] if asked.input_shape else None
        findings = Examination(server, task, reference.standard, passes, asked.seed, base, tokens).findings()
    judged = [policy.judge(finding) for finding in (*findings, _UNSEEN)]
    label = f"{connection.label}, as {connection.quoted(server.name)}"
    report = Report(reference.model.record.name, reference.model.weights, label, "server", executor="server")
    report.task, report.unchecked = task.name, policy.unchecked(ledger.gaps_in((), [one.finding for one in judged]))
    report.checks = [*(row for one in judged for row in one.rows), *policy.strictly(report.unchecked)]
    report.quality = [figure for one in judged for figure in one.figures]
    report.notes = [one.finding.text for one in judged if isinstance(one.finding, Note)]
    report.positions = [
        PositionResult(rows[0].name, position, value, rows[0].limit or 0.0)
        for finding, rows, *_ in judged
        for position, value in (finding.positions if isinstance(finding, Divergence) else ())
    ]
    return report
