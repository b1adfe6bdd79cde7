from pathlib import Path

import halves
import numpy as np
import onnx
import pytest
import repos
import torch
import transformers
from halves import Normed, error, in_its_own_types, parsed

import zoo
from zoo.converters.onnx import float16, hazards

HALF = onnx.TensorProto.FLOAT16
X = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
ROWS = "(float[N, 8] x) => (float[N, 8] y)"
NORM = "s = Mul(h, h) m = ReduceMean(s, last) e = Add(m, eps) r = Sqrt(e) y = Div(h, r)"
SOFTMAX = "a = Add(x, mask) y = Softmax(a)"


def halved(text, *feeds):
    graph, kept = float16.halved(onnx.shape_inference.infer_shapes(parsed(text)), feeds or [{"x": X}], ())
    onnx.checker.check_model(graph, full_check=True)
    return graph, kept


def blindly_halved(text):
    """Every node in float16, and so what each case would give with no care."""
    graph = parsed(text)
    bodies = [graph.graph, *(item.g for node in graph.graph.node for item in node.attribute if item.HasField("g"))]
    attributes = [item for body in bodies for node in body.node for item in node.attribute]
    for held in (*graph.graph.initializer, *(item.t for item in attributes)):
        if held.data_type == held.FLOAT:
            with np.errstate(over="ignore"):
                held.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(held).astype("f2"), held.name))
    for item in (item for item in attributes if (item.name, item.i) == ("to", onnx.TensorProto.FLOAT)):
        item.i = HALF
    return graph


def norm(gain, eps):
    return (
        f"{ROWS} <float gain = {{{gain}}}, float eps = {{{eps}}}, int64[1] last = {{-1}}> {{ h = Mul(x, gain) {NORM} }}"
    )


