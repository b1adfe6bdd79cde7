import json
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import nets
import psutil
import pytest
import torch
from support import ZOO, factory

from zoo import ZooWarning
from zoo.pipeline.jobs import Job
from zoo.pipeline.sweep import cluster as on_dask
from zoo.pipeline.sweep.baseline import worse_than
from zoo.pipeline.sweep.local import GpuPool
from zoo.pipeline.sweep.plan import plan
from zoo.validate.core.report import FAILED, INCONCLUSIVE, NOT_APPLICABLE, NOT_OBSERVED, PASSED, Check, Report

# `waiting` stops once, when the file that it is told of does not exist yet, and writes its process's number there.
NET = """
import os, time, torch
from helper import WIDTH

def make():
    return torch.nn.Linear(WIDTH, 2)

def waiting():
    if not os.path.exists({marker!r}):
        with open({marker!r}, "w") as file:
            file.write(str(os.getpid()))
        time.sleep(600)
    return make()
"""


@pytest.fixture
def marker(tmp_path):
    Path("helper.py").write_text("WIDTH = 4")
    Path("net.py").write_text(NET.format(marker=str(tmp_path / "marker")))
    return tmp_path / "marker"


def eventually(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def waiting_process(marker):
    return psutil.Process(int(eventually(lambda: marker.exists() and marker.read_text())))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_patterns_and_lists_become_jobs():
    with pytest.warns(UserWarning) as said:
        jobs = plan(
            ["vgg*", "ml?"], False, {"device": "cpu", "executor": "eager,onnxruntime", "precision": "fp32,BF16"}
        )
    assert [job.model for job in jobs] == ["vgg11"] * 3 + ["vgg19_bn"] * 3 + ["mlp"] * 3 and len(said) == 2
    assert jobs[-1].command == "zoo validate mlp --device cpu --executor onnxruntime --random-weights"


def test_a_crash_or_a_wrong_model_fails_alone(cli):
    done = cli(
        "sweep", *map(factory, ("crashing", "half_inside", "mlp")), "--jobs", 2, "--record", "--device", "cpu", "--json"
    )
    crashed, wrong, right = done.json["results"]
    assert (done.status, crashed["passed"], wrong["culprit"], right["passed"]) == (1, False, "fc1", True)
    assert "Segmentation fault" in crashed["error"] and os.listdir("tolerances") == ["nets.py_mlp.toml"]
    assert json.loads(Path("zoo-sweep/results.json").read_text()) == done.json and done.json["version"] == 2
    assert [json.loads(path.read_text())["version"] for path in Path("zoo-sweep/jobs").iterdir()] == [2] * 3
    assert all({"status", "allowances", "allowed"} <= check.keys() for check in right["checks"])


def test_a_time_out_fails_the_job(cli):
    assert "timed out" in cli("sweep", factory("hanging"), "--timeout", 1, "--json").json["results"][0]["error"]


def test_a_killed_sweep_resumes_and_reuses_only_what_is_unchanged(cli, marker):
    command = ["sweep", "net.py:make", "net.py:waiting", "--checks", "inference", "--device", "cpu", "--json"]
    sweep = subprocess.Popen([*ZOO, *command])
    job = waiting_process(marker)
    sweep.kill()
    sweep.wait()
    eventually(lambda: has_ended(job))
    assert not json.loads(Path("zoo-sweep/results.json").read_text())["passed"]
    assert [(result["passed"], result["reused"]) for result in cli(*command).json["results"]] == [
        (True, True),
        (True, False),
    ]
    Path("helper.py").write_text("WIDTH = 4  # edited")
    assert not cli(*command[:2], *command[3:]).json["results"][0]["reused"]


def test_other_weights_in_the_same_file_are_run_again():
    from zoo.pipeline.sweep.worker import identify

    job, identities = Job("mlp", {"checkpoint": "a.pt", "device": "cpu"}), []
    for seed in (0, 0, 1):
        torch.save(nets.seeded(nets.mlp, seed=seed).state_dict(), "a.pt")
        identities.append(identify(job))
    assert identities[0] == identities[1] != identities[2]


def test_the_baseline_shows_what_got_worse():
    job = Job(factory("mlp"), {"device": "cpu"})
    earlier = job.result(job.validate(), 1)
    grown = earlier | {"checks": [earlier["checks"][0] | {"error": 9e-6}]}
    assert worse_than([earlier], [earlier]) == []
    assert "inference outputs went from" in worse_than([earlier], [grown])[0]["what"]
    assert "it passed, and now" in worse_than([earlier], [job.failure("crashed", 1)])[0]["what"]


def result_with(status, model="minilm"):
    check = Check("inference", "outputs", PASSED, compared=1)
    return Job(model, {}).result(Report(model, checks=[check, Check("training", "gradients", status)]), 1)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (PASSED, FAILED, "it passed, and now"),
        (PASSED, INCONCLUSIVE, "it passed, and now"),
        (PASSED, NOT_OBSERVED, "training gradients passed, and is now not observed"),
        (PASSED, NOT_APPLICABLE, "training gradients passed, and is now not applicable"),
        (NOT_OBSERVED, PASSED, None),
        (FAILED, FAILED, None),
    ],
)
def test_a_check_that_stops_passing_is_worse_whatever_its_new_status(before, after, words):
    changes = worse_than([result_with(before)], [result_with(after)])
    assert [words in change["what"] for change in changes] == [True] * bool(words)


