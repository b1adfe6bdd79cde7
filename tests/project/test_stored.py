"""What users stored with any release opens whole."""

import json
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import SAMPLES, raw_bytes

import zoo
from zoo.checkpoints import notes
from zoo.pipeline.sweep.run import _read_saved
from zoo.validate.backends.saved import file as saved_runs
from zoo.validate.policy import records
from zoo.validate.reports import files

MODEL = "net.py:make"


@pytest.fixture
def stored(request):
    shutil.copytree(SAMPLES / "stored" / getattr(request, "param", "v1"), ".", dirs_exist_ok=True)


def every_kind_of_entry():
    values = torch.arange(12.0).view(3, 4) / 4
    codes = torch.quantize_per_channel(
        values, torch.tensor([0.25, 0.5, 0.125]), torch.tensor([0, 1, 2]), 0, torch.qint8
    )
    state = OrderedDict(first=values, half=values.bfloat16(), tied=values, count=torch.tensor(7))
    state |= {"fc.dtype": torch.qint8, "fc.packed": (codes, None)}
    state._metadata = {"fc": {"version": 3}}
    return state


def described(entry):
    if isinstance(entry, tuple):
        return tuple(map(described, entry))
    if not isinstance(entry, torch.Tensor):
        return entry
    return entry.dtype, entry.shape, raw_bytes(entry), entry.dequantize().tolist() if entry.is_quantized else None


def test_each_format_has_a_sample_of_each_version():
    for format, name in {notes: "converted.npz", records: "tolerances", saved_runs: "net.run", files: "sweep"}.items():
        assert all((SAMPLES / "stored" / f"v{at + 1}" / name).exists() for at in range(format.VERSION))


@pytest.mark.parametrize("stored", ["v1", "v2"], indirect=True)
@pytest.mark.parametrize("name", ["converted.safetensors", "converted.pt", "converted.npz", "sharded.safetensors"])
def test_converted_weights(name, stored):
    found, expected = zoo.load_checkpoint(name), every_kind_of_entry()
    assert [(key, described(entry)) for key, entry in found.items()] == [
        (key, described(entry)) for key, entry in expected.items()
    ]
    assert found._metadata == expected._metadata and found["tied"].data_ptr() == found["first"].data_ptr()
    with zoo.open_checkpoint(name) as weights:
        assert weights.provenance["source"] == "source.pt"


@pytest.mark.parametrize("stored", ["v1", "v2"], indirect=True)
def test_int8_weights_and_their_upgrade(stored):
    exact = zoo.load_model(MODEL)
    zoo.convert_checkpoint("int8.safetensors", "upgraded.safetensors")
    for name in ("int8.safetensors", "upgraded.safetensors"):
        torch.testing.assert_close(
            zoo.load_model(MODEL, checkpoint=name).state_dict(), exact.state_dict(), rtol=0, atol=3e-3
        )
    with pytest.raises(RuntimeError, match="size mismatch"):
        exact.load_state_dict(load_file("upgraded.safetensors"), strict=False)


def test_an_onnx_file(stored, cli):
    assert cli("validate", MODEL, "--candidate", "net.onnx", "--device", "cpu").status == 0
    assert cli("inspect", "net.onnx", "--json").json["provenance"]["source"] == MODEL


@pytest.mark.parametrize("stored", ["v1", "v2"], indirect=True)
def test_a_record_and_a_saved_run(stored):
    for report in (zoo.validate_model(MODEL, device="cpu"), zoo.validate_model(MODEL, run="net.run")):
        assert report.passed and report.tolerances == "recorded"
        assert {check.key for check in report.checks if check.compared} >= {"training.update", "training.layers"}


@pytest.mark.parametrize("stored", ["v2"], indirect=True)
def test_what_version_2_adds(stored):
    (entry,) = records.read(Path("tolerances/net.py_make.toml"))
    assert [(row["check"], row["layer"], row["limit"]) for row in entry["accepted"]] == [
        ("inference.layers", "0", 3e-4)
    ]
    report = zoo.validate_model(MODEL, run="faulty.run")
    assert [check.key for check in report.failed_checks] == ["weights.tensors"] and report.culprit == "3"
    assert [entry.what for entry in report.unchecked] == ["inputs: spare"]


@pytest.mark.parametrize("stored", ["v3"], indirect=True)
def test_what_version_3_adds(stored):
    report = zoo.validate_model(MODEL, run="net.run")
    assert report.passed and {"second call", "batch sizes", "large inputs", "strided inputs"} <= {*report.probes}


@pytest.mark.parametrize("stored", ["v4"], indirect=True)
def test_what_version_4_adds(stored):
    report = zoo.validate_model(MODEL, run="net.run")
    assert report.passed and "ill-conditioned layer" in {name for row in report.checks for name in row.allowances}


def holds(whole, part):
    if isinstance(part, dict):
        return all(key == "version" or holds(whole[key], value) for key, value in part.items())
    return len(whole) == len(part) and all(map(holds, whole, part)) if isinstance(part, list) else whole == part


@pytest.mark.parametrize("stored", ["v1", "v2"], indirect=True)
def test_a_sweeps_results(stored):
    (result,), (job,) = files.read_results(Path("sweep")), Path("sweep/jobs").iterdir()
    assert result == _read_saved(job) and result["passed"]
    files.write_reports(files.prepare(Path("again")), files.summary_of([result]))
    assert holds(*(json.loads(Path(folder, "results.json").read_text()) for folder in ("again", "sweep")))
