"""Finds the first node at which one graph leaves another, with both in float64."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx_ir import Node, Value

from zoo.models.onnx.graph import bodies_of, reads
from zoo.models.onnx.walking import Values
from zoo.validate.backends.onnx import kinds
from zoo.validate.backends.onnx.reference.evaluator import Evaluator
from zoo.validate.backends.onnx.values import as_tensor, is_float
from zoo.validate.core import metrics

_BUCKETS, _SIGNS = 127, 127 * 521
_ALIKE, _AS_FAR = 0.5, 3
_TAKE_A_PART = ("Split", "Slice", "Gather", "GatherND", "GatherElements", "Compress")  # which vouches for no other


class Sketch(NamedTuple):
    """A few random sums of all the elements, which are as far apart as the tensors are."""

    shape: tuple[int, ...]
    sums: torch.Tensor
    is_float: bool

    @classmethod
    def of(cls, array: np.ndarray) -> "Sketch":
        values = as_tensor(array).double().flatten()
        if (masked := metrics.masks_in(values)) is not None:
            values = values.masked_fill(masked, -1)
        values = torch.nn.functional.pad(values.nan_to_num(1e30), (0, -len(values) % _BUCKETS))
        sums = sum((part * _signs()[: len(part)]).view(-1, _BUCKETS).sum(0) for part in values.split(_SIGNS))
        return cls(array.shape, torch.as_tensor(sums), is_float(array))

    def distance(self, other: "Sketch") -> float:
        return float((self.sums - other.sums).norm() / other.sums.norm().clamp(min=1e-300))


@cache
def _signs() -> torch.Tensor:
    return torch.randn(_SIGNS, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


class Sketching(Evaluator):
    def run(self, feed: Mapping[str, Any]) -> "Sketching":
        self.sketches: dict[Value, Sketch] = {}  # in the order in which they were first made
        self.varying = set(self.graph.inputs)
        self.walk(
            self.graph.nodes, self.graph.outputs, self.scope({one: feed[str(one.name)] for one in self.graph.inputs})
        )
        return self

    def step(self, node: Node, values: Values) -> None:
        for body in bodies_of(node).values():
            self.varying.update(body.inputs)
        super().step(node, values)
        if self.varying.intersection(reads(node)):
            self.varying.update(node.outputs)
        for value in (value for value in node.outputs if value.name and value not in self.sketches):
            if isinstance(held := values.get(value), np.ndarray) and held.dtype.kind not in "OSU":
                self.sketches[value] = Sketch.of(held)


class Difference(NamedTuple):
    nodes: list[Node]  # of the candidate, from the first that is wrong to the one that shows it
    result: Value
    counterpart: Value | None  # in the reference


def first_difference(candidate: Sketching, reference: Sketching, limit: float) -> Difference | None:
    """Values pair by name or by content. A node that leads to a right value is right."""
    outputs = zip(candidate.graph.outputs, reference.graph.outputs, strict=False)
    named = {own.name: one for own, one in outputs} | {value.name: value for value in reference.sketches}
    by_size = defaultdict(list)
    for value, sketch in reference.sketches.items():
        by_size[math.prod(sketch.shape), sketch.is_float].append(value)

    def nearest(sketch: Sketch) -> tuple[float, Value | None]:
        alike = by_size[math.prod(sketch.shape), True] if sketch.is_float else []
        found = ((sketch.distance(reference.sketches[one]), one) for one in alike)
        return min(found, key=lambda pair: pair[0], default=(math.inf, None))

    # Two exporters may give one number to different values. Otherwise, a value has to be what its name says.
    makers = ((one.producer(), named[one.name].producer()) for one in candidate.sketches if one.name in named)
    same = [own.op_type == other.op_type for own, other in makers if own and other]
    are_numbered = 2 * sum(same) < len(same)
    right, differing = set[Value](), dict[Value, float]()
    for value, sketch in candidate.sketches.items():
        twin = reference.sketches.get(named.get(value.name))  # type: ignore[arg-type]
        is_twin = twin is not None and twin.shape == sketch.shape and sketch.distance(twin) <= limit
        if is_twin or ((not twin or are_numbered) and nearest(sketch)[0] <= limit):
            right.update(_sources([value], right, _TAKE_A_PART) if sketch.is_float and sketch.sums.any() else [value])
        elif twin:
            differing[value] = sketch.distance(twin) if twin.shape == sketch.shape else math.inf
    if (shown := next((value for value in differing if value not in right), None)) is None:
        return None
    # A norm on one path undoes a wrong factor that another path shows. An honest rescaling is much further off.
    if not are_numbered and differing[shown] < math.inf:
        right -= {value for value, distance in differing.items() if distance <= _AS_FAR * differing[shown]}
    wrong = set(_sources([shown], right)) & candidate.varying | {shown}
    made = [value for value, one in candidate.sketches.items() if value in wrong and (one.is_float or value is shown)]
    nodes = list(dict.fromkeys(filter(None, (value.producer() for value in made))))
    distance, like = nearest(candidate.sketches[made[0]])
    if made[1:] and distance < _ALIKE and like and getattr(like.producer(), "op_type", "") == nodes[0].op_type:
        return Difference(nodes[:1], made[0], like)
    return Difference(nodes, shown, named[shown.name])


def _sources(values: Sequence[Value], stop: set[Value], not_through: Collection[str] = ()) -> Iterator[Value]:
    """These, and all whose elements went into them."""
    waiting, seen = list(values), set(values)
    while waiting:
        yield (value := waiting.pop())
        if (node := value.producer()) and node.op_type not in (*kinds.READ_NO_VALUES, *not_through):
            earlier = (*reads(node), *(one for body in bodies_of(node).values() for one in body.outputs))
            waiting += (new := [one for one in dict.fromkeys(earlier) if one not in seen and one not in stop])
            seen.update(new)
