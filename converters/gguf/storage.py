"""Which of GGUF's types each tensor gets, and the encodings that need no calibration."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import gguf
import numpy as np

from zoo.checkpoints.checkpoint import listing
from zoo.checkpoints.encodings import ggml, rows
from zoo.checkpoints.formats.gguf import PLAIN_TYPES
from zoo.checkpoints.io.streams import viewed
from zoo.checkpoints.tensor import Tensor
from zoo.converters.weights.cast import cast_tensor
from zoo.errors import BadInput
from zoo.models.gguf.architectures import HEAD, POSITIONS, ROUTER, TOKENS

_OF_DTYPE = {dtype: kind for kind, dtype in PLAIN_TYPES.items()} | {"float64": "F32"}


@dataclass(frozen=True)
class Recipe:
    """Each tensor gets the first of its types that suits its width, and failing all, 16 bits."""

    file_type: str  # llama.cpp's label
    rounding: str  # the kind of loss whose limits apply
    matrices: tuple[str, ...]
    head: tuple[str, ...] = ()  # where it differs
    calibrates: bool = False


RECIPES = {
    "float32": Recipe("ALL_F32", "float16", ("F32",)),
    "float16": Recipe("MOSTLY_F16", "float16", ("F16",)),
    "bfloat16": Recipe("MOSTLY_BF16", "bfloat16", ("BF16",)),
    "q8_0": Recipe("MOSTLY_Q8_0", "int8", ("Q8_0",)),
    "q4_0": Recipe("MOSTLY_Q4_0", "int4", ("Q4_0",), ("Q6_K", "Q8_0"), calibrates=True),
    "q4_k": Recipe("MOSTLY_Q4_K_S", "int4", ("Q4_K", "Q4_0"), ("Q6_K", "Q8_0"), calibrates=True),
}


def types_of(
    tensors: Mapping[str, Tensor], recipe: Recipe | None, spared: Collection[str], notes: list[str]
) -> dict[str, str]:
    """Without a recipe a matrix keeps its type. llama.cpp computes with the other tensors only in float32."""
    head, types, misfits = head_in(tensors), {}, defaultdict(list)
    for name, tensor in tensors.items():
        if len(tensor.shape) < 2 or name.split(".")[-2] in (POSITIONS, ROUTER):
            types[name] = "F32"
        elif recipe is None or name in spared:
            types[name] = _OF_DTYPE[tensor.dtype]
        else:
            wanted = recipe.head if name == head and recipe.head else recipe.matrices
            fitting = (kind for kind in wanted if tensor.shape[-1] % block_length(kind) == 0)
            types[name] = next(fitting, "BF16" if tensor.dtype == "bfloat16" else "F16")
            if types[name] != wanted[0]:
                misfits[wanted[0], types[name]].append(name)
    for (first, given), names in misfits.items():
        notes.append(
            f"{first} needs a width that is a multiple of {block_length(first)}. In {given}: {listing(names, 3)}"
        )
    return types


def head_in(names: Collection[str]) -> str:
    return f"{HEAD}.weight" if f"{HEAD}.weight" in names else f"{TOKENS}.weight"


def block_length(kind: str) -> int:
    return ggml.block_bytes(gguf.GGMLQuantizationType[kind])[0]


def encoded(label: str, tensor: Tensor, kind: str) -> Tensor:
    """Floats, or the rows of bytes of a block type. `label` names the tensor in errors."""
    if kind in PLAIN_TYPES:
        return cast_tensor(label, tensor, PLAIN_TYPES[kind])
    block_type = gguf.GGMLQuantizationType[kind]
    length, size = ggml.block_bytes(block_type)

    def encode(values: np.ndarray) -> np.ndarray:
        blocks = getattr(gguf.quants, kind).quantize_blocks(values.astype(np.float32).reshape(-1, length))
        if not np.isfinite(blocks[:, :2].copy().view(np.float16)).all():
            raise BadInput(f"{label} holds values that are not finite, or too large for {kind}'s scales.")
        return np.asarray(blocks).reshape(len(values), -1)

    return rows.by_rows(tensor, "uint8", tensor.shape[-1] // length * size, encode)


def as_weight(stored: Tensor, kind: str, shape: tuple[int, ...]) -> Tensor:
    """What `encoded` gave, as a tensor that knows its type and decodes itself."""
    if kind in PLAIN_TYPES:
        return stored
    return ggml.decoded(viewed(stored, (stored.size,)), gguf.GGMLQuantizationType[kind], shape)
