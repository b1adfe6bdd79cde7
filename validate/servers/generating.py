"""Does a server that writes text compute the model? Short chats come first, and longer texts if those are right."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from zoo.errors import BadInput
from zoo.models.texts import Texts
from zoo.progress import progress
from zoo.tasks.base import Task, mean_of
from zoo.tasks.figures import KL
from zoo.tasks.media.text import most_positions
from zoo.validate.core.findings import Divergence, Fault, Finding, FineTune, Gap, Measurement, Note
from zoo.validate.core.metrics import fault
from zoo.validate.core.reference import Reference
from zoo.validate.measure import shares
from zoo.validate.measure.case import Base
from zoo.validate.policy.estimates import AT_ONCE, LONG, REPEATED
from zoo.validate.servers import causes, variants
from zoo.validate.servers.connection import Refused
from zoo.validate.servers.prompts import Prompt, Prompts
from zoo.validate.servers.protocol import Server
from zoo.validate.servers.scoring import Scored, Scorer, Variant
from zoo.validate.servers.tokens import Vocabulary

_CHATS, _AT_ONCE, _WRITTEN, _FEWEST = 3, 4, 48, 24
_LONGEST, _SHORTEST, _MOST_WORK = 4200, 64, 3e11  # tokens, and weights times tokens
_BOS = "likely, its first token, BOS, is doubled or missing"
_MEANINGS = {
    LONG: "it is right on short prompts. Look at its rotary scaling, sliding window and cache",
    REPEATED: "it is right on a prompt that is new. Look at its prefix cache",
    AT_ONCE: "it is right on one request at a time. Look at its batching",
}


@dataclass
class Examination:
    server: Server
    task: Task
    reference: Reference
    passes: Callable[[Finding], bool]
    seed: int = 0
    base: Base | None = None
    long_tokens: int | None = None

    def __post_init__(self) -> None:
        self.prompts = Prompts(Texts(self.task.model.record), self.seed)
        self.scorer = Scorer(self.reference, self.task.module, Vocabulary(self.prompts.tokenizer))
        self.config = self.task.config.get_text_config()
        self.context = most_positions(self.config) or _LONGEST + 4 * _WRITTEN

    def findings(self) -> Iterator[Finding]:
        chats, dialogues = self._ask(self.prompts.chats(_CHATS)), self._ask(self.prompts.dialogues(), may_refuse=True)
        found = [*self._of_the_tokens(chats, dialogues, self._ask(self.prompts.hard(), 1, may_refuse=True))]
        short, is_read_alike = [*chats, *dialogues], all(map(self.passes, found))
        if _count(short) < _FEWEST and is_read_alike:
            raise BadInput(f"{self.server.connection.label} writes only {_count(short)} tokens that can be scored.")
        yield from found
        whole = self._divergence(KL, short) if _count(short) else None
        if not (whole and is_read_alike and self.passes(whole)):
            why = self._cause(short) if is_read_alike else "its prompt is another than the model's"
            yield from [replace(whole, hint=why)] if whole else []
            yield from self._of_the_fine_tune(short)
            yield from (Gap.of_check("inference", name, "the short chats fail already") for name in _MEANINGS)
            return
        others = {AT_ONCE: self._ask(self.prompts.chats(_AT_ONCE), at_once=True), **self._long_texts()}
        yield whole
        for name in _MEANINGS:
            yield from self._of_a_group(name, others.get(name, []), whole.figure.value)
        every = [*short, *(text for texts in others.values() for text in texts if not text.extra_tokens)]
        yield from self._of_the_fine_tune(every)
        longest = max(len(text.start) for text in every)
        yield Note(f"the server wrote {_count(every):,} tokens, after prompts of up to {longest:,}")

    def _ask(
        self, prompts: Sequence[Prompt], tokens: int = _WRITTEN, at_once: bool = False, may_refuse: bool = False
    ) -> list[Scored]:
        """With `may_refuse`, what does not fit the model's context is left out."""
        room = [self.context - max(map(len, prompt.encodings)) for prompt in prompts]
        if not may_refuse and min(room, default=0) < 2:
            raise BadInput(f"the model takes no chat, or its context of {self.context} tokens is too short for one.")
        asked = [(prompt, min(tokens, most)) for prompt, most in zip(prompts, room, strict=True) if most > 1]
        with progress("asking the server"), ThreadPoolExecutor(len(asked) if at_once else 1) as pool:
            replies = list(pool.map(lambda one: self.server.complete(one[0].sent, one[1]), asked))
        with progress("scoring its tokens"):
            return [self.scorer.scored(prompt, reply) for (prompt, _), reply in zip(asked, replies, strict=True)]

    def _long_texts(self) -> dict[str, list[Scored]]:
        """As long as the server takes."""
        weights = sum(held.numel() for held in self.reference.weights.values())
        tokens = self.long_tokens or min(_LONGEST, max(int(_MOST_WORK / weights), 512), self.context - 4 * _WRITTEN)
        while tokens >= _SHORTEST or tokens == self.long_tokens:
            try:
                first, second = self.prompts.with_one_passage(tokens)
                return {LONG: self._ask([first]), REPEATED: self._ask([second])}
            except Refused as refusal:
                if self.long_tokens or refusal.status not in (400, 413, 422):
                    raise
            tokens = tokens * 3 // 4
        return {}

    def _of_the_tokens(self, chats: list[Scored], dialogues: list[Scored], hard: list[Scored]) -> Iterator[Finding]:
        """Where the server is right about a chat as plain text, its tokenizer is not to blame."""
        if any(text.written.is_foreign for text in (*chats, *dialogues)):
            yield Fault("inference", "tokenizer", "the server writes tokens that the model does not have")
        if not all(text.prompt_tokens for text in chats):
            yield Gap.whole("the server's prompts", "it does not count their tokens, so only the KL can show them")
            return
        worst = max((*chats, *dialogues, *hard), key=lambda text: abs(text.extra_tokens))
        cutting = worst.extra_tokens
        if cutting and self.prompts.template:
            cutting *= not any(text.extra_tokens for text in (*chats, *dialogues))
            with suppress(BadInput):
                cutting = self._ask([self.prompts.as_plain_text(worst.prompt)], 1)[0].extra_tokens
        hint = _BOS if abs(cutting) == 1 else "it cuts text otherwise"
        yield Measurement("inference", "tokenizer", {"prompt": fault(_longer(cutting))}, hint=hint)
        if self.prompts.template and not cutting:
            extra = worst.extra_tokens
            hint = _BOS if abs(extra) == 1 else f"likely, {causes.TEMPLATE}"
            yield Measurement("inference", "chat template", {"prompt": fault(_longer(extra))}, hint=hint)

    def _of_a_group(self, name: str, texts: list[Scored], usual: float) -> Iterator[Finding]:
        if extra := max((text.extra_tokens for text in texts), key=abs, default=0):
            how = "It may cut the prompt to its context" if extra < 0 else "It cuts text otherwise"
            yield Fault("inference", name, f"{_longer(extra)}. {how}")
        elif _count(texts) < _FEWEST // 4:
            yield Gap.of_check("inference", name, "the server takes no such prompt, or writes next to nothing")
        else:
            yield self._divergence(name, texts, _MEANINGS[name], usual)

    def _divergence(self, name: str, texts: list[Scored], hint: str = "", usual: float | None = None) -> Divergence:
        values = torch.cat([text.kl() for text in texts])
        with progress("measuring what honest rounding costs"):
            runs = zip(texts, self.scorer.under(variants.HONEST, texts), strict=True)
        honest = float(torch.cat([text.kl(found=run) for text, run in runs]).mean())
        positions = torch.cat([text.positions for text in texts])
        by_position = [(int(at), float(values[positions == at].mean())) for at in positions.unique()]
        return Divergence(mean_of(name, values, "nats"), honest, len(values), by_position, hint, usual)

    @progress("looking for the cause")
    def _cause(self, texts: list[Scored]) -> str:
        def without_template() -> float:
            with suppress(BadInput):
                for text in self._ask([self.prompts.as_plain_text(texts[0].prompt)]) if self.prompts.template else ():
                    return float(text.kl().mean()) if _count([text]) >= _FEWEST // 2 else math.inf
            return math.inf

        rows = self.config.vocab_size
        return causes.cause_of(texts, self.scorer, rows, self.server.bits_per_weight, without_template)

    def _of_the_fine_tune(self, texts: list[Scored]) -> Iterator[FineTune]:
        if self.base and _count(texts):
            runs = zip(texts, self.scorer.under(Variant(self.base.weights), texts), strict=True)
            sums = [shares.of_logits(*(side[one.places] for side in (one.found, one.exact, run))) for one, run in runs]
            yield FineTune(None, {}, shares.share(shares.IN_PREDICTIONS, torch.cat(sums)))


def _count(texts: Sequence[Scored]) -> int:
    return sum(len(text.positions) for text in texts)


def _longer(extra: int) -> str | None:
    how = "more" if extra > 0 else "fewer"
    return f"the server makes {abs(extra)} tokens {how} of a prompt than the model's files do" if extra else None
