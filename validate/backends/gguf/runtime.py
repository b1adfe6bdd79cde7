"""A GGUF file as llama.cpp runs it on the CPU, and a copy of it in float32."""

import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from zoo.checkpoints.formats.gguf_header import Metadata
from zoo.checkpoints.formats.gguf_writing import write_in_float32
from zoo.checkpoints.reading import open_file
from zoo.errors import BadInput
from zoo.models.batch import Batch
from zoo.models.gguf.engine import Crashed, Engine
from zoo.models.sentence_steps import SentenceSteps
from zoo.progress import progress
from zoo.tasks.decoding import Generated
from zoo.tasks.embed import SENTENCE, TOKENS
from zoo.validate.backends.gguf.locating import first_differing_layer
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.core.decisions import ANY, Decision
from zoo.validate.core.rankings import TOP_K
from zoo.validate.core.runtime import HALVES, Observation, RunFailed, Runtime, Setup, Steps, Tensors, Watch, Work

_INPUTS = {"input_ids", "attention_mask", "position_ids", "token_type_ids"}
_OF_A_DECODER = {"decoder_input_ids", "decoder_attention_mask"}


@dataclass(frozen=True)
class GgufFile:
    path: Path  # of a split file, the first part
    metadata: Metadata
    slowdowns: Mapping[str, tuple[float, ...]]  # of the rotary frequencies, which it stores as tensors
    engine: Engine | None = None  # where llama.cpp has loaded it
    copies: Mapping[str, str] = field(default_factory=dict)  # tensors that the model ties to others
    routers: Mapping[int, str] = field(default_factory=dict)  # by block: the model's layer that chooses experts


@dataclass(frozen=True)
class Use:
    embeds: bool = False
    steps: SentenceSteps | None = None
    has_an_encoder: bool = False  # before its decoder


class LlamaRuntime(Runtime):
    executor = "llama.cpp"
    why_no_layers = "llama.cpp shows only its blocks, which are searched after a failure"
    why_no_generation = None
    takes_probes = False  # It runs each text by itself, so the other texts of a batch can't matter.

    def __init__(self, engine: Engine, file: GgufFile, use: Use, arithmetic: str) -> None:
        super().__init__()
        self.engine, self.file, self.use = engine, file, use
        self._arithmetic, self.stored_type = arithmetic, HALVES.get(arithmetic)
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        if arithmetic == "fp32" and engine.path == file.path:
            self.note("llama.cpp ran with a float32 cache and without flash attention. Its defaults round to 16 bits")
        if engine.exact and engine.gelu_by_erf:
            self.note("llama.cpp has the tanh form of this model's GELU. Its float32 run was given the exact one")

    @property
    def arithmetic(self) -> str:
        return self._arithmetic

    def why_not(self, stage: str) -> str | None:
        return "llama.cpp has no backward pass" if stage == "training" else None

    def float_copy(self) -> Runtime | None:
        """Its tied tensors are equal, as the reference's are."""
        if self.engine.exact:
            return None
        folder = tempfile.TemporaryDirectory(prefix="zoo-")
        path = Path(folder.name, "float32.gguf")
        with open_file(self.file.path) as stored:
            tensors = {name: stored[self.file.copies.get(name, name)] for name in stored}
            with progress("writing a copy in float32", len(tensors)) as advance:
                write_in_float32(path, self.file.metadata, tensors, advance)
        copy = LlamaRuntime(Engine(path, True, self.engine.gelu_by_erf), self.file, self.use, "fp32")
        copy._folder, copy.longest_text = folder, self.longest_text
        return copy

    def takes(self, batch: Batch) -> bool:
        """llama.cpp has no token types, and wants the positions of a text without a gap."""
        known = _INPUTS | (_OF_A_DECODER if self.use.has_an_encoder else set())
        if "input_ids" not in batch.tensors or batch.inputs.keys() - known:
            return False
        _, mask, positions = _columns(batch)
        has_no_gap = all((row[kept].diff() == 1).all() for row, kept in zip(positions, mask != 0, strict=True))
        return has_no_gap and not batch.tensors.get("token_type_ids", torch.zeros(1)).any()

    def run(self, setup: Setup) -> Observation:
        if not self.takes(batch := setup.batch):
            raise BadInput("llama.cpp takes input_ids, attention_mask, and position_ids without a gap")
        rows = [batch.rows(slice(at, at + 1)) for at in range(len(batch.tensors["input_ids"]))]
        with _as_a_failed_run():
            if self.use.embeds:
                embedded = list(map(self._embedded, rows))
                return Observation({name: torch.cat([one[name] for one in embedded]) for name in embedded[0]})
            steps: Steps = []
            prefix = "decoder_" * self.use.has_an_encoder
            logits = [_Decoding(self, row if prefix else None, steps)(*_columns(row, prefix)) for row in rows]
        routes = [replace(made[0], choices=torch.cat([one.choices for one in made])) for made in zip(*steps)]  # noqa: B905
        return Observation({"logits": torch.cat(logits)}, decisions=[routes] if routes else [])

    def watch(self, setup: Setup, layers: Collection[str] = ()) -> Watch | None:
        return Watch(self.run(setup), judged=[]) if self.file.routers else None

    def generate(self, setup: Setup, source: Batch | None, work: Work, decided: Steps | None = None) -> Generated:
        with _as_a_failed_run():
            return work(_Decoding(self, source, [] if decided is None else decided))

    def first_differing_layer(self, reference: Runtime, setup: Setup, limit: float) -> str | None:
        assert isinstance(reference, EagerRuntime)
        return first_differing_layer(reference, self.engine, self.run, setup, limit)

    def close(self) -> None:
        self.engine.close()
        if self._folder:
            self._folder.cleanup()

    def _embedded(self, row: Batch) -> Tensors:
        """llama.cpp pools and applies the file's dense layers, and leaves normalizing to its caller."""
        tokens, mask, _ = _columns(row)
        fed = _without_padding(tokens, mask != 0, tokens)[0]
        found = {TOKENS: _padded(self.engine.embedding(fed, is_pooled=False), mask != 0, 0)}
        if self.use.steps:
            if (pooled := self.engine.embedding(fed, is_pooled=True)) is None:
                raise RunFailed("names no pooling, so llama.cpp gives no embedding of a whole text")
            found[SENTENCE] = torch.from_numpy(pooled)[None]
            if self.use.steps.normalizes:
                found[SENTENCE] = torch.nn.functional.normalize(found[SENTENCE])
        return found


