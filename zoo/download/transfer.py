"""One file over HTTP: tried again when the server says so, and continued from where it broke off."""

import html
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx2

from zoo.checkpoints import limits
from zoo.errors import BadInput, Unavailable, brief, warn
from zoo.progress import progress
from zoo.redaction import Redactor

LONGEST_PAUSE_SECONDS = 120
HEADWAY_BYTES = 1 << 20  # A try that gets this much further than any before it is not counted.
_WORTH_RETRYING = (408, 425, 429, 500, 502, 503, 504)
_UNPACKED = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "deflate"}
_NOT_UNPACKED = ("br", "zstd", "compress", "x-compress")  # Any other word, such as "binary", is no compression.
_REASON_BYTES, _REASON_CHARACTERS = 1 << 14, 300


class Failed(Exception):
    """A try that may be worth another. The text is the reason."""

    def __init__(self, reason: str, asked_pause: float = 0) -> None:
        super().__init__(reason)
        self.asked_pause = asked_pause


class Unreachable(Failed):
    """Nothing answered, so nothing is known of the file."""


@contextmanager
def connection(timeout: float) -> Iterator[httpx2.Client]:
    headers = {"User-Agent": "checkpoint-zoo", "Accept-Encoding": "identity"}
    try:
        client = httpx2.Client(headers=headers, timeout=timeout, follow_redirects=True)
    except (ImportError, ValueError, OSError, httpx2.InvalidURL) as error:
        raise Unavailable(
            f"the proxy or certificates that the environment names can't be used: {brief(error)}"
        ) from None
    with client:
        yield client


@dataclass
class Transfer:
    client: httpx2.Client
    url: str
    staged: Path
    cached_tag: str | None  # the ETag of a copy that would do
    on_other_content: Callable[[], None]  # The server has begun to send a file, in place of confirming that copy.
    check_unsized: Callable[[Path], None]  # raises Failed for a file of no stated size that is not whole
    has_pinned_hash: Callable[[Path], bool] | None = None
    version: httpx2.Headers = field(default_factory=httpx2.Headers)  # of the answer that `staged` starts with
    size: int | None = None
    answered: bool = False

    def run(self, pauses: Sequence[float]) -> bool:
        """False if the cached copy is current. Otherwise the file is in `staged`."""
        left, furthest = list(pauses), 0
        while True:
            try:
                return self._try()
            except Failed as failure:
                if self._resume_at() >= furthest + HEADWAY_BYTES:
                    left, furthest = list(pauses), self._resume_at()
                if failure.asked_pause > LONGEST_PAUSE_SECONDS:
                    raise Failed(f"{failure}, and asks for a wait of {failure.asked_pause:,.0f} seconds") from None
                if not left:
                    raise (Failed if self.answered else Unreachable)(str(failure)) from None
                if failure.asked_pause > max(pauses):
                    warn(f"{failure}. Waiting {failure.asked_pause:.0f} seconds, as it asks")
                time.sleep(max(left.pop(0), failure.asked_pause))

    def _try(self) -> bool:
        start, headers = self._resume_at(), {}
        if start:
            headers["Range"] = f"bytes={start}-"
            if mark := self._version_mark():
                headers["If-Range"] = mark
        elif self.cached_tag:
            headers["If-None-Match"] = self.cached_tag
        try:
            asking = httpx2.Headers(headers, encoding="utf-8")
            with self.client.stream("GET", self.url, headers=asking) as response:
                self.answered = True
                if response.status_code == 304 and "If-None-Match" in headers:
                    return False
                self._receive(response, start)
        except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, UnicodeError):
            raise BadInput("it is not a valid URL, or leads to one that is not") from None
        except httpx2.TooManyRedirects:
            raise BadInput("the server redirects it in a circle. Check the address.") from None
        except httpx2.RequestError as error:
            self.answered |= not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
            raise Failed(str(error) or type(error).__name__) from None
        if self.size not in (None, received := self.staged.stat().st_size):
            raise Failed(f"the download was cut short after {received:,} of {self.size:,} bytes")
        codings = _codings(self.version)
        if self.size is not None and not codings:
            return True
        if self.has_pinned_hash and self.has_pinned_hash(self.staged):  # Some servers label a .gz file as encoded.
            return True
        if codings:
            self._unpack(codings)
        else:
            self.check_unsized(self.staged)
        return True

    def _unpack(self, codings: list[str]) -> None:
        """Only at the end: lengths and ranges count the bytes that are sent."""
        plain, sent = self.staged.with_name(".unpacked"), self.staged.stat().st_size
        with open(self.staged, "rb") as packed, open(plain, "wb") as file:
            chunks = iter(lambda: packed.read(1 << 20), b"")
            body = httpx2.Response(200, headers={"Content-Encoding": ",".join(codings)}, content=chunks)
            try:
                for chunk in body.iter_bytes():
                    file.write(chunk)
                    limits.check_expansion(file.tell(), sent)
            except httpx2.DecodingError as error:
                raise Failed(f"what it sent as {codings[-1]} is cut short or damaged ({error})") from None
        if self.size is None:
            self.check_unsized(plain)
        plain.replace(self.staged)

    def _receive(self, response: httpx2.Response, start: int) -> None:
        status = response.status_code
        if status == 200:
            self.on_other_content()
            stated = "Content-Length" in response.headers and "Transfer-Encoding" not in response.headers
            self.version, self.size = response.headers, int(response.headers["Content-Length"]) if stated else None
        elif status in (206, 416):
            if not start or not self._continues(response, start):
                self.staged.unlink(missing_ok=True)
                raise Failed("the server did not continue the same file where it broke off")
        else:
            reason = f"the server answered {status} {response.reason_phrase}"
            if status not in _WORTH_RETRYING:
                said = Redactor([self.url, str(response.url)]).message(reason_given(response))
                advice = "Its credentials may be wrong or expired" if status in (401, 403) else "Check the address"
                raise BadInput(f"{reason}{f' ({said})' if said else ''}. {advice}.")
            raise Failed(reason, _seconds_asked(response.headers.get("Retry-After", "")))
        with (
            open(self.staged, "wb" if status == 200 else "ab") as file,
            progress(f"downloading {self.staged.name}", self.size, in_bytes=True) as advance,
        ):
            advance(file.tell())
            for chunk in response.iter_raw():
                file.write(chunk)
                advance(len(chunk))

    def _continues(self, response: httpx2.Response, start: int) -> bool:
        """Some servers honour Range and ignore If-Range, which would join two versions of a file."""
        part = re.fullmatch(rf"bytes {start}-\d+/(\d+)", response.headers.get("Content-Range", ""))
        mark = "ETag" if "ETag" in self.version else "Last-Modified"
        if not part or self.size not in (None, int(part[1])) or response.headers.get(mark) != self.version.get(mark):
            return False
        if _codings(response.headers) != _codings(self.version):
            return False
        self.size = int(part[1])
        return True

    def _resume_at(self) -> int:
        can_tell = self.has_pinned_hash or self._version_mark()
        return self.staged.stat().st_size if can_tell and self.staged.exists() else 0

    def _version_mark(self) -> str | None:
        """What changes whenever the bytes do. A weak tag does not, nor does a date within its own second."""
        if tag := self.version.get("ETag"):
            return None if tag.startswith("W/") else str(tag)
        modified: str | None = self.version.get("Last-Modified")
        return modified if modified != self.version.get("Date") else None


