"""The float64 evaluator, held to ONNX's own cases and to ONNX Runtime's kernels."""

import random
from pathlib import Path

import ml_dtypes
import node_cases
import numpy as np
import pytest
import torch
from graphs import in_onnx_runtime, noise, of_one_node
from torch.nn import functional

from zoo.models.onnx.graph import Graph
from zoo.validate.backends.onnx.reference.evaluator import Evaluator

MS = {"domain": "com.microsoft"}


def evaluated(model, feed):
    graph = Graph(model, Path("a.onnx"))
    evaluator = Evaluator(graph, node_cases.NoKernels())
    return evaluator.walk(graph.nodes, graph.outputs, evaluator.scope({one: feed[one.name] for one in graph.inputs}))


def assert_as_in_onnx_runtime(*node, within=1e-4, **settings):
    model, feed = of_one_node(*node, **settings)
    for found, wanted in zip(evaluated(model, feed), in_onnx_runtime(model, feed), strict=True):
        assert found.shape == wanted.shape, settings
        room = 1 if wanted.dtype.itemsize == 1 else within * np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(found.astype(float), wanted.astype(float), 0, room, err_msg=str(settings))


def codes(*shape, kind=np.uint8, most=127):
    return np.random.default_rng(shape).integers(0 if kind == np.uint8 else -most // 2, most // 2, shape).astype(kind)


def scales(*shape):
    return np.abs(noise(*shape)) / 50 + np.float32(0.01)


def test_onnxs_own_node_cases():
    found = node_cases.outcomes()
    assert not found[node_cases.WRONG]
    assert len(found[node_cases.RIGHT]) > 0.985 * sum(map(len, found.values())) > 1200


def window(chance, rank, dilates=True):
    kernel = [chance.randint(1, 3) for _ in range(rank)]
    settings = {"kernel_shape": kernel, "strides": [chance.randint(1, 3) for _ in range(rank)]}
    if chance.random() < 0.3:
        return settings | {
            "auto_pad": chance.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]),
            "strides": [min(pair) for pair in zip(kernel, settings["strides"], strict=True)],
        }
    settings["pads"] = [chance.randrange(size) for size in kernel * 2]
    return settings | ({"dilations": [chance.randint(1, 2) for _ in range(rank)]} if dilates else {})


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
def test_windows(kind):
    for seed in range(40):
        chance = random.Random(seed)
        rank = chance.randint(1, 3)
        x, settings = noise(2, 4, *(chance.randint(6, 9) for _ in range(rank))), window(chance, rank)
        operands, results = [x], 1
        if "Conv" in kind:
            groups = settings["group"] = chance.choice([1, 2, 4])
            operands += [noise(4, 4 // groups, *settings["kernel_shape"]), noise(4)]
            if kind == "ConvTranspose":
                settings["output_padding"] = [chance.randrange(step) for step in settings["strides"]]
        else:
            settings["ceil_mode"] = int("pads" in settings and chance.random() < 0.5)
            settings |= {"count_include_pad": chance.randint(0, 1)} if kind == "AveragePool" else {}
            results = chance.randint(1, 2) if kind == "MaxPool" else 1
        assert_as_in_onnx_runtime(kind, operands, results, **settings)


def test_resizing():
    ways = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric"]
    for seed in range(150):
        chance = random.Random(seed)
        x, mode = (
            noise(1, 2, chance.randint(2, 12), chance.randint(2, 12)),
            chance.choice(["nearest", "linear", "cubic"]),
        )
        settings = {"mode": mode, "coordinate_transformation_mode": chance.choice(ways)}
        settings["nearest_mode"] = chance.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
        factors = np.array([1, 1, *chance.choices([0.5, 0.7, 1.5, 2, 3], k=2)], np.float32)
        sizes = np.array([1, 2, chance.randint(2, 20), chance.randint(2, 20)])
        assert_as_in_onnx_runtime("Resize", [x, None, factors] if seed % 2 else [x, None, None, sizes], **settings)


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_recurrent_layers_with_lengths(kind, gates, direction):
    ways = 1 + (direction == "bidirectional")
    weights = [noise(ways, gates * 3, 4), noise(ways, gates * 3, 3), noise(ways, gates * 6)]
    operands = [noise(5, 2, 4), *weights, np.array([5, 3], np.int32), noise(ways, 2, 3)]
    operands += [noise(ways, 2, 3, seed=1), noise(ways, 9)] * (kind == "LSTM")
    for settings in [{}, *[{"linear_before_reset": 1}] * (kind == "GRU")]:
        assert_as_in_onnx_runtime(kind, operands, 2 + (kind == "LSTM"), hidden_size=3, direction=direction, **settings)


X, V, I32 = noise(2, 5, 16), noise(16), np.int32
IDS, MASK = np.arange(10, dtype=I32).reshape(2, 5), np.array([[1] * 5, [1, 1, 1, 0, 0]], I32)
S, Z = np.float32(0.05), np.uint8(40)
ANGLES = np.cos(noise(16, 2)), np.sin(noise(16, 2))
EMBEDDING = [noise(10, 16), noise(8, 16), noise(2, 16), V, V / 2]
LSTM_CODES = [codes(1, 16, 12, kind=np.int8), codes(1, 3, 12, kind=np.int8)]
CACHE = [noise(2, 2, 3, 4), noise(2, 2, 3, 4, seed=1)]
NODES = {
    "old softmax": ("Softmax", [noise(2, 3, 4)], {"opset": 11}),
    "old log softmax": ("LogSoftmax", [noise(2, 3, 4)], {"opset": 11, "axis": 1}),
    "old hardmax": ("Hardmax", [noise(2, 3, 4)], {"opset": 11, "axis": 1}),
    "old batch norm": ("BatchNormalization", [noise(2, 16, 3), V, V, V, V * V], {"opset": 11, "momentum": 0.9}),
    "old resize": ("Resize", [noise(1, 2, 3, 4), np.float32([1, 1, 2, 3])], {"opset": 10, "mode": "linear"}),
    "old upsample": ("Upsample", [noise(1, 2, 3, 4), np.float32([1, 1, 2, 3])], {"opset": 9}),
    "old clip": ("Clip", [X], {"opset": 9, "min": 0.0}),
    "old pad": ("Pad", [X], {"opset": 9, "pads": [0, 1, 2, 0, 2, 1], "mode": "reflect"}),
    "old split": ("Split", [X], {"opset": 11, "split": [4, 12], "axis": 2, "results": 2}),
    "old sum": ("ReduceSum", [X], {"opset": 11, "axes": [1], "keepdims": 0}),
    "a pad that cuts": ("Pad", [X, np.array([0, -1, 2, 0, 2, -3])], {}),
    "a slice backwards": ("Slice", [X, *np.array([[-1], [-(2**63) + 1], [1], [-1]])], {}),
    "rms norm": ("SimplifiedLayerNormalization", [X, V], {"epsilon": 1e-3}),
    "gelu": ("Gelu", [X], MS),
    "fast gelu": ("FastGelu", [X, V], MS),
    "bias gelu": ("BiasGelu", [X, V], MS),
    "quick gelu": ("QuickGelu", [X], MS | {"alpha": 1.0}),
    "fused conv": (
        "FusedConv",
        [noise(1, 2, 5, 5), noise(3, 2, 3, 3), noise(3), noise(1, 3, 3, 3)],
        MS | {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
    ),
    "fused gemm": (
        "FusedGemm",
        [X[0], noise(3, 16), noise(3)],
        MS | {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.2},
    ),
    "fused matmul": ("FusedMatMul", [noise(5, 2, 16), X], MS | {"transB": 1, "transBatchA": 1, "alpha": 0.5}),
    "skip norm": ("SkipLayerNormalization", [X, X / 3, V, V / 2, V / 3], MS | {"results": ["y", "", "", "sum"]}),
    "skip rms norm": ("SkipSimplifiedLayerNormalization", [X, X / 3, V, V / 2], MS | {"results": ["y", "", "", "sum"]}),
    "embedding": ("EmbedLayerNormalization", [IDS, IDS % 2, *EMBEDDING, MASK], MS | {"results": 3}),
    "attention by lengths": ("Attention", [X, noise(16, 48), noise(48), I32([5, 3])], MS | {"num_heads": 2}),
    "attention by a mask": (
        "Attention",
        [X, noise(16, 40), noise(40), MASK, None, noise(1, 2, 5, 5)],
        MS | {"num_heads": 2, "qkv_hidden_sizes": [16, 16, 8], "scale": 0.1},
    ),
    "causal attention": (
        "Attention",
        [X, noise(16, 24), noise(24), None, np.stack(CACHE)],
        MS | {"num_heads": 2, "unidirectional": 1, "results": 2},
    ),
    "heads": ("MultiHeadAttention", [X, X / 2, X[::-1], noise(48), MASK], MS | {"num_heads": 4}),
    "heads with a cache": (
        "MultiHeadAttention",
        [*noise(3, 2, 5, 8), None, None, None, *CACHE],
        MS | {"num_heads": 2, "unidirectional": 1, "results": 3},
    ),
    "rotary": ("RotaryEmbedding", [X, IDS.astype(int), *ANGLES], MS | {"interleaved": 1}),
    "partial rotary": (
        "RotaryEmbedding",
        [X, np.array([3]), *ANGLES],
        MS | {"num_heads": 2, "rotary_embedding_dim": 4},
    ),
    "groups": (
        "GroupQueryAttention",
        [noise(2, 5, 32), X, X[::-1], None, None, I32([4, 4]), I32(5)],
        MS | {"num_heads": 4, "kv_num_heads": 2, "local_window_size": 3, "softcap": 2.0, "results": 3},
    ),
    "groups with a cache": (
        "GroupQueryAttention",
        [
            noise(2, 1, 128),
            None,
            None,
            noise(2, 2, 3, 16),
            noise(2, 2, 3, 16, seed=1),
            I32([3, 3]),
            I32(4),
            np.cos(noise(8, 8)),
            np.sin(noise(8, 8)),
        ],
        MS | {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "results": 3},
    ),
    "dynamic matmul": (
        "DynamicQuantizeMatMul",
        [X, codes(16, 3, kind=np.int8), scales(3), np.int8([0, 1, 2]), noise(3)],
        MS,
    ),
    "integers to floats": (
        "MatMulIntegerToFloat",
        [codes(5, 16), codes(16, 3), S, scales(3), Z, codes(3), noise(3)],
        MS,
    ),
    "dynamic lstm": (
        "DynamicQuantizeLSTM",
        [X, *LSTM_CODES, noise(1, 24), *[None] * 4, scales(1, 12), np.zeros((1, 12), np.int8), scales(1), np.int8([0])],
        MS | {"hidden_size": 3, "results": 3, "within": 2e-2},
    ),
    "4 bits": (
        "MatMulNBits",
        [noise(2, 48), codes(3, 3, 8, most=510), scales(9), codes(6), None, noise(3)],
        MS | {"K": 48, "N": 3, "bits": 4, "block_size": 16, "constants": (1, 2, 3)},
    ),
    "8 bits": (
        "MatMulNBits",
        [noise(2, 64), codes(3, 2, 32, most=510), scales(3, 2)],
        MS | {"K": 64, "N": 3, "bits": 8, "block_size": 32, "constants": (1, 2)},
    ),
    "nf4": (
        "MatMulBnb4",
        [X, codes(32, most=510), scales(4)],
        MS | {"K": 16, "N": 4, "block_size": 16, "quant_type": 1},
    ),
    "fp4": (
        "MatMulBnb4",
        [X, codes(32, most=510), scales(4)],
        MS | {"K": 16, "N": 4, "block_size": 16, "quant_type": 0},
    ),
    "a table of bytes": (
        "GatherBlockQuantized",
        [codes(10, 16, most=510), IDS, scales(10, 2)],
        MS | {"block_size": 16},
    ),
    "a table of int4": (
        "GatherBlockQuantized",
        [codes(10, 32, kind=ml_dtypes.int4, most=14), IDS, scales(10, 2)],
        MS | {"block_size": 16, "constants": (0,)},
    ),
    "quantized attention": (
        "QAttention",
        [codes(2, 5, 16), codes(16, 48), noise(48), S, scales(48), I32([5, 3]), Z, codes(48)],
        MS | {"num_heads": 2},
    ),
    "quantized embedding": (
        "QEmbedLayerNormalization",
        [IDS, IDS % 2, codes(10, 16), codes(8, 16), codes(2, 16), codes(16), codes(16), MASK, *[S] * 5, *[Z] * 5],
        MS | {"results": 2},
    ),
    "quantized gemm": (
        "QGemm",
        [codes(5, 16), S, Z, codes(3, 16), scales(3), codes(3), I32([100, -50, 7]), S, Z],
        MS | {"transB": 1, "alpha": 0.5},
    ),
    "quantized conv": (
        "QLinearConv",
        [codes(1, 5, 5, 2), S, Z, codes(3, 2, 3, 3), scales(3), np.uint8([30] * 3), S, Z, I32([9, 0, -90])],
        MS | {"channels_last": 1},
    ),
    "quantized add": ("QLinearAdd", [codes(5, 4), S, Z, codes(4), 2 * S, Z, S, 3 * Z], MS),
    "quantized mul": ("QLinearMul", [codes(5, 4), S, Z, codes(4), 2 * S, Z, S, 3 * Z], MS),
    "quantized sigmoid": ("QLinearSigmoid", [codes(5, 4), S, Z, S / 10, Z], MS),
    "quantized leaky relu": ("QLinearLeakyRelu", [codes(5, 4), S, Z, S, Z], MS | {"alpha": 0.3}),
    "quantized softmax": (
        "QLinearSoftmax",
        [codes(2, 5, 4), S, Z, np.float32(1 / 256), np.uint8(0)],
        MS | {"axis": 1, "opset_attribute": 13},
    ),
    "quantized pool": ("QLinearAveragePool", [codes(1, 2, 4, 4), S, Z, S, Z], MS | {"kernel_shape": [2, 2]}),
    "quantized global pool": ("QLinearGlobalAveragePool", [codes(1, 4, 4, 2), S, Z, S, Z], MS | {"channels_last": 1}),
    "quantized concat": ("QLinearConcat", [S, Z, codes(2, 3), S / 2, Z, codes(2, 4), S, Z], MS | {"axis": 1}),
    "quantized where": ("QLinearWhere", [MASK > 0, codes(2, 5), S, Z, codes(1, 5), S / 2, Z, S, Z], MS),
    "channels-last pool": ("NhwcMaxPool", [codes(1, 4, 4, 2)], MS | {"kernel_shape": [2, 2]}),
}


@pytest.mark.parametrize("name", NODES)
def test_a_node_gives_what_onnx_runtime_gives(name):
    kind, operands, settings = NODES[name]
    assert_as_in_onnx_runtime(kind, operands, **settings)


def test_the_fusions_that_have_no_cpu_kernel_give_what_torch_gives():
    x, v, w = noise(2, 3, 3, 8), noise(8), noise(4, 2, 2, 8)
    tx, tv = torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(v)
    values, gate = torch.tensor(x[0] + v).chunk(2, -1)
    norm = {"groups": 2, "activation": 1}
    for node, settings, wanted in [
        (("GroupNorm", [x, v, v]), norm, functional.silu(functional.group_norm(tx, 2, tv, tv)).permute(0, 2, 3, 1)),
        (
            ("SkipGroupNorm", [x, v, v, x]),
            norm,
            functional.silu(functional.group_norm(2 * tx, 2, tv, tv)).permute(0, 2, 3, 1),
        ),
        (("NhwcConv", [x, w]), {}, functional.conv2d(tx, torch.tensor(w).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)),
        (("BiasSplitGelu", [x[0], v]), {}, values * functional.gelu(gate)),
        (("BiasAdd", [x[0], v, x[1]]), {}, x[0] + v + x[1]),
        (("GemmFastGelu", [x[0], w[0, 0].T]), {}, functional.gelu(torch.tensor(x[0] @ w[0, 0].T), approximate="tanh")),
    ]:
        np.testing.assert_allclose(evaluated(*of_one_node(*node, **MS, **settings))[0], wanted, atol=1e-5)
