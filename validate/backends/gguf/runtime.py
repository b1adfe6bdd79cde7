"""A GGUF file as llama.cpp runs it on the CPU, and a copy of it in float32."""

import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from zoo.checkpoints.formats.gguf_header import Metadata
from zoo.checkpoints.formats.gguf_writing import write_in_float32
from zoo.checkpoints.reading import open_file
from zoo.errors import BadInput
from zoo.models.batch import Batch
from zoo.models.gguf.architectures import Architecture
from zoo.models.gguf.engine import Crashed, Engine
from zoo.progress import progress
from zoo.tasks.decoding import Generated
from zoo.validate.backends.gguf.locating import first_differing_layer
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.core.runtime import HALVES, Observation, RunFailed, Runtime, Setup, Steps, Work

_INPUTS = ("input_ids", "attention_mask", "position_ids")


@dataclass(frozen=True)
class GgufFile:
    path: Path  # of a split file, the first part
    metadata: Metadata
    slowdowns: tuple[float, ...]  # of the rotary frequencies, which it stores as a tensor
    engine: Engine | None = None  # where llama.cpp has loaded it


class LlamaRuntime(Runtime):
    """`copies` are tensors that the model ties to others. The float copy goes without, as the reference does."""

    executor = "llama.cpp"
    why_no_layers = "llama.cpp shows only its blocks, which are searched after a failure"
    why_no_generation = None
    takes_probes = False  # It runs each text by itself, so the other texts of a batch can't matter.

    def __init__(
        self, engine: Engine, file: GgufFile, architecture: Architecture, arithmetic: str, copies: Collection[str] = ()
    ) -> None:
        super().__init__()
        self.engine, self.file, self.architecture, self.copies = engine, file, architecture, copies
        self._arithmetic, self.stored_type = arithmetic, HALVES.get(arithmetic)
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        if arithmetic == "fp32" and engine.path == file.path:
            self.note("llama.cpp ran with a float32 cache and without flash attention. Its defaults round to 16 bits")

    @property
    def arithmetic(self) -> str:
        return self._arithmetic

    def why_not(self, stage: str) -> str | None:
        return "llama.cpp has no backward pass" if stage == "training" else None

    def float_copy(self) -> Runtime | None:
        if self.engine.exact:
            return None
        folder = tempfile.TemporaryDirectory(prefix="zoo-")
        path = Path(folder.name, "float32.gguf")
        with open_file(self.file.path) as stored:
            tensors = {name: tensor for name, tensor in stored.items() if name not in self.copies}
            with progress("writing a copy in float32", len(tensors)) as advance:
                write_in_float32(path, self.file.metadata, tensors, advance)
        copy = LlamaRuntime(Engine(path, exact=True), self.file, self.architecture, "fp32")
        copy._folder, copy.longest_text = folder, self.longest_text
        return copy

    def takes(self, batch: Batch) -> bool:
        """llama.cpp wants the positions of a text without a gap."""
        if "input_ids" not in batch.tensors or batch.inputs.keys() - set(_INPUTS):
            return False
        _, mask, positions = _columns(batch)
        return all((row[kept].diff() == 1).all() for row, kept in zip(positions, mask != 0, strict=True))

    def run(self, setup: Setup) -> Observation:
        if not self.takes(setup.batch):
            raise BadInput(f"llama.cpp takes {', '.join(_INPUTS)}, and no text with a gap in its positions")
        rows = zip(*(column.split(1) for column in _columns(setup.batch)), strict=True)
        return Observation({"logits": torch.cat([_Decoding(self.engine)(*row) for row in rows])})

    def generate(self, setup: Setup, source: Batch | None, work: Work, decided: Steps | None = None) -> Generated:
        return work(_Decoding(self.engine))

    def first_differing_layer(self, reference: Runtime, setup: Setup, limit: float) -> str | None:
        assert isinstance(reference, EagerRuntime)
        return first_differing_layer(reference, self.engine, self.architecture, setup, limit)

    def close(self) -> None:
        self.engine.close()
        if self._folder:
            self._folder.cleanup()


class _Decoding:
    """Padding is not fed: each row is a text of its own in llama.cpp's cache."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.anew = engine, True

    def __call__(self, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        kept = mask[:, -tokens.shape[1] :] != 0
        if not kept.any():
            raise BadInput("a text of the batch is all padding")
        fed = tokens[kept].numpy(), positions[kept].numpy(), np.nonzero(kept.numpy())[0]
        try:
            found = torch.from_numpy(self.engine.logits(*fed, self.anew))
        except Crashed as crash:
            raise RunFailed(f"does not run: {crash}") from None
        self.anew = False
        return found.new_zeros(*tokens.shape, found.shape[-1]).index_put_((kept,), found)


def _columns(batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    tokens = batch.tensors["input_ids"]
    positions = batch.tensors.get("position_ids", torch.arange(tokens.shape[1]))
    return tokens, batch.tensors.get("attention_mask", torch.ones_like(tokens)), positions.expand(tokens.shape)
