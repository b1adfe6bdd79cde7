"""An ONNX file as the model: its runtime against it, node by node."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from graphs import in_onnx_runtime, noise, written
from support import check, failed, unchecked

import zoo
from zoo.validate.backends.onnx.kernels import Kernels
from zoo.validate.backends.onnx.reference.operators.table import OPERATORS

MLP = "g (float[N,16] x) => (float[N,8] y) { h = MatMul(x, w) r = Tanh(h) y = MatMul(r, v) }"
WEIGHTS = {"w": noise(16, 32) / 4, "v": noise(32, 8)}
BRANCHES = """g (float[N,16] x) => (float[N,16] y) {
    y = Loop(steps, yes, x) <body = b (int64 i, bool go, float[N,16] s) => (bool on, float[N,16] t) {
        on = Identity(go)
        t = If(go) <
            then_branch = one () => (float[N,16] a) { h = MatMul(s, w) a = Tanh(h) },
            else_branch = other () => (float[N,16] b) { b = Sigmoid(s) }>
    }> }"""
# ONNX Runtime takes this for a layer norm, although the power is 4.
MISTAKEN = """g (float[N,4,16] x) => (float[N,4,16] y) {
    h = MatMul(x, w) r = Tanh(h)
    m = ReduceMean(r, last) d = Sub(r, m) p = Pow(d, four) q = ReduceMean(p, last) e = Add(q, tiny) s = Sqrt(e)
    n = Div(d, s) k = Mul(n, gain) z = Add(k, gain)
    u = MatMul(z, w) y = Tanh(u) }"""
SQUARE = """g (float[N,16] x) => (float[N,16] y) {
    h = Cast<to=10>(x) a = Mul(h, by) s = Mul(a, a) r = Sqrt(s) q = Div(a, r) y = Cast<to=1>(q) }"""


def validate(model="a.onnx", **options):
    return zoo.validate_model(model, device="cpu", **options)


def branching():
    return written(BRANCHES, w=noise(16, 16) / 4, steps=np.array(3), yes=np.array(True))


def mistaken():
    numbers = {"last": np.array([-1]), "four": np.float32(4), "tiny": np.float32(1e-5)}
    return written(MISTAKEN, w=noise(16, 16) / 4, gain=noise(16), **numbers)


@pytest.fixture
def faulty_kernel(monkeypatch):
    """Makes an operator's results 0.1% too large where it runs alone."""

    def spoil(kind):
        def run(self, node, given, honest=Kernels.run):
            results = honest(self, node, given)
            return [held * np.float32(1.001) for held in results] if node.op_type == kind else results

        monkeypatch.setattr(Kernels, "run", run)

    return spoil


def runs_and_fails(folder):
    done = subprocess.run([sys.executable, f"{folder}/repro.py"], capture_output=True, text=True)
    return done.returncode == 1 and "off by" in done.stdout


def test_a_graph_is_judged_whole_and_node_by_node():
    report = validate(written(MLP, **WEIGHTS), strict=True)
    assert report.passed and report.model == "a.onnx" and check(report, "inference.nodes").compared == 3
    assert 0 < check(report, "inference.outputs").error < 1e-6 and "batch sizes" in report.probes
    assert [layer.name for layer in report.layers] == ["make_h", "make_r", "make_y"]


def test_the_name_of_the_file_does_not_matter():
    assert validate(written(MLP, "Model.BIN", **WEIGHTS)).passed


def test_a_wrong_kernel_is_named_inside_a_branch_in_a_loop(faulty_kernel):
    assert unchecked(validate(branching()))["nodes"] == "make_b"
    faulty_kernel("Tanh")
    report = validate(repro="out")
    assert (failed(report), report.culprit) == (["inference.nodes"], "make_a")
    assert [node.op_type for node in onnx.load("out/repro.onnx").graph.node] == ["Tanh"]


def test_a_fault_of_the_optimizer_names_the_fusion_and_is_cut_down_to_it():
    report = validate(mistaken(), repro="out")
    assert failed(report)[0] == "inference.outputs" and not check(report, "inference.nodes").fails
    assert report.culprit.startswith("the fusion of make_m, make_d") and "LayerNormalization" in report.culprit
    assert "MatMul" not in [node.op_type for node in onnx.load("out/repro.onnx").graph.node]
    assert runs_and_fails("out") and not validate("out/repro.onnx", inputs="out/inputs.npz").passed


