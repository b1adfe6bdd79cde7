"""Each task is chosen from the model's files, and makes its own batch."""

import json
from pathlib import Path

import numpy as np
import pytest
import repos
import torch
from safetensors.torch import load_file, save_file
from support import check, factory

import zoo
from zoo.models.build import Model, build
from zoo.options import BatchOptions, ModelOptions
from zoo.tasks.base import Task
from zoo.tasks.datasets import make_batch
from zoo.tasks.table import task_of
from zoo.validate.policy import records

soundfile = pytest.importorskip("soundfile")
KINDS = {
    "bert": ("embed", "sentences"),
    "bert-classes": ("classify", "sentences"),
    "dinov2": ("embed", "photographs"),
    "gpt2": ("generate", "sentences"),
    "t5": ("translate", "sentences"),
    "whisper": ("transcribe", "speech"),
    "wav2vec2": ("transcribe", "speech"),
    "detr": ("detect", "photographs"),
}


def batch_of(folder, **options):
    asked = BatchOptions(**options)
    return make_batch(task_of(build(folder, ModelOptions()), asked), asked)


@pytest.mark.parametrize("name", KINDS)
def test_a_folder_needs_no_option(name):
    report = zoo.validate_model(repos.saved(name), device="cpu")
    assert report.passed, report.summary
    assert (report.task, report.batch.rpartition("(")[2][:-1]) == KINDS[name]
    assert check(report, "training.gradients").compared > 5


@pytest.mark.parametrize("name", ["whisper", "wav2vec2", "detr", "t5"])
def test_a_module_without_its_processor_runs_and_stays_as_it_was(name):
    module = repos.module(name)
    before = module.config.to_dict()
    report = zoo.validate_model(module, device="cpu", **({"input_shape": (3, 64, 64)} if name == "detr" else {}))
    assert report.passed, report.summary
    assert module.config.to_dict() == before


def test_a_detectors_batch_is_padded():
    mask = batch_of(repos.saved("detr")).inputs["pixel_mask"]
    assert 0 < mask.sum() < mask.numel()


def test_the_decoder_is_given_the_models_own_text():
    batch = batch_of(repos.saved("bart"))
    logits = batch.feed(zoo.load_model("repo")).logits
    assert torch.equal(logits.argmax(-1)[:, :-1], batch.inputs["decoder_input_ids"][:, 1:])


def test_weights_without_the_tensor_that_only_masking_uses():
    state = load_file(path := Path(repos.saved("wav2vec2"), "model.safetensors"))
    save_file({name: held for name, held in state.items() if "masked_spec" not in name}, "without.safetensors")
    Path("without.safetensors").replace(path)
    with pytest.warns(zoo.ZooWarning, match="masked_spec_embed"):
        assert zoo.validate_model("repo", device="cpu").passed
        assert not any("masked_spec" in name for name in zoo.load_model("repo").state_dict())


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "format"),
    [
        ("a.WAV", 44100, 2, "WAV"),
        ("a.flac", 8000, 1, "FLAC"),
        ("really-flac.wav", 48000, 2, "FLAC"),
        ("a", 16000, 1, "WAV"),
    ],
)
def test_audio_as_people_save_it(name, rate, channels, format):
    repos.saved("wav2vec2")
    Path("data").mkdir()
    soundfile.write(f"data/{name}", np.stack([tone(rate)] * channels, 1), rate, format=format)
    Path("data/notes.txt").write_text("a tone")
    with pytest.warns(zoo.ZooWarning, match=r"notes\.txt"):
        (wave,) = batch_of("repo", data="data").inputs["input_values"]
    np.testing.assert_allclose(wave[200:-200], (tone(16000) / tone(16000).std())[200:-200], atol=0.01)


def test_a_long_recording_is_cut_up_and_a_damaged_one_is_named():
    repos.saved("wav2vec2")
    Path("data").mkdir()
    soundfile.write("data/long.wav", tone(16000, 24), 16000)
    assert batch_of("repo", data="data", batch_size=3).shape == "3,128000"
    Path("data/cut.flac").write_bytes(b"fLaC")
    with pytest.raises(zoo.BadInput, match=r"cut\.flac"):
        batch_of("repo", data="data")


def test_a_task_that_does_not_fit_is_refused(cli):
    done = cli("validate", factory("smallnet"), "--task", "generate")
    assert done.status == 2 and "does not fit" in done.err
    assert cli("validate", repos.saved("gpt2"), "--task", "Detect").status == 2
    assert "--task takes" in cli("validate", "repo", "--task", "sing").err


def test_embedding_takes_the_encoder_of_a_model_with_a_head():
    repos.saved("bert-classes")
    with pytest.warns(zoo.ZooWarning, match="classifier"):
        report = zoo.validate_model("repo", task="embed", device="cpu", checks="inference")
    assert report.passed and check(report, "inference.outputs").tensor != "logits"


@pytest.mark.parametrize("name", ["dinov2", "t5"])
def test_a_record_of_another_batch_is_not_passed_over_in_silence(name, monkeypatch):
    repos.saved(name)
    with monkeypatch.context() as patch:
        patch.setattr("zoo.tasks.table.TASKS", [Task])
        recorded = zoo.validate_model("hf:repo", record=True, device="cpu", checks="inference")
    assert records.read(Path(recorded.written[0]))
    with pytest.warns(zoo.ZooWarning, match="does not apply. --record"):
        report = zoo.validate_model("hf:repo", device="cpu", checks="inference")
    assert (report.passed, report.tolerances) == (True, "derived") and report.batch != recorded.batch


def test_the_task_is_in_the_json(cli):
    assert json.loads(cli("validate", repos.saved("bert"), "--json", "--checks", "inference").out)["task"] == "embed"
    assert task_of(Model.of_module(torch.nn.Linear(2, 2)), BatchOptions()).name is None