# The graph, its sample, a later input that differs from the sample where that is the point, and a reason to keep nodes.
CASES = {
    "squares overflow": (norm(800, 1e-5), {"x": X}, {}, hazards.OVERFLOW),
    "squares overflow later": (norm(80, 1e-5), {"x": X}, {"x": 3 * X}, hazards.OVERFLOW),
    "squares underflow": (norm(1e-4, 0), {"x": X}, {}, hazards.UNDERFLOW),
    "one row's squares underflow": (norm(1, 0), {"x": X * np.float32([[1], [1], [1], [1e-4]])}, {}, hazards.UNDERFLOW),
    "an epsilon meets an empty row": (norm(1, 1e-12), {"x": X}, {"x": X * (X[:, :1] > 0)}, hazards.EPSILON),
    "a tiny factor": (
        f"{ROWS} <float a = {{1e-9}}, float b = {{1e9}}> {{ h = Mul(x, a) y = Mul(h, b) }}",
        *({"x": X}, {}, hazards.EPSILON),
    ),
    "a tiny channel": (
        "(float[N, 2] x) => (float[N, 2] y) <float[2] a = {1e-4, 1}, float[2] b = {1e4, 1e-3}>"
        " { g = Mul(x, a) h = Mul(g, g) y = Mul(h, b) }",
        *({"x": X[:, :2] * np.float32([1, 0.2])}, {}, hazards.UNDERFLOW),
    ),
    "a mask that the sample does not use": (
        "(float[N, 8] x, bool[N, 1] kept) => (float[N, 8] y) <float zero = {0}, float least = {-3e38}>"
        f" {{ mask = Where(kept, zero, least) {SOFTMAX} }}",
        *({"x": X, "kept": np.ones((4, 1), bool)}, {"kept": X[:, :1] > 0}, hazards.MASK),
    ),
    "a mask that is a product": (
        "(float[N, 8] x, bool[N, 8] hidden) => (float[N, 8] y) { least = Constant<value = float {-1e9}>()"
        f" ones = Cast<to = 1>(hidden) mask = Mul(ones, least) {SOFTMAX} }}",
        *({"x": X, "hidden": np.zeros((4, 8), bool)}, {"hidden": X > 1}, hazards.MASK),
    ),
    "far positions": (
        "(float[N, 8] x, int64[N, 1] at) => (float[N, 8] y) <float rate = {0.7}>"
        " { p = Cast<to = 1>(at) a = Mul(p, rate) c = Cos(a) y = Mul(x, c) }",
        *({"x": X, "at": np.arange(4)[:, None]}, {"at": np.arange(4)[:, None] + 9001}, hazards.COUNT),
    ),
    "distances between far positions": (
        "(float[N, 8] x, int64[N, 1] at) => (float[N, 8] y)"
        " { p = Cast<to = 1>(at) first = ReduceMin(p) d = Sub(p, first) y = Add(x, d) }",
        *({"x": X, "at": np.arange(4)[:, None]}, {"at": np.arange(4)[:, None] + 9001}, hazards.COUNT),
    ),
    "a timestep's angle": (
        f"{ROWS} <float late = {{900}}> {{ t = Add(x, late) a = Neg(t) y = Sin(a) }}",
        *({"x": X}, {}, hazards.DIGITS),
    ),
    "a mean that cancels": (
        f"{ROWS} <float far = {{500}}> {{ h = Add(x, far) m = ReduceMean(h) y = Sub(h, m) }}",
        *({"x": X}, {}, hazards.DIGITS),
    ),
    "a sum over a longer text": (
        "(float[N, 8] x) => (float[1, 8] y) <int64[1] rows = {0}> { h = Abs(x) y = ReduceSum(h, rows) }",
        *({"x": X}, {"x": np.tile(X, (4000, 1))}, hazards.SUM),
    ),
    "a sum of squares": (
        f"{ROWS} <float gain = {{300}}> {{ h = Mul(x, gain) n = ReduceSumSquare(h) r = Sqrt(n) y = Div(h, r) }}",
        *({"x": X}, {}, hazards.OVERFLOW),
    ),
    "a branch": (
        "(float[N, 8] x, bool c) => (float[N, 8] y) <float gain = {800}> { h = Mul(x, gain) y = If(c)"
        " <then_branch = a () => (float[N, 8] p) { s = Mul(h, h) r = Sqrt(s) p = Div(r, gain) },"
        " else_branch = b () => (float[N, 8] q) { q = Relu(x) }> }",
        *({"x": X, "c": np.array(True)}, {}, hazards.OVERFLOW),
    ),
    "a branch that the sample does not take": (
        "(float[N, 8] x, bool c) => (float[N, 8] y) <float gain = {800}> { h = Mul(x, gain) y = If(c)"
        " <then_branch = a () => (float[N, 8] p) { s = Mul(h, h) p = Sqrt(s) },"
        " else_branch = b () => (float[N, 8] q) { q = Relu(h) }> }",
        *({"x": X, "c": np.array(False)}, {"c": np.array(True)}, hazards.UNSEEN),
    ),
    "a loop's last steps": (
        f"{ROWS} <int64 steps = {{6}}, bool on = {{1}}, float gain = {{3}}> {{ y = Loop(steps, on, x)"
        " <body = b (int64 i, bool c, float[N, 8] h) => (bool d, float[N, 8] r)"
        " { d = Identity(c) g = Mul(h, gain) s = Mul(g, g) r = Sqrt(s) }> }",
        *({"x": X}, {}, hazards.OVERFLOW),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_what_float16_would_spoil_stays_in_float32(case):
    text, sample, later, why = CASES[case]
    graph, kept = halved(text, sample)
    feed = sample | later
    exact = in_its_own_types(parsed(text), **feed)
    narrow = {name: held.astype("f2") if held.dtype == "f4" else held for name, held in feed.items()}
    assert error(in_its_own_types(blindly_halved(text), **narrow), exact) > 2e-2
    assert error(in_its_own_types(graph, **feed), exact) < 2e-3 and why in kept.values()


def test_an_ordinary_norm_is_all_float16():
    text = norm(2, 1e-5)
    graph, kept = halved(text)
    assert not kept and [node.op_type for node in graph.graph.node].count("Cast") == 2
    assert 1e-5 < error(in_its_own_types(graph, x=X), in_its_own_types(parsed(text), x=X)) < 2e-3


@pytest.mark.parametrize("size", [800, 1e-4])
def test_a_conversion_works_in_float16_and_says_what_it_kept(size):
    model, x = Normed(size), torch.randn(8, 16)
    result = zoo.convert_checkpoint(model, "a.onnx", inputs=x, dtype="fp16")
    graph = onnx.load("a.onnx")
    assert error(in_its_own_types(graph, x=x.numpy()), model(x).detach()) < 2e-3
    assert {held.data_type for held in graph.graph.initializer if len(held.dims) == 2} == {HALF}
    assert "Pow" in result.kept_in_float32 and not any("Gemm" in name for name in result.kept_in_float32)
    assert any(note.startswith("kept in float32") and "Pow" in note for note in result.notes)
    assert zoo.validate_model(model, inputs=x, candidate="a.onnx", device="cpu").passed


class Guarded(torch.nn.PReLU):
    def forward(self, x):
        return super().forward(x) / (x.abs().sum(-1, keepdim=True) + 1e-8) + torch.atanh(x.clamp(-1, 1) * 0.999999)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_an_epsilon_that_no_sample_needs_is_not_dropped(dtype):
    zoo.convert_checkpoint(Guarded(), "a.onnx", inputs=torch.tensor(X) / 5, dtype=dtype)
    x = np.float32([[0] * 8, [2] * 8])
    assert error(in_its_own_types(onnx.load("a.onnx"), x=x), Guarded()(torch.tensor(x)).detach()) < 1e-3


def test_a_log_sigmoid_stays_finite():
    zoo.convert_checkpoint(torch.nn.LogSigmoid(), "a.onnx", inputs=torch.tensor(X))
    assert in_its_own_types(onnx.load("a.onnx"), x=np.full_like(X, -60), input=np.full_like(X, -60)).max() == -60


def test_with_only_noise_to_go_by_it_leaves_more_room():
    model = Normed(20)
    zoo.convert_checkpoint(model, "a.onnx", input_shape=(16,), dtype="fp16")
    x = 30 * torch.randn(8, 16)
    assert error(in_its_own_types(onnx.load("a.onnx"), x=x.numpy()), model(x).detach()) < 2e-3


def test_a_graph_that_still_overflows_is_not_published(monkeypatch):
    monkeypatch.setattr(hazards.Hazards, "_weigh", lambda self, node: None)
    with pytest.raises(zoo.CheckFailed, match="discarded"):
        zoo.convert_checkpoint(Normed(800), "a.onnx", inputs=torch.randn(8, 16), dtype="fp16")
    assert not list(Path().iterdir())


def test_a_language_model_with_an_outlier_decodes_in_float16():
    model = repos.module("llama", num_hidden_layers=1, tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[:, 3] = 24_000
    model.model.embed_tokens.weight.data[:, 4:] *= 20_000
    model.save_pretrained("repo")
    repos.tokenizer().save_pretrained("repo")
    result = zoo.convert_checkpoint("repo", "a.onnx", dtype="fp16", kv_cache=True)
    assert any(check.startswith("cached decoding: off by") for check in result.checks)
    assert_decodes(onnx.load("a.onnx"), model, torch.arange(3, 12)[None])


@pytest.mark.slow
def test_each_graph_of_a_folder_is_surveyed():
    model = repos.module("t5")
    model.shared.weight.data *= 500
    model.save_pretrained("repo")
    repos.tokenizer().save_pretrained("repo")
    kept = zoo.convert_checkpoint("repo", "out/", dtype="fp16", kv_cache=True).kept_in_float32
    files = {name.partition(":")[0] for name, why in kept.items() if why == hazards.OVERFLOW}
    assert files == {"encoder_model.onnx", "decoder_model_merged.onnx"}
    tokens = torch.arange(3, 12)[None]
    feed = {"input_ids": tokens.numpy(), "attention_mask": np.ones((1, 9), np.int64)}
    found = in_its_own_types(onnx.load("out/onnx/encoder_model.onnx"), **feed)
    assert error(found, model.get_encoder()(tokens)[0].detach()) < 5e-3


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_decodes_in_float16():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    result = zoo.convert_checkpoint(f"hf:{name}", "a.onnx", dtype="fp16", kv_cache=True)
    assert result.bytes < 275e6
    tokens = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_decodes(onnx.load("a.onnx"), model, tokens)


def assert_decodes(graph, model, tokens):
    """The prompt, and then its last token with the cache."""
    evaluator, logits, length = halves.ReferenceEvaluator(graph), [], tokens.shape[1]
    shapes = {item.name: item.type.tensor_type.shape.dim for item in graph.graph.input if "past" in item.name}
    cache = {name: np.zeros((1, dims[1].dim_value, 0, dims[3].dim_value), "f4") for name, dims in shapes.items()}
    for start, end in ((0, length - 1), (length - 1, length)):
        feed = {"input_ids": tokens[:, start:end].numpy(), "attention_mask": np.ones((1, end), np.int64)}
        found, *present = evaluator.run(None, feed | cache | {"position_ids": np.arange(start, end)[None]})
        cache, logits = dict(zip(cache, present, strict=True)), [*logits, found]
    assert error(np.concatenate(logits, 1), model(tokens).logits.detach()) < 1e-2
