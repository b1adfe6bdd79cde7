"""transformers renames and stacks tensors as floats. This gives the results the encodings of the file's tensors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from zoo.checkpoints.tensor import Encoding
from zoo.validate.core.stored import Weight

_KEY = 8  # values, by which a piece is looked up


@dataclass(frozen=True)
class Joined:
    """Of tensors that lie end to end, as a mixture's experts do."""

    name: str
    bits: float
    pieces: tuple[tuple[Encoding, tuple[int, ...]], ...]  # each with its shape
    quantized: bool = True

    def steps(self, exact: np.ndarray) -> np.ndarray:
        runs = np.split(exact.ravel(), np.cumsum([np.prod(shape) for _, shape in self.pieces])[:-1])
        steps = [
            np.broadcast_to(encoding.steps(run.reshape(shape)), shape).ravel()
            for (encoding, shape), run in zip(self.pieces, runs, strict=True)
        ]
        return np.concatenate(steps).reshape(exact.shape)


def with_encodings(loaded: Sequence[Weight], saved: Sequence[Weight]) -> Iterator[Weight]:
    by_start = defaultdict(list)
    for piece in (piece for piece in saved if piece.values.numel()):
        by_start[_start(piece.values.flatten())].append(piece)
    for weight in loaded:
        rest, pieces = weight.values.flatten(), list[Weight]()
        while found := next((one for one in by_start.get(_start(rest), ()) if _begins(rest, one.values)), None):
            rest, pieces = rest[found.values.numel() :], [*pieces, found]
        coded = [piece.encoding for piece in pieces if piece.encoding.quantized]
        if len(rest) or not coded:
            yield weight
        elif pieces[0].values.shape == weight.values.shape:
            yield replace(weight, encoding=coded[0])
        else:
            parts = tuple((piece.encoding, tuple(piece.values.shape)) for piece in pieces)
            yield replace(weight, encoding=Joined(coded[0].name, min(one.bits for one in coded), parts))


def _start(values: torch.Tensor) -> tuple[float, ...]:
    return tuple(values[:_KEY].tolist())


def _begins(values: torch.Tensor, piece: torch.Tensor) -> bool:
    return torch.equal(values[: piece.numel()], piece.flatten().to(values))
