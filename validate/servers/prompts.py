"""What a server is asked, and the tokens that the model's own files make of it."""

import datetime
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from zoo.errors import BadInput
from zoo.models.hard_texts import shipped_text
from zoo.models.texts import Texts
from zoo.validate.servers.protocol import Messages

_QUESTIONS = (
    *("Explain why the sky is blue.", "Write a short story about a lighthouse.", "How does a bicycle stay upright?"),
    *("Describe a market in winter.", "What makes a good teacher?", "Plan a day in a city by the sea."),
    *("Write a Python function that merges two lists.", "Why do rivers bend?", "Invent a board game, with its rules."),
    *("Compare trains with planes.", "Write a letter to an old friend.", "What should I cook tonight, and how?"),
)
_HARD = 'Sum 1234567 and 3.14:\tcafé, naïve, 東京, привет!  x=[1,2];\n\n"don\'t"'


@dataclass(frozen=True)
class Prompt:
    sent: Messages | str
    text: str  # as the model's template renders it
    encodings: list[list[int]]  # Several are right, where tokenizer.json and transformers disagree.


class Prompts:
    """A model without a chat template gets plain text."""

    def __init__(self, texts: Texts, seed: int, own_text: str | None = None) -> None:
        self.tokenizer: Any = texts.as_written or getattr(texts.loaded, "backend_tokenizer", None)
        if texts.loaded is None or self.tokenizer is None:
            raise BadInput(f"{texts.record.name} has no tokenizer, and a server takes text.")
        self.loaded, self.template, self.chance = texts.loaded, texts.template, random.Random(seed)
        self._text = own_text or shipped_text()
        self._questions = self.chance.sample(_QUESTIONS, len(_QUESTIONS))

    def chats(self, count: int) -> list[Prompt]:
        """Of one turn, and all of one form."""
        return self._made([[_said("user", self._questions.pop())] for _ in range(count)])

    def dialogues(self) -> list[Prompt]:
        """With a system message, and with an earlier turn."""
        first, second, third = (_said("user", self._questions.pop()) for _ in range(3))
        return self._made([[_said("system", "Be exact."), first], [second, _said("assistant", "Later."), third]])

    def hard(self) -> list[Prompt]:
        return self._made([[_said("user", _HARD)]])

    def with_one_passage(self, tokens: int) -> list[Prompt]:
        """Two that differ only after it."""
        ids = self.tokenizer.encode(self._text, add_special_tokens=False).ids
        start = self.chance.randrange(len(ids))
        passage = self.tokenizer.decode([ids[at % len(ids)] for at in range(start, start + tokens)]).replace(
            "\ufffd", ""
        )
        questions = ("Retell the start of this text.", "List the things that this text names.")
        return self._made([[_said("user", f"{passage.strip()}\n\n{question}")] for question in questions])

    def as_plain_text(self, prompt: Prompt) -> Prompt:
        """For the endpoint that applies no template, and adds BOS itself."""
        text = prompt.text.removeprefix(self.loaded.bos_token or "") if self.tokenizer.encode("").ids else prompt.text
        return Prompt(text, text, self._encodings([text], True))

    def _made(self, chats: Sequence[Messages]) -> list[Prompt]:
        if self.template is None:
            plain = ["\n".join(one["content"] for one in chat) + "\n" for chat in chats]
            return [Prompt(text, text, self._encodings([text], True)) for text in plain]
        dates = [
            {},
            {"date_string": f"{datetime.date.today():%d %b %Y}"},
        ]  # Only some servers tell a template the date.
        given = [{"messages": chat} | date for chat in chats for date in dates]
        texts = self.template.rendered(given, is_today=True).texts[::2]
        both = zip(chats, texts[::2], texts[1::2], strict=True)
        return [Prompt(chat, own[0], self._encodings(own, False)) for chat, *own in both if own[0] != "(refused)"]

    def _encodings(self, texts: Sequence[str], adds: bool) -> list[list[int]]:
        found = [self.tokenizer.encode(text, add_special_tokens=adds).ids for text in texts]
        found += [self.loaded(text, add_special_tokens=adds, verbose=False)["input_ids"] for text in texts]
        return list(map(list, dict.fromkeys(map(tuple, found))))


def _said(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
