"""The hub's own client against a hub on 127.0.0.1, and then offline with what it cached."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

import zoo
from zoo.download import hub
from zoo.models import companions, registry
from zoo.models.records import HubFile

COMMIT = "c" * 40
REPO = HubFile("someone/model")
INDEX = json.dumps({"weight_map": {"a": "one.bin", "b": "two.bin"}}).encode()
SHARDS = {"one.bin": b"1", "two.bin": b"2"}


@pytest.fixture
def served(monkeypatch, tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body, code = listening.files.get(self.path.rpartition("/")[2]), "EntryNotFound"
            if self.path.startswith("/api/"):
                listed = [{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in listening.files]
                body = json.dumps(listed if "/tree/" in self.path else {"id": REPO.repo, "sha": COMMIT}).encode()
            if listening.gated:
                body, code = None, listening.code
            self.send_response(listening.gated or (404 if body is None else 200))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("X-Error-Message", "This token may not read it")
            self.send_header(*(("X-Error-Code", code) if body is None else ("ETag", hashlib.sha1(body).hexdigest())))
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        address = f"http://127.0.0.1:{listening.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        listening.files, listening.gated, listening.code = {}, None, "GatedRepo"
        listening.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.mark.parametrize("cached_by", ["zoo", "another program"])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors.index.json", "pytorch_model.bin.index.json"])
def test_cached_weights_are_found_offline(served, name, cached_by):
    served.files = {name: INDEX, **SHARDS}
    if cached_by == "zoo":
        hub.fetch_weights(REPO)
    else:
        for filename in served.files:
            huggingface_hub.hf_hub_download(REPO.repo, filename)
    served.go_offline()
    assert hub.fetch_weights(REPO).name == name


def test_offline_a_shard_that_is_not_cached_is_named(served):
    served.files = {"pytorch_model.bin.index.json": INDEX, **SHARDS}
    (hub.fetch_weights(REPO).parent / "two.bin").unlink()
    served.go_offline()
    with pytest.raises(zoo.Unavailable, match=r"two\.bin is not in the cache"):
        hub.fetch_weights(REPO)


def test_offline_other_weights_never_stand_in_for_a_file_asked_for_by_name(served):
    served.files = {"model.safetensors": b"plain", "ema.safetensors": b"averaged"}
    hub.fetch_weights(REPO)
    served.go_offline()
    with pytest.raises(zoo.Unavailable, match=r"ema\.safetensors"):
        hub.fetch_weights(HubFile(REPO.repo, filename="ema.safetensors"))


@pytest.mark.parametrize("known_by", ["asking", "a listing"])
def test_offline_a_file_that_the_repo_lacks_is_told_from_one_that_is_not_cached(served, known_by):
    served.files = {"config.json": b"{", "vocab.txt": b"a"}
    optional = HubFile(REPO.repo, filename="modules.json")
    if known_by == "asking":
        with pytest.raises(hub.NoSuchFile):
            hub.fetch(optional)
    else:
        huggingface_hub.snapshot_download(REPO.repo, allow_patterns="config.json", endpoint=constants.ENDPOINT)
    served.go_offline()
    with pytest.raises(hub.NoSuchFile):
        hub.fetch(optional)
    with pytest.raises(zoo.Unavailable, match="not in the cache"):
        hub.fetch(HubFile(REPO.repo, filename="vocab.txt"))


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_repo_says_where_to_ask_for_access(served, status):
    served.gated = status
    with pytest.raises(zoo.BadInput, match=r"gated\. Ask for access at http://127\.0\.0\.1:\d+/someone/model"):
        hub.fetch_weights(REPO)


@pytest.mark.parametrize(("index", "words"), [(INDEX, r"no one\.bin, a shard"), (b"{}", "no shard index")])
def test_a_broken_set_of_shards_is_bad_input(served, index, words):
    served.files = {"model.safetensors.index.json": index}
    with pytest.raises(zoo.BadInput, match=words):
        hub.fetch_weights(REPO)


def test_another_refusal_comes_with_the_hubs_reason(served):
    served.gated, served.code = 403, "Forbidden"
    with pytest.raises(zoo.Unavailable, match="403 Forbidden: This token may not read it"):
        hub.fetch_weights(REPO)


def test_offline_a_writer_is_never_given_only_some_of_a_repos_files(served, cli):
    served.files = {"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": b"1"}
    record = registry.resolve(f"hf:{REPO.repo}")
    huggingface_hub.hf_hub_download(REPO.repo, "config.json")
    served.go_offline()
    with pytest.raises(zoo.Unavailable, match="zoo pull"):
        companions.companion_files(record)
    constants.HF_HUB_OFFLINE = False
    assert cli("pull", record.name).status == 0
    served.go_offline()
    assert list(companions.companion_files(record)) == ["config.json", "tokenizer.json"]


@pytest.mark.parametrize("name", [name for name, record in registry.REGISTRY.items() if record.library == "hf"])
def test_a_registry_models_repo_is_at_its_pinned_revision(name):
    pinned = registry.REGISTRY[name].weights
    for spelling in (pinned.repo, pinned.repo.upper(), f"{pinned.repo}@{pinned.revision}"):
        assert registry.resolve(f"hf:{spelling}").weights == pinned
    assert registry.resolve(f"hf:{pinned.repo}@main").weights == HubFile(pinned.repo, "main")
