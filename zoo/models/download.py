"""Downloads a URL into zoo's cache. Only a whole, verified file ever gets its final name."""

import hashlib
import http.client
import os
import re
import time
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import unquote, urlsplit

from filelock import FileLock
from platformdirs import user_cache_path

from zoo.checkpoints import atomic, table
from zoo.errors import BadInput, Unavailable, warn
from zoo.progress import progress

TIMEOUT_SECONDS = 30.0
RETRY_PAUSES = (0.5, 2.0, 4.0)
_WORTH_RETRYING = (408, 425, 429, 500, 502, 503, 504)


def cache_folder() -> Path:
    return Path(os.environ.get("ZOO_CACHE") or user_cache_path("zoo"))


def public_form(url: str) -> str:
    """Without the password and query, which may be secrets."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def cache_path(url: str) -> Path:
    name = re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path.rpartition("/")[2]))[-100:].lstrip(".")
    return cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16] / (name or "download")


def sha256_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def download(url: str, sha256: str | None = None) -> Path:
    """`sha256` may be the start of the hash. A URL that ends in #sha256=HEX gives its own."""
    try:
        sha256 = sha256 or _hash_in_fragment(url)
        path = cache_path(url)
    except ValueError as error:
        raise BadInput(f"that is not a valid URL: {error}") from None
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):
        if path.exists() and sha256 and sha256_of(path).startswith(sha256):
            return path
        for pause in (*RETRY_PAUSES, None):
            try:
                _fetch(url, path, sha256)
                return path
            except urllib.error.HTTPError as error:
                reason = f"the server answered {error.code} {error.reason}"
                if error.code not in _WORTH_RETRYING:
                    raise BadInput(f"{public_form(url)}: {reason}. Check the address.") from None
            except (ValueError, http.client.InvalidURL):
                raise BadInput(f"{public_form(url)} is not a valid URL") from None
            except (OSError, http.client.HTTPException) as error:
                reason = str(getattr(error, "reason", None) or error)
            if pause is not None:
                time.sleep(pause)
        if path.exists() and not sha256:
            warn(f"{public_form(url)} can't be reached ({reason}), so the copy downloaded earlier is used")
            return path
    raise Unavailable(f"can't download {public_form(url)}: {reason}. Check the network, or give a local file.")


def _hash_in_fragment(url: str) -> str | None:
    fragment = urlsplit(url).fragment.lower()
    if not fragment.startswith("sha256="):
        return None
    if not re.fullmatch(r"sha256=[0-9a-f]{8,64}", fragment):
        raise BadInput("#sha256= takes the file's hash, or at least its first 8 hex digits")
    return fragment.removeprefix("sha256=")


def _fetch(url: str, path: Path, sha256: str | None) -> None:
    """Without a hash, only the server can say whether the cached copy is current."""
    tag_file = path.with_name(".etag")
    request = urllib.request.Request(url, headers={"User-Agent": "checkpoint-zoo"})
    if path.exists() and tag_file.exists() and not sha256:
        held_hash, _, tag = tag_file.read_text().partition(" ")
        if held_hash == sha256_of(path):
            request.add_header("If-None-Match", tag)
    try:
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == 304:
            return
        raise
    with response, atomic.atomic_output(path) as staged:
        digest = _receive(response, staged)
        if sha256 and not digest.startswith(sha256):
            raise BadInput(
                f"{public_form(url)} has the SHA-256 hash {digest}, not {sha256}: it was damaged or replaced, "
                "and is discarded"
            )
        with open(staged, "rb") as file:
            head = file.read(table.HEAD_BYTES)
        if table.recognise(head) is None:
            raise BadInput(f"{public_form(url)}: {table.explain(head)}")
    if tag := response.headers.get("ETag"):
        atomic.write_text(tag_file, f"{digest} {tag}")


def _receive(response: http.client.HTTPResponse, staged: Path) -> str:
    expected, digest = response.length, hashlib.sha256()
    with open(staged, "wb") as file, progress(f"downloading {staged.name}", expected, in_bytes=True) as advance:
        while True:
            try:
                chunk = response.read(1 << 20)
            except OSError as error:  # As an OSError it would be taken for a failure to write.
                raise http.client.HTTPException(str(error)) from error
            if not chunk:
                break
            file.write(chunk)
            digest.update(chunk)
            advance(len(chunk))
        if expected is not None and file.tell() != expected:
            raise http.client.HTTPException(f"the download was cut short after {file.tell():,} of {expected:,} bytes")
    return digest.hexdigest()
