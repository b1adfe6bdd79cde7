import re
from pathlib import Path

import nets
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import check, factory

import zoo

MLP = factory("mlp")
RECORD = Path("tolerances/nets.py_mlp.toml")


def test_a_record_applies_to_the_same_run_and_says_why_not_to_another(cli, device):
    assert cli("validate", MLP, "--device", device, "--json").json["tolerances"] == "derived"
    assert cli("validate", MLP, "--device", device, "--record").status == 0
    report = cli("validate", MLP, "--device", device, "--json").json
    assert report["tolerances"] == report["checks"][0]["limit_source"] == "recorded"
    for options, reason in (
        (("--batch-size", 4), "batch 8,12"),
        (("--precision", "bf16"), "fp32"),
    ):
        report = cli("validate", MLP, "--device", device, "--json", *options).json
        assert report["tolerances"] == "derived" and reason in report["tolerances_detail"]


def test_recording_is_stable_and_keeps_other_entries(cli):
    cli("validate", MLP, "--record")
    first = RECORD.read_text()
    cli("validate", MLP, "--record", "--checks", "inference")
    assert RECORD.read_text() == first
    cli("validate", MLP, "--record", "--batch-size", 4)
    assert first.partition("[[entry]]")[2] in RECORD.read_text() and RECORD.read_text().count("[[entry]]") == 2


def test_a_failing_run_is_not_recorded(cli):
    done = cli("validate", factory("half_inside"), "--record")
    assert done.status == 1 and "nothing was recorded" in done.out and not RECORD.parent.exists()


def set_limits(value):
    RECORD.write_text(re.sub(r"limit = \S+", f"limit = {value}", RECORD.read_text()))


@pytest.mark.parametrize("value", ["nan", "-1e-5", "inf", '"tight"', "true"])
def test_an_edited_limit_must_be_a_number(value, cli):
    cli("validate", MLP, "--record")
    set_limits(value)
    done = cli("validate", MLP)
    assert done.status == 2 and str(RECORD) in done.err


def test_a_record_goes_on_judging_when_the_weights_change_and_is_never_the_looser_limit():
    def judged(seed, **options):
        module = nets.seeded(nets.mlp, seed=seed)
        return zoo.validate_model(module, inputs=nets.noise(8, 12) + 300, precision="bf16", device="cpu", **options)

    derived = check(judged(1), "inference.outputs").limit
    record = Path(judged(0, record=True).written[0])
    for limit, expected in ((0.03, (0.03, "recorded")), (0.2, (derived, "derived"))):
        record.write_text(re.sub(r"limit = \S+", f"limit = {limit}", record.read_text()))
        with pytest.warns(zoo.ZooWarning, match="is for other weights"):
            row = check(judged(1), "inference.outputs")
        assert (row.limit, row.limit_source) == expected and 0.03 < derived < 0.2
    assert check(judged(0), "inference.outputs").limit == 0.2


def test_the_ceiling_bounds_an_edited_limit_in_a_file_from_another_editor(cli):
    cli("validate", MLP, "--record")
    set_limits(100)
    RECORD.with_name("NETS.PY_MLP.TOML").write_bytes(b"\xef\xbb\xbf" + RECORD.read_bytes().replace(b"\n", b"\r\n"))
    RECORD.unlink()
    assert check(zoo.validate_model(MLP), "inference.outputs").limit == 1e-3


def test_a_saved_run_is_judged_elsewhere_with_the_same_verdict(cli, device):
    model = [factory("resnet"), "--json"]
    made = cli(
        "validate", *model, "--input-shape", "3,16,16", "--optimizer", "adam", "--device", device, "--save-run", "a.run"
    )
    judged = cli("validate", *model, "--run", "a.run")
    assert made.status == judged.status == 0
    errors = [{(row["stage"], row["name"]): row["error"] for row in done.json["checks"]} for done in (made, judged)]
    assert errors[0] == pytest.approx(errors[1], abs=1e-12)
    torch.save(nets.seeded(nets.resnet, seed=1).state_dict(), "other.pt")
    refused = cli("validate", *model, "--run", "a.run", "--checkpoint", "other.pt")
    assert refused.status == 2 and "other weights" in refused.err


def test_a_faulty_saved_run_fails_and_a_changed_one_is_refused():
    module, port = nets.seeded(nets.mlp), nets.seeded(nets.mlp)
    port.fc1.weight.data *= 1.001
    zoo.validate_model(module, candidate=port, save_run="a.run", device="cpu")
    report = zoo.validate_model(module, run="a.run")
    assert (report.passed, report.culprit) == (False, "fc1")
    with safe_open("a.run", "pt") as file:
        save_file({name: held * 0 for name, held in load_file("a.run").items()}, "b.run", file.metadata())
    with pytest.raises(zoo.BadInput, match="checksum"):
        zoo.validate_model(module, run="b.run")


def test_saving_a_run_never_replaces_another_kind_of_file(cli):
    torch.save(nets.mlp().state_dict(), "weights.pt")
    assert cli("validate", MLP, "--save-run", "weights.pt").status == 2
    assert "fc1.weight" in torch.load("weights.pt")
