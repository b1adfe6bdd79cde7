"""The formats: how each is recognised from a file's first bytes, and which module reads or writes it."""

import os
import re
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from zoo.errors import BadInput

HEAD_BYTES = 512
WEIGHT_SUFFIXES = (
    *(".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz", ".onnx", ".params", ".pkl", ".pb", ".gguf", ".h5"),
    *(".keras", ".msgpack", ".pdparams", ".pt2", ".nemo", ".distcp"),
)


class Reader(NamedTuple):
    name: str
    module: str
    signature: bytes  # a regular expression


_JSON_START = rb"(\xef\xbb\xbf)?\s*\{|\xff\xfe(\s\0)*\{\0"
# First match wins. A safetensors file starts with a length, whose low bytes can look like any other magic.
READERS = (
    Reader("safetensors", "safetensors", rb".{4}\0{4}\s*\{\s*[\"}]"),
    Reader("zip", "zip", rb"PK(\x03\x04|\x05\x06)"),
    Reader("npy", "npy", rb"\x93NUMPY"),
    Reader("gguf", "gguf", rb"GGUF"),
    Reader("hdf5", "keras", rb"\x89HDF\r\n\x1a\n"),
    Reader("compressed", "compressed", rb"\x1f\x8b\x08|BZh[1-9]1AY&SY|\xfd7zXZ\0"),
    Reader("mxnet", "mxnet", rb"\x12\x01\0{14}"),
    Reader("torch-tar", "torch_tar", rb".{257}ustar"),
    Reader("torch-stream", "torch_stream", rb".{0,13}l\xfc\x9cF\xf9 j\xa8P\x19|L119547037146038801333356"),
    Reader("shards", "shards", _JSON_START),
    Reader("safetensors", "safetensors", rb".{8}\{\""),
    Reader("pickle", "pickle", rb"\x80[\x02-\x05]|\([dl]p\d|[}\]][q(]|c[\w.]+\n[\w.]+\n"),
    Reader("flax", "flax", rb"([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf]|\xd9.)[ -~\xc2-\xf4]"),
    Reader("onnx", "onnx", rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]"),
    Reader("caffe2", "caffe2", rb"(\n[\0-\x7f][ -~]*?)?\x12[\x80-\xff]{0,4}[\0-\x7f][\n\x12]"),
)
_NOT_CHECKPOINTS = {
    rb"(\xef\xbb\xbf)?version https://git-lfs": "a git-LFS pointer, not the weights. Run `git lfs pull`.",
    rb"(\xef\xbb\xbf)?\s*<": "a web page or a server's error message (HTML or XML). Download the raw file again.",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": "a compressed archive. Unpack it first.",
    rb"\0+\Z": "all zeros at its start, as after an incomplete download. Download it again.",
}

WRITERS = {"safetensors": "safetensors", "torch": "torch_zip", "npz": "npz"}
ONNX, GGUF, FOLDER = "onnx", "gguf", "folder"
_OUTPUT_NAMES = {"safetensors": "safetensors", "npz": "npz", "onnx": ONNX, "gguf": GGUF} | dict.fromkeys(
    ("torch", "pt", "pth", "bin"), "torch"
)


def recognise(head: bytes) -> Reader | None:
    return next((reader for reader in READERS if re.match(reader.signature, head, re.S)), None)


def explain(head: bytes) -> str:
    """What a file that is no checkpoint seems to be."""
    if not head:
        return "it is empty (0 bytes). Download or copy it again."
    for signature, what in _NOT_CHECKPOINTS.items():
        if re.match(signature, head, re.S):
            return f"it is {what}"
    if re.fullmatch(rb"[\s -~]*", head):
        return f"it is text, not a checkpoint; perhaps a server's error message: {head[:80].decode().strip()!r}"
    return "it is in no format that zoo reads, or it is damaged or cut short at its start"


def format_module(module: str) -> ModuleType:
    return import_module(f"zoo.checkpoints.formats.{module}")


def output_format(dest: str | os.PathLike[str], to: str | None) -> str:
    """`dest` as it was typed: a Path has lost the slash at its end."""
    if (to.lower() == FOLDER) if to else os.fspath(dest).endswith("/"):
        return FOLDER
    asked = (to or Path(dest).suffix).lower().lstrip(".")
    if asked in _OUTPUT_NAMES:
        return _OUTPUT_NAMES[asked]
    if to:
        raise BadInput(f"--to takes safetensors, torch, npz, onnx, gguf or folder, not {to!r}")
    raise BadInput(
        f"{dest}: end the name in .safetensors, .pt, .pth, .bin, .npz, .onnx or .gguf, or in / for a model folder, "
        "or give --to FORMAT"
    )
