"""What is too large is refused before it is read or made, and a long line costs no more than its start."""

from pathlib import Path

import numpy as np
import pytest
import repos
import soundfile
import torch
from PIL import Image

import zoo
from zoo.models.build import build
from zoo.options import BatchOptions, ModelOptions
from zoo.tasks.datasets import calibration_and_test, make_batch
from zoo.tasks.table import task_of


def task_and_options(name, **options):
    asked = BatchOptions(**options)
    return task_of(build(repos.saved(name), ModelOptions()), asked), asked


@pytest.mark.parametrize("size", [("--batch-size", 100_000), ("--input-shape", "3,100000,100000")])
@pytest.mark.parametrize(
    "command", [("validate",), ("sweep",), ("bench",), ("soak", "--data", "."), ("convert", "a.onnx")]
)
def test_a_huge_batch_is_refused_before_the_model_is_looked_for(cli, command, size):
    done = cli(command[0], "absent.py:make", *command[1:], *size)
    assert done.status == 2 and "past the limit" in done.err


@pytest.mark.parametrize("options", [{"batch_size": 50_000}, {"input_shape": (1_000_000,)}])
def test_too_many_tokens_are_refused(options):
    with pytest.raises(zoo.BadInput, match="past the limit"):
        make_batch(*task_and_options("gpt2", **options))


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_tokenizer_gets_only_what_is_used_of_a_long_line(side, monkeypatch):
    lines = [" ".join(map(str, range(500_000))), "short"]
    Path("data").mkdir()
    Path("data/a.txt").write_text("\n".join(lines))
    task, asked = task_and_options("gpt2", data="data")
    tokenizer, sizes = task.medium.tokenizer, []
    tokenizer.truncation_side, encode = side, type(tokenizer).__call__
    start = lines[0][:50_000] if side == "right" else lines[0][-50_000:]
    wanted = tokenizer([start, "short"], padding=True, truncation=True, max_length=128)["input_ids"]

    def counting(self, text, **options):
        sizes.append(len("".join(text)))
        return encode(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", counting)
    assert sorted(make_batch(task, asked).inputs["input_ids"].tolist()) == sorted(wanted)
    calibration_and_test(task, asked, calibrates=False)
    assert max(sizes) < len(lines[0]) / 2


@pytest.mark.parametrize("kind", ["text", "large image", "long image", "audio"])
def test_a_huge_file_is_refused_by_its_size_or_header(kind):
    Path("data").mkdir()
    if kind == "text":
        with open("data/a.txt", "wb") as file:
            file.truncate(2**28 + 1)
    elif kind == "audio":
        soundfile.write("data/a.wav", np.zeros(100_000), 1)
    else:
        Image.new("1", (12_000, 12_000) if kind == "large image" else (60_000, 1)).save("data/a.png")
    with pytest.raises(zoo.BadInput, match="past the limit"):
        make_batch(*task_and_options({"text": "bert", "audio": "wav2vec2"}.get(kind, "dinov2"), data="data"))


def test_a_misspelt_input_is_refused():
    ones = torch.ones(2, 4, dtype=torch.long)
    torch.save({"input_ids": ones, "attention_masks": ones}, "inputs.pt")
    with pytest.raises(zoo.BadInput, match="the model takes attention_mask"):
        make_batch(*task_and_options("bert", inputs="inputs.pt"))
