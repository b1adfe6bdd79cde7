"""Weights that the quantizers themselves packed, against their own values; and what must not be guessed."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from safetensors.torch import load_file, save_file
from support import SAMPLES

import zoo

WRITERS = SAMPLES / "writers"
CASES = json.loads((WRITERS / "cases.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::zoo.ZooWarning")


def folder(case, settings=None, tensors=None, rename=lambda name: name, **model):
    """A setting of None is taken out."""
    Path("model").mkdir(exist_ok=True)
    if tensors is None:
        shutil.copy(WRITERS / f"{case}.safetensors", "model/model.safetensors")
    else:
        state = {rename(name): held for name, held in load_file(WRITERS / f"{case}.safetensors").items()} | tensors
        save_file(state, "model/model.safetensors")
    config = {
        key: value for key, value in ((CASES[case]["config"] or {}) | (settings or {})).items() if value is not None
    }
    Path("model/config.json").write_text(json.dumps(model | ({"quantization_config": config} if config else {})))
    return "model"


def decoded(source):
    return zoo.load_checkpoint(source, dequantize=True)


def assert_right(weight, case):
    expected = np.load(WRITERS / f"{case}.npy")  # Some of them round their scales to float16 afterwards.
    np.testing.assert_allclose(weight.numpy(), expected, rtol=1e-3, atol=1e-7, strict=True)


def assert_only_copied(source, reason):
    copy = zoo.convert_checkpoint(source, "copy.safetensors").files[0]
    for path in (source, copy):
        with pytest.raises(zoo.BadInput, match=reason):
            zoo.convert_checkpoint(path, "floats.safetensors", dtype="fp32")


@pytest.mark.parametrize("case", CASES)
def test_each_writers_file(case):
    if reason := CASES[case].get("refused"):
        return assert_only_copied(folder(case), reason)
    for source in (folder(case), zoo.convert_checkpoint("model", "copy.npz").files[0]):
        ((name, weight),) = decoded(source).items()
        assert name == CASES[case]["weight"]
        assert_right(weight, case)


def written_by(*tools):
    return {"meta": {"quantizer": list(tools)}}


OVERRIDDEN = {"bits": 4, "group_size": 128, "dynamic": {"-:lm_head": {}, "+:fc": {"bits": 2, "group_size": 16}}}
EIGHT_BITS = {"bits": 8, "group_size": 32}
SAME_MEANING = {
    "symmetric 3 bits from any writer": ("gptqmodel2_int3_symmetric", {"meta": None}),
    "symmetric 3 bits that name a later release": ("gptqmodel2_int3_symmetric", written_by("gptqmodel:7.7.0")),
    "the last release with words": ("gptqmodel2_int3", written_by("optimum:1.0", "gptqmodel:6.0.3")),
    "the first release with fields": ("gptqmodel7_int3", written_by("gptqmodel:7.0.0")),
    "one writer as text": ("gptqmodel2_int4", {"meta": {"quantizer": "gptqmodel:1.0.9"}}),
    "a layer's own bits": ("gptqmodel2_int2", OVERRIDDEN),
    "a layer's own blocks": (
        "gptqmodel7_fp8_block",
        {"weight_block_size": None, "dynamic": {"fc": {"weight_block_size": [16, 8]}}},
    ),
    "MLX's own bits": ("mlx_int8", {"bits": 4, "group_size": 64, "fc": EIGHT_BITS}),
    "MLX's own bits under a prefix": ("mlx_int8", {"bits": 4, "group_size": 64, "model.fc": EIGHT_BITS}),
    "settings that are off": ("ct_int8_asymmetric", {"transform_config": {}, "transformers_version": "5"}),
}


@pytest.mark.parametrize(("case", "settings"), SAME_MEANING.values(), ids=SAME_MEANING)
def test_other_configs_for_the_same_weights(case, settings):
    assert_right(decoded(folder(case, settings))["fc.weight"], case)


SHUFFLED = {"all": {"weights": {"num_bits": 3, "group_size": 16, "symmetric": False, "actorder": "group"}}}
NO_CONFIG = dict.fromkeys(CASES["gptqmodel7_fp8_row"]["config"])
UNKNOWN_MEANING = [
    ("gptqmodel2_int4", {"meta": None}, "zero point of 0"),
    ("gptqmodel2_int3", written_by("gptqmodel:6.1.0-dev"), "either of two ways"),
    ("gptqmodel7_int3", written_by("gptqmodel:7.0.0-dev"), "either of two ways"),
    ("gptqmodel7_int4", {"rotation": "hadamard"}, "sets rotation"),
    ("gptqmodel7_int3", {"format": "gptq_p"}, "gptq_p"),
    ("gptqmodel7_int3", {"dynamic": {"fc": {"format": "gptq_p"}}}, "gptq_p"),
    ("gptqmodel7_int4", {"bits": 8}, "do not fit"),
    ("autoround_int4", {"hadamard_config": {"block_size": 32}}, "sets hadamard_config"),
    ("autoawq_scaled_activation", {"format": "gemv"}, "gemv"),
    ("ct_int8_asymmetric", {"transform_config": {"config_groups": {"R1": {}}}}, "sets transform_config"),
    ("ct_int3_asymmetric", {"config_groups": SHUFFLED}, "g_idx is missing"),
    ("gptqmodel7_fp8_row", {"weight_scale_semantics": "other"}, "weight_scale_semantics"),
    ("gptqmodel7_fp8_row", NO_CONFIG, "may divide"),
    ("mlx_int8", {"a.fc": EIGHT_BITS, "b.fc": {"bits": 4, "group_size": 64}}, "several settings"),
]


@pytest.mark.parametrize(("case", "settings", "reason"), UNKNOWN_MEANING)
def test_settings_that_leave_the_values_open(case, settings, reason):
    assert_only_copied(folder(case, settings), reason)


def test_true_zero_points_under_the_first_formats_name():
    eights = torch.full((2, 4), 0x88888888 - 2**32, dtype=torch.int32)
    assert_only_copied(folder("gptqmodel2_int4", {"sym": True}, {"fc.qzeros": eights}), "gptq_v2")


ONE_OF_EACH = ["gptqmodel7_int4", "bnb_nf4_odd", "ct_int4_asymmetric", "gptqmodel7_fp8_row", "mlx_nvfp4"]


@pytest.mark.parametrize("case", ONE_OF_EACH)
@pytest.mark.parametrize("name", ["fc.signs", "fc.lora_A.weight", "fc.weight_mean", "act.scales", "qkv_smooth_scale"])
def test_a_tensor_that_no_scheme_explains(case, name):
    assert_only_copied(folder(case, tensors={name: torch.ones(32)}), name)


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_the_models_own_tensors_stay(case):
    own = {name: torch.ones(32) for name in ("fc.bias", "fc_norm.weight", "fc2.gain", "attention.q_scale")}
    rounding = {"fc.input_scale": torch.ones(()), "attention.k_scale": torch.ones(1)}
    assert set(decoded(folder(case, tensors=own | rounding))) == {"fc.weight", *own}


def test_a_shard_alone_may_lack_its_scales():
    folder("gptqmodel7_fp8_row")
    save_file({"fc.weight": load_file("model/model.safetensors")["fc.weight"]}, "model-00001-of-00002.safetensors")
    with pytest.raises(zoo.BadInput, match="one file of a set"):
        decoded("model-00001-of-00002.safetensors")


def test_a_scale_for_each_input_is_not_dropped():
    assert_only_copied(folder("gptqmodel7_fp8_row", tensors={"fc.input_scale": torch.ones(32)}), "fc.input_scale")


@pytest.mark.parametrize(
    ("activation", "layer"),
    [("gelu_impl", "dense_4h_to_h"), ("act", "down_proj"), ("act", "fc_out"), ("act", "c_proj")],
)
def test_awqs_scaled_activation_in_each_architecture(activation, layer):
    case = "autoawq_scaled_activation"
    source = folder(case, {}, {}, lambda name: name.replace("dense_4h_to_h", layer).replace("act", activation))
    ((name, weight),) = decoded(source).items()
    assert name == f"mlp.{layer}.weight"
    assert_right(weight, case)


def test_awqs_scaled_activation_before_an_unknown_layer():
    source = folder("autoawq_scaled_activation", {}, {}, lambda name: name.replace("dense_4h_to_h", "out"))
    assert_only_copied(source, "mlp.act.scales")


@pytest.mark.parametrize(("layer", "is_turned"), [("mlp.c_fc", True), ("lm_head", False)])
def test_gpt2s_head_is_no_conv1d(layer, is_turned):
    source = folder("gptqmodel7_int4", {}, {}, lambda name: name.replace("fc", layer), model_type="gpt2")
    weight = decoded(source)[f"{layer}.weight"]
    assert_right(weight.T if is_turned else weight, "gptqmodel7_int4")


def test_mlx_does_not_take_another_layers_settings():
    other = {f"vision.{name}": held for name, held in load_file(WRITERS / "mlx_int2.safetensors").items()}
    found = decoded(folder("mlx_int8", {"vision.fc": {"bits": 2, "group_size": 32}}, other))
    assert_right(found["fc.weight"], "mlx_int8")
    assert_right(found["vision.fc.weight"], "mlx_int2")


def test_a_transposed_view_of_torchaos():
    with pytest.raises(zoo.BadInput, match="transposed view"):
        decoded(WRITERS / "torchao_transposed.pt")


def test_fbgemms_square_experts_are_scaled_by_column():
    """transformers stores down_proj as [experts, inputs, outputs], and its scales as [experts, outputs, 1]."""
    scales = torch.arange(1.0, 9).view(2, 4, 1)
    state = {"experts.down_proj": torch.ones(2, 4, 4).to(torch.float8_e4m3fn), "experts.down_proj_scale": scales}
    save_file(state, "model.safetensors", {"quantization_config": '{"quant_method": "fbgemm_fp8"}'})
    assert torch.equal(decoded("model.safetensors")["experts.down_proj"], scales.mT.expand(2, 4, 4))


def test_modelopts_scales_may_be_swizzled_for_comfyui():
    state = {
        "fc.weight": torch.ones(128, 32, dtype=torch.uint8),
        "fc.weight_scale": torch.ones(128, 4).to(torch.float8_e4m3fn),
        "fc.weight_scale_2": torch.ones(()),
    }
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    save_file(state, "comfy.safetensors", {"quantization_config": json.dumps(config)})
    assert_only_copied("comfy.safetensors", "swizzled")
    save_file(state, "model.safetensors")
    Path("config.json").write_text(json.dumps({"quantization_config": config}))
    assert decoded(zoo.convert_checkpoint("model.safetensors", "copy.pt").files[0])["fc.weight"].shape == (128, 64)


def test_ggufs_nvfp4_with_an_overall_scale():
    writer = gguf.GGUFWriter("model.gguf", "test")
    writer.add_tensor("up.weight", np.ones((2, 36), np.uint8), raw_dtype=gguf.GGMLQuantizationType.NVFP4)
    writer.add_tensor("up.scale", np.float32([1e-4]))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    with pytest.raises(zoo.BadInput, match=r"up\.scale is beside"):
        decoded("model.gguf")


def graph_of(node, arrays, feed):
    """Saved as model.onnx."""
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(feed.dtype), feed.shape)
    made = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(
        [node], "g", [given], [made], [numpy_helper.from_array(arrays[name], name) for name in arrays]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), "model.onnx")


def assert_as_onnx_runtime(node, arrays, feed):
    graph_of(node, arrays, feed)
    (expected,) = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"]).run(None, {"x": feed})
    ((_, weight),) = decoded("model.onnx").items()
    np.testing.assert_allclose(weight.numpy(), expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("operator", ["MatMulNBits", "GatherBlockQuantized"])
def test_packed_bytes_mean_what_onnx_runtime_computes(operator, bits, has_zeros):
    random, settings = np.random.default_rng(0), {"domain": "com.microsoft", "bits": bits, "block_size": 16}
    codes, scales = random.integers(256, size=(5, 3, 2 * bits), dtype=np.uint8), random.random((5, 3), np.float32)
    zeros = {"z": random.integers(256, size=(5, -(-3 * bits // 8)), dtype=np.uint8)} if has_zeros else {}
    if operator == "MatMulNBits":
        node = helper.make_node(operator, ["x", "w", "s", *zeros], ["y"], K=48, N=5, **settings)
        assert_as_onnx_runtime(node, {"w": codes, "s": scales} | zeros, np.eye(48, dtype=np.float32))
    else:
        node = helper.make_node(operator, ["w", "x", "s", *zeros], ["y"], quantize_axis=1, **settings)
        assert_as_onnx_runtime(node, {"w": codes.reshape(5, -1), "s": scales} | zeros, np.arange(5))


@pytest.mark.parametrize(("operator", "shape"), [("MatMulBnb4", (64,)), ("QMoE", (2, 8, 4)), ("MatMulInteger", (8, 8))])
def test_codes_of_an_operator_that_zoo_does_not_decode(operator, shape):
    node = helper.make_node(operator, ["x", "a", "b"], ["y"], domain="com.microsoft")
    graph_of(node, {"a": np.ones(shape, np.uint8), "b": np.ones(8, np.float32)}, np.eye(8, dtype=np.float32))
    assert_only_copied("model.onnx", f"codes of a {operator}")
