"""Folders with a cache, as transformers.js loads them. It is installed with npm."""

import json
import shutil
import subprocess
from pathlib import Path

import platformdirs
import pytest
import repos
import torch
import transformers

import zoo
from zoo.converters.onnx import files

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("npm"), reason="it needs Node.js")]
SCRIPT = """
import * as js from "@huggingface/transformers";
const [folder, kind] = process.argv.slice(1);
js.env.allowRemoteModels = false;
const model = await js[kind].from_pretrained(folder, {dtype: "fp32"});
const tensor = (values) => new js.Tensor("int64", values.map(BigInt), [2, 3]);
const inputs = {input_ids: tensor([5, 9, 17, 40, 8, 33]), attention_mask: tensor([1, 1, 1, 1, 1, 1])};
const tokens = await model.generate({...inputs, max_new_tokens: 8, do_sample: false});
console.log(JSON.stringify(tokens.tolist().map((row) => row.map(Number))));
"""


@pytest.mark.parametrize(("name", "kind"), [("llama", "AutoModelForCausalLM"), ("bart", "AutoModelForSeq2SeqLM")])
def test_it_generates_what_transformers_does(name, kind, monkeypatch):
    home = Path(platformdirs.user_cache_dir("zoo-ci"), "transformers.js")
    if not (home / "node_modules").is_dir():
        install = ["npm", "install", "--ignore-scripts", "--prefix", home, "@huggingface/transformers@4"]
        subprocess.run(install, check=True)
    monkeypatch.setattr(files, "SIDE_FILE_PAST", 1000)
    zoo.convert_checkpoint(repos.saved(name), "out/", kv_cache=True)
    zoo.convert_checkpoint("repo", "out/", kv_cache=True, force=True)
    assert any(Path("out/onnx").glob("*.onnx_data"))
    command = ["node", "--input-type=module", "--eval", SCRIPT, Path("out").absolute(), kind]
    done = subprocess.run(command, cwd=home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1500:]
    model, prompts = getattr(transformers, kind).from_pretrained("repo"), torch.tensor([[5, 9, 17], [40, 8, 33]])
    wanted = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=8, do_sample=False)
    assert json.loads(done.stdout.splitlines()[-1]) == wanted.tolist()
