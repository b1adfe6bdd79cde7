"""NumPy's zip of arrays. zoo's note is in the zip's comments, where `numpy.load` does not take it for an array."""

import zipfile
from collections import deque
from itertools import chain
from typing import BinaryIO

import numpy as np

from zoo.checkpoints import notes
from zoo.checkpoints.arrays import mapped, numpy_dtype
from zoo.checkpoints.checkpoint import Checkpoint, listing
from zoo.checkpoints.digest import Provenance
from zoo.checkpoints.dtypes import DTYPES
from zoo.checkpoints.formats import npy
from zoo.checkpoints.io.zips import Archive, add_member
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

_MARK = b"zoo:"
_COMMENT_BYTES = 0xFFFF
_QUIET_NAN = 0x7FC00000


def read_archive(archive: Archive) -> Checkpoint:
    arrays, skipped = {}, []
    for member_name in archive.infos:
        name, member, tensor = member_name.removesuffix(".npy"), archive.member(member_name), None
        if member_name.endswith(".npy") and not member_name.startswith("__MACOSX/"):
            tensor = npy.read_array(name, member, member.head(npy.HEAD_BYTES))
            if tensor is None or not tensor.size:  # Nothing else will read it, so its header's CRC is checked now.
                deque(member.stream(0, member.size), maxlen=0)
        if tensor is None:
            skipped.append(name)
        else:
            arrays[name] = tensor
    if not arrays:
        raise BadInput(f"it holds only text or pickled objects ({listing(skipped)}), not arrays of numbers")
    note = {}
    if archive.zip.comment.startswith(_MARK):
        pieces = [archive.zip.comment, *(info.comment for info in archive.infos.values())]
        note = notes.loads(b"".join(pieces).removeprefix(_MARK))
    for name, dtype in note.get("widened", {}).items():
        if arrays[name].dtype != "float32" or DTYPES[dtype].npy:
            raise ValueError(f"the note on {name!r} does not fit it")
        arrays[name] = _narrowed(arrays[name], dtype)
    checkpoint = notes.restore(arrays, note)
    checkpoint.format, checkpoint.checksummed = "npz", True
    checkpoint.skip(skipped)
    return checkpoint


def write(checkpoint: Checkpoint, file: BinaryIO, provenance: Provenance, drop_tied: bool) -> None:
    arrays, note = notes.flatten(checkpoint, drop_tied)
    note["metadata"] = checkpoint.metadata
    note["widened"] = {name: tensor.dtype for name, tensor in arrays.items() if not DTYPES[tensor.dtype].npy}
    with zipfile.ZipFile(file, "w") as archive:
        for name, tensor in arrays.items():
            tensor = _widened(tensor) if name in note["widened"] else tensor
            header = npy.header(tensor)
            add_member(archive, f"{name}.npy", len(header) + tensor.nbytes, chain([header], tensor.stream()))
        text = _MARK + notes.dumps(note, provenance.final()).encode()
        first, *rest = (text[at : at + _COMMENT_BYTES] for at in range(0, len(text), _COMMENT_BYTES))
        if len(rest) > len(arrays):
            raise BadInput("the metadata is too large for an npz file: write .safetensors or .pt")
        archive.comment = first
        for info, piece in zip(archive.infolist(), rest, strict=False):
            info.comment = piece


def _widened(tensor: Tensor) -> Tensor:
    """As float32, which NumPy can name. A NaN keeps its bits in the payload, so narrowing gives them back."""

    def widen(start: int, block: np.ndarray) -> np.ndarray:
        wide = block.astype(np.float32)
        nan = np.isnan(wide)
        wide.view(np.uint32)[nan] = block.view(f"u{block.itemsize}")[nan].astype(np.uint32) | _QUIET_NAN
        return wide

    return mapped(tensor, "float32", widen)


def _narrowed(tensor: Tensor, dtype: str) -> Tensor:
    def narrow(start: int, wide: np.ndarray) -> np.ndarray:
        block, nan = wide.astype(numpy_dtype(dtype)), np.isnan(wide)
        block.view(f"u{block.itemsize}")[nan] = wide.view(np.uint32)[nan] & 0xFFFF
        return block

    return mapped(tensor, dtype, narrow)
