"""HTTP to one address: no proxy, no redirect, and a limit on each reply's time and size."""

import base64
import http.client
import json
import os
import re
import socket
import threading
from contextlib import closing, suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from zoo.errors import BadInput, Unavailable
from zoo.redaction import HIDDEN, public_address

KEY = "ZOO_API_KEY"
MOST_BYTES = 16 << 20
_ENDPOINT = re.compile(r"/((chat/)?completions|embeddings|models)$")
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


class Refused(BadInput):
    """The server understood the request, and does not take it."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    def __init__(self, url: str, seconds: float) -> None:
        url = url.strip()
        try:
            self._url = urlsplit(url if "://" in url else f"http://{url}")
            self._port = self._url.port
        except ValueError:
            raise BadInput("--server takes a URL such as http://127.0.0.1:8000/v1.") from None
        if self._url.scheme not in ("http", "https") or not self._url.hostname or re.search(r"[^!-~]", url):
            raise BadInput("--server takes an http or https URL, such as http://127.0.0.1:8000/v1.")
        self._path, self.seconds = _ENDPOINT.sub("", self._url.path.rstrip("/")) or "/v1", seconds
        self.label = public_address(self._url._replace(path=self._path).geturl())
        key, user, password = self._key(), self._url.username, unquote(self._url.password or "")
        basic = base64.b64encode(f"{unquote(user)}:{password}".encode()).decode() if user else ""
        self._headers = {"Content-Type": "application/json"}
        if key or basic:
            self._headers["Authorization"] = f"Basic {basic}" if basic else f"Bearer {key}"
        in_query = [pair.partition("=")[2] for pair in self._url.query.split("&") if re.match("[^=]*(key|tok)", pair)]
        self._secrets = [*filter(None, (key, basic, password or user, *in_query))]

    def call(self, endpoint: str, body: dict[str, Any] | None = None) -> Any:
        status, reply = self._exchange(endpoint, None if body is None else json.dumps(body).encode())
        if status == http.HTTPStatus.OK:
            try:
                return json.loads(reply)
            except (ValueError, RecursionError):
                raise BadInput(f"{self.label}/{endpoint} does not answer in JSON: {self.quoted(reply)}") from None
        told = f"{self.label}/{endpoint} answers {status}"
        if status in range(300, 400):
            raise BadInput(f"{told}, a redirect. zoo follows none: give --server the address that it leads to.")
        if (status >= 500 and status != http.HTTPStatus.NOT_IMPLEMENTED) or status in (408, 429):
            raise Unavailable(f"{told}: {self.quoted(reply)}")
        raise Refused(f"{told}: {self.quoted(reply)}" + f"\nPut its key in {KEY}." * (status in (401, 403)), status)

    def quoted(self, text: str | bytes) -> str:
        """The server's own words, which may repeat the key."""
        text = text.decode(errors="replace") if isinstance(text, bytes) else text
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN).replace(json.dumps(secret)[1:-1], HIDDEN)
        return " ".join(text.split())[:300]

    def _key(self) -> str:
        """OPENAI_API_KEY may be meant for someone else, so it stays on this machine or goes to OPENAI_BASE_URL."""
        its_place = os.environ.get("OPENAI_BASE_URL", "").rstrip("/")
        is_its_place = self._url.hostname in _THIS_MACHINE or its_place == self.label
        key = (os.environ.get(KEY) or (os.environ.get("OPENAI_API_KEY", "") if is_its_place else "")).strip()
        if re.search(r"[^ -~]", key):
            raise BadInput("the server's key holds characters that an HTTP header can't.")
        return key

    def _exchange(self, endpoint: str, body: bytes | None) -> tuple[int, bytes]:
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        path, is_late = f"{self._path}/{endpoint}" + f"?{self._url.query}" * bool(self._url.query), threading.Event()

        def give_up(open_socket: socket.socket) -> None:  # A reply that trickles would never time out.
            is_late.set()
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)

        try:
            with closing(kind(str(self._url.hostname), self._port, timeout=self.seconds)) as connection:
                connection.connect()
                (timer := threading.Timer(self.seconds, give_up, [connection.sock])).start()
                try:
                    connection.request("GET" if body is None else "POST", path, body, self._headers)
                    with connection.getresponse() as response:
                        reply = response.read(MOST_BYTES + 1)
                finally:
                    timer.cancel()
        except (OSError, http.client.HTTPException) as error:
            if not (is_late.is_set() or isinstance(error, TimeoutError)):
                raise Unavailable(f"{self.label} does not answer: {self.quoted(str(error) or repr(error))}") from None
            is_late.set()
        if is_late.is_set():
            raise Unavailable(f"{self.label} takes over {self.seconds:g} seconds. --server-timeout gives it longer.")
        if len(reply) > MOST_BYTES:
            raise BadInput(f"{self.label}/{endpoint} answers with more than {MOST_BYTES >> 20} MiB.")
        return response.status, reply