def test_a_baseline_may_know_a_model_by_its_repo():
    now = [result_with(FAILED)]
    assert worse_than([result_with(PASSED, "hf:sentence-transformers/all-MiniLM-L6-v2")], now)
    assert not worse_than([result_with(PASSED, "hf:sentence-transformers/all-MiniLM-L12-v2")], now)


def test_jobs_get_a_gpu_each_and_wait_for_one():
    pool, job, third = GpuPool(["4", "7"]), Job("mlp", {"device": "gpu", "executor": "eager"}), []

    def run_third():
        with pool.taken_for(job) as env:
            third.append(env["CUDA_VISIBLE_DEVICES"])

    with pool.taken_for(job) as first:
        with pool.taken_for(job) as second:
            (waiting := threading.Thread(target=run_third)).start()
            waiting.join(0.2)
            assert (first["CUDA_VISIBLE_DEVICES"], second["CUDA_VISIBLE_DEVICES"], third) == ("4", "7", [])
        waiting.join()
    assert third == ["7"]


@pytest.fixture
def cluster(tmp_path):
    """A scheduler and two workers on 127.0.0.1, in a folder of their own."""
    (folder := tmp_path / "cluster").mkdir()
    dask, local = (
        [sys.executable, "-m", "dask"],
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    found = ["--scheduler-file", "scheduler.json"]
    commands = [["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--no-nanny"]] * 2]
    processes = [
        subprocess.Popen([*dask, *command, *local, *found], cwd=folder, stderr=subprocess.DEVNULL)
        for command in commands
    ]
    try:
        path = folder / "scheduler.json"
        yield json.loads(eventually(lambda: path.exists() and path.read_text()))["address"]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_finishes_when_a_worker_is_killed_in_mid_job(cluster, marker):
    torch.save(torch.nn.Linear(4, 2).state_dict(), "weights.pt")
    command = [
        "sweep",
        "net.py:waiting",
        "net.py:make",
        "--checkpoint",
        "weights.pt",
        "--record",
        "--scheduler",
        cluster,
    ]
    with subprocess.Popen([*ZOO, *command, "--device", "cpu", "--json"], stdout=subprocess.PIPE) as sweep:
        try:
            job = waiting_process(marker)
            assert Path(job.cwd()) != Path.cwd()
            job.parent().send_signal(signal.SIGKILL)
            results = json.loads(sweep.communicate(timeout=240)[0])["results"]
        finally:
            sweep.kill()
    assert [(result["model"], result["passed"]) for result in results] == [
        ("net.py:waiting", True),
        ("net.py:make", True),
    ]
    assert sorted(os.listdir("tolerances")) == ["net.py_make.toml", "net.py_waiting.toml"]
    assert has_ended(job)


@pytest.mark.parametrize("ending", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_sweep_that_ends_takes_its_job_off_the_cluster(cluster, marker, ending):
    command = [*ZOO, "sweep", "net.py:waiting", "--device", "cpu", "--scheduler", cluster]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as sweep:
        try:
            job = waiting_process(marker)
            sweep.send_signal(ending)
            assert sweep.wait(60) == (130 if ending == signal.SIGINT else -ending)
        finally:
            sweep.kill()
    eventually(lambda: has_ended(job))


def test_a_sweep_that_waits_behind_other_work_says_so(cluster, marker, monkeypatch):
    from distributed import Client

    monkeypatch.setattr(on_dask, "QUIET_SECONDS", 0)
    with Client(cluster) as other, warnings.catch_warnings(action="error", category=ZooWarning):
        other.wait_for_workers(2)
        busy = [other.submit(time.sleep, 600, workers=[worker], pure=False) for worker in other.nthreads()]
        eventually(lambda: len(other.call_stack()) == len(busy))
        with pytest.raises(ZooWarning, match="busy with other work"):
            next(on_dask.run_on_cluster([Job("net.py:make", {})], [None], cluster, None))
