"""Turns a dataclass of options into keywords of a function and flags of a command, and parses what people type."""

import ast
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from zoo.errors import BadInput

Keywords = ParamSpec("Keywords")
Options = TypeVar("Options")
First = TypeVar("First")
Second = TypeVar("Second")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Flag:
    """Annotates an option that the command line has too."""

    help: str
    metavar: str | None = None  # None for a switch
    typed_as: Any = None  # what the command line takes, where that is not the option's own type
    parse: Callable[[Any], Any] | None = None  # from that type to the option's
    name: str | None = None  # where it is not the option's name with dashes
    choices: Sequence[str] = ()  # that a shell offers


def flag_of(option: Field[Any]) -> Flag | None:
    return next((mark for mark in getattr(option.type, "__metadata__", ()) if isinstance(mark, Flag)), None)


def spelled(kind: Any, name: str) -> str:
    """As a user writes the option: --map, or loss= for one that only the library has."""
    flag = flag_of(kind.__dataclass_fields__[name])
    return f"{name}=" if flag is None else flag.name or "--" + name.replace("_", "-")


def default_of(option: Field[Any]) -> Any:
    return option.default if option.default_factory is MISSING else option.default_factory()


def given(options: Any, *names: str) -> list[str]:
    """Those of the named options that are not at their defaults, as a user writes them."""
    pairs = ((name, getattr(options, name), default_of(options.__dataclass_fields__[name])) for name in names)
    return [
        spelled(options, name)
        for name, value, default in pairs
        if (value is not None if default is None else value != default)
    ]


class takes(Generic[Keywords, Options]):
    """Decorates a function whose last argument is a dataclass of options. Callers give its fields as keywords."""

    def __init__(self, kind: Callable[Keywords, Options]) -> None:
        self.kind: Any = kind

    @overload
    def __call__(
        self, function: Callable[[First, Options], Result]
    ) -> Callable[Concatenate[First, Keywords], Result]: ...

    @overload
    def __call__(
        self, function: Callable[[First, Second, Options], Result]
    ) -> Callable[Concatenate[First, Second, Keywords], Result]: ...

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        own = inspect.signature(function)
        leading = list(own.parameters.values())[:-1]
        keywords = [
            inspect.Parameter(item.name, inspect.Parameter.KEYWORD_ONLY, default=default_of(item))
            for item in fields(self.kind)
        ]
        public = own.replace(parameters=leading + keywords)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            values = public.bind(*args, **kwargs).arguments
            first = [values.pop(parameter.name) for parameter in leading]
            return function(*first, self.kind(**values))

        call.__signature__ = public  # type: ignore[attr-defined]
        return call


def one_of(flag: str, value: str, allowed: Sequence[str]) -> str:
    plain = value.strip().lower().replace("_", "-")
    if plain not in allowed:
        raise BadInput(f"{flag} takes {', '.join(allowed[:-1])} or {allowed[-1]}, not {value!r}.")
    return plain


def some_of(flag: str, values: str | Sequence[str], allowed: Sequence[str]) -> tuple[str, ...]:
    listed = [value for value in (values.split(",") if isinstance(values, str) else values) if value.strip()]
    return tuple(dict.fromkeys(one_of(flag, value, allowed) for value in listed or [""]))


def listed(values: str | Iterable[str] | None) -> tuple[str, ...]:
    """Of an option that can be repeated, or given once with commas."""
    texts = [values] if isinstance(values, str) else values or ()
    return tuple(part.strip() for text in texts for part in text.split(",") if part.strip())


def parse_devices(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    for name in names:
        if not re.fullmatch(r"auto|cpu|(gpu|cuda)(:\d{1,3})?", name):
            raise BadInput(f"--device takes auto, cpu, gpu or cuda:N, not {name!r}.")
    return names


def one_device(text: str) -> str:
    if len(names := parse_devices(text)) > 1:
        raise BadInput(f"--device takes one device here, not {text!r}. `zoo sweep` takes lists.")
    return names[0]


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x]\s*|\s+", text.lower().strip("()[], "))
    if not all(size.isdecimal() for size in sizes):
        raise BadInput(f"--input-shape takes the sizes of one sample, such as 3,224,224, not {text!r}.")
    return tuple(map(int, sizes))


def parse_model_args(pairs: Iterable[str]) -> dict[str, Any]:
    arguments = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not name.isidentifier():
            raise BadInput(f"--model-arg takes NAME=VALUE, such as num_classes=10, not {pair!r}.")
        try:
            arguments[name] = ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
        except (ValueError, SyntaxError):
            arguments[name] = text
    return arguments
