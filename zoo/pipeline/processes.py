"""Calls a function in a child process, and brings back its result, its warnings or its error."""

import ast
import json
import math
import time
import warnings
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from zoo.child import Child
from zoo.errors import BadInput, CheckFailed, Unavailable, ZooError, ZooWarning, brief, from_os_error, of_the_machine
from zoo.plain import finite

_ERRORS = {kind.exit_status: kind for kind in (CheckFailed, BadInput, Unavailable)}
_POLL_SECONDS = 0.1


def call(
    function: str,
    argument: Any,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    is_abandoned: Callable[[], bool] = lambda: False,
) -> tuple[Any, list[str]]:
    """What MODULE:FUNCTION returns, and its warnings. The argument is made of literals, and the result is JSON."""
    deadline = time.monotonic() + (timeout or math.inf)
    with Child(f"{__name__}:serve", env, cwd, with_descendants=True) as child:
        child.send(ascii((function, argument)).encode())
        while not child.connection.poll(_POLL_SECONDS):
            if is_abandoned():
                raise Unavailable("it was stopped, because nobody waits for its result")
            if time.monotonic() > deadline:
                raise CheckFailed(f"timed out after {timeout:g} seconds")
        found = json.loads(child.receive())
    if "error" in found:
        raise _ERRORS[found["exit_status"]](found["error"])
    return found["result"], found["warnings"]


def serve(parent: Connection) -> None:
    found: dict[str, Any]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", ZooWarning)
        try:
            function, argument = ast.literal_eval(parent.recv_bytes().decode())
            result = resolve_name(function)(argument)
            said = [str(warning.message) for warning in caught if warning.category is ZooWarning]
            found = {"result": finite(result), "warnings": list(dict.fromkeys(said))}
        except Exception as error:
            known = of_the_machine(error) or (from_os_error(error) if isinstance(error, OSError) else error)
            failure = known if isinstance(known, ZooError) else CheckFailed(brief(error))
            found = {"error": str(failure), "exit_status": failure.exit_status}
    parent.send_bytes(json.dumps(found, default=str).encode())
