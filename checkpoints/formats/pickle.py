"""A bare pickle of arrays: MegEngine's, Paddle's and Detectron's files, Jittor's with their trailer, or anyone's."""

import hashlib
from typing import Any

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.formats import torch_stream
from zoo.checkpoints.io.regions import CUT_SHORT, FileRegion
from zoo.checkpoints.pickles import paddle
from zoo.checkpoints.pickles.machine import Call, Unpickler
from zoo.checkpoints.pickles.numpy_objects import as_region
from zoo.checkpoints.pickles.tensors import Storage, TensorReader
from zoo.checkpoints.pickles.weights import find_weights
from zoo.errors import BadInput

_JITTOR_MARK = b"HCAJSLHD"
_JITTOR_TRAILER = 20 + len(_JITTOR_MARK)


def read(region: FileRegion, key: str | None) -> Checkpoint:
    has_trailer = region.size > _JITTOR_TRAILER and region.read(region.size - 8, 8) == _JITTOR_MARK
    if has_trailer:
        region = _verified_body(region)
    pickles = Unpickler(region)
    root = pickles.load()
    if "torch.distributed.checkpoint.metadata.Metadata" in pickles.named:
        raise BadInput("it is the index of a distributed checkpoint: name it .metadata, and give its folder")
    if pickles.position != region.size:
        raise BadInput(f"the pickle is followed by bytes that are no whole Jittor checksum: {CUT_SHORT}")
    reader = TensorReader(_embedded_storage)
    if paddle.is_paddle(root):
        checkpoint = find_weights(paddle.as_tree(root, reader), reader, key)
        # Its names are torch's and its linear weights are not, so a copy must still say where it came from.
        checkpoint.format = checkpoint.metadata["framework"] = "paddle"
        return checkpoint
    checkpoint = find_weights(root, reader, key)
    libraries = {path.partition(".")[0] for path in pickles.named}
    if has_trailer or libraries & {"jittor", "jittor_core"}:
        checkpoint.format = "jittor"
        if not has_trailer:
            checkpoint.warnings.append("it lacks Jittor's checksum at its end, so damage can't be detected")
    elif "megengine" in libraries:
        checkpoint.format = "megengine"
    elif checkpoint.key == "blobs":
        checkpoint.format = "caffe2-pickle"
    return checkpoint


def _verified_body(region: FileRegion) -> FileRegion:
    body = region.part(0, region.size - _JITTOR_TRAILER)
    digest = hashlib.sha1(usedforsecurity=False)
    for chunk in body.stream(0, body.size):
        digest.update(chunk)
    if digest.digest() != region.read(body.size, 20):
        raise BadInput("it does not match the SHA-1 checksum that Jittor put at its end: the file is damaged")
    return body


def _embedded_storage(call: Any) -> Storage:
    """Outside `torch.save`, a storage pickles itself as a whole file in the stream format."""
    if not isinstance(call, Call) or call.path != "torch.storage._load_from_bytes":
        raise BadInput("it refers to data outside the pickle: give the whole archive that this file came from")
    root, resolve, _ = torch_stream.read_save(as_region(call.arguments[0]))
    return resolve(root.reference)
