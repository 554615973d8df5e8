"""Orders a layer's ops so that something computes while its tokens travel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch import fx

from ...analysis.rules import rule_for
from ...analysis.tokens import tensors_of
from ...ir import Plan
from ...ir.aten import OPAQUE, Origin, has_effect, origin_of, written
from ...ir.redistribution import delivery_of, redistribution_of
from ..registry import register_pass


@register_pass("hide_deliveries")
def hide_deliveries(plan: Plan) -> None:
    """Start all of a layer's deliveries to the experts at once, and each one back as soon as its chunk is done.

    Ops that need none of them, such as shared experts, run half after the first kind and half after the second.
    Needs: a trace with deliveries, which no other plan shares.
    Leaves: the same ops. Random ones, and other transfers, keep their order.
    """
    if plan.trace is None or plan.mesh.expert == 1 or not plan.strategy.overlap:
        return
    layers: dict[tuple[int, bool], list[fx.Node]] = {}
    for node in plan.trace.graph.nodes:
        if moved := delivery_of(node):
            layers.setdefault((moved.layer, origin_of(node).backward), []).append(node)
    for deliveries in layers.values():
        nodes = _around(deliveries)
        if not any(node.target is OPAQUE or written(node) for node in nodes):
            following = nodes[-1].next
            for node in _ordered(nodes, deliveries):
                following.prepend(node)


def company_of(calls: Sequence[fx.Node]) -> list[fx.Node]:
    """Return the nodes around some calls that neither lead to those nor follow from them."""
    nodes = _around(calls)
    before = _reached(calls, nodes, lambda node: node.all_input_nodes)
    after = _reached(calls, nodes, lambda node: node.users)
    return [node for node in nodes if node not in before and node not in after]


def _around(calls: Sequence[fx.Node]) -> list[fx.Node]:
    """The nodes from the first of these to the last, and the others of their blocks and modules."""

    def continues(node: fx.Node, end: Origin) -> bool:
        if node.op != "call_function" or (origin := origin_of(node)).backward != end.backward:
            return False
        return origin.block == end.block or f"{origin.path}.".startswith(f"{end.path}.")

    first, last = min(calls), max(calls)
    while continues(first.prev, origin_of(min(calls))):
        first = first.prev
    while continues(last.next, origin_of(max(calls))):
        last = last.next
    nodes = [first]
    while nodes[-1] is not last:
        nodes.append(nodes[-1].next)
    return nodes


def _reached(starts: Iterable[fx.Node], among: Collection[fx.Node], step: Callable[[fx.Node], Any]) -> set[fx.Node]:
    found, todo, allowed = set(), list(starts), set(among)
    while todo:
        if (node := todo.pop()) in allowed and node not in found:
            found.add(node)
            todo += step(node)
    return found


def _ordered(nodes: Sequence[fx.Node], deliveries: Sequence[fx.Node]) -> list[fx.Node]:
    fixed = [node for node in nodes if has_effect(node) or (redistribution_of(node) and not delivery_of(node))]
    previous = dict(zip(fixed[1:], fixed))
    placed: dict[fx.Node, None] = {}
    unplaced = set(nodes)

    def sources(node: fx.Node) -> list[fx.Node]:
        return [*node.all_input_nodes, *filter(None, [previous.get(node)])]

    def place(wanted: Iterable[fx.Node]) -> None:
        for node in sorted(_reached(wanted, unplaced, sources)):
            placed.update(dict.fromkeys([node, *tensors_of(node)]))
        unplaced.difference_update(placed)

    # What must follow a delivery for the order of effects is no company either.
    late = set(deliveries)
    for node in nodes:
        late.update([] if late.isdisjoint(sources(node)) else [node])
    company = [node for node in company_of(deliveries) if node not in late]
    products = [place for place, node in enumerate(company) if rule_for(node.target).product]
    middle = next(iter(products[(len(products) + 1) // 2 :]), len(company))
    for (goes_back, _), group in itertools.groupby(sorted(deliveries, key=_turn), key=_turn):
        if goes_back:
            place(company[:middle])
        for delivery in group:
            place([delivery])
    place(company)
    place(nodes)
    return list(placed)


def _turn(delivery: fx.Node) -> tuple[bool, int]:
    """Whether it leads back to the tokens, and its chunk. The counts come first."""
    source: Any = delivery.args[0].source  # type: ignore[union-attr]
    return source.at_experts, -1 if source.chunk is None else source.chunk
