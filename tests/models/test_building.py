import nets
import pytest
import torch
from support import assert_same_state, factory
from torch import nn

import zoo
from zoo.models import registry
from zoo.validate.policy import records

SMALLNET = factory("smallnet")


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("resnet18_v1", "resnet18"),
        ("squeezenet1.0", "squeezenet1_0"),
        ("mobilenet0.25", "mobilenetv1_025"),
        ("InceptionV3", "inception_v3"),
    ],
)
def test_other_spellings_say_what_they_resolve_to(spelling, name):
    with pytest.warns(zoo.ZooWarning, match=f"read as {name}"):
        assert registry.resolve(spelling).name == name


def test_an_unknown_name_suggests_the_nearest(cli):
    done = cli("pull", "resnet19")
    assert done.status == 2 and "resnet18" in done.err


def test_list_says_which_models_have_no_public_weights(cli):
    models = {model["name"]: model for model in cli("list", "--json").json["models"]}
    assert [name for name in models if not models[name]["public_weights"]] == [
        "mobilenetv1_025",
        "overfeat",
        "mlp",
        "mnist_cnn",
    ]
    assert [model["name"] for model in cli("list", "VGG*", "--json").json["models"]] == ["vgg11", "vgg19_bn"]
    with pytest.raises(zoo.BadInput, match="--random-weights"):
        zoo.load_model("mlp")


@pytest.mark.parametrize("name", registry.REGISTRY)
def test_every_registry_model_ships_a_cpu_record_of_both_stages(name):
    entries = records.read(records.SHIPPED / records.file_name(name))
    assert any(entry["device"] == "cpu" and entry["inference"] and entry["training"]["gradients"] for entry in entries)


def test_random_weights_follow_the_seed():
    first, again, other = (zoo.load_model("mlp", random_weights=True, seed=seed).fc1.weight for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("rename", ["module.{}.{}", "_orig_mod.module.{}.{}", "{}._orig_mod.{}", "model.{}.{}"])
def test_names_match_through_wrappers(rename):
    state = nets.seeded(nets.smallnet, seed=3).state_dict()
    torch.save({rename.format(*name.split(".")): tensor for name, tensor in state.items()}, "a.pt")
    assert_same_state(zoo.load_model(SMALLNET, checkpoint="a.pt").state_dict(), state)


@pytest.mark.filterwarnings("ignore")
def test_the_older_weight_norm_keys_match_the_newer(own_folder):
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2)))
    torch.save(old.state_dict(), "a.pt")
    (own_folder / "new.py").write_text(
        "from torch import nn\ndef make(): return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)))"
    )
    torch.testing.assert_close(zoo.load_model("new.py:make", checkpoint="a.pt")(torch.ones(3)), old(torch.ones(3)))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda state: state.pop("bn1.running_var"), "bn1.running_var"),
        (lambda state: state.update(extra=torch.ones(1)), "extra"),
        (lambda state: state.update({"conv2.bias": torch.ones(3, 3)}), "conv2.bias"),
        (lambda state: state.update({"fc.weight": torch.ones(10, 16, dtype=torch.int8)}), "fc.weight"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(change, named):
    state = nets.smallnet().state_dict()
    change(state)
    torch.save(state, "a.pt")
    with pytest.raises(zoo.BadInput, match=named):
        zoo.load_model(SMALLNET, checkpoint="a.pt")


def test_a_fine_tuned_head_sets_the_class_count(cli):
    torch.save(nets.smallnet(num_classes=3).state_dict(), "a.pt")
    done = cli("validate", SMALLNET, "--checkpoint", "a.pt", "--input-shape", "3,16,16")
    assert done.status == 0 and "3 classes" in done.err


def test_a_folder_with_a_models_name_is_not_guessed_at(own_folder):
    (own_folder / "whisper-tiny").mkdir()
    torch.save({"own": torch.ones(2)}, "whisper-tiny/pytorch_model.bin")
    with pytest.raises(zoo.BadInput, match=r"Write \./whisper-tiny"):
        zoo.load_checkpoint("whisper-tiny")
    assert list(zoo.load_checkpoint("./whisper-tiny")) == ["own"]


def test_a_registry_models_repo_is_that_model_unless_it_is_a_folder_here(own_folder):
    assert registry.record_names(registry.resolve("hf:openai/whisper-tiny")) == [
        "whisper_tiny",
        "hf:openai/whisper-tiny",
    ]
    assert registry.record_names(registry.resolve("hf:openai/whisper-tiny@main"))[1:] == ["whisper_tiny"]
    (own_folder / "openai/whisper-tiny").mkdir(parents=True)
    assert not registry.resolve("hf:openai/whisper-tiny").registered
