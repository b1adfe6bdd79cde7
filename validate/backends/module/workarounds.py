"""What a runtime learns about a module by running it, and what it changes before it tries again."""

from dataclasses import dataclass, replace

import torch

from zoo.models.batch import Batch
from zoo.validate.backends.module.state import placed
from zoo.validate.core.metrics import is_finite
from zoo.validate.core.runtime import Setup

_FIRST_LOSS_SCALE, _LAST_LOSS_SCALE, _SCALE_STEP = 2.0**16, 2.0**-12, 16  # Powers of two lose nothing.
_MOST_TRIED = 6


@dataclass
class Workarounds:
    input_types: list[torch.dtype]  # of float inputs; the first is in use
    tamed: bool = False  # It draws noise or drops values, so even its plain run is intercepted.
    lenient: bool = False  # It uses a kernel that has no deterministic form.
    lengths_on_host: bool = False  # It hands a row of integers to something like pack_padded_sequence.
    copies_weights: bool = False  # It changes its weights, or uses them where they can't be widened on demand.
    constant_inputs: frozenset[str] = frozenset()  # They can't have a gradient, as a loss's targets can't.
    loss_scale: float = _FIRST_LOSS_SCALE  # in float16, where small gradients underflow and large ones overflow

    def placed(self, batch: Batch, device: torch.device, channels_last: bool) -> Batch:
        def place(tensor: torch.Tensor) -> torch.Tensor:
            stays = self.lengths_on_host and _is_row_of_integers(tensor)
            return placed(tensor, torch.device("cpu") if stays else device, self.input_types[0], channels_last)

        wide = torch.promote_types(self.input_types[0], torch.float32)
        labels = replace(batch, inputs={}).mapped(lambda tensor: placed(tensor, device, wide)).labels
        return replace(replace(batch, labels=None).mapped(place), labels=labels)

    def differentiable(self, batch: Batch) -> list[str]:
        """A float input with infinities is a mask."""
        floats = {name: held for name, held in batch.tensors.items() if held.is_floating_point() or held.is_complex()}
        dense = (name for name, held in floats.items() if held.layout == torch.strided and is_finite(held))
        return [name for name in dense if name not in self.constant_inputs]

    def alternatives(self, setup: Setup, device: torch.device, on_demand: bool = False) -> list["Workarounds"]:
        """What to try once the module has raised an exception."""
        batch = setup.batch
        may_be_lengths = device.type != "cpu" and any(map(_is_row_of_integers, batch.tensors.values()))
        found = (
            replace(
                self, input_types=self.input_types[at:], lengths_on_host=on_host, lenient=lenient, copies_weights=copies
            )
            for lenient in sorted({self.lenient, True})
            for on_host in sorted({self.lengths_on_host, may_be_lengths})
            for at in range(len(self.input_types))
            for copies in sorted({self.copies_weights, self.copies_weights or on_demand})
        )
        names = self.differentiable(batch) if setup.objective else []
        few = names if len(names) <= _MOST_TRIED else []
        groups = dict.fromkeys(map(frozenset, (*([one] for one in reversed(few)), names[1:], names)))
        constants = (replace(self, constant_inputs=self.constant_inputs | one, lenient=True) for one in groups if one)
        return [other for other in (*found, *constants) if other != self]

    def lower_loss_scale(self) -> bool:
        self.loss_scale = max(self.loss_scale / _SCALE_STEP, _LAST_LOSS_SCALE / 2)
        return self.loss_scale >= _LAST_LOSS_SCALE


def _is_row_of_integers(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 1 and tensor.dtype in (torch.int32, torch.int64)
