"""Writes out how tokens reach their experts, and how the results come back."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
from torch import Tensor, fx

from ...analysis.rules import rule_for
from ...analysis.tokens import maker_of, shape_of
from ...cost.collectives import link_along
from ...cost.hardware import default_hardware
from ...ir import Axis, Plan
from ...ir.aten import ExpertLoad, aten, origin_of, remove_dead
from ...ir.routing import EXPERT_ROWS, FROM_EXPERTS, ROUTING, TO_EXPERTS
from ...ir.values import size_of
from ...torch_compat.graphs import call_node
from ..registry import register_pass
from .digests import digest_of_work
from .hiding import company_of
from .parts import WHOLE, RowBuilder
from .routes import Chunk, Routes

#: Without other work to hide behind, a layer's tokens travel in this many chunks.
CHUNKS = 2
#: What a second chunk adds to a step: passes over as many bytes as the experts' weights, and ops in each layer.
_PASSES_OVER_WEIGHTS, _OPS = 6, 100


@register_pass("exchange_tokens")
def exchange_tokens(plan: Plan) -> None:
    """Send each token once to each rank that has any of its experts, and add up what those send back.

    Needs: a trace with ops of routing, which no other plan shares.
    Leaves: for each layer one exchange of counts, for which the host waits, and deliveries of as many rows as those
    say. If there is nothing else to compute meanwhile, and the cost model expects a gain for the first call, the
    tokens of all calls go in two chunks.
    """
    if plan.trace is None or not (layers := plan.trace.graph.find_nodes(op="call_function", target=EXPERT_ROWS)):
        return
    builder = RowBuilder(plan, plan.trace)
    plan.token_chunks = plan.token_chunks or (CHUNKS if _gains_from_chunks(plan, builder, layers) else 1)
    chunks = plan.token_chunks
    work = digest_of_work(plan.trace.graph, list(map(_routing_of, sorted(layers))))
    for number, call in enumerate(sorted(layers)):
        _Layer(builder, call, number, work, chunks).rewrite()
    remove_dead(plan.trace.graph)
    symbols = dict(builder.symbols)
    for symbol, load in plan.trace.symbols.items():  # the pairs of all chunks have one symbol
        if isinstance(load, ExpertLoad):
            symbols[symbol] = replace(
                load, example=-(-load.example // chunks), even=load.even / chunks, most=load.most / chunks
            )
    plan.trace = replace(plan.trace, symbols=symbols)


def _gains_from_chunks(plan: Plan, builder: RowBuilder, layers: Sequence[fx.Node]) -> bool:
    """Chunks hide half of forward's deliveries. They read the experts' weights again, and add up their gradients."""
    if plan.experts is None or not plan.strategy.overlap or plan.own_batches:
        return False
    if any(call.args[2] or _has_company(call) for call in layers):  # a chunk of sorted rows would go to few ranks
        return False
    hardware, members = plan.hardware or default_hardware(), plan.mesh.expert
    there = [call for each in layers for call in _routing_of(each) if call.target is TO_EXPERTS]
    sent = sum(builder.at_example(math.prod(shape_of(call))) * call.meta["val"].itemsize for call in there)
    hidden = sent / 2 * (1 - 1 / members) / link_along(plan.mesh, Axis.EXPERT, hardware).bandwidth
    weights = sum(
        math.prod(plan.parameters[name].member_shape) * plan.parameters[name].compute_dtype.itemsize
        for name in plan.experts.splits
    )
    return bool(
        hidden > _PASSES_OVER_WEIGHTS * weights / hardware.memory_bandwidth + len(layers) * _OPS * hardware.op_seconds
    )


def _routing_of(expert_rows: fx.Node) -> list[fx.Node]:
    return [user for user in expert_rows.all_input_nodes[0].users if user.target in ROUTING]


def _has_company(expert_rows: fx.Node) -> bool:
    forward = [call for call in _routing_of(expert_rows) if not origin_of(call).backward]
    return any(rule_for(node.target).product for node in company_of(forward))


class _Layer:
    """Replaces a layer's ops of routing, and copies its routed ops for each chunk."""

    def __init__(self, builder: RowBuilder, expert_rows: fx.Node, number: int, work: str, chunks: int) -> None:
        self._builder, self._expert_rows = builder, expert_rows
        self._pairs = size_of(expert_rows.meta["val"][0].shape[0])
        self._nodes = self._on_rows()
        builder.origin = origin_of(expert_rows)
        with builder.at(expert_rows):
            self._chunks = Routes(builder, expert_rows, number, work, chunks).chunks
        self._copies: list[dict[fx.Node, fx.Node]] = [{} for _ in self._chunks]

    def _on_rows(self) -> list[fx.Node]:
        """The ops of routing, and the nodes that read a row for each pair, in their order."""
        found, todo = set(), _routing_of(self._expert_rows)
        while todo:
            if (node := todo.pop()) not in found:
                found.add(node)
                todo += node.users if self._has_rows(node) else ()
        return sorted(found)

    def _has_rows(self, node: fx.Node) -> bool:
        if not isinstance(node.meta["val"], Tensor) or maker_of(node)[0] is self._expert_rows:
            return True
        return node.target is not FROM_EXPERTS and self._pairs in sympy.Tuple(*shape_of(node)).free_symbols

    def rewrite(self) -> None:
        builder = self._builder
        for node in (node for node in self._nodes if node is not self._expert_rows):
            builder.origin = origin_of(node)
            with builder.at(node):
                made = [self._copy(node, chunk, copies) for chunk, copies in zip(self._chunks, self._copies)]
                for copy, copies in zip(made, self._copies):
                    copies[node] = copy
                if not self._has_rows(node):
                    node.replace_all_uses_with(self._joined(node, made))
        for node in reversed(self._nodes):
            builder.graph.erase_node(node)

    def _copy(self, node: fx.Node, chunk: Chunk, copies: dict[fx.Node, fx.Node]) -> fx.Node:
        args: Any = node.args
        if maker_of(node)[0] is self._expert_rows:
            return chunk.arrivals[args[1]]
        if node.target is TO_EXPERTS:
            return chunk.there(args[1], args[2])
        if node.target is FROM_EXPERTS:
            return chunk.back(copies[args[1]], args[2])
        copy = call_node(node.graph, node.target, *fx.map_arg((args, node.kwargs), lambda each: copies.get(each, each)))
        copy.meta.update(val=node.meta["val"], origin=origin_of(node))
        return copy

    def _joined(self, node: fx.Node, parts: Sequence[fx.Node]) -> fx.Node:
        """The chunks' tokens one after the other, or the sum of their terms of a gradient."""
        builder, fake = self._builder, node.meta["val"]
        if node.target is FROM_EXPERTS and parts[1:]:
            return builder.add(aten.cat.default, (list(parts),), fake, WHOLE)
        total = functools.reduce(lambda *terms: builder.add(aten.add.Tensor, terms, fake, WHOLE), parts)
        total.meta["val"] = fake
        return total
