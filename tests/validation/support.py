"""Plugins that break one op, and a loop that reports what validation made of them."""

import itertools
import operator
import os
import warnings

import torch
from torch import nn

import autopar
from autopar.ir.aten import OPAQUE, add_node, origin_of
from autopar.ir.plan import copy_graph

aten = torch.ops.aten
_numbers = itertools.count()


def plugin(edit):
    """Register a pass that applies `edit` to a copy of the trace's graph, and return its name."""
    name = f"sabotage_{next(_numbers)}"

    @autopar.register_pass(name, after="cast")
    def sabotage(plan):
        if plan.trace:
            plan.trace = type(plan.trace)(**vars(plan.trace) | {"graph": copy_graph(plan.trace.graph)})
            edit(plan.trace.graph)

    return name


def ops_of(graph, path, backward=None):
    """The ops that a module's own code runs, if it is traced."""
    ops = [node for node in graph.nodes if node.op == "call_function" and node.target is not operator.getitem]
    ops = [node for node in ops if origin_of(node).path == path]
    if any(node.target is OPAQUE for node in ops):
        return []
    return [node for node in ops if backward in (None, origin_of(node).backward)]


def _alike(first, second):
    values = [node.meta.get("val") if isinstance(node, torch.fx.Node) else None for node in (first, second)]
    return all(isinstance(v, torch.Tensor) for v in values) and len({(str(v.shape), v.dtype) for v in values}) == 1


def scale(node, factor=1.01):
    if not isinstance(node.meta["val"], torch.Tensor) or not node.meta["val"].is_floating_point():
        return False
    with node.graph.inserting_after(node):
        scaled = add_node(node.graph, aten.mul.Tensor, node, factor, like=node)
    node.replace_all_uses_with(scaled, lambda user: user is not scaled)
    return True


def drop(node):
    if applies := bool(node.args) and _alike(node, node.args[0]):
        node.replace_all_uses_with(node.args[0])
    return applies


def swap(node):
    """Exchange an op's first two operands, or else the op for another."""
    others = {aten.tanh.default: aten.sin.default, aten.mul.Tensor: aten.add.Tensor, aten.add.Tensor: aten.sub.Tensor}
    if node.target in others:
        node.target = others[node.target]
    elif len(node.args) > 1 and _alike(*node.args[:2]):
        node.args = (node.args[1], node.args[0], *node.args[2:])
    else:
        return False
    return True


def breaking(path, how=scale, backward=False):
    """A pass that breaks the first op of a module on which `how` has an effect."""
    return plugin(lambda graph: any(map(how, ops_of(graph, path, backward))))


def alarms_during(work):
    """Return what `work()` does, and the messages of its validation warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = work()
    return result, [str(each.message) for each in caught if each.category is autopar.ValidationWarning]


class Applies(nn.Module):
    """Its forward is `function(self, x)`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.rand(8) + 0.5)
        self.register_buffer("centre", torch.ones(8))

    def forward(self, x):
        return self.function(self, x * self.weight)


class Around(nn.Module):
    """Two linear layers, with a module between them that applies `function`."""

    def __init__(self, function):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(8, 8), Applies(function), nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.middle(self.first(x)).tanh()).square().mean()


def hidden_counter():
    """A function that returns 1, 1.125, 1.25 and so on, from state that no guard can see."""
    reading, writing = os.pipe()
    os.write(writing, bytes(range(8, 256)))
    return lambda: os.read(reading, 1)[0] / 8
