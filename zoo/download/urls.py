"""Downloads a URL, and the files that it names, into zoo's cache. Only a whole, verified file gets its final name."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from filelock import FileLock
from platformdirs import user_cache_path

from zoo.checkpoints import parsing, table
from zoo.checkpoints.digest import hash_files
from zoo.checkpoints.formats import shards
from zoo.checkpoints.io import atomic
from zoo.checkpoints.io.paths import Missing
from zoo.checkpoints.io.regions import FileRegion
from zoo.checkpoints.pickles.weights import SeveralSets
from zoo.errors import BadInput, Unavailable, warn
from zoo.redaction import Redactor, public_address

if TYPE_CHECKING:
    from httpx2 import Client

TIMEOUT_SECONDS = 30.0
RETRY_PAUSES = (0.5, 2.0, 4.0)
_PART_NUMBER = re.compile(r"\d{5}(?=-of-\d{5})")
_NAME_OTHER_FILES = (table.ONNX, "gguf")  # besides a shard index
# Cut between two of its records, such a file still reads. So does what is in no format, such as ONNX's side file.
_WITHOUT_AN_END = (table.ONNX, "caffe2", "torch-tar", None)


def cache_folder() -> Path:
    return Path(os.environ.get("ZOO_CACHE") or user_cache_path("zoo"))


def cache_path(url: str) -> Path:
    name = re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path.rpartition("/")[2]))[-100:]
    name = name.encode()[-255:].decode(errors="ignore").lstrip(".")
    return cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16] / (name or "download")


def sha256_of(path: Path) -> str:
    return hash_files([path], hashlib.sha256)


def download(url: str, sha256: str | None = None) -> Path:
    """`sha256` may be the start of the hash. A URL may end in #sha256=HEX, and ,HEX for the files that it names."""
    try:
        own, _, of_the_others = _hashes_in_fragment(url).partition(",")
        path = cache_path(url[: -len(of_the_others) - 1] if of_the_others else url)
    except ValueError as error:
        raise BadInput(f"that is not a valid URL: {Redactor([url]).message(str(error))}") from None
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):
        _Entry(url, path, sha256 or own or None, of_the_others).bring_up_to_date()
    return path


def _hashes_in_fragment(url: str) -> str:
    fragment = urlsplit(url).fragment.lower()
    if not fragment.startswith("sha256="):
        return ""
    if not re.fullmatch(r"sha256=[0-9a-f]{8,64}(,[0-9a-f]{8,64})?", fragment):
        raise BadInput("#sha256= takes the file's hash, or at least its first 8 hex digits")
    return fragment.removeprefix("sha256=")


@dataclass
class _Manifest:
    """What the cache knows of one URL's files."""

    files: dict[str, dict[str, str]] = field(default_factory=dict)  # by name: `sha256`, and `etag` if it can be trusted
    settled: bool = False  # They are whole, belong together, and the server has offered nothing newer.
    moves: bool = False  # The content has changed before, or the server says that it may.


