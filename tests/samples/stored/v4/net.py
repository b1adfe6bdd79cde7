import torch
from torch import nn


class Angles(nn.Module):
    def forward(self, x):
        return (x * 5432.1).sin()


def make():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), Angles(), nn.Linear(4, 2))
