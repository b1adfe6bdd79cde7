"""Finds a user's factory. This is the only place where code that zoo was pointed to runs."""

import importlib
import sys
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from zoo.checkpoints.digest import hash_chunks
from zoo.errors import BadInput
from zoo.models import registry


def find_factory(spec: str) -> Callable[..., Any]:
    where, _, attribute = spec.rpartition(":")
    if where.lower().endswith(".py"):
        python_module = _import_file(Path(where).expanduser())
    else:
        _search_in(Path.cwd())
        python_module = importlib.import_module(where)
    try:
        factory: Callable[..., Any] = reduce(getattr, attribute.split("."), python_module)
    except AttributeError:
        raise BadInput(f"{where} has no {attribute!r}.{registry.suggestion(attribute, dir(python_module))}") from None
    return factory


def _import_file(path: Path) -> Any:
    if not path.is_file():
        raise BadInput(f"{path}: no such file")
    _search_in(path.resolve().parent)
    source = path.read_bytes()
    name = "zoo_factory_" + hash_chunks([bytes(path.resolve()), source])[:12]
    if name not in sys.modules:
        python_module = ModuleType(name)
        python_module.__file__ = str(path.resolve())
        sys.modules[name] = python_module  # Dataclasses and pickling look their module up there.
        try:
            exec(compile(source, python_module.__file__, "exec"), python_module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_in(folder: Path) -> None:
    """Last, so that a user's files find their neighbours and shadow no library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
