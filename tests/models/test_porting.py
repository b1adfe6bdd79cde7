import json
import re
from pathlib import Path

import nets
import numpy as np
import pytest
import torch
import torchvision
from old_formats import jittor_file, mxnet_file
from support import FRAMEWORKS, assert_same_state, factory
from torch.nn import functional

import zoo

SMALLNET = factory("smallnet")
FIRST = {"mxnet": "smallnet.params", "megengine": "smallnet.pkl", "caffe2": "init_net.pb", "jittor": "smallnet.pkl"}
OTHERS = [
    "mxnet/smallnet-0000.params",
    *(f"megengine/smallnet_{kind}.pkl" for kind in ("checkpoint", "tensors", "module")),
    *(f"caffe2/smallnet_{kind}.pkl" for kind in ("blobs", "blobs_py2", "bare")),
    "jittor/smallnet_numpy.pkl",
]
pytestmark = pytest.mark.filterwarnings("ignore::zoo.errors.ZooWarning")


def prove(cli, weights, expected, *more, model=SMALLNET):
    return cli("validate", model, "--checkpoint", weights, "--inputs", expected, "--expect", expected, "--json", *more)


@pytest.mark.parametrize("file", [*(f"{name}/{file}" for name, file in FIRST.items()), *OTHERS])
def test_a_port_loads_strictly_and_gives_the_frameworks_logits(file, cli):
    done = cli("convert", FRAMEWORKS / file, "new.pt", "--model", SMALLNET)
    assert done.status == 0 and "model's layer" in done.out, done.err
    module = nets.smallnet().eval()
    module.load_state_dict(torch.load("new.pt"), strict=True)
    expected = (FRAMEWORKS / file).with_name("expected.npz")
    with np.load(expected) as wanted, torch.no_grad():
        np.testing.assert_allclose(module(torch.tensor(wanted["input"])), wanted["logits"], atol=1e-5, rtol=0)
    proof = prove(cli, FRAMEWORKS / file, expected).json
    assert proof["passed"] and (proof["checks"][1]["name"], proof["checks"][1]["limit"]) == ("expected", 1e-5)


@pytest.mark.parametrize("framework", FIRST)
def test_one_step_gives_what_the_framework_gave(framework, cli):
    wanted, biased = np.load(FRAMEWORKS / framework / "expected.npz"), framework in ("mxnet", "jittor")
    assert (
        "biased" in cli("convert", FRAMEWORKS / framework / FIRST[framework], "a.pt", "--model", SMALLNET).out
    ) == biased
    module, before = zoo.load_model(SMALLNET, checkpoint="a.pt").train(), torch.load("a.pt")
    loss = functional.cross_entropy(module(torch.tensor(wanted["input"])), torch.tensor(wanted["labels"]).long())
    loss.backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    assert loss.item() == pytest.approx(wanted["loss"].item(), abs=1e-5)
    np.savez("after.npz", **{name.removeprefix("step/"): wanted[name] for name in wanted if name.startswith("step/")})
    Path("after.pkl").write_bytes(jittor_file(dict(np.load("after.npz")), 4))
    found = module.state_dict()
    for norm, count in (("bn1", 1024), ("bn2", 64)) if biased else ():
        kept = 0.9 * before[f"{norm}.running_var"]
        found[f"{norm}.running_var"] = kept + (found[f"{norm}.running_var"] - kept) * (count - 1) / count
    for name, tensor in zoo.load_model(SMALLNET, checkpoint="after.pkl").state_dict().items():
        if tensor.is_floating_point():
            torch.testing.assert_close(found[name], tensor, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "file", ["mxnet/grouped.params", "megengine/grouped.pkl", "caffe2/grouped_init_net.pb", "jittor/grouped.pkl"]
)
def test_grouped_convolutions(file, cli):
    expected = (FRAMEWORKS / file).with_name("expected_grouped.npz")
    assert prove(cli, FRAMEWORKS / file, expected, model=factory("grouped")).status == 0


def test_the_graphs_epsilon_and_fixed_gamma_are_folded_in(cli):
    done = prove(cli, FRAMEWORKS / "mxnet/smallnet_module-0001.params", FRAMEWORKS / "mxnet/expected_module.npz")
    assert done.status == 0 and "fix_gamma" in done.err and "epsilon 0.001" in done.err


def test_a_wrong_epsilon_fails(cli):
    done = prove(cli, FRAMEWORKS / "jittor/smallnet.pkl", FRAMEWORKS / "jittor/expected.npz", "--model-arg", "eps=1e-3")
    assert done.status == 1 and "inference expected" in done.json["summary"]


@pytest.mark.parametrize(
    "file", ["mxnet/resnet18_v1", "mxnet/resnet18_v1_prefixed", "mxnet/resnet18_v1_export", "jittor/resnet18"]
)
def test_the_published_resnet18_names_need_no_map(file):
    """Each tensor is filled with its place in the order of definition, which both models share."""
    listed = json.loads((FRAMEWORKS / f"{file}.json").read_text())
    # `export` stores the layers as they run; the same names as they are defined are in the prefixed list.
    defined = json.loads((FRAMEWORKS / f"{file.replace('export', 'prefixed')}.json").read_text())
    place = {item["name"]: at for at, item in enumerate(defined)}
    state = {item["name"]: np.full(item["shape"], place[item["name"].split(":")[-1]], np.float32) for item in listed}
    Path("old").write_bytes(mxnet_file(state, 2) if "mxnet" in file else jittor_file(state, 4))
    zoo.convert_checkpoint("old", "new.pt", model="torchvision:resnet18")
    module = torchvision.models.resnet18()
    module.load_state_dict(torch.load("new.pt"), strict=True)
    firsts = {name: int(held.flatten()[0]) for name, held in module.state_dict().items() if held.is_floating_point()}
    assert sorted(firsts.values()) == list(range(102))
    for role in ("weight", "bias", "running_mean", "running_var"):
        for rank in (1, 4):
            places = [at for name, at in firsts.items() if name.endswith(role) and len(defined[at]["shape"]) == rank]
            assert places == sorted(places)


def test_two_readings_are_refused_and_swapped_layers_fail(cli):
    Path("net.py").write_text(
        "from torch import nn\ndef make(): return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))"
    )
    module = zoo.load_model("net.py:make", seed=5)
    names = {"0": "west", "2": "east"}
    state = {names[name[0]] + name[1:]: held.numpy() for name, held in module.state_dict().items()}
    Path("old.pkl").write_bytes(jittor_file(dict(sorted(state.items())), 4))
    np.savez("proof.npz", input=nets.noise(4, 4), output=module(nets.noise(4, 4)).detach())
    refusal = cli("convert", "old.pkl", "new.pt", "--model", "net.py:make")
    assert refusal.status == 2 and not Path("new.pt").exists()
    template = refusal.err.partition("\n\n")[2]
    for targets, status in (("20", 0), ("02", 1)):
        filled = re.sub('""', lambda _, left=iter(targets): f'"{next(left)}"', template)  # noqa: B008
        Path("map.toml").write_bytes(b"\xef\xbb\xbf" + filled.replace("\n", "\r\n").encode())
        assert prove(cli, "old.pkl", "proof.npz", "--map", "map.toml", model="net.py:make").status == status
        if not status:
            assert_same_state(
                zoo.load_model("net.py:make", checkpoint="old.pkl", map_file="map.toml").state_dict(),
                module.state_dict(),
            )
