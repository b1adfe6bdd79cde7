"""OpenAI's requests, and the replies that servers give to them."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput, ZooError
from zoo.validate.servers.connection import Connection, Refused

Messages = list[dict[str, str]]
_BEST = (10, 5, 1)  # tokens to ask for at each place. Some servers give fewer.
_BY_ID = re.compile(r"token_id:(\d+)")
_MOST_MASS = 1.05  # Log-probabilities may have been rounded to 16 bits.


class Listed(NamedTuple):
    """A token as the server names it."""

    spelling: bytes | None
    id: int | None
    logprob: float


class Place(NamedTuple):
    chosen: Listed
    best: list[Listed]


class Reply(NamedTuple):
    places: list[Place]
    text: str
    prompt_tokens: int | None


class Server:
    def __init__(self, connection: Connection, name: str | None, own_name: str) -> None:
        self.connection, self._best = connection, list(_BEST)
        cards: dict[str, Any] = {}
        with suppress(Refused), self._reading("models"):  # Not every server lists its models.
            cards = {str(card["id"]): card for card in connection.call("models")["data"]}
        last = own_name.rpartition("/")[2].removeprefix("hf:").lower()
        fitting = [name] if name else list(cards) if len(cards) == 1 else [one for one in cards if last in one.lower()]
        if cards and len(fitting) != 1:
            offered = connection.quoted(listing(list(cards)))
            raise BadInput(f"{connection.label} has several models: {offered}. Choose one with --server-model.")
        self.name = next(iter(fitting), own_name.removeprefix("hf:"))
        self.card = cards.get(self.name, {})

    @property
    def bits_per_weight(self) -> float | None:
        """llama-server says."""
        with suppress(KeyError, TypeError, ZeroDivisionError):
            return float(8 * self.card["meta"]["size"] / self.card["meta"]["n_params"])
        return None

    def complete(self, prompt: Messages | str, tokens: int) -> Reply:
        """Greedily. Chats and plain text have an endpoint each."""
        endpoint, best = "completions" if isinstance(prompt, str) else "chat/completions", self._best[0]
        body = {"model": self.name, "max_tokens": tokens, "temperature": 0}
        body |= {"return_tokens_as_token_ids": True} if self.card.get("owned_by") == "vllm" else {}
        chat = {"messages": prompt, "logprobs": True, "top_logprobs": best}
        try:
            found = self.connection.call(
                endpoint, body | ({"prompt": prompt, "logprobs": best} if "/" not in endpoint else chat)
            )
        except Refused as refusal:
            if not re.search("log.?prob", str(refusal), re.I):
                raise
            if best == _BEST[-1]:
                raise BadInput(f"{self._has_none}\n{refusal}") from None
            self._best = [count for count in _BEST if count < best]
            return self.complete(prompt, tokens)
        with self._reading(endpoint):
            choice, count = found["choices"][0], (found.get("usage") or {}).get("prompt_tokens")
            text = choice.get("text") or (choice.get("message") or {}).get("content") or ""
            places = list(_places(choice.get("logprobs") or {}))
            if text and not places and tokens > 1:
                raise BadInput(self._has_none)
            if len(places) > tokens + 1 or not isinstance(text, str):
                raise ValueError("it holds more than was asked for")
            return Reply(places, text, int(count) if count else None)

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        found = self.connection.call("embeddings", {"model": self.name, "input": texts, "encoding_format": "float"})
        with self._reading("embeddings"):
            by_index = {row.get("index", at): row["embedding"] for at, row in enumerate(found["data"])}
            rows = [list(map(_number, by_index[at])) for at in range(len(texts))]
            if len(set(map(len, rows))) != 1:
                raise ValueError("its embeddings differ in length")
            return rows

    @property
    def _has_none(self) -> str:
        return f"{self.connection.label} gives no log-probabilities, and text alone can't show that it is the model."

    @contextmanager
    def _reading(self, endpoint: str) -> Iterator[None]:
        try:
            yield
        except ZooError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            why = self.connection.quoted(f"it has no {error}" if isinstance(error, KeyError) else str(error))
            raise BadInput(f"the reply of {self.connection.label}/{endpoint} is not OpenAI's: {why}") from None


def _places(logprobs: dict[str, Any]) -> Iterator[Place]:
    entries = logprobs.get("content")
    if entries is None:  # the older form, of plain completions
        tokens = logprobs.get("tokens") or []
        others = logprobs.get("top_logprobs") or [None] * len(tokens)
        entries = [
            {
                "token": token,
                "logprob": own,
                "top_logprobs": [{"token": k, "logprob": v} for k, v in (best or {}).items()],
            }
            for token, own, best in zip(tokens, logprobs.get("token_logprobs") or [], others, strict=True)
        ]
    for entry in entries:
        best = list(map(_listed, entry.get("top_logprobs") or ()))
        if sum(math.exp(min(one.logprob, 1)) for one in best or [_listed(entry)]) > _MOST_MASS:
            raise ValueError("its log-probabilities add up to more than 1, so they may be logits")
        yield Place(_listed(entry), best)


def _listed(entry: dict[str, Any]) -> Listed:
    logprob = _number(entry["logprob"])
    if numbered := _BY_ID.fullmatch(entry.get("token") or ""):
        return Listed(None, int(numbered[1]), logprob)
    spelling = bytes(list(entry["bytes"])) if entry.get("bytes") else entry["token"].encode(errors="replace")
    return Listed(spelling, entry["id"] if type(entry.get("id")) is int else None, logprob)


def _number(value: Any) -> float:
    """JSON has no NaN, so servers write null."""
    if value is not None and type(value) not in (int, float):
        raise TypeError(f"it has a {type(value).__name__} in place of a number")
    return math.nan if value is None else float(value)
