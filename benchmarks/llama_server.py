"""llama.cpp's own server on 127.0.0.1, for as long as a block runs."""

import http.client
import socket
import subprocess
import time
from contextlib import contextmanager, suppress


@contextmanager
def serving(path, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "--model", path, "--host", "127.0.0.1", "--port", port, "--threads", 1, *options]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_ready(port):
                assert process.poll() is None, f"llama-server ended: {command}"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _is_ready(port):
    with suppress(OSError):
        (connection := http.client.HTTPConnection("127.0.0.1", port, timeout=5)).request("GET", "/health")
        return connection.getresponse().status == 200
    return False
