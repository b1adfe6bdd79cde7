"""Servers on 127.0.0.1: llama-server, and one that answers with transformers and can be made to misbehave."""

import json
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from llama_programs import needs_llama_cpp
from llama_server import serving
from model_folders import TEXT, save_repo

import zoo
from zoo.validate.servers import connection

SIZES = {"hidden_size": 64, "max_position_embeddings": 768, "rope_parameters": {"rope_theta": 100.0}}
SECRET = "sk-very-secret"


def saved(folder="repo", **options):
    """It writes ASCII, as a trained model mostly does."""
    model = save_repo("LlamaForCausalLM", folder, **SIZES | {"tie_word_embeddings": False} | options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for number in range(model.config.vocab_size):
        if number < 3 or not tokenizer.decode([number]).isascii() or not tokenizer.decode([number]).isprintable():
            model.lm_head.weight.data[number] = 0
    model.save_pretrained(folder)
    return model, tokenizer


def completing(model, tokenizer, path, asked, change=lambda ids: ids):
    """As TensorRT-LLM names tokens: each decoded by itself, and with no id."""
    if "messages" in asked:
        ids = tokenizer.apply_chat_template(asked["messages"], add_generation_prompt=True)["input_ids"]
    else:
        ids = tokenizer(asked["prompt"])["input_ids"]
    count, ids, places = len(ids), change(list(ids)), []
    new, cache = ids, None
    for _ in range(asked["max_tokens"]):
        with torch.no_grad():
            result = model(torch.tensor([new]), past_key_values=cache, use_cache=True)
        values, best = result.logits[0, -1].float().log_softmax(-1).topk(asked.get("top_logprobs") or asked["logprobs"])
        listed = [
            {"token": tokenizer.decode([one]), "logprob": value}
            for one, value in zip(best.tolist(), values.tolist(), strict=True)
        ]
        places.append(listed[0] | {"top_logprobs": listed})
        new, cache = best[:1].tolist(), result.past_key_values
        ids = ids + new
    text = tokenizer.decode(ids[-len(places) :])
    choice = {"message": {"content": text}, "logprobs": {"content": places}}
    if "prompt" in asked:
        best = [{one["token"]: one["logprob"] for one in place["top_logprobs"]} for place in places]
        own = {"tokens": [one["token"] for one in places], "token_logprobs": [one["logprob"] for one in places]}
        choice = {"text": text, "logprobs": own | {"top_logprobs": best}}
    return {"choices": [choice], "usage": {"prompt_tokens": count}}


@contextmanager
def server(answer, models=("tiny",)):
    """`answer` gives JSON, or a function that writes the reply. Yields the URL, and the requests' headers."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply({"data": [{"id": name} for name in models]})

        def do_POST(self):
            self.reply(answer(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def reply(self, found):
            seen.append(self.headers)
            found(self) if callable(found) else sending(200, json.dumps(found).encode())(self)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.handle_error = lambda *_: None
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", seen
        running.shutdown()


def sending(status, body, **headers):
    def send(handler):
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(body)

    return send


def judged(answer, model="repo", **options):
    with server(answer) as (url, _):
        return zoo.validate_model(model, server=url, **options)


def pieces():
    """SentencePiece's kind, whose tokens lose their space when they are decoded alone."""
    found = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    found.pre_tokenizer, found.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320, special_tokens=["<s>", "</s>", "<unk>"], show_progress=False
    )
    found.train_from_iterator([" ".join(TEXT.split())], trainer)
    return found


@pytest.mark.parametrize("kind", ["chat", "plain text", "pieces"])
def test_an_honest_server_passes_in_bfloat16(kind):
    _, tokenizer = saved(tokenizer=pieces() if kind == "pieces" else None)
    if kind == "plain text":
        Path("repo/chat_template.jinja").unlink()
    model = transformers.AutoModelForCausalLM.from_pretrained("repo", dtype=torch.bfloat16)
    report = judged(partial(completing, model, tokenizer), strict=True)
    assert report.passed and report.positions, report.summary
    assert [(one.name, one.standard_error > 0) for one in report.quality] == [
        (name, True) for name in ("KL", "long prompt", "repeated prefix", "concurrent requests")
    ]


def test_a_rotary_base_and_a_template_are_named():
    model, tokenizer = saved()
    other, _ = saved("other", rope_parameters={"rope_theta": 10000.0})
    assert "rotary base is 10,000" in judged(partial(completing, other, tokenizer)).summary
    tokenizer.chat_template = tokenizer.chat_template.replace("<s>", "</s>")  # as long as the right one
    assert "chat template is not" in judged(partial(completing, model, tokenizer)).summary
    tokenizer.chat_template = "Be brief. " + tokenizer.chat_template
    assert judged(partial(completing, model, tokenizer)).failed_checks[0].name == "chat template"


@pytest.mark.parametrize("row", ["long prompt", "repeated prefix", "concurrent requests"])
def test_a_fault_of_one_kind_of_request_is_named(row):
    (model, tokenizer), starts, running = saved(), [], []

    def change(ids):
        starts.append(ids[:200])
        is_hit = {"long": len(ids) > 300, "repeated": starts.count(ids[:200]) > 1, "concurrent": len(running) > 1}
        return ids[:4][::-1] + ids[-12:] if is_hit[row.split()[0]] else ids

    def answer(path, asked):
        running.append(None)
        time.sleep(0.1)
        found = completing(model, tokenizer, path, asked, change)
        running.pop()
        return found

    assert judged(answer).failed_checks[0].name == row


