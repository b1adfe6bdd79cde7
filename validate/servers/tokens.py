"""Which of the model's tokens a server means. Most give no ids, and some lose spaces or parts of characters."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from zoo.validate.servers.protocol import Listed, Reply

_BYTE = re.compile("<0x([0-9A-F]{2})>")
_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]  # Byte-level BPE writes these bytes as themselves.
_AS_BYTES = {chr(byte): byte for byte in _PRINTED}
_AS_BYTES |= {chr(256 + at): byte for at, byte in enumerate(sorted(set(range(256)) - set(_PRINTED)))}
_LOST = "\ufffd".encode()
Option = tuple[list[int], float]  # the tokens that it may be, and its log-probability


class Written(NamedTuple):
    ids: list[int]
    options: list[list[Option]]  # for each of them
    is_foreign: bool = False  # It ends early at a token that the model does not have.


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        added = {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items()}
        is_of_bytes = "ByteLevel" in json.dumps(json.loads(tokenizer.to_str()).get("decoder"))
        self.special, self.spellings = set(added), dict[int, bytes]()
        self._ids: dict[bytes, list[int]] = defaultdict(list)
        for text, number in sorted(tokenizer.get_vocab().items(), key=lambda pair: bool(_BYTE.fullmatch(pair[0]))):
            self.spellings[number] = spelling = text.encode() if number in added else _spelled(text, is_of_bytes)
            self._ids[spelling].append(number)
        for number, spelling in self.spellings.items():
            if not is_of_bytes and spelling.startswith(b" "):  # Decoded by itself, it has no space before it.
                self._ids[spelling[1:]].append(number)

    def readings(self, reply: Reply) -> Iterator[Written]:
        """Two, where the text does not show whether its first token starts with a space."""
        firsts = self._candidates(reply.places[0].chosen) if reply.places else []
        for first in firsts[:2] if len(firsts) > 1 else [None]:
            yield self._read(reply, first)

    def _read(self, reply: Reply, first: int | None) -> Written:
        found, rest = Written([], []), reply.text.encode(errors="replace").lstrip(b" ")
        for chosen, best in reply.places:
            candidates = [first] if first is not None and not found.ids else self._candidates(chosen)
            if candidates[1:]:
                fitting = [one for one in candidates if rest.startswith(self.spellings[one])]
                candidates = sorted(fitting, key=lambda one: -len(self.spellings[one]))[:1] or candidates[:1]
            held_back = self._held_back(chosen)
            if not candidates or held_back is None:
                return found._replace(is_foreign=not candidates and self._is_whole(chosen))
            options = [(self._candidates(one), one.logprob) for one in best] or [(candidates, chosen.logprob)]
            found.ids.extend([*held_back, candidates[0]])
            found.options.extend([*[[]] * len(held_back), [one for one in options if one[0]]])
            spelling = b"".join(self.spellings.get(one, b"") for one in (*held_back, candidates[0]))
            rest = rest.removeprefix(spelling if found.ids[1:] else spelling.lstrip(b" "))
        return found

    def _candidates(self, token: Listed) -> list[int]:
        if token.id is not None:
            return [token.id] if token.id in self.spellings else []
        return self._ids.get(token.spelling, []) if token.spelling and _LOST not in token.spelling else []

    def _held_back(self, token: Listed) -> list[int] | None:
        """llama-server lists a token that ends inside a character only as a part of the next. None if unclear."""
        if token.id is None or not token.spelling or token.id in self.special:
            return []
        own = self.spellings.get(token.id, b"")
        before = token.spelling.removesuffix(own)
        if token.spelling in (own, own.removeprefix(b" ")):
            return []
        return (
            self._ids[before][:1] if len(before) == 1 and token.spelling.endswith(own) and before in self._ids else None
        )

    def _is_whole(self, token: Listed) -> bool:
        return token.id is None and bool(token.spelling) and bytes(token.spelling or b"").isascii()


def _spelled(token: str, is_of_bytes: bool) -> bytes:
    if is_of_bytes and all(letter in _AS_BYTES for letter in token):
        return bytes(map(_AS_BYTES.__getitem__, token))
    return bytes.fromhex(byte[1]) if (byte := _BYTE.fullmatch(token)) else token.replace("▁", " ").encode()
