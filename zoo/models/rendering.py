"""Renders a chat template in Jinja's sandbox, in a child process with little memory. `texts.py` starts it."""

import datetime
import json
import re
import resource
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from jinja2 import TemplateRuntimeError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

_MEMORY, _LONGEST = 1 << 30, 100_000


class _Refused(Exception):
    pass


def _refuse(message: str) -> NoReturn:
    raise _Refused(message)


def _rendered(template: Any, given: dict[str, Any]) -> str:
    try:
        return str(template.render(**given))[:_LONGEST]
    except (_Refused, TemplateRuntimeError, TypeError) as error:
        if isinstance(error, SecurityError) or not (isinstance(error, _Refused) or "tools" in given):
            raise
        return "(refused)"  # Many templates take no system message, or no tools.


def serve(parent: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    request = json.loads(parent.recv_bytes())
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    day = datetime.date.today() if request["is_today"] else datetime.date(2001, 2, 3)
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": day.strftime}
    # transformers' own tag, which only marks the assistant's text.
    text = re.sub(
        r"(\{%[-+]?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), request["template"]
    )
    template = sandbox.from_string(text)
    variables = sorted(meta.find_undeclared_variables(sandbox.parse(text)))
    parent.send_bytes(json.dumps([[_rendered(template, given) for given in request["given"]], variables]).encode())