def test_the_base_is_not_its_fine_tune():
    base, tokenizer = saved("base")
    model, _ = saved()
    for name, weight in model.named_parameters():
        weight.data *= 1 + 0.02 * torch.randn_like(weight) * ("proj" in name)
    model.save_pretrained("repo")
    assert judged(partial(completing, model, tokenizer), base="base").passed
    report = judged(partial(completing, base, tokenizer), base="base", max_kl=9)
    assert [(row.name, round(row.error, 2)) for row in report.failed_checks] == [("fine-tune", 0)]


@pytest.mark.parametrize(
    ("pooling", "passes"), [(lambda tokens: tokens.mean(0), True), (lambda tokens: tokens[0], False)]
)
def test_embeddings_are_judged_by_their_cosine(pooling, passes):
    model, tokenizer = save_repo("BertModel"), transformers.AutoTokenizer.from_pretrained("repo")

    def answer(path, asked):
        rows = [pooling(model(torch.tensor([ids]))[0][0]).tolist() for ids in tokenizer(asked["input"])["input_ids"]]
        return {"data": [{"index": at, "embedding": row} for at, row in enumerate(rows)][::-1]}

    assert judged(answer, task="embed").passed == passes


def trickling(handler):
    sending(200, b"")(handler)
    for _ in range(100):
        handler.wfile.write(b" ")
        time.sleep(0.05)


def chat(logprobs):
    return {"choices": [{"message": {"content": "a"}, "logprobs": logprobs}]}


BAD = {
    "no log-probabilities": (chat(None), 2, "no log-probabilities"),
    "they are refused": (sending(422, b"Unsupported fields: logprobs"), 2, "no log-probabilities"),
    "logits": (chat({"content": [{"token": "a", "logprob": 7.0}]}), 2, "may be logits"),
    "text for a number": (chat({"content": [{"token": "a", "logprob": "low"}]}), 2, "not OpenAI's"),
    "nothing written": ({"choices": [{"message": {"content": ""}}]}, 2, "only 0 tokens"),
    "no choices": ({"choices": []}, 2, "not OpenAI's"),
    "a page": (sending(200, b"<html>"), 2, "JSON"),
    "deep": (sending(200, b"[" * 10**6), 2, "JSON"),
    "huge": (sending(200, b" " * (connection.MOST_BYTES + 1)), 2, "more than 16 MiB"),
    "the key is refused": (sending(401, f"{SECRET} is wrong".encode()), 2, "ZOO_API_KEY"),
    "loading": (sending(503, b"loading"), 3, "503"),
    "slow": (trickling, 3, "--server-timeout"),
    "cut off": (lambda handler: None, 3, "does not answer"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_reply_is_a_clear_error_without_the_key(case, cli, monkeypatch):
    saved()
    monkeypatch.setenv("ZOO_API_KEY", SECRET)
    reply, status, words = BAD[case]
    with server(lambda *_: reply) as (url, seen):
        outcome = cli("validate", "repo", "--server", url, "--server-timeout", 0.5, "--out", "out")
    assert outcome.status == status and words in outcome.err and seen[0]["Authorization"] == f"Bearer {SECRET}"
    assert SECRET not in outcome.out + outcome.err + "".join(path.read_text() for path in Path("out").iterdir())


def test_nothing_else_is_contacted_and_a_server_that_is_down_exits_3(cli, monkeypatch):
    saved()
    with server(lambda *_: {}) as (elsewhere, visits):
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere)
        with server(lambda *_: sending(307, b"", Location=f"{elsewhere}/v1/chat/completions")) as (url, _):
            assert "redirect" in cli("validate", "repo", "--server", url).err
    assert not visits and cli("validate", "repo", "--server", url).status == 3


def test_openais_key_goes_only_where_it_is_meant_for(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    monkeypatch.setenv("OPENAI_BASE_URL", "https://meant.invalid/v1/")
    places = ("localhost:8000", "https://meant.invalid/v1/chat/completions", "https://other.invalid")
    assert ["Authorization" in connection.Connection(url, 1)._headers for url in places] == [True, True, False]


def test_one_of_several_models_has_to_be_chosen(cli):
    saved()
    with server(lambda *_: {}, ("a", "b")) as (url, _):
        assert "--server-model" in cli("validate", "repo", "--server", url).err
        assert "does not apply" in cli("validate", "repo", "--server", url, "--precision", "bf16").err


@needs_llama_cpp
def test_llama_server_passes_until_its_rotary_base_is_wrong():
    saved()
    zoo.convert_checkpoint("repo", "a.gguf", dtype="fp16")
    with serving("a.gguf") as url:
        assert (report := zoo.validate_model("repo", server=url, strict=True)).passed, report.summary
    with serving("a.gguf", "--rope-freq-base", 10000) as url:
        assert "rotary base is 10,000" in zoo.validate_model("repo", server=url).summary
