"""The arguments that commands share, and the flags that a command gets from a dataclass of options."""

import glob
import inspect
import os
from collections.abc import Callable, Collection
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any, get_args

from typer import Argument, Option

from zoo.flags import Flag, default_of, flag_of, spelled


def models_and_files(incomplete: str) -> list[str]:
    from zoo.models.registry import REGISTRY

    files = [path + "/" * os.path.isdir(path) for path in sorted(glob.glob(glob.escape(incomplete) + "*"))]
    return [*REGISTRY, *files]


Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A name from `zoo list`, timm:NAME, torchvision:NAME, hf:ORG/REPO, a model's folder, or file.py:function.",
        autocompletion=models_and_files,
    ),
]
Source = Annotated[
    str,
    Argument(
        metavar="SOURCE", help="A MODEL, a file, a shard index, a folder or a URL.", autocompletion=models_and_files
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Key = Annotated[str | None, Option("--key", metavar="NAME", help="Which set of weights to take from the file.")]
Keywords = dict[str, Any]
Command = Callable[..., int]
_RANGES: dict[str, Any] = {"seed": {"min": 0, "max": 2**32 - 1}}


def with_flags(kind: Any, without: Collection[str] = (), **defaults: Any) -> Callable[[Command], Command]:
    """The command's parameter `keywords` becomes a flag for each of `kind`'s options, and receives their values."""
    options = {item.name: (item, flag) for item in fields(kind) if (flag := flag_of(item)) and item.name not in without}
    defaults = {name: default_of(item) for name, (item, _) in options.items()} | defaults
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None if flag.typed_as else defaults[name],
            annotation=Annotated[
                flag.typed_as | None if flag.typed_as else get_args(item.type)[0],
                Option(
                    spelled(kind, name),
                    metavar=flag.metavar,
                    help=flag.help,
                    autocompletion=_offering(flag),
                    **_RANGES.get(name, {}),
                ),
            ],
        )
        for name, (item, flag) in options.items()
    ]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**values: Any) -> int:
            keywords = {}
            for name, (_, flag) in options.items():
                typed = values.pop(name)
                keywords[name] = defaults[name] if typed is None else flag.parse(typed) if flag.parse else typed
            return command(keywords=keywords, **values)

        own = inspect.signature(command).parameters.values()
        merged = [one for item in own for one in (flags if item.name == "keywords" else [item])]
        run.__signature__ = inspect.Signature(merged)  # type: ignore[attr-defined]
        run.__annotations__ = {item.name: item.annotation for item in merged}
        return run

    return decorate


def _offering(flag: Flag) -> Callable[..., list[str]] | None:
    if flag.metavar == "MODEL":
        return models_and_files
    return (lambda: list(flag.choices)) if flag.choices else None
