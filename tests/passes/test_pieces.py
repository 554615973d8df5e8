"""Where layers are cut, and in what order their gradients leave."""

import torch
from torch import nn

import autopar
from autopar.ir import Role
from autopar.ir.aten import aten


class Model(nn.Module):
    """Each weight has 4 MiB."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(1024, 1024)
        self.layers = nn.ModuleList(nn.Linear(1024, 1024, bias=False) for _ in range(6))

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x).tanh()
        return x.sum()


def completing(rows, **fields):
    """The regions that complete a gradient, by its parameter's module."""
    with torch.device("meta"):
        model = Model()
    regions = autopar.plan(model, fields, torch.zeros(rows, dtype=torch.long), 2).programs[0].regions
    return {v.name.removesuffix(".weight"): r for r in regions for v in r.results if v.role is Role.GRADIENT}


def test_a_gradient_leaves_before_the_gradient_of_its_input_is_computed():
    for region in completing(8, zero=0).values():
        assert sum(node.target is aten.mm.default for node in region.body.nodes) <= 1


def test_the_embedding_overtakes_three_times_its_size_of_gradients():
    order = list(completing(8, zero=2))
    assert order == ["layers.5", "layers.4", "layers.3", "embedding", "layers.2", "layers.1", "layers.0"]


def test_fewer_are_put_off_if_their_operands_would_raise_the_peak():
    assert list(completing(1024, zero=2))[-2:] == ["embedding", "layers.0"]