class _Entry:
    def __init__(self, url: str, path: Path, sha256: str | None, of_the_others: str) -> None:
        self.url, self.path, self.sha256, self.of_the_others = url, path, sha256, of_the_others
        self.manifest_path = path.with_name(".held.json")
        self.manifest = self._read_manifest()

    def bring_up_to_date(self) -> None:
        pinned = bool(self.sha256 and self.path.exists() and sha256_of(self.path).startswith(self.sha256))
        if pinned and self.manifest.settled and self._others_are_pinned():
            return
        from zoo.download import transfer

        current = self.path.name
        try:
            with transfer.connection(TIMEOUT_SECONDS) as client:
                if not pinned:
                    self._refresh(client, current)
                for current in self._others():
                    self._refresh(client, current)
                while not self.manifest.settled and (missing := _missing_beside(self.path)):
                    for current in missing:
                        self._refresh(client, current)
        except transfer.Failed as failure:
            shown, usable = public_address(self._url_of(current)), self.path.exists() and (pinned or not self.sha256)
            is_current = usable and not self.sha256 and self.manifest.settled and not self.manifest.moves
            if not (isinstance(failure, transfer.Unreachable) and is_current and self._intact()):
                earlier = f", such as the earlier copy, which may be out of date: {self.path}" if usable else "."
                raise Unavailable(
                    f"can't download {shown}: {failure}. Check the network, or give a local file{earlier}"
                ) from None
            warn(f"{shown} can't be reached ({failure}), so the copy downloaded earlier is used")
        self._note(settled=True)
        if self.sha256 and not self._others_are_pinned():
            why = "have another hash: they were replaced" if self.of_the_others else "are not covered by its hash"
            raise BadInput(
                f"{public_address(self.url)}: the files that it names {why}. "
                f"To pin them as they are now, end the URL in #sha256={self.sha256},{self._hash_of_the_others()}"
            )

    def _others_are_pinned(self) -> bool:
        if not (others := self._others()):
            return not self.of_the_others
        is_known = bool(self.of_the_others) and self._hash_of_the_others().startswith(self.of_the_others)
        return is_known and all(map(self._is_intact, others))

    def _hash_of_the_others(self) -> str:
        """That of what sha256sum prints for them."""
        lines = (f"{self.manifest.files[name]['sha256']}  {name}\n" for name in sorted(self._others()))
        return hashlib.sha256("".join(lines).encode()).hexdigest()

    def _refresh(self, client: "Client", name: str) -> None:
        """Without a hash, only the server can say whether the cached copy is current."""
        from zoo.download import transfer

        path, url, known = self.path.parent / name, self._url_of(name), self.manifest.files.get(name, {})
        sha256 = self.sha256 if path == self.path else None

        def has_pinned_hash(staged: Path) -> bool:
            return sha256_of(staged).startswith(str(sha256))

        def check_unsized(staged: Path) -> None:
            if reason := _why_not_whole(staged):
                raise transfer.Failed(f"the server states no size, and what it sent seems cut short ({reason})")

        tag = known["etag"] if "etag" in known and not sha256 and self._is_intact(name) else None
        if name.startswith("."):  # It could take the place of the cache's own files.
            raise BadInput(f"{public_address(self.url)} names the hidden file {name!r}. Download the set yourself.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.staging(path) as folder:
            staged, pin = folder / path.name, has_pinned_hash if sha256 else None
            moving = transfer.Transfer(client, url, staged, tag, lambda: self._note(settled=False), check_unsized, pin)
            try:
                if not moving.run(RETRY_PAUSES):
                    return
                digest = sha256_of(staged)
                _approve(staged, digest, sha256, is_checkpoint=path == self.path)
            except BadInput as error:
                raise BadInput(f"{public_address(url)}: {error}") from None
            if path == self.path and digest != known.get("sha256"):
                for other in self._others():
                    (self.path.parent / other).unlink(missing_ok=True)
                    del self.manifest.files[other]
            atomic.publish(staged, path)
        asks_to_be_checked = re.search(r"no-cache|no-store|must-revalidate", moving.version.get("Cache-Control", ""))
        self.manifest.moves |= bool(asks_to_be_checked) or known.get("sha256", digest) != digest
        self.manifest.files[name] = {"sha256": digest}
        if "ETag" in moving.version and (moving.size is not None or parsing.file_format(path) not in _WITHOUT_AN_END):
            self.manifest.files[name]["etag"] = moving.version["ETag"]
        self._write_manifest()

    def _url_of(self, name: str) -> str:
        """The query goes along: it may hold the token for a whole folder."""
        if name == self.path.name:
            return self.url
        parts = urlsplit(self.url)
        folder, _, own = parts.path.rpartition("/")
        number = _PART_NUMBER.search(name)
        # A GGUF file's parts are named after it, and its name in the cache may not be the server's.
        is_part = number and _PART_NUMBER.sub(number[0], self.path.name) == name
        remote = _PART_NUMBER.sub(number[0], own) if number and is_part else quote(name)
        return parts._replace(path=f"{folder}/{remote}", fragment="").geturl()

    def _others(self) -> list[str]:
        return [name for name in self.manifest.files if name != self.path.name]

    def _is_intact(self, name: str) -> bool:
        path = self.path.parent / name
        return path.exists() and sha256_of(path) == self.manifest.files[name]["sha256"]

    def _intact(self) -> bool:
        return all(map(self._is_intact, self.manifest.files))

    def _note(self, settled: bool) -> None:
        if settled != self.manifest.settled:
            self.manifest.settled = settled
            self._write_manifest()

    def _write_manifest(self) -> None:
        atomic.write_text(self.manifest_path, json.dumps(asdict(self.manifest)))

    def _read_manifest(self) -> _Manifest:
        with suppress(FileNotFoundError, ValueError, TypeError):
            return _Manifest(**json.loads(self.manifest_path.read_bytes()))
        return _Manifest()


def _approve(staged: Path, digest: str, sha256: str | None, is_checkpoint: bool) -> None:
    if sha256 and not digest.startswith(sha256):
        raise BadInput(f"it has the SHA-256 hash {digest}, not {sha256}: it was damaged or replaced, and is discarded")
    with open(staged, "rb") as file:
        head = file.read(table.HEAD_BYTES)
    is_page = re.match(rb"\s*<(!doctype|html|\?xml)", head, re.I)
    if (is_checkpoint or is_page) and table.recognise(head) is None:
        raise BadInput(table.explain(head))
    if parsing.file_format(staged) == "shards" and (reason := _why_not_whole(staged)):  # such as an error in JSON
        raise BadInput(reason)


def _read_alone(path: Path) -> None:
    with parsing.naming(path), open(path, "rb") as file:
        if parsing.file_format(path) == "shards":
            shards.read_index(FileRegion(file))
        else:
            parsing.read_region(FileRegion(file), None).close()


def _why_not_whole(path: Path) -> str | None:
    """Where the server states no size, only the file's own structure can show that its end is missing."""
    if parsing.file_format(path) is None:
        return "it ends before its header does" if path.stat().st_size < 16 else None
    try:
        with suppress(Missing, SeveralSets):
            _read_alone(path)
    except BadInput as error:
        return str(error).removeprefix(f"{path}: ")
    return None


def _missing_beside(path: Path) -> list[str]:
    """An index's shards, an ONNX file's side files, or the other parts of a GGUF file."""
    kind, names = parsing.file_format(path), []
    if kind == "shards":
        names = [name for name in shards.named_by(path) if not (path.parent / name).exists()]
    elif kind in _NAME_OTHER_FILES:
        try:
            _read_alone(path)
        except Missing as error:
            names = [error.path.relative_to(path.parent).as_posix()]
        except BadInput:
            pass  # Opening it will say what is wrong.
    return names
