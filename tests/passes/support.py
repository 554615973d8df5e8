"""A tiny model that is traced once, and plugins that exist for one test."""

import contextlib
import functools
from dataclasses import replace
from unittest import mock

import torch
from torch import nn

import autopar
from autopar import ir
from autopar.capture import Call, Captures, capture
from autopar.driver.compiler import Compiler
from autopar.driver.settings import mesh_for, node_size_for, settings_for
from autopar.passes import registry


class Tiny(nn.Module):
    """Two layers, a buffer, a frozen weight and one that forward never reads."""

    def __init__(self, width=8):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(2))
        self.layers[0][0].bias.requires_grad_(False)
        self.spare = nn.Parameter(torch.ones(3))
        self.register_buffer("scale", torch.full((width,), 0.5))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return (x * self.scale).square().mean()


def batch(rank=0, width=8):
    return torch.randn(4, width, generator=torch.Generator().manual_seed(rank))


@functools.cache
def captured(compute_dtype=None):
    settings = settings_for(Tiny(), autopar.Strategy(compute_dtype=compute_dtype), None)
    return settings, capture(settings, Call.of_example(batch(), settings.parameters, "cpu"))


def compiler_for(settings, world_size=4, **fields):
    strategy = autopar.Strategy(**fields)
    mesh = mesh_for(strategy, world_size)
    return Compiler(Captures(settings), strategy, mesh, node_size_for(strategy, mesh, 8))


def tiny_plan(world_size=4, reduces=True, accumulates=False, **fields):
    settings, trace = captured(fields.get("compute_dtype"))
    compiler = compiler_for(settings, world_size, **fields)
    return compiler.plan(trace, compiler.own_order(trace), reduces, accumulates)


def keeping(spare):
    """Leave this many bytes for gathered weights, as a memory limit would that is tight in just the right way."""
    own_order = Compiler.own_order
    return mock.patch.object(Compiler, "own_order", lambda *args: replace(own_order(*args), spare=spare))


def scratch_registry():
    """Forgets, at its end, the passes that were registered within it."""
    return mock.patch.dict(registry._registry)


@contextlib.contextmanager
def plugin(rewrite, name="plugin", **order):
    with scratch_registry():
        autopar.register_pass(name, **order)(rewrite)
        yield


def by_columns(plan):
    """Cut along the second dimension whatever would be cut into rows."""
    for name, parameter in plan.parameters.items():
        if isinstance(parameter.state.shard, ir.Shard):
            plan.parameters[name] = replace(parameter, state=parameter.state.having(ir.Axis.SHARD, ir.Shard(1)))


def columns_plugin():
    return plugin(by_columns, "columns", after="shard_optimizer_states")
