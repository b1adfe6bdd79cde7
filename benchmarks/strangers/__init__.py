"""Small copies of models that nobody here wrote. Each source has `names()`, and `build(name)` for a Specimen."""

from dataclasses import dataclass, field

import torch
from torch import nn


@dataclass
class Specimen:
    module: nn.Module
    args: tuple  # with `kwargs`: a call that the stock code runs
    kwargs: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)  # all that zoo is told

    @torch.no_grad()
    def call(self):
        return self.module(*self.args, **self.kwargs)
