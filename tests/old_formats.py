"""Writers of other frameworks' layouts, to make files beyond the samples."""

import hashlib
import pickle
import struct

MXNET_TYPES = ["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"]


def mxnet_file(state, version):
    parts = [struct.pack("<QQQ", 0x112, 0, len(state))]
    for array in state.values():
        shape = struct.pack(f"<i{array.ndim}q", array.ndim, *array.shape)
        head = {0: struct.pack(f"<I{array.ndim}I", array.ndim, *array.shape), 1: struct.pack("<I", 0xF993FAC8) + shape}
        parts.append(head.get(version) or struct.pack("<Ii", 0xF993FAC7 + version, 0) + shape)
        parts += [struct.pack("<iii", 1, 0, MXNET_TYPES.index(array.dtype.name)), array.tobytes()]
    parts.append(struct.pack("<Q", len(state)))
    return b"".join(parts + [struct.pack("<Q", len(name)) + name.encode() for name in state])


def jittor_file(state, protocol):
    body = pickle.dumps(state, protocol)
    return body + hashlib.sha1(body).digest() + b"HCAJSLHD"


def field(number, body):
    length, size = b"", len(body)
    while size > 127:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + body


def caffe2_file(state, packed):
    def fill(name, array):
        floats = field(5, array.tobytes()) if packed else b"".join(b"\x2d" + value.tobytes() for value in array.flat)
        shape = field(1, b"shape") + b"".join(bytes([0x30, size]) for size in array.shape)
        return (
            field(2, name.encode())
            + field(4, b"GivenTensorFill")
            + field(5, shape)
            + field(5, field(1, b"values") + floats)
        )

    return b"".join(field(2, fill(name, array)) for name, array in state.items())
