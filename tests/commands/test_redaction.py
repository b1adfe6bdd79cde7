"""Every output is searched, as bytes, for planted secrets and for the folders of this machine."""

import functools
import os
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import onnx
import pytest
import torch
from model_folders import edit_json, read_json, save_repo
from safetensors import safe_open
from safetensors.torch import save_file

import zoo
from zoo.converters.onnx import files
from zoo.pipeline.jobs import Job
from zoo.pipeline.sweep.baseline import without_baseline
from zoo.redaction import Redactor, public_url

NET = """
import torch, traceback

class Broken(torch.nn.Linear):
    def forward(self, x):
        raise ValueError(f"refused {self.token}:\\n" + "".join(traceback.format_stack()))

def make(token="", width=2):
    return torch.nn.Linear(4, width)

def broken(token="", width=2):
    module = Broken(4, width)
    module.load_state_dict(make().state_dict())
    module.token = token
    return module

def refusing(token="", width=2):
    raise ValueError(f"{token} has expired, says {__file__}")
"""
QUICK = ("--checks", "inference", "--device", "cpu")
ARGUMENTS = ("--model-arg", "token=T0KEN", "--model-arg", "width=2")


@pytest.fixture
def private(tmp_path):
    """Beside the working folder."""
    (folder := tmp_path / "Acme Corp" / "CLIENT").mkdir(parents=True)
    (folder / "net.py").write_text(NET)
    save_file(torch.nn.Linear(4, 2).state_dict(), folder / "w 1.safetensors")
    return folder


@pytest.fixture
def url(private, monkeypatch):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=private)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://me:PASSW0RD@127.0.0.1:{server.server_port}/w 1.safetensors?sig=QUERY"
        server.shutdown()


def leaks(*places, text=""):
    words = ("PASSW0RD", "QUERY", "T0KEN", "Acme", "CLIENT", Path.cwd().parent.name)
    assert all(map(os.path.exists, places))
    files = [path for place in map(Path, places) for path in (place, *place.rglob("*")) if path.is_file()]
    held = {path.name: path.name.encode() + path.read_bytes() for path in files} | {"text": text.encode()}
    return [(name, word) for name, content in held.items() for word in words if word.encode() in content]


@pytest.mark.parametrize("case", ["passes", "traceback", "error", "not a run", "no such file"])
def test_reports_and_json(cli, private, url, case):
    model, *more = {
        "passes": ("make", "--checkpoint", url, "--save-run", "run.safetensors", "--tolerances", private / "limits"),
        "traceback": ("make", "--candidate", f"{private}/net.py:broken"),
        "error": ("refusing", f"--checkpoint={url}"),
        "not a run": ("make", "--run", url),
        "no such file": ("make", "--inputs", private / "absent.npz"),
    }[case]
    done = cli("validate", f"{private}/net.py:{model}", *more, *ARGUMENTS, *QUICK, "--out", "out", "--json")
    assert done.status == {"passes": 0, "traceback": 1}.get(case, 2)
    assert not leaks(".", *Path("..").glob("cache"), text=done.out)
    assert "PASSW0RD" not in done.err and "QUERY" not in done.err
    assert "width=2" in read_json("out/results.json")["results"][0]["command"]


def test_a_sweep_is_clean_and_still_resumes(cli, private, url):
    command = ("sweep", f"{private}/net.py:make", "--checkpoint", url, *QUICK, "--json", *ARGUMENTS)
    first, second = cli(*command), cli(*command, "--model-arg", "token=T0KEN2")
    assert first.json["results"][0]["command"] == second.json["results"][0]["command"]
    assert [done.json["results"][0]["reused"] for done in (first, second, cli(*command))] == [False, False, True]
    assert not leaks(".", text=first.out)


def test_a_baseline_tells_apart_two_models_of_one_name(private):
    one, other = (Job(f"{folder}/net.py:make", {}).failure("", 1) for folder in (private, private.parent))
    assert without_baseline([one], [one, other]) == [other["model"]] != [one["model"]]