def _codings(headers: httpx2.Headers) -> list[str]:
    named = [name.strip().lower() for name in headers.get_list("Content-Encoding", split_commas=True)]
    if unknown := [name for name in named if name in _NOT_UNPACKED]:
        raise BadInput(f"the server compresses it with {unknown[0]}, though asked not to. Download it yourself.")
    return [_UNPACKED[name] for name in named if name in _UNPACKED]


def reason_given(response: httpx2.Response) -> str:
    """The server's own words for a refusal, as one short line."""
    body = b""
    with suppress(httpx2.RequestError, httpx2.StreamError):
        for chunk in response.iter_bytes():
            if len(body := body + chunk) > _REASON_BYTES:
                break
    text = response.headers.get("X-Error-Message") or body[:_REASON_BYTES].decode(errors="replace")
    # An object store goes on to repeat the request, with its key and signature.
    text = ": ".join(re.findall(r"<(?:Code|Message)>([^<]*)", text)) or text
    text = " ".join(html.unescape(re.sub(r"(?is)<(head|style|script)\b.*?(</\1>|$)|<[^>]*>?", " ", text)).split())
    if len(text) > _REASON_CHARACTERS:  # Between two words, since half a secret would not be recognised.
        text = text[:_REASON_CHARACTERS].rpartition(" ")[0]
    return text if text.isprintable() and "\ufffd" not in text else ""


def _seconds_asked(retry_after: str) -> float:
    """The header holds seconds or a date."""
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", retry_after):
        return float(retry_after)
    try:
        until = parsedate_to_datetime(retry_after)
    except ValueError:
        return 0
    return math.ceil(until.replace(tzinfo=until.tzinfo or UTC).timestamp() - time.time())
