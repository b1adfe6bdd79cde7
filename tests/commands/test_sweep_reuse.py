"""A saved result is reused only while all that its job read is the same."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from model_folders import edit_json, save_repo
from safetensors.torch import save_file
from support import ROOT

from zoo.pipeline.jobs import Job
from zoo.pipeline.sweep.worker import identify

PORT = """
import torch

def make():
    return torch.nn.Linear(4, 2)

class Port(torch.nn.Linear):
    def forward(self, x):
        import helper
        return super().forward(x) * helper.SCALE

def port():
    return Port(4, 2)
"""
WATCHING = """
import runpy, subprocess, sys
from zoo.pipeline.sweep.reads import Reads, state_of
reads = Reads([], [])
runpy.run_path(sys.argv[1])
seen = dict(reads.states)
subprocess.run(sys.argv[2], shell=True, check=True)
print(reads.is_complete and seen == {name: state_of(name) for name in seen})
"""


def test_a_helper_that_is_imported_late_reruns_a_pass_and_a_failure(cli):
    def outcome():
        command = ("sweep", "net.py:make", "--candidate", "net.py:port", "--checks", "inference", "--device", "cpu")
        (result,) = cli(*command, "--json").json["results"]
        return result["passed"], result["reused"]

    Path("net.py").write_text(PORT)
    Path("helper.py").write_text("SCALE = -1.0")
    assert outcome() == (False, False)
    Path("helper.py").write_text("SCALE = 1")
    assert outcome() == (True, False)
    Path("unrelated.py").write_text("")
    assert outcome() == (True, True)
    Path("helper.py").write_text("SCALE = 2.25")
    assert outcome() == (False, False)


@pytest.mark.parametrize(
    ("code", "change", "is_reused"),
    [
        ("import helper", "echo X = 22 > helper.py", False),
        ("import helper", "echo >> table.txt", True),
        ("import helper; open('log.txt', 'a').write('x')", "echo >> log.txt", True),
        ("try: import optional\nexcept ImportError: pass", "touch optional.py", False),
        ("open('tab' + 'le.txt').read()", "echo >> table.txt", False),
        ("import os; os.path.exists('override.json')", "touch override.json", False),
        ("import glob; glob.glob('*.txt')", "touch more.txt", False),
        ("import safetensors; safetensors.safe_open('s.safetensors', 'np')", "echo >> s.safetensors", False),
        ("import subprocess; subprocess.run(['true'])", "true", False),
        ("import multiprocessing as m; p = m.get_context('spawn').Process(); p.start(); p.kill()", "true", False),
    ],
)
def test_what_a_model_reads_is_seen(code, change, is_reused):
    Path("helper.py").write_text("X = 1")
    Path("table.txt").write_text("1")
    save_file({"s": torch.ones(1)}, "s.safetensors")
    Path("model.py").write_text(code)
    command = [sys.executable, "-c", WATCHING, os.path.abspath("model.py"), change]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.stdout == f"{is_reused}\n", done.stderr


def test_another_tokenizer_in_a_models_folder_is_run_again():
    save_repo("BertModel")
    before = identify(job := Job("hf:repo", {"device": "cpu"}))
    edit_json("repo/tokenizer_config.json", padding_side="left")
    assert identify(job) != before