def test_a_repro_replaces_only_its_own_files():
    Path("out").mkdir()
    Path("out/inputs.npz").write_text("mine")
    with pytest.raises(zoo.BadInput, match="is not zoo's"):
        validate(mistaken(), repro="out")


@pytest.mark.parametrize(("by", "culprit"), [(300, "make_s"), (1e-4, "make_s"), (2, None)])
def test_a_float16_graph_by_itself_is_run_in_float16(by, culprit):
    report = validate(written(SQUARE, by=np.float16(by)), inputs=np.abs(noise(4, 16)) + 0.5, repro="out")
    assert report.culprit == culprit and report.passed == (not culprit)
    assert not culprit or runs_and_fails("out")


def test_weights_in_a_side_file_and_nodes_in_a_function():
    text = """g (float[N,16] x) => (float[N,32] y) { y = local.Layer<slope=0.3>(x, w) }
        <domain: "local", opset_import: ["": 18]>
        Layer <slope> (a, b) => (c) { p = MatMul(a, b) c = LeakyRelu<alpha: float = @slope>(p) }"""
    onnx.save(onnx.load(written(text, w=WEIGHTS["w"])), "a.onnx", save_as_external_data=True, location="side")
    assert check(validate(strict=True), "inference.nodes").compared == 2
    Path("side").unlink()
    with pytest.raises(zoo.BadInput, match="side"):
        validate()


def test_an_operator_with_no_float64_form_is_named_and_the_rest_is_judged(faulty_kernel):
    text = "g (float[N,4,4] x) => (float[N,4,4] y) { h = Add(x, eye) i = com.microsoft.Inverse(h) y = Tanh(i) }"
    report = validate(written(text, eye=9 * np.eye(4, dtype="f4")))
    assert report.passed and unchecked(report)["operators"] == "com.microsoft.Inverse"
    assert not validate(strict=True).passed
    faulty_kernel("Tanh")
    assert validate().culprit == "make_y"


def test_an_attribute_that_the_evaluator_does_not_know_is_not_guessed(monkeypatch):
    monkeypatch.setitem(OPERATORS["com.microsoft"], "QuickGelu", lambda x: x)
    report = validate(written("g (float[N,4] x) => (float[N,4] y) { y = com.microsoft.QuickGelu<alpha=1.0>(x) }"))
    assert report.passed and unchecked(report)["operators"] == "com.microsoft.QuickGelu"


@pytest.mark.parametrize(
    "draw",
    [
        "n = RandomNormalLike<scale={}>(x)",
        "n = RandomUniform<high={}, shape=[1,16]>()",
        "s = Sigmoid(x) b = Bernoulli(s) n = Elu<alpha={}>(c) c = Neg(b)",
        "m = Multinomial<sample_size=16>(x) f = Cast<to=1>(m) c = Neg(f) n = Elu<alpha={}>(c)",
    ],
)
def test_both_sides_draw_the_same_noise(draw):
    text = "g (float[N,16] x) => (float[N,16] y) { DRAW y = Add(x, n) }"
    honest, louder = (written(text.replace("DRAW", draw.format(size)), f"{size}.onnx", 15) for size in (1.0, 1.1))
    assert validate(honest).passed and validate(honest, candidate=honest).passed
    assert not validate(honest, candidate=louder).passed


CHAOTIC = """g (float[N,16] x) => (float[N,8] y) {
    h = MatMul(x, w) a = Mul(h, huge) r = Sin(a) t = LeakyRelu<alpha=SLOPE>(r) y = MatMul(t, v) }"""


def test_a_graph_that_amplifies_rounding_passes_and_still_shows_a_small_fault(faulty_kernel):
    a, b = (
        written(CHAOTIC.replace("SLOPE", slope), f"{slope}.onnx", huge=np.float32(3e6), **WEIGHTS)
        for slope in ("0.1", "0.101")
    )
    report = validate(a)
    assert report.passed and "amplifies rounding at make_r" in report.notes[0]
    assert validate(a, candidate=b).culprit == "make_t"
    faulty_kernel("MatMul")
    assert validate(a).culprit == "make_h"


