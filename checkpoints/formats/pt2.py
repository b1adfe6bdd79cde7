"""`torch.export.save`'s archive: raw storages, and JSON that says how each tensor views one."""

import re
from functools import cache, partial
from typing import Any

from zoo.checkpoints import limits, sets
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.formats import torch_zip
from zoo.checkpoints.io import json_text
from zoo.checkpoints.io.zips import Archive
from zoo.checkpoints.pickles.tensors import Storage, TensorReader
from zoo.checkpoints.pickles.weights import WHOLE_FILE, find_weights
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

_DTYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), 1)),
    **dict(enumerate(("complex64", "complex128", "bool", "bfloat16"), 10)),
    **dict(enumerate(("uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"), 28)),
    **dict(enumerate(("float8_e8m0fnu", "uint32", "uint64"), 33)),
}
_CONFIG = re.compile(r"(.*)data/weights/([^/]+)_weights_config\.json")
_OLDER = re.compile(r"(.*/)?(serialized_state_dict|data/weights/[^/]+)\.pt")  # a whole torch.save, before 2.9
_BOOKKEEPING = re.compile(r"(.*/)?(archive_format|archive_version|byteorder|version|\.data/.*|.*_config\.json)")


def read_archive(archive: Archive, key: str | None) -> Checkpoint:
    programs = {found[2]: found[1] for name in archive.infos if (found := _CONFIG.fullmatch(name))}
    older = [name for name in archive.infos if _OLDER.fullmatch(name)]
    if len(programs) > 1:
        parts = {name: partial(_read_program, archive, root, name) for name, root in programs.items()}
        checkpoint = sets.one_of(parts, key, "it holds several exported programs")
    elif programs:
        ((name, root),) = programs.items()
        checkpoint = _read_program(archive, root, name, key)
    elif len(older) == 1:
        checkpoint = Checkpoint({})
        checkpoint.absorb(saved := find_weights(*_saved(archive, older[0], checkpoint), key))
        checkpoint.entries, checkpoint.key = saved.entries, saved.key
    else:
        raise BadInput("it is a .pt2 archive with no state dict in it, as when AOTInductor has compiled the weights in")
    read = ("data/weights/", "data/constants/") if programs else tuple(older)
    others = [
        name for name in archive.infos if not (_BOOKKEEPING.fullmatch(name) or any(part in name for part in read))
    ]
    checkpoint.skip(others)
    checkpoint.format, checkpoint.checksummed = "pt2", True
    return checkpoint


def _read_program(archive: Archive, root: str, program: str, key: str | None) -> Checkpoint:
    big_endian = root + "byteorder" in archive.infos and archive.read(root + "byteorder") == b"big"
    checkpoint, member = Checkpoint({}, key=key if key == WHOLE_FILE else None), cache(archive.member)
    views = TensorReader(lambda reference: reference, big_endian)

    def tensor(name: str, path: str, payload: dict[str, Any]) -> Tensor:
        if payload["use_pickle"]:
            saved, reader = _saved(archive, path, checkpoint)
            if not reader.is_tensor(saved):
                raise BadInput(f"{name!r} is a pickled object, not a tensor")
            return reader.read(saved)
        meta = payload["tensor_meta"]
        if meta["dtype"] not in _DTYPES:
            raise BadInput(f"the tensor {name!r} has the unknown type {meta['dtype']}")
        shape, strides = ([number["as_int"] for number in meta[part]] for part in ("sizes", "strides"))
        if not member(path).size and all(shape):
            raise BadInput(f"the tensor {name!r} was a fake or meta tensor, so the file holds no values for it")
        return views.view(
            Storage(path, member(path), _DTYPES[meta["dtype"]]), meta["storage_offset"]["as_int"], shape, strides
        )

    for kind in ("weights", "constants"):
        folder = f"{root}data/{kind}/"
        index = f"{folder}{program}_{kind}_config.json"
        listed = json_text.loads(archive.read(index), "index")["config"] if index in archive.infos else {}
        limits.check_count(len(listed))
        if kind == "constants" and key != WHOLE_FILE:
            checkpoint.skip(
                list(listed), f"left out constants that are not in the state dict (--key {WHOLE_FILE} takes them)"
            )
        else:
            checkpoint.entries |= {
                name: tensor(name, folder + entry["path_name"], entry) for name, entry in listed.items()
            }
    return checkpoint


def _saved(archive: Archive, name: str, owner: Checkpoint) -> tuple[Any, TensorReader]:
    region = archive.member(name).whole()
    if region.file is not archive.region.file:
        owner.unpacked.append(region.file)
    return torch_zip.saved_object(region)
