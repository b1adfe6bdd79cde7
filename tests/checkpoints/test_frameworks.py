import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from old_formats import MXNET_TYPES, caffe2_file, jittor_file, mxnet_file
from support import FRAMEWORKS

import zoo

TWINS = [path.with_suffix("") for path in sorted(FRAMEWORKS.glob("*/*.*.npz"))]


@pytest.mark.parametrize("path", TWINS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_sample_equals_its_twin(path):
    with zoo.open_checkpoint(path) as checkpoint, np.load(f"{path}.npz") as twin:
        assert sorted(checkpoint) == sorted(twin)
        for name, tensor in checkpoint.items():
            values = tensor.numpy().astype(np.float32) if tensor.dtype == "bfloat16" else tensor.numpy()
            assert (values.dtype, values.shape, values.tobytes()) == (
                twin[name].dtype,
                twin[name].shape,
                twin[name].tobytes(),
            )


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("megengine/dtypes_quantized.pkl", "megengine/expected_dtypes_quantized.npz"),
        ("megengine/mlp_qint8.pkl", "megengine/expected_mlp.npz"),
        ("caffe2/int8_init_net.pb", "caffe2/expected_int8.npz"),
    ],
)
def test_scales_survive_a_conversion(file, expected):
    zoo.convert_checkpoint(FRAMEWORKS / file, "a.safetensors")
    state, floats = zoo.load_checkpoint("a.safetensors"), zoo.load_checkpoint("a.safetensors", dequantize=True)
    wanted = np.load(FRAMEWORKS / expected)
    quantized = [key.removeprefix("dequantized/") for key in wanted if key.startswith("dequantized/")]
    assert quantized
    for name in quantized:
        assert state[name].dtype in (torch.qint8, torch.quint8, torch.qint32)
        assert state[name].q_scale() == pytest.approx(wanted[f"scale/{name}"].item())
        np.testing.assert_allclose(floats[name], wanted[f"dequantized/{name}"], rtol=1e-6)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("caffe2/predict_net.pb", "graph"),
        ("caffe2/param_init_net.pb", "initializer"),
        ("mxnet/smallnet-symbol.json", "graph"),
    ],
)
def test_files_without_weights_say_what_they_are(file, words):
    with pytest.raises(zoo.BadInput, match=words):
        zoo.open_checkpoint(FRAMEWORKS / file)


def test_the_scalar_that_mxnet_cannot_load_is_recovered():
    assert next(iter(zoo.load_checkpoint(FRAMEWORKS / "mxnet/unreadable_scalar_v2.params").values())).item() == 2.5


def test_jittors_hash_is_checked():
    data = bytearray((FRAMEWORKS / "jittor/smallnet.pkl").read_bytes())
    data[len(data) // 2] ^= 1
    Path("a.pkl").write_bytes(data)
    with pytest.raises(zoo.BadInput, match="SHA-1"):
        zoo.open_checkpoint("a.pkl")


@pytest.mark.parametrize(
    "file", ["mxnet/smallnet.params", "megengine/smallnet.pkl", "caffe2/init_net.pb", "jittor/smallnet.pkl"]
)
def test_a_cut_file_is_refused(file):
    Path("a").write_bytes((FRAMEWORKS / file).read_bytes()[:3000])
    with pytest.raises(zoo.BadInput, match="cut short"):
        zoo.load_checkpoint("a")


WRITERS = {f"mxnet {version}": (mxnet_file, version) for version in range(4)}
WRITERS |= {f"pickle {protocol}": (pickle.dumps, protocol) for protocol in range(6)}
WRITERS |= {"jittor": (jittor_file, 4), "caffe2": (caffe2_file, False), "caffe2 packed": (caffe2_file, True)}


@pytest.mark.parametrize("kind", WRITERS)
@given(data=st.data())
def test_any_file_of_the_format_is_read(kind, data):
    dtypes = st.sampled_from(["float32"] if "caffe2" in kind else MXNET_TYPES)
    values = arrays.arrays(dtypes, arrays.array_shapes(max_dims=3), elements={"allow_nan": False})
    state = data.draw(
        st.dictionaries(st.from_regex(r"w[a-c][0-9]_[wb]", fullmatch=True), values, min_size=1, max_size=4)
    )
    write, variant = WRITERS[kind]
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(write(state, variant))
        with zoo.open_checkpoint(file.name) as checkpoint:
            assert list(checkpoint) == list(state)
            for name, array in state.items():
                np.testing.assert_array_equal(checkpoint[name].numpy(), array, strict=True)
