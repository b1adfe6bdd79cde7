import errno
import hashlib
import json
import os
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import EVERYDAY, ROOT, assert_same_state

import zoo
from zoo.checkpoints import limits
from zoo.checkpoints.formats import safetensors


def save(path, value):
    state = {name: torch.full((64,), float(value)) for name in "abc"}
    torch.save(state, path)
    return state


def names():
    return sorted(path.name for path in Path().iterdir())


def test_an_existing_file_needs_force(cli):
    state = save("a.pt", 1)
    Path("b.npz").write_text("mine")
    done = cli("convert", "a.pt", "b.npz")
    assert (done.status, Path("b.npz").read_text()) == (2, "mine")
    assert "--force" in done.err
    assert cli("convert", "a.pt", "b.npz", "--force").status == 0
    assert_same_state(zoo.load_checkpoint("b.npz"), state)


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_the_source_is_never_harmed(link, cli):
    save("a.pt", 1)
    before = Path("a.pt").read_bytes()
    if link:
        link("a.pt", "b.pt")
    assert cli("convert", "a.pt", "b.pt" if link else "a.pt", "--force", "--dtype", "fp16").status == 2
    assert Path("a.pt").read_bytes() == before


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(errno.ENOSPC, "No space left"), 3), (KeyboardInterrupt(), 130)]
)
def test_a_full_disk_or_ctrl_c_leaves_the_earlier_file(failure, status, cli, monkeypatch):
    save("a.pt", 1)
    Path("b.safetensors").write_text("earlier")

    def write(checkpoint, file, *_):
        file.write(b"part")
        raise failure

    monkeypatch.setattr(safetensors, "write", write)
    done = cli("convert", "a.pt", "b.safetensors", "--force")
    assert (done.status, Path("b.safetensors").read_text(), names()) == (status, "earlier", ["a.pt", "b.safetensors"])
    assert "Traceback" not in done.err


def test_a_file_that_reads_back_wrong_is_discarded(cli, monkeypatch):
    save("a.pt", 1)
    honest = safetensors.write

    def write(checkpoint, file, *rest):
        honest(checkpoint, file, *rest)
        file.seek(-1, os.SEEK_END)
        file.write(b"\x01")

    monkeypatch.setattr(safetensors, "write", write)
    assert cli("convert", "a.pt", "b.safetensors").status == 1
    assert names() == ["a.pt"]


KILLED = """
import os, sys, zoo
moves, replace = int(sys.argv[1]), os.replace
def dying(*paths):
    global moves
    if (moves := moves - 1) < 0:
        os.kill(os.getpid(), 9)
    replace(*paths)
os.replace = dying
zoo.convert_checkpoint("new.pt", "out.safetensors", shard_size=256, force=True)
"""


@pytest.mark.parametrize("moves", range(4))
def test_a_kill_between_shards_leaves_the_earlier_set(moves):
    old, new = save("old.pt", 1), save("new.pt", 2)
    zoo.convert_checkpoint("old.pt", "out.safetensors", shard_size=256)
    assert subprocess.run([sys.executable, "-c", KILLED, str(moves)]).returncode == -9
    assert_same_state(zoo.load_checkpoint("out.safetensors.index.json"), old)
    written = zoo.convert_checkpoint("new.pt", "out.safetensors", shard_size=256, force=True).files
    assert_same_state(zoo.load_checkpoint(written[0]), new)
    assert names() == sorted(["old.pt", "new.pt", *map(str, written)])


@pytest.mark.parametrize("suffix", ["pt", "safetensors", "npz"])
def test_the_same_input_gives_the_same_bytes_with_its_provenance(suffix, cli):
    save("a.pt", 1)
    for name in "bc":
        cli("convert", Path("a.pt").absolute(), f"{name}.{suffix}", "--dtype", "fp16")
    assert Path(f"b.{suffix}").read_bytes() == Path(f"c.{suffix}").read_bytes()
    assert cli("inspect", f"b.{suffix}", "--json").json["provenance"] == {
        "source": "a.pt",
        "hash": "sha256:" + hashlib.sha256(Path("a.pt").read_bytes()).hexdigest(),
        "options": {"dtype": "float16"},
        "zoo": zoo.__version__,
    }


def test_fp16_never_writes_a_new_infinity(cli):
    done = cli("convert", EVERYDAY / "fp16_overflow.pt", "a.pt", "--dtype", "fp16")
    assert (done.status, names()) == (2, [])
    assert "bn.running_var" in done.err
    assert cli("convert", EVERYDAY / "fp16_overflow.pt", "a.pt", "--dtype", "fp16", "--keep-float", "bn").status == 0
    state = torch.load("a.pt")
    assert (state["bn.running_var"].dtype, state["fc.weight"].dtype) == (torch.float32, torch.float16)


def safetensors_file(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


PAST_A_LIMIT = {
    "header": struct.pack("<Q", limits.HEADER_BYTES + 1) + b'{"a":',
    "size": safetensors_file({"a": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}),
    "nesting": b"\x80\x02" + b"](" * 5000 + b"e" * 5000 + b".",
    "pickled length": b"\x80\x04\x8e" + struct.pack("<Q", 2**50),
    "memo index": b"\x80\x02}r\xff\xff\xff\x7f.",
    "array count": struct.pack("<QQQ", 0x112, 0, 2**50),
}


@pytest.mark.parametrize("kind", PAST_A_LIMIT)
def test_sizes_that_a_file_cannot_hold_are_refused(kind):
    Path("a.bin").write_bytes(PAST_A_LIMIT[kind])
    with pytest.raises(zoo.BadInput):
        zoo.open_checkpoint("a.bin")


def test_expansion_is_limited(monkeypatch):
    torch.save({"w": torch.zeros(1).expand(2**20, 2**20)}, "view.pt")
    with pytest.raises(zoo.BadInput, match="limit"):
        zoo.open_checkpoint("view.pt")
    monkeypatch.setattr(limits, "EXPANSION_ALLOWANCE", 1000)
    with zipfile.ZipFile("a.npz", "w", zipfile.ZIP_DEFLATED) as archive, archive.open("w.npy", "w") as member:
        np.save(member, torch.zeros(2**20).numpy())
    with pytest.raises(zoo.BadInput, match="limit"):
        zoo.open_checkpoint("a.npz")


def test_fuzzed_files_give_a_clear_error_or_the_right_tensors():
    done = subprocess.run([sys.executable, ROOT / "scripts" / "fuzz", "--rounds", "40"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
