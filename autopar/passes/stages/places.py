"""Finds where a model can be cut, and chooses among those places."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import fx

from ...analysis.rows import from_inputs_alone
from ...cost.hardware import default_hardware
from ...cost.step import costs_for
from ...errors import StrategyError
from ...ir import Plan, Role
from ...ir.aten import Trace, origin_of
from ...ir.outline import Outliner, runs
from ...ir.pipeline import Block, Staging
from ...ir.redistribution import redistribute
from ...ir.values import evaluate
from ...strategy.options import recomputes_layers
from .balance import balance_parts
from .request import microbatches_for, placement_for


class Place(NamedTuple):
    """The start of a layer, or of one of its own modules. Places sort in the order in which forward passes them."""

    block: int
    part: int = 0
    module: str = ""


def place_of(node: fx.Node) -> Place:
    return Place(origin_of(node).block, *origin_of(node).part)


def inner_cuts(graph: fx.Graph, staging: Staging) -> list[Place]:
    """The places inside layers at which an earlier trace was cut."""
    places = {place_of(node) for node in graph.nodes if node.op == "call_function"}
    return sorted(place for place in places if place.part and Block(place.module, 0) in staging.blocks)


def blocks_of(graph: fx.Graph) -> dict[int, Block]:
    labels = {origin_of(node).block: origin_of(node).label for node in graph.nodes if node.op == "call_function"}
    blocks, seen = {}, Counter[str]()
    for number in sorted(labels):
        blocks[number] = Block(labels[number], seen[labels[number]])
        seen[labels[number]] += 1
    return blocks


def choose_cuts(plan: Plan, staging: Staging, trace: Trace) -> Staging:
    blocks, microbatches = blocks_of(trace.graph), microbatches_for(plan)
    # What comes before the first layer joins it, and so does a layer that shares a checkpoint with the one before.
    spans = defaultdict(set)
    for node in trace.graph.nodes:
        if node.op == "call_function" and origin_of(node).checkpoint and not origin_of(node).backward:
            spans[origin_of(node).checkpoint].add(origin_of(node).block)
    joined = {number for span in spans.values() for number in sorted(span)[2:]}
    layers = [Place(number) for number in blocks if number and number not in joined] or [Place(0)]
    placement = placement_for(plan.strategy, staging, len(layers))
    if plan.strategy.cuts:
        labels = [(number, f"{block.label}.") for number, block in reversed(blocks.items())]  # the first call wins
        numbers = {cut: number for cut in plan.strategy.cuts for number, label in labels if label.startswith(f"{cut}.")}
        for name in plan.strategy.cuts:
            if name not in numbers:
                raise StrategyError(f"cuts names {name!r}, which computes nothing in this call of the model.")
        starts = sorted(Place(numbers[name]) for name in plan.strategy.cuts)
    elif len(layers) < len(placement):
        raise StrategyError(
            f"The model runs {len(layers)} layers, too few for {len(placement)} stages. Use a shorter pipeline or a "
            f'schedule with one stage for each rank, such as "1F1B", or name smaller modules in cuts.'
        )
    else:
        outliner = Outliner(plan)
        # Backward recomputes a layer as a whole, so such a layer stays on one stage.
        by_layer = recomputes_layers(plan.strategy) or plan.thrift.recomputed or plan.thrift.whole_layers
        whole = set(blocks) if by_layer else set().union(*spans.values())
        places = sorted([*layers, *_cut_points(outliner, whole)])
        firsts = [index for index, place in enumerate(places) if not place.part]
        chosen = balance_parts(_seconds(plan, outliner, places), firsts, placement, microbatches)
        starts = [places[index] for index in chosen[1:]]
    named = {Place(number): block for number, block in blocks.items()}
    named |= {place: Block(place.module, 0) for place in starts if place.part}
    stages = {named[place]: bisect.bisect_right(starts, place) for place in sorted(named)}
    return replace(staging, microbatches=microbatches, placement=placement, blocks=stages)


def _seconds(plan: Plan, outliner: Outliner, places: list[Place]) -> list[float]:
    """The modelled time, forward and backward, from each place to the next."""
    seconds = [0.0] * len(places)
    costs = costs_for(plan, outliner.trace.example_sizes, plan.hardware or default_hardware())
    for run in (run for run in runs(outliner.nodes) if run[0].target is not redistribute):
        for index, nodes in itertools.groupby(run, lambda node: bisect.bisect_right(places, place_of(node))):
            seconds[max(index - 1, 0)] += costs.of(outliner.region("", list(nodes))).seconds
    return seconds


def _cut_points(outliner: Outliner, whole: Collection[int]) -> list[Place]:
    """The places inside layers where a cut sends no more than one at the layer's end would.

    One lies between attention and the MLP, for example.
    """
    local, sizes = from_inputs_alone(outliner.graph), outliner.trace.example_sizes
    places = sorted({place_of(node) for node in outliner.nodes})
    position = {place: index for index, place in enumerate(places)}
    touched: dict[fx.Node, list[int]] = defaultdict(list)
    for node in outliner.nodes:
        for value in (node, *outliner.sources([node])):
            touched[value].append(position[place_of(node)])

    # What crosses on entering each place: bytes of activations, and things that must not, such as a layer's weights.
    changes, barred, weighted = [0] * (len(places) + 1), set[int](), set[int]()
    for node, indices in touched.items():
        first, last = min(indices), max(indices)
        role = node.meta["value"].role if node.op == "placeholder" else Role.ACTIVATION
        if role is Role.WEIGHT:
            weighted.update(indices)
        if first == last or role not in (Role.WEIGHT, Role.STATE, Role.ACTIVATION):
            continue
        if role is not Role.ACTIVATION or not isinstance(node.meta["val"], torch.Tensor):
            for before, after in itertools.pairwise(sorted(indices)):
                if places[before].block == places[after].block:
                    barred.update(range(before + 1, after + 1))
        elif node not in local:
            nbytes = evaluate(outliner.value(node).nbytes, sizes)
            changes[first + 1] += nbytes
            changes[last + 1] -= nbytes
    crossing = list(itertools.accumulate(changes))

    found = []
    for block, group in itertools.groupby(range(len(places)), lambda index: places[index].block):
        first, *inner = group
        for index in inner if block and block not in whole else ():
            between_weights = index in weighted and not weighted.isdisjoint(range(first, index))
            if between_weights and index not in barred and crossing[index] <= crossing[inner[-1] + 1]:
                found.append(places[index])
    return found
