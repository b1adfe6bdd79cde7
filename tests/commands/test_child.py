"""The one way to start a process. The children's functions are in a file that each test writes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from zoo.child import Child, Ended

FUNCTIONS = """
import json, os, subprocess, sys, time
from zoo.child import Child

def echo(parent):
    while True:
        parent.send_bytes(parent.recv_bytes()[::-1])

def run(parent):
    exec(parent.recv_bytes())

def sleep(parent):
    parent.send_bytes(str(os.getpid()).encode())
    time.sleep(600)

def start_and_wait(function):
    child = Child(function)
    print(int(child.receive()), flush=True)
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def functions(monkeypatch):
    Path("functions.py").write_text(FUNCTIONS)
    monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)


def running(code, **settings):
    child = Child("functions:run", **settings)
    child.send(code.encode())
    return child


def has_ended(pid):
    """A process whose parent has gone may stay a zombie."""
    for _ in range(600):
        try:
            if (process := psutil.Process(pid)).status() == psutil.STATUS_ZOMBIE:
                return True
            process.wait(0.1)
        except psutil.NoSuchProcess:
            return True
        except psutil.TimeoutExpired:
            pass
    return False


def test_messages_of_any_size_go_both_ways_and_a_wait_can_be_repeated():
    with Child("functions:echo") as child:
        with pytest.raises(TimeoutError):
            child.receive(0)
        for message in (b"", os.urandom(3 << 20)):
            child.send(message)
            assert child.receive() == message[::-1]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("print('noise\\n' * 99_000); sys.exit(7)", "ended with status 7: noise"),
        ("sys.exit('no file')", "ended with status 1: no file"),
        ("1 / 0", "ended with status 1: ZeroDivisionError: division by zero"),
        ("os.write(2, b'last words'); os.abort()", "crashed (Aborted): last words"),
        ("os.kill(os.getpid(), 9)", "was killed, perhaps for lack of memory"),
        ("pass", "ended with status 0"),
        ("os.fork() and os._exit(3); time.sleep(600)", "ended with status 3"),
        ("os.system('sleep 600 &'); os._exit(4)", "ended with status 4"),
    ],
)
def test_it_says_how_a_child_ended_even_if_that_left_others_running(code, words):
    with running(code, with_descendants=True) as child, pytest.raises(Ended) as raised:
        child.receive(60)
    assert str(raised.value).startswith(f"its process {words}") and len(raised.value.log) <= 12


def test_a_fork_shares_open_files_and_its_crash_is_its_own():
    with open("functions.py", "rb") as file, Child(lambda parent: parent.send_bytes(file.read())) as child:
        assert child.receive().decode() == FUNCTIONS
    with Child(lambda parent: os.abort()) as child, pytest.raises(Ended, match="crashed"):
        child.receive()


def test_a_new_python_imports_nothing_heavy_and_not_from_its_folder():
    Path("place").mkdir()
    Path("place/json.py").write_text("raise SystemExit('the wrong json')")
    with running("parent.send_bytes(json.dumps(list(sys.modules)).encode())", cwd=Path("place")) as child:
        assert not {"numpy", "torch"} & set(json.loads(child.receive()))


def test_closing_or_forgetting_ends_a_child_and_what_it_started():
    code = "parent.send_bytes(str(subprocess.Popen(['sleep', '600']).pid).encode()); time.sleep(600)"
    with running(code, with_descendants=True) as child:
        descendant = int(child.receive())
    assert has_ended(descendant)
    child = Child("functions:sleep")
    pid = int(child.receive())
    del child
    assert has_ended(pid)


@pytest.mark.parametrize("function", ["'functions:sleep'", "sleep"], ids=["new", "fork"])
def test_a_child_dies_with_a_parent_that_is_killed(function):
    command = [sys.executable, "-c", f"from functions import *; start_and_wait({function})"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        parent.send_signal(signal.SIGKILL)
    assert has_ended(pid)