def test_the_record_of_a_folder(cli, private):
    save_repo("BertModel", private / "repo")
    assert cli("validate", private / "repo", *QUICK, "--record").status == 0
    assert not leaks("tolerances")
    assert cli("validate", private / "repo", *QUICK, "--json").json["tolerances"] == "recorded"


@pytest.mark.parametrize("dest", ["a.safetensors", "a.pt", "a.npz", "a.onnx"])
def test_converted_files(private, url, dest):
    zoo.convert_checkpoint(url, dest, model=f"{private}/net.py:make", model_args={"token": ["T0KEN"], "width": 2})
    assert not leaks(dest)
    with zoo.open_checkpoint(dest) as written:
        assert written.provenance["options"]["model_args"] == {"token": ["***"], "width": 2}


@pytest.mark.parametrize(("dest", "options"), [("a.gguf", {}), ("a/", {}), ("a/", {"shard_size": "20kB"})])
def test_what_is_made_of_a_folder(private, dest, options):
    save_repo("LlamaForCausalLM", repo := private / "repo")
    edit_json(repo / "config.json", _name_or_path=str(repo))
    edit_json(repo / "tokenizer_config.json", name_or_path=str(repo), special_tokens_map_file=f"{repo}/map.json")
    zoo.convert_checkpoint(repo / "model.safetensors", dest, model=str(repo), **options)
    zoo.convert_checkpoint(repo, f"b{dest}", **options)
    assert not leaks(dest, f"b{dest}")


def test_a_graph_loses_its_stack_traces_and_keeps_its_authors_words(private):
    graph = onnx.helper.make_model(onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "g", [], []))
    graph.doc_string, node = "see /usr/share/doc", graph.graph.node[0]
    node.doc_string = f"{private}/net.py(12): forward"
    node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=f'File "{private}/net.py", line 12')
    files.write(files.noted(graph, {}), Path("b.onnx"))
    assert not leaks("b.onnx") and onnx.load("b.onnx").doc_string == "see /usr/share/doc"


def test_the_users_names_and_metadata_stay(cli, private):
    names, metadata = [f"{private}/weight", "http://a:b@c/d?e"], {"made in": str(private), "at": "http://a/b?c=d"}
    save_file({name: torch.ones(1) for name in names}, "a.safetensors", metadata)
    save_file({name: torch.zeros(1) for name in names}, "b.safetensors")
    assert cli("convert", "a.safetensors", "c.safetensors").status == 0
    with safe_open("c.safetensors", "pt") as file:
        assert sorted(file.keys()) == names and metadata.items() <= file.metadata().items()
    described = cli("inspect", "c.safetensors", "--json").json
    assert [tensor["name"] for tensor in described["tensors"]] == names and described["metadata"] == metadata | {
        "format": "pt"
    }
    assert [row["name"] for row in cli("diff", "a.safetensors", "b.safetensors", "--json").json["differences"]] == names


def test_a_node_is_no_path_and_zoos_own_words_are_no_secrets():
    found = {"culprit": "/usr/lib/Conv", "summary": "It starts in /usr/lib/Conv.", "notes": ["/usr/0/Add, KL 1/2"]}
    found |= {"executor": "eager"}
    assert Redactor(model_args={"mode": "eager"})(found) == found


def test_a_path_in_the_working_folder_still_leads_to_its_file():
    assert Redactor()(f"can't read {Path.cwd()}/my data/a.pt: no") == "can't read my data/a.pt: no"


@pytest.mark.parametrize("user", ["", "me@", "me:pw@", "me@example.org:p@w@", "me:p/w?@", "me:p#w@"])
@pytest.mark.parametrize("rest", ["", "?a=b@c", "#access=d"])
def test_the_forms_of_a_url(user, rest):
    assert public_url(f"https://{user}host:80/a.pt{rest}") == "https://host:80/a.pt"
