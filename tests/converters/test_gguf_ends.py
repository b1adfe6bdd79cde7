"""A GGUF file's end tokens have the roles that llama.cpp gives them."""

import gguf
import pytest
from model_folders import byte_tokenizer, edit_json, save_repo
from support import check

import zoo

LLAMA_3 = ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]


def repo_ending_at(ends, eos):
    tokenizer = byte_tokenizer(size=300)
    tokenizer.add_special_tokens(ends)
    numbers = [tokenizer.token_to_id(text) for text in ends]
    save_repo("LlamaForCausalLM", tokenizer=tokenizer, eos_token_id=numbers or None)
    edit_json("repo/tokenizer_config.json", eos_token=eos)


@pytest.mark.parametrize(
    ("ends", "eos", "eot", "eom"),
    [
        (LLAMA_3, "<|eot_id|>", "<|eot_id|>", "<|eom_id|>"),
        (LLAMA_3, "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
        (["<|im_end|>", "<|endoftext|>"], "<|im_end|>", "<|im_end|>", None),
        ([*LLAMA_3, "<stop>"], "<|eot_id|>", "<|eot_id|>", "<stop>"),
    ],
)
def test_the_end_of_a_turn_is_known_by_its_text(ends, eos, eot, eom):
    repo_ending_at(ends, eos)
    zoo.convert_checkpoint("repo", "a.gguf")
    fields = gguf.GGUFReader("a.gguf").fields
    tokens, named = fields["tokenizer.ggml.tokens"].contents(), ("eos", "eot", "eom")
    found = [fields.get(f"tokenizer.ggml.{role}_token_id") for role in named]
    assert [field and tokens[field.contents()] for field in found] == [eos, eot, eom]


@pytest.mark.parametrize(
    ("ends", "eos", "words"),
    [([], None, "names no end token"), (["<a>", "<b>", "<c>", "<d>"], "<a>", "no place for the end tokens <d>")],
)
def test_a_file_that_would_stop_wrongly_is_not_written(ends, eos, words):
    repo_ending_at(ends, eos)
    with pytest.raises(zoo.BadInput, match=words):
        zoo.convert_checkpoint("repo", "a.gguf")


@pytest.mark.parametrize(
    ("role", "number", "words"),
    [("eot", 302, None), ("eot", 300, "ends a turn with"), ("eom", 40, "would stop at"), ("eom", 301, "not stop at")],
)
def test_validation_judges_each_role(role, number, words):
    repo_ending_at([*LLAMA_3, *["<stop>"] * (number == 301)], "<|eot_id|>")
    zoo.convert_checkpoint("repo", "a.gguf")
    file = gguf.GGUFReader("a.gguf", "r+")
    file.fields[f"tokenizer.ggml.{role}_token_id"].parts[-1][0] = number
    file.data.flush()
    report = zoo.validate_model("./repo", candidate="a.gguf", checks="inference", device="cpu", allow="llama.cpp")
    found = check(report, "weights.tokenizer")
    assert found.status == "passed" if words is None else words in found.reason
