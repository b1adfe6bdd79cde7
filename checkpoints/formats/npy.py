"""One NumPy array: a short header, then the values."""

import io
import struct

import numpy as np

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.dtypes import DTYPES, FROM_NPY
from zoo.checkpoints.io.regions import CUT_SHORT, FileRegion, Region
from zoo.checkpoints.io.stored import column_major_strides, stored_tensor
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

HEAD_BYTES = 10_240  # NumPy itself refuses longer headers


def read(region: FileRegion, key: str | None) -> Checkpoint:
    tensor = read_array("tensor", region, region.read(0, min(HEAD_BYTES, region.size)))
    if tensor is None:
        raise BadInput("it holds text or pickled objects, not an array of numbers")
    return Checkpoint({"tensor": tensor})


def read_array(name: str, region: Region, head: bytes) -> Tensor | None:
    """None for an array of text or objects."""
    file = io.BytesIO(head)
    old = np.lib.format.read_magic(file) == (1, 0)
    shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    if dtype.kind in "OUSMm":
        return None
    if dtype.str[1:] not in FROM_NPY:
        raise BadInput(
            f"the array {name!r} has the type {dtype.str}, which does not say what its bytes mean. NumPy saves "
            "bfloat16 and float8 as such void blobs: save them as safetensors, or widen them to float32 first."
        )
    strides = column_major_strides(shape) if fortran else None
    tensor = stored_tensor(region, FROM_NPY[dtype.str[1:]], shape, file.tell(), strides, dtype.str[0] == ">")
    if file.tell() + tensor.nbytes != region.size:
        raise BadInput(f"the array {name!r} does not fit its shape {shape}: {CUT_SHORT}")
    return tensor


def header(tensor: Tensor) -> bytes:
    info = DTYPES[tensor.dtype]
    text = repr({"descr": f"{'<' if info.size > 1 else '|'}{info.npy}", "fortran_order": False, "shape": tensor.shape})
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()
