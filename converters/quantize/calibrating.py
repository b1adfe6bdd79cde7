"""Quantizes a decoder a block at a time. Each matrix also makes up for the rounding of those before it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from zoo.checkpoints.tensor import Tensor
from zoo.converters.quantize import matrices
from zoo.converters.quantize.decoder import Decoder
from zoo.converters.quantize.matrices import Moments, Rounded
from zoo.converters.quantize.packing import BlockType
from zoo.converters.quantize.sampling import sampled
from zoo.converters.quantize.texts import LENGTH, Texts
from zoo.errors import BadInput
from zoo.models.gguf.architectures import HEAD, TOKENS
from zoo.models.gguf.settings import Settings
from zoo.progress import progress

TEXTS = 32
_TOKENS_AT_ONCE = 1024
_VALUES_AT_ONCE = 1 << 23
Step = Callable[[Decoder, torch.Tensor], torch.Tensor]


@torch.no_grad()
def quantized(
    settings: Settings,
    tensors: Mapping[str, Tensor],
    types: Mapping[str, BlockType],
    texts: Texts,
    seed: int,
    device: torch.device,
) -> tuple[dict[str, np.ndarray], str]:
    """The rows of bytes of each matrix that has a type, and in words what they were calibrated on."""
    source, generator = Decoder(settings, tensors, device), torch.Generator().manual_seed(seed)
    given = torch.from_numpy(texts.calibration)[torch.randperm(len(texts.calibration), generator=generator)[:TEXTS]]
    length = min(LENGTH, settings.window or settings.context)
    ids, told = ([given], [f"{given.numel()} other tokens of that text"]) if len(given) else ([], [])
    if lacking := TEXTS - len(given):
        first = torch.randint(settings.vocabulary, (lacking, 1), generator=generator)
        starts = torch.cat([torch.tensor(texts.start, dtype=torch.long).expand(lacking, -1), first], 1)
        with progress("sampling text", lacking * (length - 1)) as advance:
            ids.append(sampled(source, starts, length, generator, advance))
        told.append(f"{lacking * length} tokens that the model sampled itself, with seed {seed}")
    calibration = Calibration(source, types, torch.cat(ids).to(device))
    with progress("quantizing blocks", settings.blocks + 1) as advance:
        for index in range(settings.blocks):
            calibration.quantize_block(index)
            advance(1)
        calibration.quantize_head()
    return calibration.blocks, " and ".join(told)


class Calibration:
    """Two copies of the model advance over the same text: the source, and the source as rounded so far."""

    def __init__(self, source: Decoder, types: Mapping[str, BlockType], ids: torch.Tensor) -> None:
        self.source, self.types = source, types
        self.copy = Decoder(source.settings, source.tensors, source.device)
        self.blocks: dict[str, np.ndarray] = {}  # each matrix's rows of bytes
        batches = ids.split(max(1, _TOKENS_AT_ONCE // ids.shape[1]))
        self._forget()  # Sampling needed the whole model. From here on, one block is loaded at a time.
        self.exact = [source.embedded(batch) for batch in batches]
        self.copy.loaded[f"{TOKENS}.weight"] = source.stored(f"{TOKENS}.weight")
        if source.head == HEAD and self._is_rounded(TOKENS):
            self._round([TOKENS], matrices.nearest)
        self.streams = [self.copy.embedded(batch) for batch in batches]
        self._forget()

    def quantize_block(self, index: int) -> None:
        block = f"blk.{index}."
        self._reading(f"{block}attn_norm", [f"{block}attn_{part}" for part in ("q", "k", "v", "qkv")])
        self._adding(f"{block}attn_output", lambda model, stream: model.attended(block, stream))
        self._reading(f"{block}ffn_norm", [f"{block}ffn_gate", f"{block}ffn_up"])
        self._adding(f"{block}ffn_down", lambda model, stream: model.activated(block, stream))
        self._forget()

    def quantize_head(self) -> None:
        """Its grid is too fine for a refit to stay near, and it may be the token table too."""
        self._reading("output_norm", [self.source.head], refits=False)

    def _reading(self, norm: str, layers: Sequence[str], refits: bool = True) -> None:
        """The layers that take a norm's output."""
        if not (layers := list(filter(self._is_rounded, layers))):
            return
        sums = Moments()
        for exact, stream in zip(self.exact, self.streams, strict=True):
            sums.add(self.copy.normed(norm, stream), self.source.normed(norm, exact))

        def rounded(rows: torch.Tensor, grid: matrices.Grid) -> Rounded:
            return (
                _fitted(rows, rows @ sums.cross, sums, grid)
                if refits
                else matrices.compensated(rows, sums.hessian, grid)
            )

        self._round(layers, rounded, sums)

    def _adding(self, layer: str, step: Step) -> None:
        """A layer that adds to the stream is fitted to bring the stream itself back to the source's."""
        sums, inputs = Moments(), []
        bias = self.source.bias(layer)
        for exact, stream in zip(self.exact, self.streams, strict=True):
            exact += self.source.linear(layer, step(self.source, exact))
            inputs.append(step(self.copy, stream))
            # Norms follow, so an error counts by its share of the stream. A first token's is thousands of times larger.
            sums.add(inputs[-1], exact - stream - bias, 1 / (exact.square().mean(-1) + self.source.settings.epsilon))
        if self._is_rounded(layer):
            wanted = iter(sums.cross.split(self._rows_at_once(sums.cross)))
            self._round([layer], lambda rows, grid: _fitted(rows, next(wanted), sums, grid), sums)
        for stream, given in zip(self.streams, inputs, strict=True):
            stream += self.copy.linear(layer, given)

    def _round(self, layers: Sequence[str], rounded: Callable[..., Rounded], sums: Moments | None = None) -> None:
        """Layers of one input have one width and type, and are rounded as one matrix."""
        names = [f"{layer}.weight" for layer in layers]
        kind, parts = self.types[names[0]], [self.source.stored(name) for name in names]
        if sums and not (sums.hessian.isfinite().all() and sums.cross.isfinite().all()):
            raise BadInput(f"the values that pass through {layers[0]} are not finite, so it can't be calibrated")
        joint = torch.cat(parts) if len(parts) > 1 else parts[0]
        is_read_again = layers[0].startswith("blk.") or sums is None  # Nothing follows the head.
        values, packed = joint.new_empty(joint.shape if is_read_again else 0, dtype=torch.float32), []
        for start in range(0, len(joint), step := self._rows_at_once(joint)):
            rows = joint[start : start + step].float()
            decoded = (found := rounded(rows, kind.grid)).values
            if not (rows.isfinite().all() and decoded.isfinite().all()):
                raise BadInput(f"{layers[0]} holds values that are not finite, or too large for a block's scale")
            packed.append(kind.packed(found))
            if is_read_again:
                values[start : start + step] = decoded
        sizes = [len(part) for part in parts]
        self.copy.loaded |= zip(names, values.split(sizes), strict=True) if is_read_again else {}
        self.blocks |= zip(names, np.split(np.concatenate(packed), np.cumsum(sizes)[:-1]), strict=True)

    def _is_rounded(self, layer: str) -> bool:
        return f"{layer}.weight" in self.types

    def _rows_at_once(self, matrix: torch.Tensor) -> int:
        return max(matrix.shape[1], _VALUES_AT_ONCE // matrix.shape[1])

    def _forget(self) -> None:
        self.source.loaded.clear()
        self.copy.loaded.clear()


def _fitted(rows: torch.Tensor, wanted: torch.Tensor, sums: Moments, grid: matrices.Grid) -> Rounded:
    refit = matrices.kept_near(matrices.refitted(rows, sums.hessian, wanted), rows, grid)
    return matrices.compensated(refit, sums.hessian, grid)
