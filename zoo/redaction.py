"""Keeps credentials, this machine's folders and the text of --model-arg out of all that zoo stores or publishes."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"
# The user's own names, which may look like paths, as those of ONNX nodes and HDF5 groups do.
_NAMES = ("name", "tensor", "parameter", "failures", "culprit", "mapping", "ties", "key", "other_sets")
# What a file says of itself, and where a caller finds what it asked for.
_ANSWERS = ("metadata", "provenance", "other_entries", "files", "path", "written")
# Text that may quote another program's message. Elsewhere a word such as "eager" is zoo's own.
_PROSE = ("summary", "error", "reason", "why", "detail", "notes", "warnings", "not_run", "why_no_layers")
_SHORTEST_SECRET = 4

# The second form of user and password is one with a character that should have been escaped.
_USER = r"(?P<user>[^\s/?#]*@|[^\s/:]+:(?!\d+(?![^\s/?#]))\S*?@(?:[^\s/?#]*@)?)?"
_URL = re.compile(rf"(?P<scheme>\w+://){_USER}(?P<place>[^?#]*)(?P<query>\?[^#]*)?(?P<fragment>#.*)?", re.S)
_URL_IN_TEXT = re.compile(r"\b[A-Za-z]\w{1,15}://\S*[^\s.,:;'\")\]>]")
_PATH_START = re.compile(r"(?<![\w.~>*)\]}-])(?<!:/)/(?=[^\s/])")
_END_OF_NAME = re.compile(r"[\s:,;'\")\]]|\.(?!\w)|$")
_LOADED_FROM = re.compile(r".*(name_or_path|_file|_dir|_path)")


def public_url(url: str) -> str:
    """Without its user, password and query. Of the fragment, only a hash stays."""
    if not (parts := _URL.fullmatch(url)):
        return url
    pin = re.fullmatch(r"#sha256=[0-9a-f,]*", parts["fragment"] or "", re.I)
    return parts["scheme"] + parts["place"] + (pin[0] if pin else "")


def public_address(url: str) -> str:
    """As `public_url`, without the hash."""
    return public_url(url).partition("#")[0]


def public_arguments(model_args: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers and switches describe a model. Any text may be a token or a path."""

    def hidden(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: hidden(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (tuple if isinstance(value, tuple) else list)(map(hidden, value))
        return value if isinstance(value, bool | int | float | None) else HIDDEN

    return dict(hidden(model_args))


def public_config(config: Any) -> Any:
    """Libraries note in a model's JSON files where they loaded it from. Of a path, the last name stays."""

    def public(key: str, value: Any) -> Any:
        if not (isinstance(value, str) and _LOADED_FROM.fullmatch(key)):
            return public_config(value)
        path = PureWindowsPath(value)  # It knows both separators.
        return public_url(value) if "://" in value else path.name if path.root or value[:1] == "~" else value

    return {key: public(key, value) for key, value in config.items()} if isinstance(config, dict) else config


class Redactor:
    """Knows the secrets of one command line, and finds other URLs and this machine's folders by their form."""

    def __init__(self, words: Iterable[str] = (), model_args: Mapping[str, Any] | None = None) -> None:
        split = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
        self.urls = [word for word in split if _URL.fullmatch(word)]
        typed = [value.partition("=")[2] for flag, value in pairwise(split) if flag == "--model-arg"]
        self.credentials = [secret for url in self.urls for secret in _credentials_of(url)]
        self.arguments = [*_texts_in(model_args), *(text for value in typed for text in _typed_texts(value))]

    def for_the_terminal(self, text: str) -> str:
        """It is often a CI's log. Paths stay, since its reader needs them."""
        for url in self.urls:  # They may hold spaces.
            text = text.replace(url, public_url(url))
        return _URL_IN_TEXT.sub(lambda url: public_url(url[0]), text) if "://" in text else text

    def message(self, text: str) -> str:
        """Another program's words, which may repeat a secret that it was given."""
        text = self.for_the_terminal(text)
        for secret in sorted({*self.credentials, *self.arguments}, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET and secret in text:
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
        return text

    def __call__(self, data: Any) -> Any:
        """A copy of plain data that can be published. Keys and the user's names are left as they are."""
        at_risk = sorted({name for name in _names_in(data) if self._text(name, True) != name}, key=len, reverse=True)
        # A name that is a secret word too, as "gelu" may be, does not keep that word in a message.
        quoted = "|".join(re.escape(name) for name in at_risk if "/" in name)

        def walk(value: Any, key: object) -> Any:
            if key in _NAMES or key in _ANSWERS:
                return value
            if isinstance(value, Mapping):
                return {own: walk(item, own) for own, item in value.items()}
            if isinstance(value, list | tuple):
                return [walk(item, key) for item in value]
            if not isinstance(value, str):
                return value
            parts = re.split(rf"(?<![\w/])({quoted})(?![\w/])", value) if quoted else [value]
            return "".join(part if at % 2 else self._text(part, key in _PROSE) for at, part in enumerate(parts))

        return walk(data, None)

    def _text(self, text: str, is_prose: bool) -> str:
        return without_folders(self.message(text) if is_prose else self.for_the_terminal(text))


def without_folders(text: str) -> str:
    """A path starts from the working folder, or else from a digest of its folder, which keeps two paths apart."""
    done, at = "", 0
    while found := _PATH_START.search(text, at):
        done += text[at : found.start()]
        path = _local_path(text[found.start() :])
        done += _public_path(path) if path else "/"
        at = found.start() + (len(path) or 1)
    return done + text[at:]


def _local_path(text: str) -> str:
    """The start of `text` that is a folder of this machine, and the next name. Only the disk knows about spaces."""
    end = 0
    while (slash := text.find("/", end + 1)) > end + 1 and os.path.isdir(text[:slash]):
        end = slash
    rest = text[end + 1 : end + 257].partition("/")[0]
    ends = [found.start() for found in _END_OF_NAME.finditer(rest)]
    paths = [text[: end + 1 + length] for length in ends]
    existing = next((path for path in reversed(paths) if os.path.lexists(path)), None)
    folder, usual = text[:end], (os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir())
    # One folder at the root, such as /model, proves nothing: a node of a graph may start with it too.
    is_local = folder.count("/") > 1 or folder in usual or (folder and existing) or existing in usual
    return (existing or paths[0]) if is_local else ""


def _public_path(path: str) -> str:
    here = os.getcwd()
    if f"{path}/".startswith(f"{here}/"):
        return path[len(here) + 1 :] or "."
    if path == os.path.expanduser("~"):
        return "~"
    folder, name = os.path.split(path.rstrip("/"))
    return f"<{hashlib.sha256(os.fsencode(folder)).hexdigest()[:6]}>/{name}"


def _credentials_of(url: str) -> Iterator[str]:
    parts = _URL.fullmatch(url)
    assert parts is not None
    user, _, password = (parts["user"] or "").removesuffix("@").partition(":")
    values = [pair.partition("=")[2] or pair for pair in (parts["query"] or "?")[1:].split("&")]
    for secret in (password or user, *values):
        yield from (secret, unquote(secret))


def _typed_texts(value: str) -> list[str]:
    """Of a value as it was typed: the strings of a literal, or else the value itself, unless it holds no text."""
    if re.fullmatch(r"(?i)([-+\d.,\s()\[\]e_]|true|false|none)*", value):
        return []
    return [value.strip(), *(found[2] for found in re.finditer(r"(['\"])(.*?)\1", value))]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
    elif isinstance(value, str | os.PathLike):
        yield str(value)


def _names_in(data: Any) -> Iterator[str]:
    if isinstance(data, Mapping):
        for key, item in data.items():
            yield from _texts_in(item) if key in _NAMES else () if key in _ANSWERS else _names_in(item)
    elif isinstance(data, list | tuple):
        for item in data:
            yield from _names_in(item)
