"""A large model's copies are in mapped files, and its tables are compared in slices. The verdicts are the same."""

import time
from pathlib import Path

import pytest
import torch
from llama_programs import needs_the_llama_extra
from model_folders import save_repo
from safetensors.torch import load_file, save_file

import zoo
from zoo.models import paging
from zoo.validate.weights import assignment


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(paging, "LARGE_MODEL", 1)
    monkeypatch.setattr(paging, "_LEAST_VALUES", 1024)
    monkeypatch.setattr(assignment, "_MOST_AT_ONCE", 1024)


def judged(candidate):
    floors = ["KL", "top-1 agreement", "signal to noise"]
    return zoo.validate_model("repo", candidate=candidate, batch_size=2, allow=floors, device="cpu")


def test_a_copy_keeps_its_values_when_its_pages_are_given_back():
    values = torch.randn(300, 200).T
    with paging.for_a_model_of(1):
        copy = paging.paged(values)
        assert paging.paged(copy) is copy and "zoo-" in Path("/proc/self/maps").read_text()
        copy[0] = values[0] = 7
        time.sleep(0.1)
        paging.page_out(values), paging.page_out(copy)
    assert torch.equal(copy, values) and paging.paged(values) is values


@pytest.mark.parametrize(
    ("dest", "how"),
    [
        ("a.safetensors", {"quantize": "int8-weights"}),
        ("a.pt", {"dtype": "fp16"}),
        ("a/", {"quantize": "int4-weights", "max_kl": 9, "min_agreement": 0}),
        pytest.param("a.gguf", {"quantize": "q8_0", "min_agreement": 0}, marks=needs_the_llama_extra),
    ],
)
def test_an_honest_file_passes(dest, how):
    save_repo("LlamaForCausalLM", dtype=torch.bfloat16, max_position_embeddings=64)
    zoo.convert_checkpoint("repo", dest, **how)
    assert (report := judged(dest)).passed, report.summary


def test_a_wrong_row_in_a_later_slice_is_named_and_a_slice_of_faint_rows_is_fair():
    model = save_repo("LlamaForCausalLM", vocab_size=1024)
    model.model.embed_tokens.weight.data[768:] *= 1e-7
    model.save_pretrained("repo")
    state = {name: held.half() for name, held in load_file("repo/model.safetensors").items()}
    save_file(state, "half.safetensors")
    assert judged("half.safetensors").passed
    state["model.embed_tokens.weight"][600] *= 1.01
    save_file(state, "wrong.safetensors")
    assert "from row 600" in judged("wrong.safetensors").summary
