"""Downloads from a server on 127.0.0.1 whose files change, break off and ask for patience."""

import gzip
import hashlib
import json
import threading
import time
import zlib
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import onnx
import pytest
from safetensors.numpy import save
from support import EVERYDAY, MODERN

import zoo
from zoo.download import transfer, urls


def weights(value, name="w", count=1000):
    return save({name: np.full(count, value, np.float32)})


def values_at(url):
    with zoo.open_checkpoint(url) as checkpoint:
        return {name: sorted(set(tensor.numpy().ravel().tolist())) for name, tensor in checkpoint.items()}


class Handler(BaseHTTPRequestHandler):
    """`server.habits` holds for every request, and each entry of `server.script` for one."""

    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path)[1:]
        habits = server.habits | (server.script.pop(0) if server.script else {})
        server.files |= habits.get("files", {})
        habits = habits if habits.get("only", name) == name else {}
        body = server.files.get(name)
        if body is None or "status" in habits:
            return self.answer(habits.get("status", 404), {"Retry-After": habits.get("wait")}, habits.get("says", b""))
        tag = habits.get("tag", "{}").format(f'"{hashlib.md5(body).hexdigest()}"') or None
        if tag and self.headers["If-None-Match"] == tag:
            return self.answer(304, {})
        start, headers = (
            0,
            {"ETag": tag, "Content-Encoding": habits.get("coding"), "Cache-Control": habits.get("cache")},
        )
        body = habits.get("pack", bytes)(body)
        is_same = self.headers["If-Range"] in (tag, None) or habits.get("careless")
        if self.headers["Range"] and habits.get("ranges", True) and is_same:
            start = int(self.headers["Range"][6:-1])
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        sent = body[start:][: habits.get("cut")]
        if habits.get("framing") == "chunks":
            headers["Transfer-Encoding"], sent = "chunked", b"%x\r\n%b\r\n0\r\n\r\n" % (len(sent), sent)
        elif habits.get("framing") != "none":
            headers["Content-Length"] = len(body) - start
        self.answer(206 if start else 200, headers, sent)

    def answer(self, status, headers, body=b""):
        self.server.log.append((status, len(body), self.path))
        self.send_response(status)
        for key, value in headers.items():
            if value is not None:
                self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(urls, "RETRY_PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.files, listening.habits, listening.script, listening.log = {"m": weights(1)}, {}, [], []
        listening.root = f"http://127.0.0.1:{listening.server_port}/"
        listening.url = listening.root + "m"
        listening.go_away = lambda: (listening.shutdown(), listening.server_close())
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.mark.parametrize(("framing", "cut"), [("none", 0), ("none", 5), ("none", -1), ("chunks", 300)])
@pytest.mark.parametrize("newer", [weights(2), (EVERYDAY / "plain.pt").read_bytes()], ids=["safetensors", "torch"])
def test_a_cut_download_of_no_stated_size_never_replaces_the_good_copy(server, framing, cut, newer):
    path = urls.download(server.url)
    server.files["m"], server.habits = newer, {"framing": framing, "cut": cut, "ranges": False}
    with pytest.raises(zoo.Unavailable, match="cut short"):
        urls.download(server.url)
    assert path.read_bytes() == weights(1)
    server.habits["cut"] = None
    assert urls.download(server.url).read_bytes() == newer


GZIP = {"coding": "gzip", "pack": lambda body: gzip.compress(body, 0, mtime=0)}


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("breaks", [{}, {"cut": 1500}, {"cut": 1500, "framing": "none"}])
@pytest.mark.parametrize("coding", [GZIP, GZIP | {"coding": "X-GZIP"}, {"coding": "deflate", "pack": zlib.compress}])
def test_what_the_server_compresses_is_unpacked(server, coding, breaks, pinned):
    server.habits = coding | breaks
    pin = f"#sha256={hashlib.sha256(weights(1)).hexdigest()}" * pinned
    assert urls.download(server.url + pin).read_bytes() == weights(1)
    assert sum(size for _, size, _ in server.log) == len(coding["pack"](weights(1)))


def test_a_retry_never_joins_packed_bytes_to_plain_ones(server):
    server.script = [GZIP | {"cut": 2000, "framing": "none"}]
    assert urls.download(server.url).read_bytes() == weights(1)


def test_a_gz_file_that_is_labelled_as_encoded_keeps_its_own_hash(server):
    server.habits = GZIP
    assert values_at(f"{server.url}#sha256={hashlib.sha256(GZIP['pack'](weights(1))).hexdigest()}") == {"w": [1]}


@pytest.mark.parametrize(("coding", "words"), [("gzip", "damaged"), ("br", "compresses it with br")])
def test_a_body_that_cannot_be_unpacked_is_never_kept(server, coding, words):
    server.habits = {"coding": coding}
    with pytest.raises(zoo.ZooError, match=words):
        urls.download(server.url)
    assert not urls.cache_path(server.url).exists()


@pytest.mark.parametrize(
    "says",
    [
        b"<Error><Code>Denied</Code><Message>Request has expired</Message><Key>AKIA77</Key></Error>",
        b"<html><head><style>p{}</style></head><p>Request has\n expired for SECRET99</p>",
        b'{"error": "Request has expired"}',
    ],
)
def test_a_refusal_comes_with_the_servers_reason_and_no_secret(server, says):
    server.habits = {"status": 403, "says": says}
    with pytest.raises(zoo.BadInput, match=r"403 Forbidden .*Request has expired") as caught:
        urls.download(server.url + "?token=SECRET99")
    assert not any(word in str(caught.value) for word in ("SECRET99", "AKIA77", "p{}"))


@pytest.mark.parametrize("known_by", ["a change", "the server's word"])
def test_offline_a_copy_of_a_url_that_moves_is_not_used(server, known_by):
    server.habits = {} if known_by == "a change" else {"cache": "no-cache"}
    urls.download(server.url)
    if known_by == "a change":
        server.files["m"] = weights(2)
        urls.download(server.url)
    server.go_away()
    with pytest.raises(zoo.Unavailable, match="may be out of date"):
        urls.download(server.url)


@pytest.mark.parametrize("trouble", [{"cut": 99, "ranges": False}, {"cut": 99, "tag": ""}, {"status": 503}])
def test_the_old_weights_never_stand_in_while_the_server_fails(server, cli, trouble):
    assert cli("convert", server.url, "old.safetensors").status == 0
    server.files["m"], server.habits = weights(2), trouble
    done = cli("convert", server.url, "new.safetensors")
    assert (done.status, Path("new.safetensors").exists()) == (3, False)
    assert str(urls.cache_path(server.url)) in done.err


@pytest.mark.parametrize("seen_to_change", [False, True])
def test_offline_the_earlier_copy_is_used_unless_it_is_known_to_be_old(server, cli, seen_to_change):
    urls.download(server.url)
    if seen_to_change:
        server.files["m"], server.habits = weights(2), {"cut": 99}
        assert cli("inspect", server.url).status == 3
    server.go_away()
    done = cli("inspect", server.url)
    assert (done.status, "downloaded earlier is used" in done.err) == ((3, False) if seen_to_change else (0, True))


@pytest.mark.parametrize("framing", ["length", "none"])
def test_a_retry_goes_on_where_the_download_broke_off(server, framing, monkeypatch):
    monkeypatch.setattr(transfer, "HEADWAY_BYTES", 500)
    server.habits = {"cut": 500, "framing": framing}
    assert urls.download(server.url).read_bytes() == weights(1)
    assert sum(size for _, size, _ in server.log) == len(weights(1))


@pytest.mark.parametrize("habits", [{}, {"careless": True}, {"tag": ""}, {"tag": 'W/"same"'}])
def test_a_retry_never_joins_two_versions(server, habits):
    server.habits, server.script = habits, [{"cut": 2000}, {"files": {"m": weights(2)}}]
    assert values_at(server.url) == {"w": [2]}


@pytest.mark.parametrize("as_date", [False, True])
def test_waits_as_long_as_the_server_asks(server, monkeypatch, as_date):
    pauses = []
    monkeypatch.setattr(transfer.time, "sleep", pauses.append)
    server.script = [{"status": 429, "wait": formatdate(time.time() + 60, usegmt=True) if as_date else 60}]
    with pytest.warns(zoo.ZooWarning, match="Waiting"):
        assert values_at(server.url) == {"w": [1]}
    assert pauses == [pytest.approx(60, abs=10 * as_date)]
    server.script = [{"status": 503, "wait": 86400}]
    with pytest.raises(zoo.Unavailable, match="86,400 seconds"):
        urls.download(server.url)


@pytest.mark.parametrize("typed", ["my model.pt", "modèle.pt", "mod%C3%A8le 2.pt", "100%.pt", "模" * 99])
def test_an_address_as_a_browser_shows_it(server, typed):
    server.files[unquote(typed)] = weights(3)
    assert values_at(server.root + typed) == {"w": [3]}


@pytest.fixture
def index(server):
    places = {"a": "part 1.safetensors", "b": "more/part#2.safetensors"}
    server.files = {f"v/{file}": weights(1, name) for name, file in places.items()}
    server.files["v/m.index.json"] = json.dumps({"weight_map": places}).encode()
    return server.root + "v/m.index.json?token=secret"


def test_an_index_brings_its_shards_and_keeps_them_current(server, index):
    assert values_at(index) == {"a": [1], "b": [1]}
    assert all(path.endswith("?token=secret") for *_, path in server.log)
    server.files["v/part 1.safetensors"], server.log = weights(2, "a"), []
    assert values_at(index) == {"a": [2], "b": [1]}
    assert sorted(status for status, *_ in server.log) == [200, 304, 304]


def test_a_hash_pins_the_shards_too(server, index, monkeypatch):
    pinned = f"{index}#sha256={hashlib.sha256(server.files['v/m.index.json']).hexdigest()}"
    with pytest.raises(zoo.BadInput, match="not covered") as caught:
        urls.download(pinned)
    pinned += "," + str(caught.value).rpartition(",")[2]
    server.files["v/part 1.safetensors"], server.log = weights(2, "a"), []
    assert values_at(pinned) == {"a": [1], "b": [1]} and not server.log
    monkeypatch.setenv("ZOO_CACHE", "another")
    with pytest.raises(zoo.BadInput, match="were replaced"):
        urls.download(pinned)


def test_a_set_that_is_half_renewed_is_never_used(server, index):
    urls.download(index)
    server.files |= {"v/part 1.safetensors": weights(2, "a"), "v/more/part#2.safetensors": weights(2, "b")}
    server.habits = {"only": "v/part 1.safetensors", "status": 503}
    with pytest.raises(zoo.Unavailable, match="503"):
        urls.download(index)
    server.go_away()
    with pytest.raises(zoo.Unavailable):
        urls.download(index)


@pytest.mark.parametrize(("shard", "words"), [("../m", "outside its folder"), ("gone", "gone: .* 404")])
def test_a_shard_that_cannot_be_had_is_named(server, shard, words):
    server.files["v/i.json"] = json.dumps({"weight_map": {"w": shard}}).encode()
    with pytest.raises(zoo.BadInput, match=words):
        urls.download(server.root + "v/i.json")


def test_an_error_in_json_never_replaces_the_good_copy(server):
    path = urls.download(server.url)
    server.files["m"] = b'{"error": "quota exceeded"}'
    with pytest.raises(zoo.BadInput, match="quota exceeded"):
        urls.download(server.url)
    assert path.read_bytes() == weights(1)


def test_a_gguf_part_brings_the_others(server):
    parts = sorted(MODERN.rglob("*-of-*.gguf"))
    server.files = {f"my {part.name}": part.read_bytes() for part in parts}
    assert values_at(f"{server.root}my {parts[0].name}") == values_at(parts[0])


def test_an_onnx_file_brings_its_side_file(server):
    held = onnx.numpy_helper.from_array(np.full((40, 40), 7, np.float32), "w")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [held]))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data")
    server.files = {name: Path(name).read_bytes() for name in ("m.onnx", "m.data")}
    assert values_at(server.root + "m.onnx") == {"w": [7]}
