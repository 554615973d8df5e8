"""Cuts most of a deep model's equal layers out of its trace. What is left is only costed, and never run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from ..ir import Plan, Role
from ..ir.aten import is_number, origin_of, remove_dead, results_of, set_results
from ..ir.plan import copy_graph
from ..ir.redistribution import placement_of
from ..ir.values import size_of
from ..strategy.units import MIB

#: A unit has this many bytes of weights or more, so that the edges of buckets hardly change its cost.
_UNIT_BYTES = 32 * MIB
#: A rank is taken to hold this share of the weights that are stacked, as those of experts are.
_OF_STACKED = 1 / 16
#: Fewer units than these are simulated in full.
_LEAST_UNITS = 10
_LONGEST_PATTERN = 12  # of layers that take turns, as local and global attention do

Item = TypeVar("Item")


class Gap(NamedTuple):
    """The labels of the layers that are left out. They repeat `unit`, the layers before them, so many `times`."""

    unit: tuple[str, ...]
    left_out: frozenset[str]
    times: int

    def extrapolate(self, deep: float, shallow: float) -> float:
        """Return a figure of the whole model, from those with `unit` and without it."""
        return deep + self.times * (deep - shallow)

    def filled(self, layers: dict[str, Item]) -> list[Item]:
        """Return an item for each layer of the whole model, from those of the layers that are left."""
        items, end = list(layers.values()), list(layers).index(self.unit[-1]) + 1
        return items[:end] + [layers[label] for label in self.unit] * self.times + items[end:]


def find_gap(graph: fx.Graph) -> Gap | None:
    """Find the longest run of layers that repeat, if it is long enough to be worth abridging."""
    blocks = _blocks(graph)
    labels = [origin_of(nodes[0]).label for nodes in blocks]
    if len(set(labels)) < len(labels):  # a layer runs twice, so depth adds no weights
        return None
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(_kind(nodes), len(numbers)) for nodes in blocks]
    length, period, first = _longest_run(kinds)
    weights = [sum(v.nbytes * (_OF_STACKED if len(v.shape) == 3 else 1) for v in _weights(nodes)) for nodes in blocks]
    pattern = max(1, sum(weights[first : first + period]))
    repeats = math.ceil(_UNIT_BYTES / pattern)
    # Transfers overlap as many layers as make up the largest, so even the shallower trace must have more than those.
    size, kept = period * repeats, math.ceil(max(weights, default=0) / (pattern * repeats)) + 2
    if (units := length // size) < max(_LEAST_UNITS, 2 * kept):
        return None
    start, times = first + (kept + 1) // 2 * size, units - kept
    return Gap(tuple(labels[start - size : start]), frozenset(labels[start : start + times * size]), times)


def _blocks(graph: fx.Graph) -> list[list[fx.Node]]:
    blocks: dict[int, list[fx.Node]] = {}
    for node in graph.nodes:
        if node.op == "call_function" and not is_number(node):
            blocks.setdefault(origin_of(node).block, []).append(node)
    return [blocks[number] for number in sorted(blocks)]


def _weights(nodes: Sequence[fx.Node]) -> list[Any]:
    sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source.op == "placeholder")
    return [source.meta["value"] for source in sources if source.meta["value"].role is Role.WEIGHT]


def _kind(nodes: Sequence[fx.Node]) -> Hashable:
    """What equal layers have in common."""
    return *(node.target for node in nodes), *(value.shape for value in _weights(nodes)), _type(nodes[0])


def _type(node: fx.Node) -> Hashable:
    fake = node.meta.get("val")
    return (fake.dtype, *map(size_of, fake.shape), placement_of(node)) if isinstance(fake, torch.Tensor) else None


def _longest_run(kinds: Sequence[int]) -> tuple[int, int, int]:
    """The length, the period and the start of the run that repeats its pattern most often."""
    runs = [(0, 1, 0)]
    for period in range(1, _LONGEST_PATTERN + 1):
        repeats = [first == later for first, later in zip(kinds, kinds[period:])]
        for is_run, group in itertools.groupby(range(len(repeats)), repeats.__getitem__):
            if is_run:
                places = list(group)
                runs.append((len(places) + period, period, places[0]))
    return max(runs, key=lambda run: run[0] - _LEAST_UNITS * run[1])


def without_layers(plan: Plan, labels: Collection[str]) -> Plan:
    """Return a plan that has no regions yet without some layers, and without the weights that only they read."""
    assert plan.trace
    graph = copy_graph(plan.trace.graph)
    calls = [node for node in graph.nodes if node.op == "call_function" and not is_number(node)]
    dropped = {node: None for node in calls if origin_of(node).label in labels}
    read = {source: None for node in dropped for source in node.all_input_nodes if source not in dropped}
    own = {
        node.meta["value"].name
        for node in read
        if node.op == "placeholder"
        and node.meta["value"].role in (Role.WEIGHT, Role.STATE)
        and all(user in dropped for user in node.users)
    }
    results = results_of(graph).items()
    set_results(graph, {key: node for key, node in results if key.role is not Role.GRADIENT or key.name not in own})
    _bridge(dropped, [node for node in calls if node not in dropped], read)
    for node in reversed(graph.nodes):
        if node in dropped or (is_number(node) and node.op == "call_function" and not node.users):
            graph.erase_node(node)
    remove_dead(graph)
    for node in read:
        if node.op == "placeholder" and node.meta["value"].name in own and not node.users:
            graph.erase_node(node)
    parameters = {name: parameter for name, parameter in plan.parameters.items() if name not in own}
    buffers = {name: buffer for name, buffer in plan.buffers.items() if name not in own}
    return replace(plan, trace=replace(plan.trace, graph=graph), parameters=parameters, buffers=buffers)


def _bridge(dropped: Collection[fx.Node], kept: Sequence[fx.Node], entering: Collection[fx.Node]) -> None:
    """Replace each value that leaves the dropped ops by an earlier one of its type, at best one that enters them."""
    types = {node: (_type(node), origin_of(node).backward) for node in kept}
    taken = set[fx.Node]()
    for node in dropped:
        if any(user not in dropped for user in node.users):
            wanted = _type(node), origin_of(node).backward
            alike = [other for other in kept if types[other] == wanted and other < node]
            twin = max(
                alike[::-1], key=lambda other: (other in entering and other not in taken, other.target is node.target)
            )
            taken.add(twin)
            node.replace_all_uses_with(twin, lambda user: user not in dropped)