class _Decoding:
    """Padding is not fed: each row is a text of its own in llama.cpp's cache."""

    def __init__(self, runtime: LlamaRuntime, source: Batch | None, decided: Steps) -> None:
        self.engine, self.routers, self.source, self.decided = runtime.engine, runtime.file.routers, source, decided
        self.is_new = True

    def __call__(self, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        kept = mask[:, -tokens.shape[1] :] != 0
        if self.is_new:
            self.engine.forget(max(int(mask.numel()), _size_of(self.source)), len(tokens))
        if self.is_new and self.source:
            given, its_mask, places = _columns(self.source)
            self.engine.encode(*_without_padding(given, its_mask != 0, places))
        self.is_new = False
        logits, routes = self.engine.logits(*_without_padding(tokens, kept, positions))
        chosen = {self.routers[block]: held for block, held in routes.items() if block in self.routers}
        self.decided.append(
            [Decision(name, TOP_K, _padded(held, kept, ANY).flatten(0, 1).long()) for name, held in chosen.items()]
        )
        return _padded(logits, kept, 0)


@contextmanager
def _as_a_failed_run() -> Iterator[None]:
    try:
        yield
    except Crashed as crash:
        raise RunFailed(f"does not run: {crash}") from None


def _size_of(source: Batch | None) -> int:
    return source.tensors["input_ids"].numel() if source else 0


def _without_padding(tokens: torch.Tensor, kept: torch.Tensor, positions: torch.Tensor) -> list[np.ndarray]:
    if not kept.any():
        raise BadInput("a text of the batch is all padding")
    return [tokens[kept].numpy(), positions[kept].numpy(), np.nonzero(kept.numpy())[0]]


def _padded(rows: np.ndarray | None, kept: torch.Tensor, filling: int) -> torch.Tensor:
    found = torch.from_numpy(rows)
    return found.new_full((*kept.shape, found.shape[-1]), filling).index_put_((kept,), found)


def _columns(batch: Batch, prefix: str = "") -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    tokens = batch.tensors[f"{prefix}input_ids"]
    positions = batch.tensors.get(f"{prefix}position_ids", torch.arange(tokens.shape[1]))
    return tokens, batch.tensors.get(f"{prefix}attention_mask", torch.ones_like(tokens)), positions.expand(tokens.shape)
