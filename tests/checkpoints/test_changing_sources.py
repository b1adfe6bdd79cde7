"""Another program writes to the source while zoo reads it."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import zoo
from zoo.checkpoints.formats import safetensors
from zoo.checkpoints.io import regions, strided

SHAPE = (600, 1000)
WRITERS = {
    "m.safetensors": lambda values, path: save_file({"w": values}, path),
    "m.npy": lambda values, path: np.save(path, values),
    "columns.npy": lambda values, path: np.save(path, np.asfortranarray(values)),
    "old.pt": lambda values, path: torch.save({"w": torch.tensor(values)}, path, _use_new_zipfile_serialization=False),
    "m.pt": lambda values, path: torch.save({"w": torch.tensor(values).T}, path),
}


def saved(name, value):
    WRITERS[name](np.full(SHAPE, value, np.float32), name)
    return Path(name).read_bytes()


@pytest.fixture
def midway(monkeypatch):
    """Does something once, right after the first large read."""

    def plan(action):
        pending, pread = [action], os.pread

        def read(descriptor, length, offset):
            data = pread(descriptor, length, offset)
            if length > 100_000 and pending:
                pending.pop()()
            return data

        monkeypatch.setattr(regions.os, "pread", read)

    return plan


def overwrite(name, content, keeping_the_time=False):
    before = os.stat(name)
    with open(name, "r+b") as file:
        while os.fstat(file.fileno()).st_ctime_ns == before.st_ctime_ns:  # The clock of files may be coarse.
            os.pwrite(file.fileno(), content, 0)
    if keeping_the_time:
        os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("how", ["overwritten", "overwritten with its time kept", "cut"])
def test_a_source_that_changes_is_refused(cli, midway, name, how):
    newer, _ = saved(name, 2), saved(name, 1)
    midway(lambda: os.truncate(name, 200) if how == "cut" else overwrite(name, newer, "kept" in how))
    done = cli("convert", name, "out.safetensors")
    assert (done.status, os.listdir()) == (2, [name])
    assert "while it was being read" in done.err


def test_loading_and_comparing_refuse_it_too(cli, midway):
    newer = saved("m.safetensors", 2)
    Path("copy.safetensors").write_bytes(saved("m.safetensors", 1))
    midway(lambda: overwrite("m.safetensors", newer))
    assert cli("diff", "m.safetensors", "copy.safetensors").status == 2
    midway(lambda: overwrite("copy.safetensors", newer))
    with pytest.raises(zoo.BadInput, match="changed while"):
        zoo.load_checkpoint("copy.safetensors")


def test_a_change_after_the_last_read_would_falsify_the_sources_hash(cli, monkeypatch):
    newer, _, write = saved("m.npy", 2), saved("m.npy", 1), safetensors.write
    monkeypatch.setattr(safetensors, "write", lambda *given: (write(*given), overwrite("m.npy", newer)))
    assert (cli("convert", "m.npy", "out.safetensors").status, os.listdir()) == (2, ["m.npy"])


@pytest.mark.parametrize(
    "harmless",
    [
        lambda: os.replace("newer", "m.safetensors"),
        lambda: os.rename("m.safetensors", "earlier"),
        lambda: os.link("m.safetensors", "best"),
        lambda: os.chmod("m.safetensors", 0o400),
    ],
    ids=["replaced", "renamed", "linked", "chmod"],
)
def test_what_leaves_the_open_bytes_alone_is_no_change(midway, harmless):
    Path("newer").write_bytes(saved("m.safetensors", 2))
    saved("m.safetensors", 1)
    midway(harmless)
    assert zoo.load_checkpoint("m.safetensors")["w"].unique().tolist() == [1]


@pytest.mark.parametrize("shape", [(3000, 70), (70, 3000), (1500, 9, 11), (5, 7, 3000)])
def test_columns_are_gathered_without_mapping_the_file(shape, monkeypatch):
    monkeypatch.setattr(strided, "BLOCK_BYTES", 1 << 16)
    monkeypatch.delattr(regions.mmap, "mmap")
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    np.save("columns.npy", np.asfortranarray(values))
    zoo.convert_checkpoint("columns.npy", "rows.safetensors")
    assert np.array_equal(load_file("rows.safetensors")["tensor"], values)
