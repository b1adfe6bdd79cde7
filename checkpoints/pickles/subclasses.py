"""Tensor subclasses that wrap other tensors: DTensor, and torchao's."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from zoo.checkpoints import limits
from zoo.checkpoints.checkpoint import Piece
from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.pickles.containers import attributes, members
from zoo.checkpoints.pickles.machine import Call, Global
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

TensorOrNone = Callable[[Any], Tensor | None]
_HARMLESS = (
    *("torch._tensor._rebuild_from_type_v2", "torch._utils._rebuild_wrapper_subclass"),
    *("torch.serialization._get_layout", "torch.device", "torch.Size"),
)
_TORCHAO_SHELLS = ("AffineQuantizedTensor", "LinearActivationQuantizedTensor")


class Rebuilt(NamedTuple):
    """A call that a written pickle makes again."""

    path: str
    arguments: tuple[Any, ...]
    state: Any


def size_of(size: Any) -> tuple[int, ...]:
    return tuple(size.arguments[0] if isinstance(size, Call) else size)


def is_wrapper(value: Any) -> bool:
    made = isinstance(value, Call) and "._rebuild_from_type" in value.path
    return made and value.arguments[0].path.endswith("._rebuild_wrapper_subclass")


def fields_of(call: Call) -> dict[str, Any]:
    """The attributes that `_rebuild_from_type` would set."""
    holder = Call(None, ())
    holder.state = call.arguments[3]
    return attributes(holder)


def dtensor_piece(call: Call, shape: tuple[int, ...], tensor_in: TensorOrNone) -> Piece:
    fields = fields_of(call)
    local, spec = tensor_in(fields["_local_tensor"]), attributes(fields["_spec"])
    mesh = attributes(spec["mesh"])
    if local is None or mesh.get("_coordinate_on_dim") is None:
        raise BadInput("is a DTensor of which this rank holds no part: give the file of a rank that does")
    sizes, position = _mesh_shape(mesh, tensor_in), tuple(mesh["_coordinate_on_dim"])
    cuts = list(zip(spec["placements"], sizes, position, strict=True))
    # A strided shard is FSDP's cut of what tensor parallelism, later in the mesh, had already cut.
    strided = [cut for cut in cuts if cut[0].path.endswith("._StridedShard")]
    if len(strided) > 1:
        raise BadInput("is a DTensor with several strided shards, which zoo can't place")
    offsets, extents = [0] * len(shape), list(shape)
    for placement, count, index in [cut for cut in cuts if cut not in strided] + strided:
        kind = placement.path.rpartition(".")[2]
        if kind in ("Shard", "_StridedShard"):
            settings = attributes(placement) or dict(zip(("dim", "split_factor"), placement.state, strict=False))
            axis = settings["dim"]
            if kind == "_StridedShard" and settings.get("split_factor", settings.get("_split_factor")) != _later_cuts(
                cuts, placement, axis
            ):
                raise BadInput("is a DTensor with interleaved shards, which zoo can't place")
            step = -(-extents[axis] // count)
            start = min(index * step, extents[axis])
            offsets[axis], extents[axis] = offsets[axis] + start, min(step, extents[axis] - start)
        elif kind != "Replicate":
            raise BadInput(f"is a DTensor with the placement {kind}, so no rank holds its values: save full_tensor()")
    if local.shape != tuple(extents) and (local.size or math.prod(extents)):
        raise BadInput(
            f"is a DTensor whose shard has the shape {local.shape}, where its placements give {tuple(extents)}"
        )
    rank = sum(index * math.prod(sizes[axis + 1 :]) for axis, index in enumerate(position))
    return Piece(tuple(offsets), local, mesh.get("_rank", rank), math.prod(sizes))


def torchao_weight(call: Call, shape: tuple[int, ...], tensor_in: TensorOrNone) -> Tensor:
    from zoo.checkpoints.encodings import torchao

    # Older releases nest them: the codes are in the innermost, and the block size in the one around it.
    holder, state, depth = call, dict(fields_of(call)), 0
    while inner := state.pop("original_weight_tensor", None) or state.pop("tensor_impl", None):
        limits.check_nesting(depth := depth + 1)
        if holder.arguments[1].path.rpartition(".")[2] not in _TORCHAO_SHELLS or not is_wrapper(inner):
            break
        holder, state = inner, state | fields_of(inner)
    fields = {
        name: tensor_in(value) or (value.path.removeprefix("torch.") if isinstance(value, Global) else value)
        for name, value in state.items()
    }
    weight = torchao.decoded(holder.arguments[1].path.rpartition(".")[2], fields, shape)
    assert weight.coding is not None
    try:
        return replace(weight, coding=replace(weight.coding, subclass=_rebuilt(call, tensor_in, [0])))
    except _Foreign:
        return weight


class _Foreign(Exception):
    """A subclass names something that zoo will not put into a pickle of its own."""


def _rebuilt(value: Any, tensor_in: TensorOrNone, visits: list[int], depth: int = 0) -> Any:
    limits.check_nesting(depth)
    visits[0] += 1
    limits.check_count(visits[0])
    if not is_wrapper(value) and (tensor := tensor_in(value)):
        return tensor
    if isinstance(value, Global | Call):
        library, name = value.path.partition(".")[0], value.path.rpartition(".")[2]
        is_type = isinstance(value, Global) and value.path == f"torch.{name}" and (name in DTYPES or name[:-1] == "int")
        is_class = library == "torchao" and name[:1].isupper() and value.path.replace(".", "").isidentifier()
        if not (is_type or is_class or value.path in _HARMLESS):
            raise _Foreign
        if isinstance(value, Global):
            return value
        return Rebuilt(
            value.path, *(_rebuilt(part, tensor_in, visits, depth + 1) for part in (value.arguments, value.state))
        )
    if type(value) in (tuple, list):
        return type(value)(_rebuilt(member, tensor_in, visits, depth + 1) for member in value)
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: _rebuilt(member, tensor_in, visits, depth + 1) for key, member in value.items()}
    if not isinstance(value, bool | int | float | str | None):
        raise _Foreign
    return value


def _later_cuts(cuts: list[tuple[Call, int, int]], placement: Call, axis: int) -> int:
    later = cuts[[cut[0] for cut in cuts].index(placement) + 1 :]
    return math.prod(count for other, count, _ in later if next(iter(members(other).values()), None) == axis)


def _mesh_shape(mesh: dict[str, Any], tensor_in: TensorOrNone) -> tuple[int, ...]:
    """torch has kept it in three ways."""
    if ranks := tensor_in(mesh.get("mesh")):
        return ranks.shape
    layout = attributes(mesh["_layout"])
    axes = [attributes(axis)["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return tuple(
        math.prod(axis) if isinstance(axis, tuple) else axis for axis in ([axes] if isinstance(axes, int) else axes)
    )
