"""Seeded property tests of the containers, written by their own libraries, and what must stay inside them."""

import gzip
import io
import tarfile
import tempfile
import zipfile
from pathlib import Path

import gguf
import h5py
import msgpack
import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st
from onnx import helper, numpy_helper
from support import MODERN

import zoo
from zoo.checkpoints import limits

pytestmark = pytest.mark.filterwarnings("ignore::zoo.ZooWarning")
ARRAYS = np_st.arrays(
    st.sampled_from(["float32", "float16", "float64", "int8", "int32", "int64"]), np_st.array_shapes(max_dims=4)
)
STATES = st.dictionaries(st.text("abé_0", min_size=1, max_size=40), ARRAYS, min_size=1, max_size=20)


def assert_reads(write, expected):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "MODEL.Weights"))
        with zoo.open_checkpoint(Path(folder, "MODEL.Weights")) as found:
            assert sorted(found) == sorted(expected)
            for name, array in expected.items():
                assert (found[name].dtype, found[name].shape) == (array.dtype.name, array.shape)
                assert found[name].numpy().tobytes() == array.tobytes()
            return found.skipped


@given(STATES, st.sampled_from([None, 8, 64, 4096]))
def test_gguf(state, alignment):
    def write(path):
        writer = gguf.GGUFWriter(path, "test")
        writer.add_token_list([f"token {number}" for number in range(600)])
        if alignment:
            writer.add_custom_alignment(alignment)
        for name, array in state.items():
            writer.add_tensor(name[:30] + str(len(writer.tensors[0])), array)
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()

    expected = {name[:30] + str(at): array for at, (name, array) in enumerate(state.items())}
    assert assert_reads(write, expected) == ["tokenizer.ggml.tokens"]


@given(STATES, st.sampled_from([{}, {"chunks": True}, {"compression": "gzip", "shuffle": True}]), st.sampled_from("<>"))
def test_hdf5(state, options, order):
    def write(path):
        with h5py.File(path, "w") as file:
            file["note"], file.attrs["mean"] = "text", np.ones(3)
            for name, array in state.items():
                file.create_dataset(f"layer/{name}", data=array.astype(array.dtype.newbyteorder(order)), **options)

    assert assert_reads(write, {f"layer.{name}": array for name, array in state.items()}) == [
        "mean (an attribute)",
        "note",
    ]


@given(STATES, st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text() | st.binary())
def test_flax(state, other):
    def extension(array):
        return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))

    data = msgpack.packb({"step": other, "params": {"layer": state}}, default=extension)
    expected = {f"layer.{name}": array for name, array in state.items()}
    assert assert_reads(lambda path: path.write_bytes(data), expected) == ["step"]


@given(st.lists(np_st.arrays("float32", np_st.array_shapes()), min_size=1, max_size=6))
def test_onnx_constants_in_nested_subgraphs(arrays):
    graph = helper.make_graph([], "innermost", [], [])
    for depth, array in enumerate(arrays):
        tensor, loop = numpy_helper.from_array(array, f"w{depth}"), helper.make_node("Loop", [], [], body=graph)
        constants = [helper.make_node("Constant", [], [tensor.name], value=tensor)] * (depth % 2)
        graph = helper.make_graph([*constants, loop], "graph", [], [], [] if constants else [tensor])
    data = helper.make_model(graph).SerializeToString()
    assert assert_reads(lambda path: path.write_bytes(data), {f"w{at}": array for at, array in enumerate(arrays)}) == []


