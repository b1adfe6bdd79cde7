"""Gives the tensors of a module that was loaded in float32 the types that its file has."""

from zoo.checkpoints import arrays
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.digest import fingerprint
from zoo.checkpoints.dtypes import DTYPES, is_float
from zoo.checkpoints.tensor import Tensor
from zoo.models.matching import pair_names


def in_stored_types(state: Checkpoint, stored: Checkpoint) -> Checkpoint:
    """transformers renames, splits and joins tensors as it loads them, so values pair those that names don't."""
    floats = {name: tensor for name, tensor in stored.items() if is_float(tensor.dtype)}
    types = sorted({tensor.dtype for tensor in floats.values()}, key=lambda dtype: (DTYPES[dtype].size, dtype))
    if types in ([], ["float32"]):
        return state
    by_name = pair_names(floats, state)
    unpaired = floats.keys() - by_name.values() if len(types) > 1 or "float64" in types else ()
    by_value = {_as_float32(floats[name]): name for name in sorted(unpaired)}

    untouched = set(stored.values())

    def restored(name: str, tensor: Tensor) -> Tensor:
        if tensor.dtype != "float32" or tensor.coding or tensor in untouched:
            return tensor
        own = fingerprint(tensor)
        twin = floats.get(by_name.get(name) or by_value.get(own, ""))
        if twin is not None and twin.dtype == "float64" and _as_float32(twin) == own:
            return arrays.from_array(twin.numpy())
        narrowed = (arrays.as_type(tensor, dtype) for dtype in ([twin.dtype] if twin else types))
        return next((exact for exact in narrowed if _as_float32(exact) == own), tensor)

    return state.mapped(restored)


def _as_float32(tensor: Tensor) -> str:
    return fingerprint(arrays.as_type(tensor, "float32"))
