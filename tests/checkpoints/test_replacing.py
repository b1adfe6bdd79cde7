"""What goes with an earlier index or graph, and what stays."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import assert_same_state

import zoo
from zoo.checkpoints.io import atomic
from zoo.converters.onnx import files

INDEX = "m.safetensors.index.json"


def convert(value, **options):
    state = {name: torch.full((64,), float(value)) for name in "abc"}
    torch.save(state, "../source.pt")
    zoo.convert_checkpoint("../source.pt", "m.safetensors", **options)
    return state


def save_graph(value, force=False):
    weight = onnx.numpy_helper.from_array(np.full(600, value, np.float32), "w")
    graph = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weight]))
    return files.save(graph, Path("m.onnx"), {}, force, lambda staged: None)


def value_in(graph):
    return onnx.numpy_helper.to_array(onnx.load(graph, format="protobuf").graph.initializer[0])[0]


@pytest.mark.parametrize("shard_size", [None, 256])
@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
def test_shards_stay_while_another_index_names_them(keep, shard_size):
    old = convert(1, shard_size=256)
    keep(INDEX, "backup")
    new = convert(2, shard_size=shard_size, force=keep is not os.rename)
    assert_same_state(zoo.load_checkpoint("backup"), old)
    assert_same_state(zoo.load_checkpoint("m.safetensors"), new)


@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
def test_a_side_file_stays_while_another_graph_names_it(keep, monkeypatch):
    monkeypatch.setattr(files, "SIDE_FILE_PAST", 100)
    save_graph(1)
    keep("m.onnx", "backup")
    save_graph(2, force=keep is not os.rename)
    assert (value_in("backup"), value_in("m.onnx")) == (1, 2)
    save_graph(3, force=True)
    assert (value_in("backup"), value_in("m.onnx"), len(os.listdir())) == (1, 3, 4)


@pytest.mark.parametrize("survived", range(5))
def test_a_side_file_has_optimums_name_and_a_kill_leaves_a_whole_pair(survived, monkeypatch):
    monkeypatch.setattr(files, "SIDE_FILE_PAST", 100)
    save_graph(1)
    steps, publish = iter(range(survived)), atomic.publish
    monkeypatch.setattr(atomic, "publish", lambda *paths: (next(steps), publish(*paths)))
    with suppress(StopIteration):
        save_graph(2, force=True)
        assert sorted(os.listdir()) == ["m.onnx", "m.onnx_data"]
    assert value_in("m.onnx") == (1 if survived < 2 else 2)


def test_a_link_to_the_index_follows_it_and_keeps_no_shards():
    convert(1, shard_size=256)
    os.symlink(INDEX, "latest")
    new = convert(2, shard_size=256, force=True)
    assert_same_state(zoo.load_checkpoint("latest"), new)
    assert len(os.listdir()) == 5


def test_a_checkpoint_that_an_index_names_is_no_shard_of_it():
    Path(INDEX).write_text(json.dumps({"weight_map": {"w": "backbone.safetensors"}}))
    Path("backbone.safetensors").write_text("mine")
    convert(1, shard_size=256, force=True)
    assert Path("backbone.safetensors").read_text() == "mine"


def test_a_new_shard_replaces_a_damaged_one_only_of_its_own_set():
    state = convert(1, shard_size=256)
    shard = min(Path().glob("m-*"))
    shard.write_text("damaged")
    convert(1, shard_size=256, force=True)
    assert_same_state(zoo.load_checkpoint(INDEX), state)
    os.rename(INDEX, "backup")
    shard.write_text("edited")
    with pytest.raises(zoo.BadInput, match="in the way"):
        convert(1, shard_size=256)
    assert shard.read_text() == "edited"


def test_a_file_is_never_written_beside_shards_of_other_weights():
    convert(1, shard_size=256)
    with pytest.raises(zoo.BadInput, match=f"{INDEX} exists. Add --force"):
        convert(2)
    assert not Path("m.safetensors").exists()
    convert(2, force=True)
    assert os.listdir() == ["m.safetensors"]


@pytest.mark.parametrize("shard_size", [None, 256])
def test_a_pickle_is_never_written_where_loaders_would_take_other_weights(shard_size):
    Path("config.json").write_text("{}")
    convert(1)
    zoo.convert_checkpoint("m.safetensors", "model.safetensors", shard_size=shard_size)
    zoo.convert_checkpoint("m.safetensors", "pytorch_model.bin")
    convert(2, force=True)
    with pytest.raises(zoo.BadInput, match="loaders would take"):
        zoo.convert_checkpoint("m.safetensors", "pytorch_model.bin", force=True)


def test_shards_are_joined_in_place_only_as_they_are():
    state = convert(1, shard_size=256)
    for options in ({"dtype": "fp16"}, {"shard_size": 512}):
        with pytest.raises(zoo.BadInput, match="source"):
            zoo.convert_checkpoint(INDEX, "m.safetensors", force=True, **options)
    with pytest.raises(zoo.BadInput, match="source"):
        zoo.convert_checkpoint(min(Path().glob("m-*")), "m.safetensors", force=True)
    zoo.convert_checkpoint(INDEX, "m.safetensors")
    for name in (INDEX, "m.safetensors"):
        assert_same_state(zoo.load_checkpoint(name), state)
