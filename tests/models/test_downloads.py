import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import EVERYDAY, run_zoo

import zoo
from zoo.download import urls

BODY = (EVERYDAY / "plain.pt").read_bytes()


@pytest.fixture
def server(monkeypatch):
    """On 127.0.0.1. It answers as `script` says, one entry for each request, and then properly."""
    monkeypatch.setattr(urls, "RETRY_PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            listening.requests += 1
            action = listening.script.pop(0) if listening.script else 200
            if action == "stall":
                return time.sleep(1)
            body = b"<html>Sign in</html>" if action == "page" else BODY
            self.send_response(action if isinstance(action, int) else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:100] if action == "short" else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.script, listening.requests = [], 0
        listening.url = f"http://127.0.0.1:{listening.server_port}/model.pt"
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.mark.parametrize("trouble", [503, "short", "stall"])
def test_retries_and_never_keeps_a_part(server, trouble, monkeypatch):
    monkeypatch.setattr(urls, "TIMEOUT_SECONDS", 0.5)
    server.script = [trouble] * 3
    with pytest.raises(zoo.Unavailable):
        zoo.load_checkpoint(server.url)
    assert not urls.cache_path(server.url).exists()
    server.script = [trouble]
    assert "fc.weight" in zoo.load_checkpoint(server.url)


@pytest.mark.parametrize(("answer", "words"), [(404, "404"), ("page", "web page")])
def test_a_wrong_address_is_bad_input(server, answer, words):
    server.script = [answer]
    with pytest.raises(zoo.BadInput, match=words):
        zoo.load_checkpoint(server.url)
    assert not urls.cache_path(server.url).exists()


def test_a_known_hash_is_checked(server):
    with pytest.raises(zoo.BadInput, match="SHA-256"):
        zoo.load_checkpoint(server.url + "#sha256=" + "0" * 64)


def test_downloads_at_once_share_one_file(server):
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(urls.download, [server.url] * 4, [hashlib.sha256(BODY).hexdigest()] * 4))
    assert ([path.read_bytes() for path in paths], server.requests) == ([BODY], 1)


def test_provenance_keeps_no_secret_of_the_address(server, cli):
    assert cli("convert", server.url + "?token=secret", "a.safetensors").status == 0
    assert cli("inspect", "a.safetensors", "--json").json["provenance"]["source"] == server.url


def test_a_failed_download_is_never_replaced_by_random_weights(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = run_zoo("convert", "resnet18", "a.pt")
    assert done.returncode == 3 and "not in the cache" in done.stderr
