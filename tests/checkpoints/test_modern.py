"""Every sample in `samples/modern`, through every way in."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import MODERN, factory

import zoo

CASES = json.loads((MODERN / "cases.json").read_text())["cases"]
ROUNDING = 5e-3  # The libraries round to bfloat16 on the way.


def cases(*expected, merging=True, graphs=True):
    chosen = (case for case in CASES if case["expect"] in expected and (merging or "base" not in case))
    chosen = (case for case in chosen if graphs or not case["source"].endswith(".onnx"))
    return pytest.mark.parametrize("case", [pytest.param(case, id=case["case"]) for case in chosen])


def answer(case):
    return MODERN / case["case"] / "expected.safetensors"


def flat(state, prefix=""):
    for name, value in state.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{name}.")
        elif isinstance(value, torch.Tensor):
            yield prefix + name, value


def assert_right(state, case):
    found, expected = dict(flat(state)), load_file(answer(case))
    assert sorted(found) == sorted(expected)
    for name, wanted in expected.items():
        assert found[name].shape == wanted.shape, name
        if case["expect"] == "exact":
            assert found[name].dtype == wanted.dtype or case["case"] == "gguf_floats"  # Its answer is widened.
            assert torch.equal(found[name].double(), wanted.double()), name
        else:
            assert (found[name].double() - wanted.double()).norm() <= ROUNDING * wanted.double().norm(), name


@cases("exact", "dequantized")
def test_convert_gives_the_answer(case, cli):
    options = ["--dtype", "fp32"] * (case["expect"] == "dequantized")
    options += ["--base", MODERN / case["base"]] if "base" in case else []
    done = cli("convert", MODERN / case["source"], "out.safetensors", *options)
    assert done.status == 0, done.err
    assert_right(load_file("out.safetensors"), case)


@cases("exact", "dequantized", merging=False)
def test_load_inspect_and_diff_give_the_answer(case, cli):
    source, encoded = MODERN / case["source"], case["expect"] == "dequantized"
    assert_right(zoo.load_checkpoint(source, dequantize=encoded), case)

    shown = cli("inspect", source, "--json").json
    assert bool(shown["encodings"]) == encoded and not shown["undecodable"]
    assert all(encoding["name"] in cli("inspect", source).out for encoding in shown["encodings"])
    with zoo.open_checkpoint(source) as checkpoint:
        assert list(checkpoint) == [tensor["name"] for tensor in shown["tensors"]]

    expected = load_file(answer(case))
    tolerance = ["--rtol", 0.02, "--atol", 1e-6] if encoded else ["--atol", 0]
    done = cli("diff", source, answer(case), *tolerance, "--json")
    assert (done.status, done.json["differences"]) == (0, [])
    name = max(expected, key=lambda name: expected[name].numel())
    save_file(expected | {name: expected[name] * 1.1}, "other.safetensors")
    done = cli("diff", source, "other.safetensors", *tolerance, "--json")
    assert done.status == 1 and name in [item["name"] for item in done.json["differences"]]


@cases("dequantized", merging=False)
@pytest.mark.parametrize("suffix", ["safetensors", "pt", "npz"])
def test_a_plain_copy_keeps_the_codes_or_asks_for_a_type(case, suffix, cli):
    done = cli("convert", MODERN / case["source"], f"copy.{suffix}")
    if done.status:
        assert done.status == 2 and "--dtype" in done.err and not list(Path().iterdir())
        assert case["case"].startswith(("gguf", "onnx", "torchao"))
        return
    assert cli("diff", MODERN / case["source"], f"copy.{suffix}").status == 0
    assert_right(zoo.load_checkpoint(f"copy.{suffix}", dequantize=True), case)


@cases("refused")
@pytest.mark.parametrize("way", ["convert", "inspect", "diff", "checkpoint", "candidate"])
def test_refusal_names_the_cause(case, way, cli):
    source = MODERN / case["source"]
    arguments = {"convert": [source, "out.safetensors"], "inspect": [source], "diff": [source, source]}
    done = cli(way, *arguments[way]) if way in arguments else cli("validate", factory("mlp"), f"--{way}", source)
    assert done.status == 2 and case["mentions"] in done.err.replace(str(source), "")
    assert not list(Path().iterdir())


@cases("told")
def test_what_is_left_out_is_told(case, cli):
    done = cli("convert", MODERN / case["source"], "out.safetensors", "--json")
    assert done.status in (0, 2) and case["mentions"] in done.err.replace(case["source"], "")
    assert done.status or case["mentions"] in str(done.json["warnings"])


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("dcp_2ranks/step-1", "optim"),
        ("fp8_tensor/model", "q_proj.input_scale"),
        ("nemo/model.nemo", "model_config.yaml"),
        ("variants/model", "model.fp16.safetensors"),
        ("keras_legacy_h5/model.h5", "model_config"),
    ],
)
def test_what_is_not_returned_is_named_in_a_warning_and_in_json(source, name, cli):
    answer = MODERN / Path(source).parent / "expected.safetensors"
    fitted = ["--model", f"{Path(__file__).parent}/holder.py:holder", "--model-arg", f"like={answer}"]
    for options in ([], fitted):
        done = cli("convert", MODERN / source, "out.pt", "--dtype", "fp32", "--force", "--json", *options)
        assert name in done.err and name in str(done.json["skipped"])
    done = cli("diff", MODERN / source, "out.pt", "--atol", 0, "--json")
    assert name in done.err and name in str(done.json["skipped"]["a"])


@cases("exact", "dequantized", merging=False, graphs=False)  # An ONNX candidate is run as a graph.
def test_as_a_candidate(case):
    """Against a model that holds the sample's own answer, and against one with a weight of another model."""
    expected = load_file(answer(case))
    name = max(expected, key=lambda name: expected[name].numel() * expected[name].is_floating_point())
    save_file(expected | {name: -3 * expected[name]}, "other.safetensors")
    for like in (answer(case), Path("other.safetensors").resolve()):
        report = zoo.validate_model(
            f"{Path(__file__).parent}/holder.py:holder",
            model_args={"like": str(like), "filled": True},
            candidate=MODERN / case["source"],
            input_shape=(4,),
            checks="inference",
            device="cpu",
            allow="llama.cpp",
        )
        assert report.passed == (like == answer(case))


@cases("exact", "dequantized", merging=False)
def test_as_the_checkpoint_of_a_model(case):
    model = zoo.load_model(
        f"{Path(__file__).parent}/holder.py:holder",
        checkpoint=MODERN / case["source"],
        model_args={"like": answer(case)},
    )
    assert_right(model.state_dict(), case)


def test_reading_imports_no_library_that_wrote_a_file():
    program = """
import sys, zoo
from zoo.converters.weights.cast import dequantize
for source in sys.argv[1:]:
    with zoo.open_checkpoint(source) as checkpoint:
        for tensor in dequantize(checkpoint).values():
            tensor.numpy()
print(*{name.partition(".")[0] for name in sys.modules})
"""
    sources = [MODERN / case["source"] for case in CASES if case["expect"] in ("exact", "dequantized")]
    done = subprocess.run([sys.executable, "-c", program, *sources], capture_output=True, text=True, check=True)
    assert {"gguf", "h5py"} <= set(done.stdout.split())
    assert not {"torch", "transformers", "onnxruntime", "keras", "flax", "paddle"} & set(done.stdout.split())
