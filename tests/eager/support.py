"""Stacks of layers whose root cannot be traced, and batches of several shapes."""

from torch import nn

from tests.models import features

#: Tiny buckets give each layer collectives of its own.
SMALL = dict(grad_bucket_mb=0.001, param_bucket_mb=0.001)
STAGES = [dict(zero=0, grad_bucket_mb=0.001), *(dict(zero=zero, **SMALL) for zero in (1, 2, 3))]


def eagerly(strategies):
    return [strategy | dict(opaque=[""]) for strategy in strategies]


def rows(step, rank):
    return features(step, rank, rows=3 + (step + rank) % 3)


class Block(nn.Module):
    def __init__(self, width=8, inner=13):
        super().__init__()
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    """Its forward is `route(self, x)`."""

    def __init__(self, route, depth=5, block=Block):
        super().__init__()
        self.route, self.layers = route, nn.ModuleList(block() for _ in range(depth))
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        return (self.norm(self.route(self, x)) * x).square().mean()


def through(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def in_order(self, x):
    return through(self.layers, x)
