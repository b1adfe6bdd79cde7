"""llama.cpp's own programs, as the judges of a GGUF file."""

import json
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-debug"), reason="needs llama.cpp's programs on PATH, which .ci/run installs"
)
needs_the_llama_extra = pytest.mark.skipif(
    not find_spec("llama_cpp"), reason="needs the extra `llama`, which .ci/run installs"
)
EXACT = ("--threads", 1, "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--ctx-size", 512)


def run(program, path, *arguments, text=""):
    command = [program, "--model", path, *arguments]
    done = subprocess.run(list(map(str, command)), input=text.encode(), capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-1500:]
    return done.stdout.decode(errors="replace")


def token_ids(path, text):
    return json.loads(run("llama-tokenize", path, "--stdin", "--ids", "--no-escape", "--log-disable", text=text))


def last_logits(path, text):
    with tempfile.TemporaryDirectory() as folder:
        run("llama-debug", path, "--prompt", text, "--save-logits", "--logits-output-dir", folder, *EXACT)
        return np.fromfile(Path(folder, f"llamacpp-{Path(path).stem}.bin"), np.float32)


def greedy_text(path, text, count):
    options = ("--predict", count, "--temp", 0, "--no-conversation", "--no-display-prompt")
    return run("llama-completion", path, "--prompt", text, *options, *EXACT)
