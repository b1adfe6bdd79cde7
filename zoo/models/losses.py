"""What `--loss` names: one of torch's losses, the model's own, or a user's function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from zoo.errors import BadInput, blaming
from zoo.flags import one_of
from zoo.models.batch import named_outputs
from zoo.models.factories import find_factory

Loss = Callable[[Any, Any], torch.Tensor]  # of the model's result, and the labels
_OF_TORCH: dict[str, Callable[..., torch.Tensor]] = {
    "cross-entropy": functional.cross_entropy,
    "bce": functional.binary_cross_entropy_with_logits,
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
}
OWN = "model"


def loss_of(given: str | Loss | None) -> Loss | None:
    if not isinstance(given, str):
        return given
    if ":" not in given:
        name = one_of("--loss", given, (*_OF_TORCH, OWN))
        return _own if name == OWN else partial(_of_the_first_output, name)
    with blaming(f"can't load --loss {given}"):
        found = find_factory(given)
        loss: Loss = found() if isinstance(found, type) else found
    if not callable(loss):
        raise BadInput(f"--loss {given} is no function.")
    return loss


def _own(result: Any, labels: Any) -> torch.Tensor:
    outputs = named_outputs(result)
    found = [held for name, held in outputs.items() if held.numel() == 1 and held.is_floating_point()]
    if not found:
        raise BadInput("--loss model: the model returns no loss. Give it its labels or targets with --inputs.")
    return outputs["loss"] if "loss" in outputs else torch.stack([held.reshape(()) for held in found]).sum()


def _of_the_first_output(name: str, result: Any, labels: Any) -> torch.Tensor:
    if not isinstance(labels, torch.Tensor):
        raise BadInput(f"--loss {name} needs labels: an array of that name in --inputs, or classes in --data.")
    output = next(iter(named_outputs(result).values()))
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    if name == "cross-entropy" and labels.shape == output.shape[:-1]:
        output, labels = output.flatten(0, -2), labels.flatten().long()
    elif name != "cross-entropy" and labels.numel() == output.numel():
        labels = labels.to(output).view(output.shape)
    with blaming(f"--loss {name} does not take labels of shape {list(labels.shape)} for {list(output.shape)}"):
        if name != "cross-entropy" and labels.shape != output.shape:
            raise ValueError("they would be broadcast")
        return _OF_TORCH[name](output, labels)
