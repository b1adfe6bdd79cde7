import json
import os
from pathlib import Path

import pytest

import zoo
from zoo.checkpoints.atomic_folder import staged_folder

OLD = {
    "config.json": "{}",
    "pytorch_model.bin.index.json": json.dumps({"weight_map": {"w": "pytorch_model-00001-of-00001.bin"}}),
    "pytorch_model-00001-of-00001.bin": "old",
    "Vocab.txt": "old",
    "modules.json": json.dumps([{"path": ""}, {"path": "2_Dense"}]),
    "2_Dense/model.safetensors": "old",
}
NEW = {"config.json": '{"new": 1}', "model.safetensors": "new"}


def fill(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def held(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


def write(dest="out", force=True):
    with staged_folder(Path(dest), force) as staged:
        fill(staged, NEW)


def test_force_replaces_the_whole_model_and_nothing_else():
    mine = {"README.md": "a", "best.pt": "b", "run_config.json": "c", ".DS_Store": "d", "2_Dense/notes.txt": "e"}
    mine |= {"detector.onnx": "f", "detector.onnx.0123abcd.data": "g", "segmenter.onnx_data": "h"}
    fill("out", OLD | mine)
    with pytest.raises(zoo.BadInput, match="--force"):
        write(force=False)
    with pytest.warns(zoo.ZooWarning, match="kept .*README.md"):
        write()
    assert held("out") == NEW | mine and os.listdir() == ["out"]


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (OLD | {"checkpoint-5/model.safetensors": "mine"}, "checkpoint-5/"),
        (OLD | {".git/HEAD": "mine"}, ".git/"),
        (OLD | {"adapter_config.json": "mine"}, "adapter_config.json"),
        ({"config.json": "another program's", "main.py": "mine"}, "config.json"),
        ({"config.json": "another program's", "detector.onnx": "mine"}, "config.json"),
        ({"model.onnx": "mine"}, "model.onnx"),
        (OLD | {"model.onnx": "mine"}, "model.onnx"),
        (OLD | {"model.fp16.safetensors": "mine"}, "model.fp16.safetensors"),
        (OLD | {"consolidated.safetensors": "mine"}, "consolidated.safetensors"),
        (OLD | {"model-00001-of-00002.safetensors": "mine"}, "model-00001-of-00002.safetensors"),
        (OLD | {"v1.index.json": OLD["pytorch_model.bin.index.json"]}, "pytorch_model-00001-of-00001.bin"),
    ],
)
def test_what_can_be_neither_kept_nor_deleted_is_refused(files, named):
    fill("out", files)
    with pytest.raises(zoo.BadInput, match=named):
        write()
    assert held("out") == files and os.listdir() == ["out"]


@pytest.mark.parametrize("before", [{}, OLD])
def test_a_failure_leaves_what_was_there(before):
    fill("out", before)
    with pytest.raises(KeyboardInterrupt), staged_folder(Path("out"), True) as staged:
        fill(staged, NEW)
        assert held("out") == before
        raise KeyboardInterrupt
    assert held("out") == before and os.listdir() == ["out"] * bool(before)


def test_a_failure_between_the_two_moves_puts_the_earlier_model_back(monkeypatch):
    fill("out", OLD)
    rename = Path.rename

    def failing(path, target):
        if path.name == "new":
            raise OSError(5, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(zoo.Unavailable):
        write()
    assert held("out") == OLD and os.listdir() == ["out"]


def test_an_empty_folder_needs_no_force_and_a_link_stays_one():
    os.mkdir("real")
    os.symlink("real", "out")
    write(force=False)
    assert held("real") == NEW and Path("out").is_symlink()


@pytest.mark.parametrize(("dest", "why"), [(".", "current folder"), ("file", "is a file"), ("a/b", "no folder a")])
def test_destinations_that_cannot_be(dest, why):
    Path("file").touch()
    with pytest.raises(zoo.BadInput, match=why):
        write(dest)
