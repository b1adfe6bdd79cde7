import torch
from torch import nn


def make():
    """Its weights come from no random generator, so that they are the same with any torch."""
    module = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    for held in module.parameters():
        held.data = (torch.arange(held.numel()).view(held.shape) * 7 % 23 - 11) / 16
    return module
