"""The ways in which exporters and ports lay out a tensor: transposed, cut up, joined, or with its gates reordered."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from zoo.models.paging import paged
from zoo.validate.core.origins import Origin

Arrangement = Callable[[torch.Tensor], torch.Tensor]
PIECES = (2, 3, 4)
_AXIS_ORDERS: dict[int, list[tuple[int, ...]]] = {
    2: [(1, 0)],
    3: [(2, 1, 0), (0, 2, 1), (1, 0, 2)],
    4: [(0, 2, 3, 1), (2, 3, 1, 0), (1, 0, 2, 3)],
}
_ONNX_GATES = ((0, 3, 1, 2), (1, 0, 2))  # of LSTM and GRU


def as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


@dataclass(frozen=True)
class Part:
    origin: Origin
    arrange: Arrangement = as_it_is
    share: float = 1.0  # of the origin's values that it holds

    @property
    def size(self) -> int:
        return round(self.share * self.origin.values.numel())

    @property
    def places(self) -> torch.Tensor:
        """Where in the origin each of its values is."""
        whole = self.origin.values
        return self.arrange(torch.arange(whole.numel()).view(whole.shape)).flatten()


@dataclass(frozen=True, eq=False)
class Form:
    """What one of the candidate's tensors should be."""

    parts: tuple[Part, ...]
    shape: torch.Size
    side_by_side: bool = False  # The parts are joined along the last axis, and not one after the other.
    order: torch.Tensor | None = None  # of the joined rows, or side by side of the columns, where they are interleaved

    @property
    def origin(self) -> Origin:
        return self.parts[0].origin

    @property
    def exact(self) -> torch.Tensor:
        return self.filled(lambda origin: origin.values)

    def filled(self, values_of: Callable[[Origin], torch.Tensor]) -> torch.Tensor:
        return self.joined([part.arrange(values_of(part.origin)) for part in self.parts])

    def joined(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        if self.order is not None:
            rows = torch.cat([piece.flatten() for piece in pieces]).view(len(self.order), -1)[self.order]
            turned = (*self.shape[:-2], *self.shape[:-3:-1])
            return rows.view(turned).mT.contiguous() if self.side_by_side else rows.view(self.shape)
        if len(pieces) == 1:
            return pieces[0].reshape(self.shape)
        count = self.shape[:-1].numel() if self.side_by_side else 1
        return torch.cat([piece.reshape(count, -1) for piece in pieces], 1).reshape(self.shape)

    def pieces(self, values: torch.Tensor) -> Sequence[torch.Tensor]:
        """The reverse of `joined`, but for the pieces' shapes."""
        if self.order is not None:
            rows = (values.mT if self.side_by_side else values).reshape(len(self.order), -1)
            values = rows[self.order.argsort().to(values.device)]
        elif self.side_by_side or len(self.parts) == 1:
            return pieces_of(values, len(self.parts), self.side_by_side)
        return values.flatten().split([part.size for part in self.parts])

    def restore(self, values: torch.Tensor, into: dict[Origin, torch.Tensor]) -> None:
        """Puts the values back in their origins' layout."""
        for part, piece in zip(self.parts, self.pieces(values), strict=True):
            whole = part.origin.values
            if part.arrange is as_it_is:
                into[part.origin] = paged(piece.reshape(whole.shape).to(whole.dtype).contiguous())
            else:
                so_far = into.get(part.origin, whole)
                into[part.origin] = paged(so_far.put(part.places, piece.flatten().to(whole.dtype)))


def solved(restored: dict[Origin, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {origin.name: origin.solve(values) for origin, values in restored.items() if origin.solve}


def pieces_of(values: torch.Tensor, count: int, side_by_side: bool) -> tuple[torch.Tensor, ...]:
    return (values,) if count == 1 else values.chunk(count, -1) if side_by_side else values.flatten().chunk(count)


def parts_of(origin: Origin) -> Iterator[Part]:
    """The plainest first."""
    shape = origin.values.shape
    cuts: list[tuple[Arrangement, float]] = [(as_it_is, 1.0)]
    if origin.name.rpartition(".")[2].startswith(("weight_ih", "weight_hh", "bias_ih", "bias_hh")) and shape:
        cuts += [(partial(_in_order, order), 1.0) for order in _ONNX_GATES if shape[0] % len(order) == 0]
    for axis in range(len(shape) if len(shape) <= 2 else 1):
        for count in (count for count in PIECES if shape[axis] % count == 0 and shape[axis] > count):
            size = shape[axis] // count
            spans = [(at * size, size) for at in range(count)] + [(size, 2 * size)] * (count == 3)  # keys and values
            cuts += [(partial(torch.narrow, dim=axis, start=at, length=n), n / shape[axis]) for at, n in spans]
    for cut, share in cuts:
        yield Part(origin, cut, share)
        if sum(size > 1 for size in shape) > 1:
            yield from (Part(origin, partial(_turned, cut, order), share) for order in _AXIS_ORDERS.get(len(shape), ()))


def _in_order(order: tuple[int, ...], tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat([tensor.chunk(len(order))[gate] for gate in order])


def _turned(cut: Arrangement, order: tuple[int, ...], tensor: torch.Tensor) -> torch.Tensor:
    return cut(tensor).permute(order)
