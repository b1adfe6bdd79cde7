"""Help, completion, colour and progress, as a terminal shows them."""

import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from zoo.cli import helping
from zoo.cli.main import COMMANDS

ZOO = [sys.executable, "-m", "zoo"]
SAMPLE = Path(__file__).parents[1] / "samples/frameworks/mxnet/expected_module.npz"


def on_a_terminal(*command, **variables):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | variables
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while data := os.read(ours, 1 << 16):
                shown += data
    os.close(ours)
    return shown.decode()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_and_its_options_in_groups(cli, name):
    text = cli(name, "--help").out
    assert f"zoo {name}" in text.partition("Examples:\n")[2].splitlines()[0]
    ungrouped = {line.split()[0] for line in text.partition("\nOutput:\n")[2].splitlines() if line.startswith("  --")}
    assert ungrouped <= {"--json", "--out", "--verbose"}
    if name in ("convert", "validate", "bench", "soak", "sweep"):
        assert sum(f"\n{title}:\n" in text for title in helping.GROUPS) >= 4


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("zoo val", ["validate"]),
        ("zoo validate resnet1", ["resnet18", "resnet1.pt"]),
        ("zoo validate resnet18 --cand", ["--candidate"]),
        ("zoo convert a b --quantize q4", ["q4_0", "q4_k"]),
    ],
)
def test_bash_completes_commands_models_options_and_their_values(cli, typed, offered):
    Path("resnet1.pt").touch()
    Path("zoo").write_text(f'#!/bin/sh\nexec {sys.executable} -P -m zoo "$@"\n')
    Path("zoo").chmod(0o755)
    words = typed.split()
    ask = f'COMP_WORDS=({typed}); COMP_CWORD={len(words) - 1}; _zoo_completion ./zoo; echo "${{COMPREPLY[@]}}"'
    done = subprocess.run(["bash", "-c", cli("completion", "bash").out + ask], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (offered, "")


def test_another_shell_is_refused_by_name(cli):
    assert "bash, zsh" in cli("completion", "csh").err


def test_a_verdict_has_colour_only_on_a_terminal_that_wants_it():
    command = [*ZOO, "diff", SAMPLE, SAMPLE]
    assert "\x1b[1;32msame\x1b[0m: all" in on_a_terminal(*command)
    assert "\x1b[1;31merror\x1b[0m: " in on_a_terminal(*ZOO, "diff", SAMPLE, "missing")
    assert "\x1b[1;" not in on_a_terminal(*command, NO_COLOR="1")
    assert b"\x1b" not in subprocess.run(command, capture_output=True).stdout


def test_long_work_shows_its_name_or_its_bar_and_leaves_no_trace():
    code = """
import time
from zoo import progress
from zoo.cli import output
progress.enabled, progress.QUIET_SECONDS = True, 0
def until_drawn():
    while not progress._line.is_drawn:
        time.sleep(0.01)
with progress.showing("zoo"):
    with progress.progress("thinking\\x1b"):
        output.say("first")
        until_drawn()
    with progress.progress("counting", 4) as advance:
        advance(1)
        output.say("second")
        until_drawn()
"""
    shown = on_a_terminal(sys.executable, "-c", code)
    assert "s  thinking\\x1b" in shown and "counting [######  " in shown and "25%" in shown
    assert [line.rpartition("\r\x1b[K")[2] for line in shown.split("\r\n")] == ["first", "second", ""]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["validate", "resnet81"], "resnet18"),
        (["validate", "org/repo"], "hf:org/repo"),
        (["validate", "resnet18", "--candidate", "none.onnx"], "no such file"),
        (["convert", "org/repo", "a.gguf"], "hf:org/repo"),
        (["bench", "none.py:make"], "no such file"),
    ],
)
def test_a_wrong_name_is_refused_before_torch_is_imported(arguments, words):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "zoo", *arguments], capture_output=True, text=True)
    assert done.returncode == 2 and words in done.stderr.splitlines()[-1] and " torch\n" not in done.stderr


def test_the_terminal_shows_what_failed_and_verbose_shows_all(cli):
    Path("net.py").write_text("import torch\ndef make():\n    return torch.nn.Linear(4, 2)\n")
    torch.save({"weight": torch.ones(2, 4), "bias": torch.ones(2)}, "trained.pt")
    assert "inference outputs" not in (brief := cli("validate", "net.py:make").out) and "--verbose" in brief
    assert "inference outputs" in cli("validate", "net.py:make", "--verbose").out
    failed = cli("validate", "net.py:make", "--checkpoint", "trained.pt", "--candidate", "net.py:make").out
    assert "only MODEL gets --checkpoint" in failed and "tensors: each weight is" in failed
    assert failed.count("\n") <= 24
