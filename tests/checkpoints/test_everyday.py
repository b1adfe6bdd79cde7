import argparse
import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import EVERYDAY, assert_same_state

import zoo

CASES = json.loads((EVERYDAY / "cases.json").read_text())["cases"]
LOADING = [pytest.param(case, id=case["id"]) for case in CASES if case["expect"] == "load"]
REFUSED = [pytest.param(case, id=case["id"]) for case in CASES if case["expect"] == "refuse"]


def assert_tensors(checkpoint, expected):
    assert sorted(checkpoint) == sorted(expected)
    for name, wanted in expected.items():
        tensor = checkpoint[name]
        assert (tensor.dtype, list(tensor.shape)) == (wanted["dtype"], wanted["shape"])
        assert hashlib.sha256(tensor.numpy().tobytes()).hexdigest() == wanted["sha256"]
        if "scale" in wanted:
            assert tensor.quantization.scale.numpy().tolist() == wanted["scale"]
            assert tensor.quantization.zero_point.numpy().tolist() == wanted["zero_point"]
            assert tensor.quantization.axis == wanted.get("axis")


@pytest.mark.parametrize("case", LOADING)
@pytest.mark.parametrize("suffix", ["safetensors", "pt", "npz"])
def test_converts_to_exact_tensors(case, suffix, cli):
    done = cli("convert", EVERYDAY / case["file"], f"out.{suffix}")
    assert done.status == 0, done.err
    with zoo.open_checkpoint(f"out.{suffix}") as copy:
        assert_tensors(copy, case["tensors"])
        assert copy.ties == case.get("tied", [])
    assert cli("diff", EVERYDAY / case["file"], f"out.{suffix}").status == 0
    assert [path.name for path in Path().iterdir()] == [f"out.{suffix}"]
    assert "warns" not in case or any(word in done.err for word in case["warns"])
    for key, tensors in case.get("other_sets", {}).items():
        assert key in done.err
        with zoo.open_checkpoint(EVERYDAY / case["file"], key=key) as other:
            assert_tensors(other, tensors)


@pytest.mark.parametrize("case", REFUSED)
@pytest.mark.parametrize("command", [["inspect"], ["convert", "out.pt"]])
def test_refusal_names_the_cause(case, command, cli):
    done = cli(command[0], EVERYDAY / case["file"], *command[1:])
    assert done.status == 2
    assert any(word.lower() in done.err.lower() for word in case["words"]), done.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_views_flags_and_odd_shapes(options, protocol):
    base = torch.arange(24.0).reshape(2, 3, 4)
    numbers = torch.complex(base, -base)
    state = {
        "base": base,
        "permuted": base.permute(2, 0, 1),
        "slice": base[1, :, 1::2],
        "expanded": base[0, 0].expand(3, 4),
        "conjugate": numbers.conj(),
        "negative": numbers.clone().conj().imag,
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
    }
    torch.save(
        {"model": state, "args": argparse.Namespace(rate=np.float32(1))}, "a.pt", pickle_protocol=protocol, **options
    )
    assert_same_state(zoo.load_checkpoint("a.pt"), state)
    with zoo.open_checkpoint("a.pt") as checkpoint:
        assert checkpoint.ties == []


def test_numpy_byte_and_axis_orders():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.savez_compressed("a.npz", big=values.astype(">f4"), fortran=np.asfortranarray(values))
    assert_same_state(zoo.load_checkpoint("a.npz"), dict.fromkeys(["big", "fortran"], torch.tensor(values)))


def test_a_module_that_a_file_names_is_not_imported(own_folder, monkeypatch):
    Path("named_by_file.py").write_text("class Config: pass\n")
    monkeypatch.syspath_prepend(own_folder)
    torch.save({"w": torch.ones(2), "extra": __import__("named_by_file").Config()}, "a.pt")
    del sys.modules["named_by_file"]
    with pytest.warns(zoo.ZooWarning, match="named_by_file.Config"):
        assert list(zoo.load_checkpoint("a.pt")) == ["w"]
    assert "named_by_file" not in sys.modules


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"<!DOCTYPE html><html>404</html>", "web page"),
        (b"Invalid username or password.", "Invalid username"),
        (b'{"error": "Entry not found"}', "JSON"),
        (bytes(4096), "zeros"),
    ],
)
def test_error_pages_saved_as_weights(content, words):
    Path("model.safetensors").write_bytes(content)
    with pytest.raises(zoo.BadInput, match=words):
        zoo.load_checkpoint("model.safetensors")


def write_shards(weight_map):
    save_file({"a": torch.zeros(2), "b": torch.zeros(2)}, "one.safetensors")
    save_file({"b": torch.ones(2)}, "two.safetensors")
    Path("model.safetensors.index.json").write_text("\ufeff" + json.dumps({"weight_map": weight_map}))


def test_the_index_decides_and_stray_files_do_not():
    write_shards({"a": "one.safetensors", "b": "two.safetensors"})
    Path("README.md").write_text("notes")
    Path("config.json").write_text("{}")
    assert zoo.load_checkpoint(".")["b"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("weight_map", "words"),
    [({"a": "two.safetensors"}, "'a'"), ({"a": "../one.safetensors"}, "outside"), ({"a": "/etc/passwd"}, "outside")],
)
def test_an_index_that_is_wrong(weight_map, words):
    write_shards(weight_map)
    with pytest.raises(zoo.BadInput, match=words):
        zoo.load_checkpoint("model.safetensors.index.json")


def test_a_folder_with_two_checkpoints_is_ambiguous():
    for name in ("a.pt", "b.pt"):
        torch.save({"w": torch.ones(1)}, name)
    with pytest.raises(zoo.BadInput, match=r"several checkpoints: a\.pt, b\.pt"):
        zoo.load_checkpoint(".")


def test_inspect_shows_every_set_where_none_is_the_clear_one(cli):
    torch.save({"generator": {"fc.weight": torch.ones(2)}, "critic": {"fc.weight": torch.ones(3)}, "epoch": 1}, "a.pt")
    assert [item["name"] for item in cli("inspect", "a.pt", "--json").json["tensors"]] == [
        "generator.fc.weight",
        "critic.fc.weight",
    ]
    assert zoo.load_checkpoint("a.pt", key="critic")["fc.weight"].shape == (3,)
