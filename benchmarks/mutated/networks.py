"""Tiny models of transformers and torchvision, many batches for each, and how two answers differ. Nothing uses zoo."""

import contextlib
import copy
import importlib
import math
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers

from mutated import folder_models

CHANGED = 1e-4  # relative L2 error of an output, or of all gradients together
OF_TORCHVISION = {
    "swin": ("swin_transformer", lambda m: m.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [4, 4], num_classes=10)),
    "mobilenetv2": ("mobilenetv2", lambda m: m.MobileNetV2(10, 0.1, [[1, 80, 1, 1], [3, 160, 2, 2]])),
    "resnet": ("resnet", lambda m: m.ResNet(m.Bottleneck, [1, 1, 1, 1], 10, width_per_group=4)),
    "shufflenet": ("shufflenetv2", lambda m: m.ShuffleNetV2([2, 2, 1], [8, 16, 16, 24, 32], 10)),
    "densenet": ("densenet", lambda m: m.DenseNet(4, (2, 2), 8, 2, 0.1, 10)),
    "efficientnet": (
        "efficientnet",
        lambda m: m.EfficientNet([m.FusedMBConvConfig(2, 3, 1, 8, 8, 1), m.MBConvConfig(3, 5, 2, 8, 16, 2)], 0.2),
    ),
}
OF_TRANSFORMERS = ("bert", "llama", "roberta", "distilbert", "qwen2", "gemma2", "gpt2", "convnext", "deit")
MODELS = (*OF_TRANSFORMERS, *OF_TORCHVISION)
DEVELOPED_ON = ("bert", "llama", "swin", "mobilenetv2")


class Network:
    """`reference` and `inputs` are what a user would hand to zoo: a folder alone, or a module and one batch."""

    def __init__(self, name):
        self.name = name
        if name in OF_TORCHVISION:
            self.source = importlib.import_module(f"torchvision.models.{OF_TORCHVISION[name][0]}")
            torch.manual_seed(0)
            self.reference = self.model = as_if_trained(self.build(self.source))
            self.batches = list(images([(2, 48, 48), (1, 48, 48), (3, 33, 57), (2, 71, 71), (5, 40, 64)], "x"))
            self.inputs = self.batches[0]["x"]
            return
        self._home = tempfile.TemporaryDirectory(prefix="zoo-mutants-")
        self.reference, self.inputs = f"{self._home.name}/model", None
        with contextlib.chdir(self._home.name):
            folder_models.write(name, Path(self.reference))
        self.model = getattr(transformers, folder_models.KINDS[name][0]).from_pretrained(self.reference)
        self.source = importlib.import_module(type(self.model).__module__)
        self.batches = batches_for(self.model)

    def build(self, source):
        if self.name in OF_TORCHVISION:
            return OF_TORCHVISION[self.name][1](source)
        return getattr(source, type(self.model).__name__)(copy.deepcopy(self.model.config))


network = cache(Network)


@torch.no_grad()
def as_if_trained(model):
    for parameter in model.parameters():
        parameter += (0.2 if parameter.ndim < 2 else parameter[0].numel() ** -0.5) * torch.randn_like(parameter)
    for _ in range(20):  # for the running statistics
        model(torch.randn(4, 3, 48, 48))
    return model.eval()


def batches_for(model):
    if model.main_input_name == "input_ids":
        return list(tokens(model.config))
    if model.main_input_name == "input_values":
        return [{"input_values": torch.linspace(0, 900, 8000).sin().view(2, -1)}]
    sides = [(16, 16)] * 5 if hasattr(model.config, "num_attention_heads") else [(16, 16)] * 2 + [(33, 21), (40, 64)]
    return list(images([(count, *side) for count, side in zip((2, 1, 3, 2, 5), sides, strict=False)], "pixel_values"))


def images(shapes, name):
    chance = torch.Generator().manual_seed(0)
    for scale, (count, *sides) in [(1, shape) for shape in shapes] + [(8, shapes[0]), (0.1, shapes[0])]:
        yield {name: scale * torch.randn(count, 3, *sides, generator=chance)}


def tokens(config):
    chance = torch.Generator().manual_seed(0)
    for at, (count, length) in enumerate([(2, 16), (1, 9), (3, 7), (5, 31), (2, 60), (2, 2), (4, 20)]):
        ids = torch.randint(5, config.vocab_size, (count, length), generator=chance)
        mask = torch.arange(length) < torch.randint(2, length + 1, (count, 1), generator=chance) if at > 1 else ids > 0
        mask = mask.flip(1) if at % 2 and config.architectures[0].endswith(("CausalLM", "LMHeadModel")) else mask
        batch = {"input_ids": ids.where(mask, config.pad_token_id), "attention_mask": mask.long()}
        if config.model_type == "bert":
            batch["token_type_ids"] = (mask & (torch.arange(length) > length // 2) & (at > 0)).long()
        yield batch | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})


def output_of(model, batch):
    given = {name: held.clone() for name, held in batch.items()}  # A mutant may work in place.
    output = model(given["x"]) if "x" in given else model(**given)
    return without_padding(output if isinstance(output, torch.Tensor) else output.logits, batch)


def without_padding(output, batch):
    mask = batch.get("attention_mask")
    return output[mask.bool()] if mask is not None and output.ndim == 3 and output.shape[:2] == mask.shape else output


def distance(found, wanted):
    if not isinstance(found, torch.Tensor) or found.shape != wanted.shape:
        return math.inf
    return float(((found.double() - wanted).norm() / wanted.norm().clamp(min=1e-30)).nan_to_num(math.inf))


def differ(found, wanted):
    return any(distance(one, other) > CHANGED for one, other in zip(found, wanted, strict=True))


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return error


def tolerance_needed(found, wanted):
    """The least `rtol = atol` at which `assert_close` passes."""
    if distance(found, wanted) == math.inf:
        return math.inf
    return float(((found - wanted).abs() / (1 + wanted.abs())).max())
