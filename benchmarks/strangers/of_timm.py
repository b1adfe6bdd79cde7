"""The smallest member of each of timm's families, on two small images."""

from contextlib import suppress

import timm
import torch

from strangers import Specimen

_SMALL = ("test_", "atto", "zepto", "femto", "pico", "nano", "xxs", "_xs", "tiny", "_ti", "mini", "small", "_s", "0")
_TRIED, _MOST_WEIGHTS = 6, 40_000_000


def names():
    return timm.list_modules()


def build(family):
    def rank(name):
        return next((at for at, word in enumerate(_SMALL) if word in name), len(_SMALL))

    def weights(name):
        with torch.device("meta"):
            return sum(held.numel() for held in timm.create_model(name, num_classes=10).parameters())

    count, name = min((weights(name), name) for name in sorted(timm.list_models(module=family), key=rank)[:_TRIED])
    if count > _MOST_WEIGHTS:
        raise ValueError("it does not get small")
    own = timm.get_pretrained_cfg(name).input_size[-1]
    for size, arguments in ((64, {"img_size": 64}), (64, {}), (96, {}), (128, {"img_size": 128})):
        with suppress(Exception):
            return _specimen(name, size, arguments)
    return _specimen(name, own, {})


def _specimen(name, size, arguments):
    images = torch.randn(2, 3, size, size)
    specimen = Specimen(timm.create_model(name, num_classes=10, **arguments).eval(), (images,), {}, {"inputs": images})
    specimen.call()
    return specimen
