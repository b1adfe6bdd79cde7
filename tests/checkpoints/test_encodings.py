"""Seeded property tests of the encodings. Each packs its codes a bit at a time, with nothing of zoo's."""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import MODERN, assert_same_state

import zoo
from zoo.checkpoints.encodings import rows

RANDOM = st.integers(0, 2**32).map(np.random.default_rng)
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True, scope="module")
def small_batches():
    """So that small weights cross the edges of batches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "BATCH_VALUES", 256)
        yield


def packed(codes, bits, word=np.int32):
    """Along the last axis, lowest bits first, and padded to whole words."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -stream.shape[-1] % (8 * np.dtype(word).itemsize))]
    return np.packbits(np.pad(stream, padding).astype(np.uint8), -1, "little").copy().view(word)


def spread(scales, *block, shape):
    for axis, length in enumerate(block, -len(block)):
        scales = np.repeat(scales, length, axis).take(range(shape[axis]), axis)
    return scales


def floats(random, *shape):
    return random.uniform(0.5, 2, shape).astype(np.float32)


def save(folder, tensors, config=None):
    Path(folder).mkdir(exist_ok=True)
    state = {name: part if torch.is_tensor(part) else torch.tensor(part.copy()) for name, part in tensors.items()}
    save_file(state, Path(folder, "model.safetensors"))
    if config:
        Path(folder, "config.json").write_text(json.dumps({"quantization_config": config}))
    return state


def assert_decodes(parts, config, expected, name="fc.weight"):
    """Also once it is copied into shards, which part the codes from their scales and from config.json."""
    with tempfile.TemporaryDirectory() as folder:
        stored = save(source := Path(folder, "model"), {f"fc.{key}": part for key, part in parts.items()}, config)
        copy = zoo.convert_checkpoint(source, Path(folder, "copy.safetensors"), shard_size=1).files[0]
        assert_same_state(dict(sorted(zoo.load_checkpoint(copy).items())), dict(sorted(stored.items())))
        for path in (source, copy):
            found = zoo.load_checkpoint(path, dequantize=True)
            assert list(found) == [name] and found[name].shape == expected.shape
            np.testing.assert_allclose(found[name].numpy(), expected, rtol=1e-6, atol=1e-6)


@given(
    RANDOM,
    st.sampled_from([2, 3, 4, 8]),
    st.sampled_from([-1, 16, 32, 64]),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
)
def test_gptq(random, bits, size, words, shuffled, second_version):
    inputs, outputs = 32 * words, 32
    groups = np.arange(inputs, dtype=np.int32) // (inputs if size < 0 else size)
    groups = random.permutation(groups) if shuffled else groups
    codes, scales = random.integers(2**bits, size=(outputs, inputs)), floats(random, groups.max() + 1, outputs)
    zeros = random.integers(1, 2**bits, scales.shape)
    parts = {"qweight": packed(codes, bits).T, "qzeros": packed(zeros - (not second_version), bits)}
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": shuffled}
    config["checkpoint_format"] = "gptq_v2" if second_version else "gptq"
    assert_decodes(parts | {"scales": scales, "g_idx": groups}, config, (codes - zeros[groups].T) * scales[groups].T)


