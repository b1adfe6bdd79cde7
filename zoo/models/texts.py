"""How a model's files turn text into tokens: its tokenizer, its special tokens and its chat template."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from zoo.child import Child, Ended
from zoo.errors import BadInput, Unavailable, blaming, install_hint
from zoo.models.companions import companion_files
from zoo.models.records import ModelRecord

_RENDERING_SECONDS = 20
_SPECIAL = ("bos_token", "eos_token", "unk_token")


def read_tokenizer(path: Path | None) -> Any:
    if path is None:
        return None
    try:
        import tokenizers
    except ImportError:
        raise Unavailable(f"a language model needs tokenizers: {install_hint('text')}") from None
    with blaming(f"can't read {path}"):
        return unlimited(tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")))


def unlimited(tokenizer: Any) -> Any:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


@dataclass(frozen=True)
class Texts:
    record: ModelRecord

    @cached_property
    def files(self) -> dict[str, Path]:
        return companion_files(self.record, or_cached=True)

    @cached_property
    def loaded(self) -> Any:
        """As transformers builds it, which may not be what tokenizer.json says. None where there is none."""
        from zoo.models import transformers_models

        with suppress(BadInput):
            return transformers_models.stock_tokenizer(self.record)

    @cached_property
    def as_written(self) -> Any:
        """tokenizer.json as other runtimes read it. None where there is none."""
        return read_tokenizer(self.files.get("tokenizer.json"))

    def settings(self, name: str) -> dict[str, Any] | None:
        if (path := self.files.get(name)) is None:
            return None
        with blaming(f"can't read {path}"):
            return dict(json.loads(path.read_bytes()))

    @property
    def template(self) -> "ChatTemplate | None":
        return self.templates_of(self.loaded).get("default")

    def templates_of(self, owner: Any) -> dict[str, "ChatTemplate"]:
        """Those of the tokenizer or of a processor, by name."""
        found = getattr(owner, "chat_template", None)
        tokens = {name: token for name in _SPECIAL if (token := getattr(self.loaded, name, None))}
        named = found if isinstance(found, dict) else {"default": found}
        return {name: ChatTemplate(text, tokens) for name, text in named.items() if text}


class Rendered(NamedTuple):
    texts: list[str]
    variables: set[str]  # that the template reads from its caller


@dataclass(frozen=True)
class ChatTemplate:
    text: str
    tokens: dict[str, str]  # the special ones, by the names under which a template uses them

    def rendered(self, chats: list[dict[str, Any]], is_today: bool = False) -> Rendered:
        """Each with a prompt for the answer and without. A template is code, so it gets a process and a sandbox."""
        given = [self.tokens | chat | {"add_generation_prompt": asks} for chat in chats for asks in (True, False)]
        try:
            with Child("zoo.models.rendering:serve") as child:
                child.send(json.dumps({"template": self.text, "given": given, "is_today": is_today}).encode())
                texts, variables = json.loads(child.receive(_RENDERING_SECONDS))
        except TimeoutError:
            raise BadInput(f"it does not end within {_RENDERING_SECONDS} seconds") from None
        except Ended as ended:
            raise BadInput(f"it can't be rendered: {ended.log[-1][:200] if ended.log else ended}") from None
        return Rendered(texts, set(variables))
