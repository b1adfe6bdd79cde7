"""Small or empty files that would cost much time and memory. What is counted here is work, never seconds."""

import json
import pickle
import struct
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import zoo
from zoo.checkpoints import limits
from zoo.checkpoints.io import json_text
from zoo.checkpoints.io.regions import MemoryRegion
from zoo.checkpoints.pickles import weights
from zoo.checkpoints.pickles.machine import Unpickler

ARRAY = np.ones((2, 2), np.float32)
MANY = 5 * limits.TENSORS


def with_header(text):
    return struct.pack("<Q", len(text)) + text


FLOODS = {
    "objects": lambda: with_header(b"{" + b'"a":{},' * MANY + b'"b":{}}'),
    "lists": lambda: with_header(b'{"a":[' + b"[],[],[],[]," * MANY + b"[]]}"),
    "keys": lambda: with_header(b"{" + b'"":1,"":1,' * MANY + b'"b":1}'),
    "index": lambda: b'{"weight_map":[' + b"{}," * MANY + b"{}]}",
    "note": lambda: with_header(b'{"__metadata__":{"zoo":"[' + b"{}," * MANY + b'{}]"}}'),
    "msgpack": lambda: b"\x81\xa1a\xdd" + struct.pack(">I", 2 * MANY) + b"\x80",
}


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_of_entries_is_refused_before_it_is_parsed(kind, monkeypatch):
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda *given, **more: parsed.append(found := loads(*given, **more)) or found)
    Path("flood").write_bytes(FLOODS[kind]())
    with pytest.raises(zoo.BadInput, match="limit"):
        zoo.open_checkpoint("flood")
    assert len(parsed) == (kind == "note")


@pytest.mark.parametrize("padding", range(4))
def test_json_inside_metadata_is_only_text(padding):
    text = " " * padding + '"\\{' * MANY
    save_file({"w": ARRAY}, "m.safetensors", {"tags": text})
    with zoo.open_checkpoint("m.safetensors") as checkpoint:
        assert checkpoint.metadata == {"tags": text}


def test_the_header_of_the_most_tensors_allowed_passes(monkeypatch):
    entry = b'"layer.weight":{"dtype":"F32","shape":[1,2,3,4,5],"data_offsets":[0,0]},'
    monkeypatch.setattr(json, "loads", lambda text, **_: "parsed")
    assert json_text.read(MemoryRegion(b"{" + entry * limits.TENSORS + b"}"), "header") == "parsed"


def doubled(seed, times, twice=lambda inner: [inner, inner]):
    for _ in range(times):
        seed = twice(seed)
    return seed


def in_a_circle(count):
    members = [[ARRAY] for _ in range(count)]
    for member in members:
        member += members
    return members


UNFOLDING = {
    "lists": {"w": doubled(ARRAY, 60)},
    "just too many": {"w": doubled(ARRAY, 19)},
    "tuples": {"w": ARRAY, "x": doubled(ARRAY, 19, lambda inner: (inner, inner))},
    "objects": {"w": doubled(ARRAY, 60, lambda inner: OrderedDict(a=inner, b=inner))},
    "extra state": {"w": ARRAY, "_extra_state": doubled(1, 20)},
    "no tensors": doubled(1, 60),
    "wide": [[[[ARRAY] * 300] * 300] * 300] * 300,
    "circles": {"w": in_a_circle(11)},
}


@pytest.mark.parametrize("kind", UNFOLDING)
def test_a_pickle_that_unfolds_too_far_is_refused_before_it_is_walked(kind, monkeypatch):
    visits = []
    monkeypatch.setattr(
        weights._Search, "visit", lambda self: visits.append(1) or len(visits) < 20_000 or pytest.fail()
    )
    Path("m.pkl").write_bytes(pickle.dumps(UNFOLDING[kind]))
    with pytest.raises(zoo.BadInput, match="limit"):
        zoo.open_checkpoint("m.pkl")


def test_sharing_within_the_limit_is_read():
    state = {"w": ARRAY, "blocks": doubled({"weight": ARRAY}, 8), "grid": [[0] * 1000] * 1000}
    Path("m.pkl").write_bytes(pickle.dumps(state))
    with pytest.warns(zoo.ZooWarning, match="grid"), zoo.open_checkpoint("m.pkl") as checkpoint:
        assert len(checkpoint) == 1 + 2**8


@pytest.mark.parametrize("protocol", range(6))
def test_a_long_pickle_reads_as_pythons_own_does(protocol):
    shared = (1, 2)
    rows = [(f"é{at}" * (at % 90), at, -at, at << 20, (at,), (), False, shared, [at / 2, None]) for at in range(3000)]
    assert Unpickler(MemoryRegion(pickle.dumps([shared, rows], protocol))).load() == [shared, rows]
