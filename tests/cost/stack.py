"""A model whose costs can be worked out by hand."""

import torch
from torch import nn


class Stack(nn.Module):
    def __init__(self, layers=4, width=64, widen=lambda layer: 4):
        super().__init__()
        self.layers = nn.ModuleList(Block(width, widen(layer) * width) for layer in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden, bias=False), nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


def meta_stack(*args, **kwargs):
    with torch.device("meta"):
        return Stack(*args, **kwargs)


def rows(count, width=64):
    return torch.empty(count, width, device="meta")
