"""A small transformer, and a refactor of it that shares no name. A fault's name ends the line that holds it."""

import copy
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, KV_HEADS, HEAD = 32, 4, 2, 8


def line_of(fault):
    lines = Path(__file__).read_text().splitlines()
    (number,) = (at + 1 for at, line in enumerate(lines) if line.endswith(f"  # {fault}"))
    return f"{__file__}:{number}"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v = (nn.Linear(WIDTH, count * HEAD) for count in (HEADS, KV_HEADS, KV_HEADS))
        self.out, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(48, WIDTH)
        self.gate, self.up = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48)

    def forward(self, x):
        normed = self.norm1(x)
        q, k, v = (layer(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def model(depth=3, like_a_library=False):
    """A library starts biases at zero, and may clone one layer."""
    torch.manual_seed(0)
    blocks = [Block() for _ in range(depth)]
    if like_a_library:
        blocks = [copy.deepcopy(blocks[0]) for _ in blocks]
        for name, bias in nn.Sequential(*blocks).named_parameters():
            bias.data *= not name.endswith("bias")
    return nn.Sequential(*blocks)


class Steeper(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, incoming):
        return incoming * 1.02  # own backward


class Layer(nn.Module):
    """Its q, k and v are interleaved by group of heads, its gate and up are joined, and its down is transposed."""

    def __init__(self, block, fault=None):
        super().__init__()
        self.fault, self.second, self.first = fault, copy.deepcopy(block.norm2), copy.deepcopy(block.norm1)
        self.qkv, self.w12, self.proj = nn.Linear(WIDTH, 64), nn.Linear(WIDTH, 96), copy.deepcopy(block.out)
        self.w3, self.b3 = nn.Parameter(block.down.weight.data.T.clone()), nn.Parameter(block.down.bias.data.clone())
        attention = (block.q, block.v, block.k) if fault == "k for v" else (block.q, block.k, block.v)
        for name in ("weight", "bias"):
            groups = [getattr(layer, name).data.unflatten(0, (KV_HEADS, -1)) for layer in attention]
            getattr(self.qkv, name).data = torch.cat(groups, 1).flatten(0, 1)
            halves = [getattr(layer, name).data for layer in (block.gate, block.up)]
            getattr(self.w12, name).data = torch.cat(
                halves[::-1] if fault in ("up for gate", f"up's {name}") else halves
            )

    def forward(self, x):
        fault, length = self.fault, x.shape[1]
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (KV_HEADS, -1)).split([2 * HEAD, HEAD, HEAD], -1)
        q = q.reshape(len(x), length, HEADS, HEAD).transpose(1, 2)
        k, v = (one.transpose(1, 2).repeat_interleave(2, 1) for one in (k, v))
        scores = q @ k.mT
        scores = scores * (0.35 if fault == "scale" else HEAD**-0.5)  # scale
        later = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        scores = scores.masked_fill(later, -torch.inf)
        weights = scores.softmax(-1)
        weights = weights.detach() if fault == "detached" else weights  # detached
        mixed = weights @ v
        mixed = Steeper.apply(mixed) if fault == "own backward" else mixed
        mixed = mixed.reshape(x.shape) if fault == "heads" else mixed.transpose(1, 2).flatten(2)  # heads
        x = x + self.proj(mixed)
        gate, up = self.w12(self.second(x)).chunk(2, -1)
        gate = functional.gelu(gate) if fault == "activation" else gate * gate.sigmoid()  # activation
        hidden = gate * up
        hidden = hidden * 0.98 + hidden.detach() * 0.02 if fault == "slope" else hidden  # slope
        hidden = hidden * 1.05 if fault == "when traced" and torch.compiler.is_compiling() else hidden
        return (x.detach() if fault == "lost shortcut" else x) + hidden @ self.w3 + self.b3  # lost shortcut


class Refactor(nn.Module):
    def __init__(self, original, fault=None, places=(1,)):
        super().__init__()
        self.layers = nn.ModuleList(Layer(block, fault if at in places else None) for at, block in enumerate(original))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def faulty():
    return Refactor(model(), "scale")
