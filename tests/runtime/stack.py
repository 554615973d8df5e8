"""A model that traces and compiles quickly. Its widths divide evenly among neither two nor three ranks."""

import torch
from torch import nn

from tests.models import seeded

WIDTH = 7


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH, bias=False), nn.Dropout(dropout)
        # Autograd gives these two one gradient tensor, and all but one rank an empty part of it.
        self.shift, self.twin = nn.Parameter(torch.randn(1, WIDTH)), nn.Parameter(torch.randn(1, WIDTH))

    def forward(self, x):
        return x + self.down(self.dropout(self.up(x + (self.shift + self.twin)).tanh()))


class Stack(nn.Module):
    def __init__(self, depth=2, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(*(Block(dropout) for _ in range(depth)))
        self.register_buffer("marks", torch.arange(3, dtype=torch.int16))

    def forward(self, x):
        hidden = self.layers(x.to(self.layers[0].shift.dtype))
        return {"loss": hidden.float().square().mean(), "unused": hidden * 2}


def batches(step, rank, rows=4):
    return dict(x=torch.randn(rows, WIDTH, generator=seeded(step, rank)))
