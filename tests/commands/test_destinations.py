"""A run replaces nothing that it reads, and no other program's reports."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from model_folders import save_repo
from support import MODERN, SAMPLES, factory

import zoo

MLP = factory("mlp")
VALIDATE = ("validate", MLP, "--checks", "inference", "--device", "cpu", "--out", "out")
FOREIGN = {
    "junit.xml": '<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests"><testsuite name="zoo"/>',
    "report.html": "<!doctype html><title>Coverage of zoo</title>",
    "results.json": '{"version": 1, "results": []}',
}
READ = [
    ("inputs.npz", [MLP, "--quantize", "int8-weights", "--inputs", "inputs.npz"]),
    ("map.toml", ["w.pt", "--model", MLP, "--map", "map.toml"]),
    ("w.pt", [MLP, "--checkpoint", "w.pt"]),
    ("net.py", ["net.py:make"]),
    ("lora/base/model.safetensors", ["lora/adapter", "--base", "lora/base"]),
    ("lora/adapter/adapter_config.json", ["lora/adapter", "--base", "lora/base"]),
    ("repo/model.safetensors", ["hf:repo"]),
    ("repo/tokenizer.json", ["hf:repo"]),
    ("repo/config.json", ["w.pt", "--model", "./repo"]),
    ("lora/adapter/adapter_model.safetensors", ["lora/adapter", "--base", "hf:repo"]),
    ("data/a.txt", ["hf:repo", "--quantize", "int8-weights", "--data", "data"]),
]


def held():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def files():
    save_repo("LlamaForCausalLM")
    shutil.copytree(MODERN / "lora", "lora")
    shutil.copy(SAMPLES / "stored" / "v1" / "net.py", "net.py")
    torch.save(zoo.load_model(MLP).state_dict(), "w.pt")
    os.mkdir("data")
    for name in ("inputs.npz", "map.toml", "data/a.txt"):
        Path(name).write_text("mine")


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_what_a_conversion_reads_is_never_its_destination(link, files, cli):
    for number, (name, (source, *options)) in enumerate(READ):
        dest = f"link{number}" if link else f"data/../{name}"
        if link:
            link(name, dest)
        before = held()
        done = cli("convert", source, dest, "--to", "safetensors", "--force", *options)
        assert done.status == 2 and "source of this run" in done.err, name
        assert held() == before


def test_a_folder_that_holds_what_is_read_is_not_replaced(files, cli):
    shutil.copytree("repo", "copy", copy_function=os.link)
    before = held()
    for arguments in (
        ["hf:repo", "repo/", "--random-weights"],
        ["hf:repo", "repo/", "--kv-cache"],
        ["lora/adapter", "repo/", "--base", "hf:repo"],
        ["repo", "copy/"],
        ["repo", "data/", "--quantize", "int4-weights", "--data", "data"],
    ):
        done = cli("convert", *arguments, "--force")
        assert done.status == 2 and "holds the source" in done.err, arguments
    assert held() == before


def test_an_earlier_output_beside_the_source_is_replaced(files):
    for _ in range(2):
        zoo.convert_checkpoint("hf:repo", "repo/model.gguf", force=True)


def test_a_saved_run_replaces_neither_an_input_nor_shards(cli):
    zoo.convert_checkpoint(MLP, "m.safetensors", shard_size="1KB")
    shutil.copy(SAMPLES / "stored" / "v2" / "net.run", "a.run")
    before = held()
    assert "shards" in cli("validate", MLP, "--save-run", "m.safetensors").err
    assert "source of this run" in cli("validate", MLP, "--inputs", "a.run", "--save-run", "./a.run").err
    assert held() == before


@pytest.mark.parametrize("name", FOREIGN)
def test_another_programs_report_is_refused_and_zoos_own_lose_their_pass(name, cli):
    assert cli(*VALIDATE).status == cli(*VALIDATE).status == 0
    Path("out", name).write_text(FOREIGN[name])
    for arguments in (VALIDATE, ("validate", "no-such-model", "--out", "out"), ("sweep", MLP, "--out", "out")):
        done = cli(*arguments)
        assert done.status == 2 and name in done.err
        assert Path("out", name).read_text() == FOREIGN[name]
    marks = {"junit.xml": 'errors="1"', "report.html": "zoo: not passed", "results.json": '"passed": false'}
    assert all(mark in Path("out", other).read_text() for other, mark in marks.items() if other != name)


def test_the_first_releases_reports_are_replaced(cli):
    shutil.copytree(SAMPLES / "stored" / "v1" / "reports", "out")
    assert cli(*VALIDATE).status == 0
    assert json.loads(Path("out/results.json").read_text())["passed"]


@pytest.mark.parametrize("baseline", ["out", "out/results.json", "link"])
def test_a_sweep_never_replaces_its_baseline(baseline, cli):
    shutil.copytree(SAMPLES / "stored" / "v1" / "sweep", "out")
    os.symlink("out/results.json", "link")
    before = held()
    done = cli("sweep", MLP, "--out", "out", "--baseline", baseline)
    assert done.status == 2 and "baseline" in done.err and held() == before
