"""A GGUF file's tokenizer cuts text in llama.cpp as its tokenizer.json does."""

import os
from pathlib import Path

import gguf
import pytest
import tokenizers
from llama_programs import needs_llama_cpp, token_ids
from model_folders import TEMPLATE, TEXT, byte_tokenizer, edit_json, save_repo
from tokenizers import normalizers, processors
from tokenizers import pre_tokenizers as steps

import zoo
from zoo.models.gguf import splitting

HARD = (
    "He's sure they'LL pay  1234 or 2024/1234567, in\tcafés; HTTPServer 你好 🦙 (a/b)/\n\n\n   done\r\n"
    f"</s> the<tool>Work <s>the {TEXT[:1500]}"
)


def by_pattern(pattern, whole_words):
    split = steps.Split(tokenizers.Regex(pattern), "isolated")
    tokenizer = byte_tokenizer(steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)]), 900)
    tokenizer.model.ignore_merges = whole_words
    return tokenizer


def of_characters(closed=True):
    """As transformers converts SentencePiece's: each way to make a token of two is a merge."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = steps.Metaspace()
    trained.train_from_iterator(
        [" ".join(TEXT.split())], tokenizers.trainers.BpeTrainer(vocab_size=600, show_progress=False)
    )
    pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
    merges = [
        (text[:at], text[at:]) for text in pieces for at in range(1, len(text)) if {text[:at], text[at:]} <= {*pieces}
    ]
    names = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {text: index for index, text in enumerate(names)}
    model = tokenizers.models.BPE(vocabulary, merges if closed else merges[1:], unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(names[:3])
    return with_start(tokenizer)


def with_start(tokenizer, single="<s> $A"):
    tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=[("<s>", 0), ("</s>", 1)])
    return tokenizer


def changed(tokenizer, **parts):
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def converted(tokenizer):
    save_repo("LlamaForCausalLM", tokenizer=tokenizer, vocab_size=928)
    return zoo.convert_checkpoint("repo", "a.gguf")


def field(key):
    return gguf.GGUFReader("a.gguf").fields[key].contents()


KINDS = {
    "gpt-2": lambda: byte_tokenizer(size=900),
    "smollm": lambda: byte_tokenizer(steps.Sequence([steps.Digits(True), steps.ByteLevel(False)]), 900),
    "llama-bpe": lambda: with_start(by_pattern(splitting.LLAMA3, True)),
    "smaug-bpe": lambda: by_pattern(splitting.LLAMA3, False),
    "qwen2": lambda: changed(by_pattern(splitting.QWEN2, False), normalizer=normalizers.NFC()),
    "tekken": lambda: by_pattern(splitting.TEKKEN, True),
    "default": of_characters,
}


@needs_llama_cpp
@pytest.mark.parametrize("name", KINDS)
def test_the_ids_are_the_same(name):
    tokenizer = KINDS[name]()
    tokenizer.add_tokens([tokenizers.AddedToken("<tool>", normalized=False)])
    converted(tokenizer)
    assert field("tokenizer.ggml.pre") == name
    assert token_ids("a.gguf", HARD) == tokenizer.encode(HARD).ids


def as_phis():
    tokenizer = of_characters()
    stripping = [tokenizers.AddedToken(text, rstrip=True, normalized=False) for text in ("</s>", "<|user|>")]
    tokenizer.add_special_tokens([*stripping, "<|endoftext|>"])
    return tokenizer


def as_gemmas():
    tokenizer = changed(of_characters(), normalizer=normalizers.Replace(" ", "▁"))
    tokenizer.pre_tokenizer = steps.Split(" ", "merged_with_previous")
    tokenizer.decoder = tokenizers.decoders.Replace("▁", " ")
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("\n\n", "▁")])
    return tokenizer


@needs_llama_cpp
@pytest.mark.parametrize(("make", "folder"), [(as_phis, "repo"), (as_gemmas, "repo"), (of_characters, "my-phi3")])
def test_spaces_after_special_tokens_go_as_in_the_tokenizer_whatever_the_models_name(make, folder):
    save_repo("LlamaForCausalLM", folder, tokenizer=(tokenizer := make()), vocab_size=928)
    zoo.convert_checkpoint(folder, "a.gguf")
    assert token_ids("a.gguf", text := f"<|user|>\n {HARD}") == tokenizer.encode(text).ids


def test_inspect_shows_the_settings_of_a_file_without_tensors(cli):
    writer = gguf.GGUFWriter("a.gguf", "llama")
    writer.add_context_length(777)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert "llama.context_length  777" in cli("inspect", "a.gguf").out
    assert "no tensors" in cli("convert", "a.gguf", "a.pt").err


@needs_llama_cpp
@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_where_llama_cpp_adds_another_space_zoo_says_so(scheme):
    tokenizer = changed(of_characters(), normalizer=None, pre_tokenizer=steps.Metaspace("▁", scheme, split=False))
    is_told = any("adds a space" in note for note in converted(tokenizer).notes)
    assert token_ids("a.gguf", "the  Work, 你") == tokenizer.encode("the  Work, 你").ids
    assert (token_ids("a.gguf", " the</s>Work") != tokenizer.encode(" the</s>Work").ids) == is_told


def stripping():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([tokenizers.AddedToken("<mask>", lstrip=True)])
    return tokenizer


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")), "WordLevel"),
        (lambda: byte_tokenizer(steps.ByteLevel(add_prefix_space=True)), "add_prefix_space"),
        (lambda: by_pattern(r"\w+", False), "pre-tokenizer"),
        (lambda: by_pattern(splitting.QWEN2, True), "ignore_merges"),
        (lambda: changed(byte_tokenizer(), normalizer=normalizers.Lowercase()), "Lowercase"),
        (lambda: with_start(byte_tokenizer(), "<s> <s> $A"), "more than one token"),
        (lambda: of_characters(closed=False), "would join"),
        (lambda: byte_tokenizer(size=1000), "only 928 rows"),
        (stripping, "lstrip"),
    ],
)
def test_other_tokenizers_are_refused_by_name(make, named):
    with pytest.raises(zoo.BadInput, match=named):
        converted(make())


def test_special_tokens_and_templates():
    save_repo("LlamaForCausalLM", tokenizer=with_start(byte_tokenizer(size=300), "$A </s>"))
    edit_json("repo/generation_config.json", eos_token_id=[7, 1], temperature=0.5, num_beams=3)
    edit_json("repo/tokenizer_config.json", chat_template="outdated", pad_token={"content": "</s>"})
    os.mkdir("repo/additional_chat_templates")
    Path("repo/additional_chat_templates/tool_use.jinja").write_text("tools")
    assert "left out of the generation config: num_beams" in zoo.convert_checkpoint("repo", "a.gguf").notes
    ids = [field(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos", "eot", "padding")]
    assert ids == [0, 1, 7, 1] and field("general.sampling.temp") == 0.5
    assert [field(f"tokenizer.ggml.add_{role}_token") for role in ("bos", "eos")] == [False, True]
    assert (field("tokenizer.chat_template"), field("tokenizer.chat_template.tool_use")) == (TEMPLATE, "tools")
    assert field("tokenizer.ggml.token_type") == [3] * 2 + [1] * 298 + [5] * 20
    os.remove("repo/tokenizer.json")
    with pytest.raises(zoo.BadInput, match=r"no tokenizer\.json"):
        zoo.convert_checkpoint("repo", "b.gguf")