def test_float32_that_overflows_or_gives_infinity_is_no_mere_rounding():
    overflowing = "g (float[N,16] x) => (float[N,16] y) { a = Mul(x, by) s = Mul(a, a) r = Sqrt(s) y = Div(a, r) }"
    assert validate(written(overflowing, by=np.float32(1e25))).culprit == "make_s"
    vanishing = "g (float[N,16] x) => (float[N,16] y) { a = Sub(x, by) s = Sigmoid(a) y = Log(s) }"
    assert not validate(written(vanishing, by=np.float32(200))).passed


def test_a_saturated_output_hides_no_fault():
    text = "g (float[N,16] x) => (float[N,32] y) { h = MatMul(x, w) a = Sub(h, by) y = Sigmoid(a) }"
    a, b = (written(text, f"{by}.onnx", w=WEIGHTS["w"], by=np.float32(by)) for by in (40, 41))
    assert not in_onnx_runtime(a, {"x": noise(4, 16)})[0].max() > 1e-7
    assert validate(a).passed and validate(a, candidate=b).culprit == "make_a"


def test_decisions_at_ties_are_no_faults():
    text = """g (float[N,16] x) => (float[N,4] y, int64[N,4] i, int64[N,1] c) {
        h = MatMul(x, w) l = Mul(h, by) s = Tanh(l) y, i = TopK(s, four) r = Round(l) c = ArgMax<axis=1>(r) }"""
    path = written(text, w=WEIGHTS["w"], by=np.float32(3000), four=np.array([4]))
    assert all(validate(path, seed=seed, batch_size=256).passed for seed in range(3))


def test_sequences_maps_and_labels_are_outputs_too():
    text = """g (float[N,16] x) => (string[N] label, seq(map(string, float)) chances, seq(float[?,?]) parts) {
        label, s = ai.onnx.ml.LinearClassifier<classlabels_strings=["a","b","c"],
            coefficients=[NUMBERS], intercepts=[0.0,0.1,0.2]>(x)
        chances = ai.onnx.ml.ZipMap<classlabels_strings=["a","b","c"]>(s)
        parts = SplitToSequence<axis=1>(s) }"""
    report = validate(written(text.replace("NUMBERS", ",".join(f"{one:.3f}" for one in noise(48)))), strict=True)
    assert report.passed and check(report, "inference.outputs").compared == 5


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ("float[N,3,H,W] x", r"x is float32 \[N, 3, H, W\].*--input-shape 3,N,N"),
        ("float[N,3] x, float[2,M] state", r"state is float32 \[2, M\].*--inputs"),
        ("float[N,3] x, int64 rate", "which values rate may have"),
        ("float[N,3] x, float[1] speed", "which values speed may have"),
        ("float[N,3] x, string[N] words", "gives only numbers"),
    ],
)
def test_what_the_signature_leaves_open_is_asked_for(inputs, words):
    with pytest.raises(zoo.BadInput, match=words):
        validate(written(f"g ({inputs}) => (float[] y) {{ y = Tanh(x) }}"))


def test_sizes_follow_their_names_and_tokens_their_table():
    text = "g (int64[N,T] ids, float[N,T,4] more) => (float[N,T,4] y) { e = Gather(table, ids) y = Add(e, more) }"
    path = written(text, table=noise(9, 4))
    assert validate(path, input_shape=(5,)).batch == "ids [8, 5], more [8, 5, 4] (noise)"
    with pytest.raises(zoo.BadInput, match="can't have the shape"):
        validate(path, input_shape=(5, 5))
    with pytest.raises(zoo.BadInput, match="lacks more"):
        validate(path, inputs={"ids": torch.ones(1, 2).long()})


