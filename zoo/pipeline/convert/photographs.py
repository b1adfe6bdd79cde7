"""A few images leave most features unseen, and ranges from them cut those off. The shipped photographs fill the gap."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from zoo.models.batch import Batch
from zoo.tasks.base import Samples, Task
from zoo.tasks.media.images import Images
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.state import starting_weights
from zoo.validate.core.runtime import Setup


def with_shipped_photographs(task: Task, own: Samples) -> Samples:
    """Unless the photographs give larger activations than the user's images: they would then only widen the ranges."""
    if not isinstance(task.medium, Images) or task.model.record.library == "onnx":
        return own
    batch, crops = own.pieces[0], task.shipped("calibration")[0]
    if 2 * batch.size >= len(crops):
        return own
    shipped = task.batch_of(crops[batch.size :], batch.kind)
    pairs = list(zip(batch.tensors.values(), shipped.tensors.values(), strict=True))
    if any(ours.shape[1:] != theirs.shape[1:] for ours, theirs in pairs):
        return own
    if not _activation_size(task, shipped) <= _activation_size(task, batch):
        return own
    description = f"{own.description} and {shipped.size} crops of shipped photographs"
    return Samples([batch.with_tensors(map(torch.cat, pairs))], description)


def _activation_size(task: Task, batch: Batch) -> float:
    """The logarithm of the largest value that a sample feeds a layer, in the mean. NaN if no layer shows one."""
    found: list[float] = []

    def note(layer: nn.Module, args: tuple[Any, ...]) -> None:
        if args and args[0].numel():
            largest = args[0].detach().abs().reshape(len(args[0]), -1).amax(1)
            found.extend(largest[largest > 0].log().tolist())

    runtime, weights = EagerRuntime(task.module, dtype=torch.float32), starting_weights(task.module)
    with ExitStack() as hooks:
        for layer in task.module.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.callback(layer.register_forward_pre_hook(note).remove)
        for piece in batch.pieces(task.batch_size):
            runtime.run(Setup(piece, weights))
    return float(torch.tensor(found).mean())
