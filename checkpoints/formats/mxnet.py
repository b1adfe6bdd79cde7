"""MXNet's `.params`: a count, one record for each array, then the names."""

import math

from zoo.checkpoints import limits
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.io.regions import CUT_SHORT, Cursor, FileRegion
from zoo.checkpoints.io.stored import stored_tensor
from zoo.checkpoints.tensor import Tensor, check_shape
from zoo.errors import BadInput

_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = range(3)
_TYPES = (
    *("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"),
    *("int16", "uint16", "uint32", "uint64", "bfloat16"),
)


def read(region: FileRegion, key: str | None) -> Checkpoint:
    try:
        return _read(region, v2_scalars=False)
    except BadInput as error:
        # In V2, rank 0 means "no array", yet MXNet also writes a real 0-d array that way, and can't load it back.
        try:
            return _read(region, v2_scalars=True)
        except BadInput:
            raise error from None


def _read(region: FileRegion, v2_scalars: bool) -> Checkpoint:
    cursor = Cursor(region, 16)
    count = cursor.number("Q")
    limits.check_count(count)
    arrays = [_record(cursor, v2_scalars) for _ in range(count)]
    named = cursor.number("Q")
    if named not in (0, count):
        raise BadInput(f"it has {count} arrays and {named} names: the file is damaged")
    names = [_name(cursor) for _ in range(named)] or [str(index) for index in range(count)]
    if cursor.position != region.size:
        raise BadInput("bytes follow the last name: the file is damaged")
    if len(set(names)) != count:
        raise BadInput("two of its arrays have one name")
    checkpoint = Checkpoint({name: array for name, array in zip(names, arrays, strict=True) if array is not None})
    if absent := [name for name in names if name not in checkpoint]:
        checkpoint.skip(absent, "skipped entries that hold no array")
    return checkpoint


def _name(cursor: Cursor) -> str:
    length = cursor.number("Q")
    limits.check_header(length, "name")
    return cursor.read(length).decode(errors="backslashreplace")


def _record(cursor: Cursor, v2_scalars: bool) -> Tensor | None:
    magic = cursor.number("I")
    storage = cursor.number("i") if magic in (_V2, _V3) else _DENSE
    if storage not in (_DENSE, _ROW_SPARSE, _CSR):
        raise BadInput(f"an array has the unknown storage type {storage}: the file is damaged")
    stored_shape = _shape(cursor) if storage != _DENSE else None
    # Before there was a magic number, a record began with its rank.
    shape = _shape(cursor) if magic in (_V1, _V2, _V3) else _sizes(cursor, magic, "I")
    if shape is None or (shape == () and magic != _V3 and not (magic == _V2 and v2_scalars)):
        return None
    cursor.unpack("ii")  # the device
    dtype = _dtype(cursor)
    if storage == _DENSE:
        return _values(cursor, dtype, shape)

    from zoo.checkpoints.arrays import csr_indices, densified

    index_types = [(_dtype(cursor), _shape(cursor)) for _ in range(1 if storage == _ROW_SPARSE else 2)]
    values = _values(cursor, dtype, stored_shape)
    indices = [_values(cursor, *index_type) for index_type in index_types]
    return densified(shape, values, lambda: csr_indices(*indices) if storage == _CSR else (indices[0].numpy(),))


def _shape(cursor: Cursor) -> tuple[int, ...] | None:
    """None where it is unknown, which marks an absent array."""
    rank = cursor.number("i")
    shape = None if rank == -1 else _sizes(cursor, rank, "q")
    return None if shape is None or -1 in shape else shape


def _sizes(cursor: Cursor, rank: int, code: str) -> tuple[int, ...]:
    if not 0 <= rank <= limits.DIMENSIONS:
        raise BadInput(f"an array claims {rank} dimensions: {CUT_SHORT}")
    return cursor.unpack(f"{rank}{code}")


def _dtype(cursor: Cursor) -> str:
    code = cursor.number("i")
    if code not in range(len(_TYPES)):
        raise BadInput(f"an array has the unknown type {code}: the file is damaged")
    return _TYPES[code]


def _values(cursor: Cursor, dtype: str, shape: tuple[int, ...] | None) -> Tensor:
    shape = (0,) if shape is None else shape
    check_shape(shape)
    return stored_tensor(cursor.take(math.prod(shape) * DTYPES[dtype].size), dtype, shape)
