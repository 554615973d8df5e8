"""What the members of a tensor group must know of a trace that they run together."""

from __future__ import annotations

import operator

from torch import fx

from .aten import OPAQUE, aten, is_number, origin_of
from .redistribution import ESCAPES, OWNER, placement_of, redistribution_of
from .values import Role

#: What a call is given that only the member who makes the call has.
CALLERS = (Role.INPUT, Role.STATE, Role.CONSTANT, Role.TANGENT)


def owners_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes that only the member whose batch it is holds: those made of its tensors, or for it alone."""
    owned: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            is_owned = node.meta["value"].role in CALLERS
        elif moved := redistribution_of(node):
            is_owned = moved.target == OWNER
        else:
            is_owned = placement_of(node) == OWNER or not owned.isdisjoint(node.all_input_nodes)
        if is_owned and node.op != "output":
            owned.add(node)

    def is_for_the_owner(reader: fx.Node) -> bool:
        if reader.target is operator.getitem:
            return all(map(is_for_the_owner, reader.users))
        moved = redistribution_of(reader)
        return moved.source == OWNER if moved else reader in owned

    for node in reversed(graph.nodes):
        is_call = node.op == "call_function" and node.target is not operator.getitem
        if is_call and not is_number(node) and not redistribution_of(node) and all(map(is_for_the_owner, node.users)):
            owned.update((node, *(user for user in node.users if user.target is operator.getitem)))
    return owned


def tangents_of(graph: fx.Graph) -> dict[fx.Node, frozenset[str] | None]:
    """Return, for each node that carries gradient, the tangents without all of which it is None.

    This follows `Region.without`. A node that is never None has no such tangents, but None.
    """
    found: dict[fx.Node, frozenset[str] | None] = {}
    for node in graph.nodes:
        fed = [found[source] for source in node.all_input_nodes if source in found]
        if node.op == "placeholder" and node.meta["value"].role is Role.TANGENT:
            fed.append(frozenset([node.meta["value"].name]))
        elif node.target is OPAQUE and origin_of(node).backward:
            fed.append(frozenset([ESCAPES]))
        elif fed and node.target is aten.add.Tensor and len(fed) < len(node.all_input_nodes):
            fed.append(None)
        if fed:
            found[node] = None if None in fed else frozenset().union(*filter(None, fed))
    return found
