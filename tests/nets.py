"""Small models that tests build directly, or name as factories."""

import os
import signal
import time
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional


def smallnet(num_classes=10, eps=1e-5):
    """The network of the samples from other frameworks."""
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(3, 8, 3, padding=1, bias=False),
            bn1=nn.BatchNorm2d(8, eps),
            relu1=nn.ReLU(),
            pool=nn.MaxPool2d(2),
            conv2=nn.Conv2d(8, 16, 3, stride=2, padding=1),
            bn2=nn.BatchNorm2d(16, eps),
            relu2=nn.ReLU(),
            average=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(16, num_classes),
        )
    )


def grouped():
    return nn.Sequential(OrderedDict(conv=nn.Conv2d(4, 6, 3, padding=1, groups=2)))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x):
        out = self.bn(self.conv(x))
        out += x
        return functional.relu(out, inplace=True)


def resnet(num_classes=5):
    stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.3), nn.Linear(16, num_classes))
    return nn.Sequential(OrderedDict(stem=stem, blocks=nn.Sequential(Residual(16), Residual(16)), head=head))


def mlp(width=32):
    return nn.Sequential(OrderedDict(fc1=nn.Linear(12, width), relu=nn.ReLU(), fc2=nn.Linear(width, 4)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(8, 16, 2, batch_first=True, dropout=0.5), nn.GRU(16, 16, batch_first=True)
        self.fc = nn.Linear(16, 4)

    def forward(self, x):
        return self.fc(self.gru(self.lstm(x)[0])[0][:, -1])


class Branching(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


def half_inside():
    """A model that is not float32 throughout, so that even its plain run fails."""
    module = mlp()
    module.fc1.register_forward_hook(lambda _, inputs, out: out * 1.001 if out.dtype == torch.float32 else out)
    return module


def crashing():
    os.kill(os.getpid(), signal.SIGSEGV)


def hanging():
    time.sleep(600)


def seeded(factory, *args, seed=0, **kwargs):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return factory(*args, **kwargs).eval()


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(300, 16), nn.Linear(16, 8)

    def forward(self, ids):
        return self.head(self.table(ids))


class InOrder(nn.Linear):
    def forward(self, x):
        total = self.bias.expand(len(x), -1)
        for column, row in zip(x.T, self.weight.T, strict=True):
            total = total + column[:, None] * row
        return total
