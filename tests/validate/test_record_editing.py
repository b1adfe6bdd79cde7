import re
from dataclasses import replace
from pathlib import Path

import pytest
from support import factory

import zoo
from zoo.pipeline.sweep.plan import plan
from zoo.validate.policy import records
from zoo.validate.policy.records import Lost, Place

CPU = records.Conditions("xxh128:0", "cpu", "fp32", "eager", "reproducible", "8,2", "noise", False)
PATH = Path("tolerances/m.toml")
INFERENCE = {"inference.outputs": 2e-6}
BOTH = {"inference.outputs": 3e-6, "training.outputs": 4e-6, "training.loss": 5e-6}


def entry(worst, conditions=CPU, layers="", **measured):
    made = records.new_entry(conditions, worst, {"date": "2026-01-01", "hardware": "a # b", **measured})
    return records.accepting(made, {Place("inference.layers", layer): Lost(1e-4, "cuDNN") for layer in layers})


def annotate():
    """A comment above each line, and one at its end."""
    lines = [line for line in PATH.read_text().splitlines() if line]
    PATH.write_text("".join(f"# above {at}\n{line}  # beside {at}\n" for at, line in enumerate(lines)) + "# the end")
    return comments()


def comments():
    return re.findall(r"# (above \d+|beside \d+|the end)", PATH.read_text())


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        (entry(BOTH), entry(dict.fromkeys(BOTH, 9e-06), date="2027-01-01")),
        (entry(INFERENCE), entry(BOTH, driver="1")),
        (entry({"training.loss": 1e-6}), entry(BOTH)),
        (entry(BOTH, driver="1"), entry({"training.outputs": 9e-6})),
        (entry(BOTH), entry(BOTH, layers="ab")),
        (entry(BOTH, layers="ab"), entry(BOTH, layers="bc")),
        (entry(BOTH, layers="ab"), entry(BOTH)),
    ],
    ids=["values", "a stage more", "a limit more", "lines fewer", "accepting", "other layers", "accepting no more"],
)
def test_recording_again_keeps_every_comment(earlier, later):
    other = entry(BOTH, replace(CPU, batch="4,2"))
    for item in (earlier, other):
        records.add("m", item, None)
    before = annotate()
    records.add("m", later, None)
    kept = {stage: earlier[stage] for stage in ("inference",) if stage in earlier}
    assert records.read(PATH) == [kept | later, other]
    assert sorted(comments()) == sorted(before)
    assert re.search(r"^\[\[entry\]\]  # beside 2\n# above 3\nweights", PATH.read_text(), re.M)
    assert PATH.read_text().startswith(f"# above 0\nversion = {1 + ('accepted' in later)}  # beside 0")


def test_a_limits_comment_stays_on_its_line_and_a_new_entry_changes_nothing_else():
    records.add("m", entry(INFERENCE), None)
    annotate()
    before = PATH.read_text()
    records.add("m", entry(BOTH, replace(CPU, batch="1,2")), None)
    assert PATH.read_text().startswith(before)
    before = PATH.read_text()
    records.add("m", entry({"inference.outputs": 7e-6}), None)
    assert PATH.read_text() == before.replace("2.0e-06, limit = 2.0e-05", "7.0e-06, limit = 7.0e-05")


def test_limits_written_as_tables_are_edited_too():
    records.add("m", entry(INFERENCE), None)
    tables = "[entry.inference.outputs]  # mine\nlimit = 1e-4\n"
    PATH.write_text(re.sub(r"inference\.outputs = .*\n", tables, PATH.read_text()))
    records.add("m", entry(BOTH), None)
    assert records.read(PATH) == [entry(BOTH)] and "# mine" in PATH.read_text()


def test_a_layout_that_cannot_be_edited_is_left_alone():
    PATH.parent.mkdir()
    PATH.write_text(text := "version = 1\nentry = []  # none yet\n")
    with pytest.raises(zoo.BadInput, match="left as it was"):
        records.add("m", entry(BOTH), None)
    assert PATH.read_text() == text


@pytest.mark.parametrize(("folder", "words"), [("tolerences", "no folder tolerences"), (".", "holds no nets.py_mlp")])
def test_a_mistyped_folder_is_told_and_fails_a_strict_run(cli, folder, words):
    done = cli("validate", factory("mlp"), "--tolerances", folder, "--json")
    assert done.status == 0 and words in done.err and words in done.json["notes"][0]
    assert cli("validate", factory("mlp"), "--tolerances", folder, "--strict").status == 2
    with pytest.warns(zoo.ZooWarning, match=words):
        plan([factory("mlp")], False, {"device": "cpu", "executor": "eager", "precision": "fp32", "tolerances": folder})


def test_a_record_under_the_models_other_name_is_not_missing():
    Path("own").mkdir()
    Path("own/minilm.toml").touch()
    options = {"device": "cpu", "executor": "eager", "precision": "fp32", "tolerances": "own", "strict": True}
    assert len(plan(["hf:sentence-transformers/all-MiniLM-L6-v2"], False, options)) == 1
    with pytest.raises(zoo.BadInput, match="holds no"):
        plan(["hf:sentence-transformers/all-MiniLM-L12-v2"], False, options)


def test_a_folder_that_is_recorded_into_gets_no_warning(cli):
    for more in (["--record"], ["--strict"]):
        done = cli("validate", factory("mlp"), "--tolerances", "own/", *more)
        assert (done.status, done.err) == (0, "")
