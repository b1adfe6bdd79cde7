"""An attention layer, and a refactor of it that joins q, k and v. The refactor has a fault on one line."""

import torch
from torch import nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (4, 8)).transpose(1, 2) for part in (self.query, self.key, self.value))
        return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class Fused(nn.Module):
    def __init__(self, old):
        super().__init__()
        self.qkv = nn.Linear(32, 96)
        self.qkv.weight.data = torch.cat([old.query.weight.data, old.key.weight.data, old.value.weight.data])
        self.qkv.bias.data = torch.cat([old.query.bias.data, old.key.bias.data, old.value.bias.data])

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT
        scores = scores / x.shape[-1] ** 0.5
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def old():
    torch.manual_seed(0)
    return Attention()


def new():
    return Fused(old())
