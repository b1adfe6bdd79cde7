"""HDF5's datasets as lazy tensors. h5py only says where they lie, and unpacks those that are chunked.

The HDF5 library can crash or loop for ever on a damaged file, so it runs in a child process with a limit on each step.
"""

import errno
import json
import math
import os
import signal
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import h5py

from zoo.checkpoints import limits
from zoo.checkpoints.dtypes import DTYPES, FROM_NPY
from zoo.checkpoints.io.regions import CUT_SHORT, FileRegion, RegionFile
from zoo.checkpoints.io.stored import stored_tensor
from zoo.checkpoints.tensor import Tensor
from zoo.child import Child, Ended
from zoo.errors import BadInput, brief, from_os_error

_STEP_SECONDS = 2  # of processor time, for one link or one slab
_SLAB_BYTES = 16 << 20
_BUILT_IN_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF}
_ATTRIBUTES = ("name", "layer_names", "weight_names", "dtype")
_WRITER_ATTRIBUTES = ("backend", "keras_version")


@dataclass
class Tree:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by path
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)  # of groups, those that Keras names things with
    skipped: list[str] = field(default_factory=list)
    unpacked: list[BinaryIO] = field(default_factory=list)


def read_tree(region: FileRegion) -> Tree:
    with ExitStack() as on_failure:
        spool = on_failure.enter_context(tempfile.TemporaryFile())
        try:
            with Child(lambda parent: parent.send_bytes(_answer(region, spool))) as child:
                found = json.loads(child.receive())
        except Ended:
            raise BadInput(f"the HDF5 library crashes or hangs on it: {CUT_SHORT}") from None
        if "errno" in found:
            raise from_os_error(OSError(found["errno"], os.strerror(found["errno"])), "can't unpack it")
        if "error" in found:
            raise BadInput(found["error"])
        tree, shared = Tree({}, found["attributes"], found["skipped"], [spool]), dict[str, Tensor]()
        for path, (spooled, start, dtype, shape, big_endian) in found["datasets"].items():
            tensor = stored_tensor(
                FileRegion(spool) if spooled else region, dtype, tuple(shape), start, None, big_endian
            )
            tree.tensors[path] = shared.setdefault(str(found["datasets"][path]), tensor) if tensor.size else tensor
        on_failure.pop_all()
    return tree


def _answer(region: FileRegion, spool: BinaryIO) -> bytes:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    try:
        found = _listed(region, spool)
    except BadInput as error:
        found = {"error": str(error)}
    except Exception as error:
        found = {"error": f"its structure is corrupt ({brief(error)}): {CUT_SHORT}"}
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            found = {"errno": errno.ENOSPC}
    _allow_a_step()
    return json.dumps(found).encode()


def _allow_a_step(slabs: int = 1) -> None:
    signal.setitimer(signal.ITIMER_PROF, _STEP_SECONDS * slabs)


def _listed(region: FileRegion, spool: BinaryIO) -> dict[str, Any]:
    _allow_a_step()
    found: dict[str, Any] = {"datasets": {}, "attributes": {}, "skipped": []}
    root = h5py.File(RegionFile(region), "r")
    pending: list[tuple[str, Any, tuple[Any, ...]]] = [("", root["/"], ())]
    count = size = 0
    while pending:
        path, item, ancestors = pending.pop()
        _allow_a_step()
        limits.check_count(count := count + 1, spare=limits.TENSORS)
        limits.check_nesting(len(ancestors))
        unread = (name for name in item.attrs if name not in (*_ATTRIBUTES, *_WRITER_ATTRIBUTES))
        found["skipped"] += [f"{path}/{name} (an attribute)".lstrip("/") for name in unread]
        if isinstance(item, h5py.Dataset) and (dtype := _dtype(path, item)):
            limits.check_expansion(size := size + item.nbytes, region.size)
            found["datasets"][path] = [*_place(path, item, spool), dtype, item.shape, item.dtype.str[0] == ">"]
        elif not isinstance(item, h5py.Group) or item.id in ancestors:
            found["skipped"].append(path)
        else:
            found["attributes"][path] = _attributes(item)
            for name in reversed(list(item)):
                _allow_a_step()
                inner, link = f"{path}/{name}".lstrip("/"), item.get(name, getlink=True)
                if isinstance(link, h5py.HardLink):
                    pending.append((inner, item[name], (*ancestors, item.id)))
                elif isinstance(link, h5py.SoftLink):  # Following it could pass through an external one.
                    found["skipped"].append(f"{inner} (a link to {link.path})")
                else:
                    raise BadInput(f"{inner} is a link that leads outside the file")
    spool.flush()
    return found


def _attributes(item: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, bytes | str):
            return value.decode() if isinstance(value, bytes) else value
        return [plain(member) for member in value] if getattr(value, "ndim", 0) else None

    return {name: plain(item.attrs[name]) for name in _ATTRIBUTES if name in item.attrs}


def _dtype(path: str, dataset: Any) -> str | None:
    """None for text and the like."""
    if dataset.shape is None or dataset.dtype.kind in "OSU":
        return None
    stated = _attributes(dataset).get("dtype")  # Keras stores bfloat16 as opaque bytes.
    if dataset.dtype.kind == "V" and stated in DTYPES and DTYPES[stated].size == dataset.dtype.itemsize:
        return str(stated)
    if dataset.dtype.str[1:] not in FROM_NPY:
        raise BadInput(f"the dataset {path!r} has the unsupported type {dataset.dtype}")
    return FROM_NPY[dataset.dtype.str[1:]]


def _place(path: str, dataset: Any, spool: BinaryIO) -> tuple[bool, int]:
    """Whether its bytes are in the spool, and where they start."""
    plist = dataset.id.get_create_plist()
    if dataset.is_virtual or plist.get_external_count():
        raise BadInput(f"the values of {path!r} are stored outside the file")
    if not {plist.get_filter(index)[0] for index in range(plist.get_nfilters())} <= _BUILT_IN_FILTERS:
        raise BadInput(f"{path!r} is compressed by an HDF5 plug-in, which zoo does not load")
    if dataset.size and not dataset.id.get_storage_size():
        raise BadInput(f"no values were ever written to {path!r}")
    as_numpy_has_it = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    if (start := dataset.id.get_offset()) is not None and as_numpy_has_it:
        return False, start
    start = spool.tell()
    row_bytes = max(1, math.prod(dataset.shape[1:]) * dataset.dtype.itemsize)
    rows, is_array = max(1, _SLAB_BYTES // row_bytes), dataset.ndim and dataset.size
    for slab in [slice(row, row + rows) for row in range(0, len(dataset), rows)] if is_array else [...]:
        _allow_a_step(1 + row_bytes // _SLAB_BYTES)
        spool.write(dataset[slab].tobytes())
    return True, start