def test_inputs_may_have_any_name_and_a_fixed_batch_is_fed_in_pieces():
    model = onnx.load(written(MLP.replace("N", "1"), **WEIGHTS))
    model.graph.input[0].name = model.graph.node[0].input[0] = "Input.1:0"
    onnx.save(model, "a.onnx")
    np.savez("batch.npz", **{"Input.1:0": noise(3, 16, kind=np.float64)})
    assert validate().batch == "Input.1:0 [1, 16] (noise)" and validate(inputs="batch.npz").passed


def test_a_damaged_or_invalid_graph_is_bad_input():
    whole = Path(written(MLP, **WEIGHTS)).read_bytes()
    invalid = [
        MLP.replace("Tanh", "Nothing"),
        MLP.replace("Tanh(h)", "Tanh(absent)"),
        MLP.replace("Tanh(h)", "Tanh(y)"),
        MLP.replace("r, v", "r, w"),
    ]
    for data in (
        b"",
        whole[:9],
        whole[:-50],
        b"<html>",
        *(Path(written(one, **WEIGHTS)).read_bytes() for one in invalid),
    ):
        Path("a.onnx").write_bytes(data)
        with pytest.raises(zoo.BadInput, match=r"a\.onnx"):
            validate()


def test_a_graph_with_changed_bytes_is_refused_or_judged():
    whole, chance = bytearray(Path(branching()).read_bytes()), np.random.default_rng(0)
    places = [at for at in range(len(whole)) if whole.find(b"steps", 400) < at or at < whole.find(b"w\x4a")]
    outcomes = set()
    for at in chance.choice(places[:-60], 40):
        Path("b.onnx").write_bytes(whole[:at] + bytes([whole[at] ^ 1 << chance.integers(8)]) + whole[at + 1 :])
        try:
            outcomes.add(validate("b.onnx", probe="none").passed)
        except zoo.BadInput:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    "options",
    [{"checkpoint": "a.onnx"}, {"save_run": "x.run"}, {"precision": "bf16"}, {"executor": "compile"}, {"steps": 2}],
)
def test_options_that_need_a_module_are_refused(options):
    with pytest.raises(zoo.BadInput, match=r"graph|ONNX"):
        validate(written(MLP, **WEIGHTS), **options)


def test_record_sweep_and_bench_take_a_graph(cli):
    Path("nets").mkdir()
    path = written(MLP, "nets/a.onnx", **WEIGHTS)
    assert validate(path, record=True).written == ["tolerances/a.onnx.toml"]
    assert validate(path).tolerances == "recorded"

    def swept():
        done = cli("sweep", path, "--device", "cpu", "--json")
        return done.status, json.loads(done.out)["results"][0]["reused"]

    assert [swept(), swept()] == [(0, False), (0, True)]
    Path(mistaken()).replace(path)
    assert swept() == (1, False)
    done = cli("bench", path, "--device", "cpu", "--runs", "2", "--json")
    assert done.status == 0 and json.loads(done.out)["results"][0]["median_ms"] > 0


def test_a_half_that_passes_a_coupling_layer_unchanged_does_not_vouch_for_the_other():
    text = """g (float[N,16] x) => (float[N,8] y) {
        a, b = Split<axis=1, num_outputs=2>(x) t = Elu<alpha=SLOPE>(a) c = Add(b, t) j = Concat<axis=1>(a, c)
        d, e = Split<axis=1, num_outputs=2>(j) y = Mul(d, e) }"""
    a, b = (written(text.replace("SLOPE", slope), f"{slope}.onnx") for slope in ("1.0", "1.1"))
    assert validate(a, candidate=b).culprit == "make_t"


def test_a_heavy_graph_waits_in_a_file_and_is_widened_in_slices(monkeypatch):
    for name in ("models.onnx.graph._HEAVY", "models.onnx.graph._LARGE"):
        monkeypatch.setattr(f"zoo.{name}", 0)
    monkeypatch.setattr("zoo.validate.backends.onnx.reference.evaluator._WIDENED_AT_ONCE", 50)
    text, weights = "g (float[N,12] x) => (float[N,17] y) { y = MatMul(x, w) }", noise(12, 17)
    assert zoo.validate_model(written(text, w=weights)).passed
    assert not zoo.validate_model(written(text, w=weights), candidate=written(text, "b.onnx", w=weights * 1.01)).passed