@given(STATES, st.integers(0, 20))
def test_an_onnx_graph_that_was_written_in_two_parts(state, cut):
    tensors = [numpy_helper.from_array(array, name) for name, array in state.items()]
    parts = (helper.make_model(helper.make_graph([], "graph", [], [], own)) for own in (tensors[:cut], tensors[cut:]))
    data = b"".join(part.SerializeToString() for part in parts)
    stock = {one.name: numpy_helper.to_array(one) for one in onnx.load_from_string(data).graph.initializer}
    assert len(stock) == len(state) and assert_reads(lambda path: path.write_bytes(data), stock) == []


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(24, 40), torch.nn.Linear(20, 9)
        self.lstm = torch.nn.LSTM(40, 10, bidirectional=True)

    def forward(self, inputs):
        return self.last(self.lstm(self.first(inputs))[0][-1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("per_channel", [False, True])
def test_onnx_runtime_quantizer_gives_back_each_weight_in_its_name_and_shape(per_channel, cli):
    from onnxruntime.quantization import quantize_dynamic

    torch.manual_seed(0)
    torch.onnx.export(Recurrent(), (torch.ones(3, 1, 24),), "float.onnx", dynamo=False)
    quantize_dynamic("float.onnx", "int8.onnx", per_channel=per_channel)
    assert {"DynamicQuantizeLSTM", "MatMulInteger"} <= {node.op_type for node in onnx.load("int8.onnx").graph.node}
    assert sum(item["weights"] for item in cli("inspect", "int8.onnx", "--json").json["encodings"]) == 4
    assert cli("diff", "int8.onnx", "float.onnx", "--atol", 0.002).status == 0
    assert cli("diff", "int8.onnx", "float.onnx", "--atol", 0.0002).status == 1


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_hdf5_never_leads_outside_the_file(way, cli):
    with h5py.File("other.h5", "w") as file:
        file["values"] = np.ones(4)
    with h5py.File("model.h5", "w") as file:
        file["own"] = np.ones(4)
        if way == "link":
            file["far"] = h5py.ExternalLink("other.h5", "values")
        elif way == "storage":
            file.create_dataset("far", (4,), "f8", external=[("other.h5", 0, 32)])
        else:
            layout = h5py.VirtualLayout((4,), "f8")
            layout[:] = h5py.VirtualSource("other.h5", "values", (4,))
            file.create_virtual_dataset("far", layout)
    done = cli("inspect", "model.h5")
    assert done.status == 2 and "far" in done.err and "outside the file" in done.err


WEIGHTS = (MODERN / "pt_gz" / "expected.safetensors").read_bytes()


@pytest.mark.parametrize("kind", ["zip", "tar", "link"])
def test_an_archive_member_never_leads_outside(kind, cli):
    if kind == "zip":
        with zipfile.ZipFile("archive", "w") as archive:
            archive.writestr("../model.safetensors", WEIGHTS)
    else:
        member = tarfile.TarInfo("../model.safetensors" if kind == "tar" else "model.safetensors")
        if kind == "link":
            member.type, member.linkname = tarfile.SYMTYPE, str(MODERN / "pt_gz" / "expected.safetensors")
        else:
            member.size = len(WEIGHTS)
        with tarfile.open("archive", "w") as archive:
            archive.addfile(member, io.BytesIO(WEIGHTS))
    done = cli("inspect", "archive")
    assert done.status == 2 and ("is a link" if kind == "link" else "outside") in done.err


def test_two_checkpoints_in_an_archive_are_not_guessed_between(cli):
    with zipfile.ZipFile("both.zip", "w") as archive:
        archive.writestr("best.safetensors", WEIGHTS)
        archive.writestr("last.safetensors", WEIGHTS)
    done = cli("convert", "both.zip", "out.pt")
    assert done.status == 2 and "best.safetensors, last.safetensors" in done.err


def test_limits_apply_inside_wrappings(monkeypatch):
    data = WEIGHTS
    for _ in range(limits.ARCHIVES + 1):
        data = gzip.compress(data)
    Path("deep.gz").write_bytes(data)
    with pytest.raises(zoo.BadInput, match="archives in archives"):
        zoo.open_checkpoint("deep.gz")
    monkeypatch.setattr(limits, "EXPANSION_ALLOWANCE", 1 << 20)
    Path("large.gz").write_bytes(gzip.compress(WEIGHTS + bytes(1 << 23)))
    with h5py.File("large.h5", "w") as file:
        file.create_dataset("weight", (1 << 22,), "f4", chunks=(1024,))[0] = 1
    for name in ("large.gz", "large.h5"):
        with pytest.raises(zoo.BadInput, match="decompression limit"):
            zoo.open_checkpoint(name)
