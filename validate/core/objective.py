"""The loss of a training step. It is computed outside the model, in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from zoo.errors import BadInput
from zoo.models.batch import named_outputs, without_padding
from zoo.validate.core.metrics import masks_in

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Objective:
    """Every float output counts, auxiliary heads too. Those that the labels don't fit get seeded targets."""

    custom: Callable[..., torch.Tensor] | None = None  # called as custom(result, labels)
    seed: int = 0
    in_float64: bool = True
    labelled_only: bool = False
    left_out: frozenset[str] = frozenset()  # outputs

    def __call__(self, result: Any, labels: Any, kept: torch.Tensor | None = None) -> torch.Tensor | None:
        if self.custom is not None:
            loss = self.custom(result, labels)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                raise BadInput("loss= must return a tensor with one value")
            return loss.reshape(())
        dtype = torch.float64 if self.in_float64 else torch.float32
        outputs = {
            name: (torch.view_as_real(output) if output.is_complex() else output).to(dtype)
            for name, output in named_outputs(result).items()
            if (output.is_floating_point() or output.is_complex()) and output.numel() and name not in self.left_out
        }
        outputs = self.unpadded(outputs, kept)
        if labels is not None and not isinstance(labels, torch.Tensor):
            raise BadInput("labels= that are not one tensor need a loss= that understands them")
        terms = {} if labels is None else _labelled_losses(outputs, labels)
        if not self.labelled_only:
            terms |= {name: self._seeded_loss(name, output) for name, output in outputs.items() if name not in terms}
        return torch.stack(list(terms.values())).sum() if terms else None

    def unpadded(self, outputs: dict[str, torch.Tensor], kept: torch.Tensor | None) -> dict[str, torch.Tensor]:
        return without_padding(outputs, kept)

    def unmasked(self, output: torch.Tensor) -> torch.Tensor:
        """A target on a mask would drown the rest of the loss."""
        return output if (masked := masks_in(output)) is None else output.masked_fill(masked, 0)

    def _seeded_loss(self, name: str, output: torch.Tensor) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self.seed + 1)  # The seed itself would repeat the input's noise.
        output = self.unmasked(output)
        if (output.ndim == 2 or (name == "logits" and output.ndim == 3)) and output.shape[-1] > 1:
            labels = torch.randint(output.shape[-1], output.shape[:-1], generator=generator)
            return functional.cross_entropy(output.flatten(0, -2), labels.flatten().to(output.device))
        target = torch.randn(output.shape, generator=generator, dtype=torch.float32)
        return functional.mse_loss(output, target.to(output))


def _labelled_losses(outputs: dict[str, torch.Tensor], labels: torch.Tensor) -> dict[str, torch.Tensor]:
    losses = {name: loss for name, output in outputs.items() if (loss := _labelled_loss(output, labels)) is not None}
    if outputs and not losses and "loss" not in outputs:  # A model that has its own loss has used them.
        shapes = " or ".join(str(list(output.shape)) for output in outputs.values())
        raise BadInput(f"labels of shape {list(labels.shape)} do not fit the model's output of shape {shapes}")
    return losses


def _labelled_loss(output: torch.Tensor, labels: torch.Tensor) -> torch.Tensor | None:
    """Cross-entropy for class numbers, the mean squared error for values, and None where the shapes don't fit."""
    if labels.shape == output.shape or (labels.shape == output.shape[:-1] and output.shape[-1] == 1):
        return functional.mse_loss(output, labels.to(output).reshape(output.shape))
    if output.ndim < 2:
        return None
    if labels.shape == (*output.shape[:-1], 1):
        labels = labels.squeeze(-1)
    if labels.shape != output.shape[:-1]:
        output = output.movedim(1, -1)  # The classes of a segmentation map come first.
    if labels.shape != output.shape[:-1] or (labels.is_floating_point() and (labels != labels.round()).any()):
        return None
    classes = labels.long().flatten()
    if (outside := (classes != IGNORED_LABEL) & ((classes < 0) | (classes >= output.shape[-1]))).any():
        raise BadInput(
            f"there is a label {int(classes[outside][0])}, and the model has {output.shape[-1]} classes. "
            "Build it with as many as the data has: --model-arg num_classes=N."
        )
    return functional.cross_entropy(output.flatten(0, -2), classes)