@given(RANDOM, st.sampled_from([8, 32, 128]), st.integers(1, 3), st.integers(1, 5))
def test_awq(random, size, count, words):
    codes, zeros = (random.integers(16, size=(height, 8 * words)) for height in (size * count, count))
    scales, order = floats(random, count, 8 * words), (8 * np.arange(words)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    parts = {"qweight": packed(codes[:, order], 4), "qzeros": packed(zeros[:, order], 4), "scales": scales}
    expected = (codes - zeros.repeat(size, 0)) * scales.repeat(size, 0)
    assert_decodes(parts, {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}, expected.T)


@given(
    RANDOM,
    st.sampled_from([2, 3, 4, 8]),
    st.integers(2, 19),
    st.integers(2, 70),
    st.sampled_from([4, 16]),
    st.booleans(),
)
def test_compressed_tensors(random, bits, outputs, inputs, size, symmetric):
    codes, scales = random.integers(2**bits, size=(outputs, inputs)), floats(random, outputs, -(-inputs // size))
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if symmetric else random.integers(2**bits, size=scales.shape)
    parts = {"weight_packed": packed(codes, bits), "weight_scale": scales, "weight_shape": np.array(codes.shape)}
    parts |= {} if symmetric else {"weight_zero_point": packed(zeros.T, bits).T}
    scheme = {"num_bits": bits, "type": "int", "symmetric": symmetric, "group_size": size}
    config = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": scheme}}}
    expected = (codes - spread(zeros, size, shape=codes.shape)) * spread(scales, size, shape=codes.shape)
    assert_decodes(parts, config, expected)


@given(RANDOM, st.lists(st.integers(1, 40), min_size=2, max_size=3), st.tuples(st.integers(1, 16), st.integers(1, 16)))
def test_fp8_in_blocks_with_ragged_edges(random, shape, block):
    codes = torch.tensor(random.normal(0, 50, shape)).to(torch.float8_e4m3fn)
    scales = floats(random, *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    expected = codes.float().numpy() * spread(scales, *block, shape=shape)
    config = {"quant_method": "fp8", "weight_block_size": block}
    assert_decodes({"weight": codes, "weight_scale_inv": scales}, config, expected)


@given(RANDOM, st.tuples(st.integers(1, 30), st.integers(1, 30)), st.sampled_from([2, 64, 128]), st.booleans())
def test_bitsandbytes(random, shape, size, nested):
    codes, table = random.integers(16, size=shape[0] * shape[1]), floats(random, 16)
    scales, state = floats(random, -(-codes.size // size)), {"blocksize": size, "shape": shape}
    pairs = np.append(codes, [0] * (codes.size % 2)).astype(np.uint8).reshape(-1, 2)
    parts = {"weight": pairs[:, :1] << 4 | pairs[:, 1:], "weight.absmax": scales, "weight.quant_map": table}
    if nested:
        inner, levels = random.integers(256, size=scales.size, dtype=np.uint8), floats(random, 256)
        outer = floats(random, -(-inner.size // 4))
        parts |= {"weight.absmax": inner, "weight.nested_absmax": outer, "weight.nested_quant_map": levels}
        state |= {"nested_blocksize": 4, "nested_offset": 0.25}
        scales = levels[inner] * spread(outer, 4, shape=inner.shape) + 0.25
    parts["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    assert_decodes(parts, None, (table[codes] * spread(scales, size, shape=codes.shape)).reshape(shape))


@given(
    RANDOM,
    st.sampled_from([2, 3, 4, 5, 6, 8]),
    st.sampled_from([32, 64]),
    st.lists(st.integers(1, 4), min_size=2, max_size=3),
)
def test_mlx(random, bits, size, counts):
    codes = random.integers(2**bits, size=(*counts[:-1], counts[-1] * size))
    scales, biases = floats(random, *counts), floats(random, *counts)
    parts = {"weight": packed(codes, bits, np.uint32), "scales": scales, "biases": biases}
    assert_decodes(parts, {"bits": bits, "group_size": size}, codes * scales.repeat(size, -1) + biases.repeat(size, -1))


@given(RANDOM, st.tuples(*[st.integers(1, 5)] * 3))
@example(np.random.default_rng(0), (2, 90, 100))  # Large ones are turned an expert at a time.
def test_mxfp4_experts(random, counts):
    codes, powers = random.integers(16, size=(*counts, 32)), random.integers(120, 135, counts, np.uint8)
    expected = (FP4[codes] * 2.0 ** (powers[..., None] - 127.0)).reshape(*counts[:2], -1).swapaxes(1, 2)
    assert_decodes({"up_blocks": packed(codes, 4, np.uint8), "up_scales": powers}, None, expected, "fc.up")


@pytest.mark.parametrize(
    "kind", [kind for kind, (length, _) in gguf.GGML_QUANT_SIZES.items() if length > 1], ids=lambda kind: kind.name
)
def test_every_gguf_block_type(kind, monkeypatch):
    random, (length, size) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind]
    if kind.name == "Q8_1":
        monkeypatch.setitem(gguf.GGML_QUANT_SIZES, kind, (length, size := 36))
    raw = random.integers(256, size=(15, size), dtype=np.uint8)
    scale = raw[:, : 4 if kind.name == "Q8_K" else 2].copy().view("<f4" if kind.name == "Q8_K" else "<f2")
    with np.errstate(all="ignore"):
        if kind.name == "Q1_0":
            expected = ((raw[:, 2:, None] >> np.arange(8) & 1).reshape(15, -1) * 2 - 1) * scale.astype(np.float32)
        elif kind.name in ("Q8_1", "Q8_K"):
            expected = raw[:, 4 : 4 + length].view(np.int8) * scale.astype(np.float32)
        else:
            expected = gguf.dequantize(raw, kind)
    writer = gguf.GGUFWriter("model.gguf", "test")
    writer.add_tensor("weight", raw.reshape(5, -1), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    found = zoo.load_checkpoint("model.gguf", dequantize=True)["weight"]
    np.testing.assert_array_equal(found.numpy(), expected.reshape(5, -1).astype(np.float32))


def codes(dtype, *shape):
    return torch.ones(shape or (8, 16)).to(dtype)


UNKNOWN = {
    "quanto's int4": {"fc.weight._data._data": codes(torch.uint8), "fc.weight._scale": torch.ones(8, 1)},
    "hqq": {"fc.W_q": codes(torch.uint8), "fc.scale": torch.ones(8, 1), "fc.zero": torch.ones(8, 1)},
    "codebooks": {"fc.codes": codes(torch.int16), "fc.codebooks": torch.ones(4, 8)},
    "a scale of any name": {"fc.weight": codes(torch.int8), "fc.gain": torch.ones(8)},
    "fp8 with a scale of any name": {"fc.weight": codes(torch.float8_e4m3fn), "fc.weight_mult": torch.ones(())},
    "a scale in a quantizer": {"fc.weight": codes(torch.int8), "fc.weight_quantizer._amax": torch.ones(8)},
    "no scales at all": {"fc.weight": codes(torch.uint8), "fc.bias": torch.ones(8)},
    "short names": {"fc.q": codes(torch.uint8), "fc.s": torch.ones(8)},
    "GPTQ without its config": {"fc.qweight": codes(torch.int32), "fc.scales": torch.ones(1, 16)},
    "fp8 without its block size": {"fc.weight": codes(torch.float8_e4m3fn), "fc.weight_scale_inv": torch.ones(2, 2)},
}


@pytest.mark.parametrize("tensors", UNKNOWN.values(), ids=UNKNOWN)
def test_codes_of_an_unknown_scheme_are_only_copied(tensors, cli):
    save("model", tensors)
    for options in (["--dtype", "fp16"], ["--quantize", "int8-weights"]):
        done = cli("convert", "model", "out.safetensors", *options)
        assert done.status == 2 and next(iter(tensors)) in done.err
    with pytest.raises(zoo.BadInput, match="can't be told"):
        zoo.load_checkpoint("model", dequantize=True)
    assert cli("diff", "model", "model", "--atol", 1).status == 2
    assert cli("inspect", "model", "--json").json["undecodable"]
    assert cli("convert", "model", "out.safetensors").status == 0
    assert_same_state(dict(sorted(load_file("out.safetensors").items())), dict(sorted(tensors.items())))


def test_an_unknown_method_is_refused_also_in_a_copy(cli):
    save("model", {"fc.weight": torch.ones(4, 4)}, {"quant_method": "next-month"})
    assert cli("convert", "model", "copy.pt").status == 0
    for source in ("model", "copy.pt"):
        done = cli("convert", source, "out.safetensors", "--dtype", "fp16")
        assert done.status == 2 and "next-month" in done.err


HONEST = {
    "fp8 with no scales": {
        "fc.weight": codes(torch.float8_e4m3fn),
        "fc.bias": torch.ones(8),
        "fc.norm.weight": torch.ones(8),
    },
    "fp8 under a layer scale": {"block.fc.weight": codes(torch.float8_e5m2), "block.gamma": torch.ones(8)},
    "a mask beside a scale": {
        "attn.mask": codes(torch.uint8),
        "attn.bias": codes(torch.uint8),
        "attn.scale": torch.ones(1),
    },
    "a table of indices": {"attn.index": codes(torch.int32), "attn.table": torch.ones(8)},
}


@pytest.mark.parametrize("tensors", HONEST.values(), ids=HONEST)
def test_what_only_resembles_codes_is_cast(tensors):
    save("model", tensors)
    with warnings.catch_warnings(action="error"):
        zoo.convert_checkpoint("model", "out.safetensors", dtype="fp16")
    expected = {name: held.half() if held.is_floating_point() else held for name, held in sorted(tensors.items())}
    assert_same_state(dict(sorted(load_file("out.safetensors").items())), expected)


def test_equal_codes_under_another_config_differ(cli):
    shutil.copytree(MODERN / "gptq" / "model", "other")
    config = json.loads(Path("other/config.json").read_text())
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    Path("other/config.json").write_text("\ufeff" + json.dumps(config, indent=1), newline="\r\n")
    done = cli("diff", MODERN / "gptq" / "model", "other")
    assert done.status == 1 and "equal codes under other configs" in done.out
