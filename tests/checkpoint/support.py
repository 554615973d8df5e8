"""A small model with everything that a checkpoint must cope with, and ways to compare what it holds."""

import contextlib

import torch
from torch import nn

import autopar
from autopar.runtime.model import find_forward
from autopar.runtime.sharded import ShardedTensor
from tests.models import seeded


class Net(nn.Module):
    """Tied, scalar, frozen and unused parameters; fewer rows than ranks, and odd numbers of them; buffers."""

    def __init__(self, dropout=0.0, width=5):
        super().__init__()
        self.embed, self.hidden, self.gate = nn.Embedding(7, width), nn.Linear(width, width), nn.Linear(width, 1)
        self.norm, self.drop = nn.BatchNorm1d(width), nn.Dropout(dropout)
        self.head, self.unused = nn.Linear(width, 7, bias=False), nn.Linear(2, 3, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.rand(()) + 0.5)
        self.hidden.bias.requires_grad_(False)

    def forward(self, ids):
        h = self.drop(self.norm(self.hidden(self.embed(ids))))
        return nn.functional.cross_entropy(self.head(h * self.gate(h).sigmoid() * self.scale), ids)


def adamw(model):
    groups = [[p for p in model.parameters() if (p.dim() == 2) == matrices] for matrices in (True, False)]
    return [torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.02}], lr=0.01, fused=True)]


def build(strategy=None, optimizers=adamw, seed=0, make=Net):
    torch.manual_seed(seed)
    model = make() if strategy is None else autopar.compile(make(), strategy)
    return model, optimizers(model)


def batch(step, rank):
    return torch.randint(7, (6,), generator=seeded(step, rank))


def train(model, optimizers, rank, steps):
    """Leaves the last gradients uncleared."""
    for step in steps:
        model.zero_grad()
        model(batch(step, rank)).backward()
        for optimizer in optimizers:
            optimizer.step()


def whole(value):
    return (value.whole() if isinstance(value, ShardedTensor) else value).detach().clone()


def contents(model, optimizers=()):
    """Whole weights, optimizer state and options by name, read with no help from the checkpoint code."""
    with autopar.unsharded(model) if find_forward(model) else contextlib.nullcontext():
        found = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for index, optimizer in enumerate(optimizers):
        for name, parameter in model.named_parameters():
            found |= {f"{index}:{name}:{k}": whole(v) for k, v in optimizer.state.get(parameter, {}).items()}
        found[f"{index}:lr"] = [group["lr"] for group in optimizer.param_groups]
    return found


def assert_same(found, expected, label=""):
    torch.testing.assert_close(found, expected, atol=0, rtol=0, msg=lambda text: f"{label}: {text}")


def shard_files(path):
    return sorted(path.glob("shards-*/rank-*.safetensors"))


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x01
    path.write_bytes(data)
