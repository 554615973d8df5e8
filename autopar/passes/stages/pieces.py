"""Shapes a layer's ops into pieces between which communication can start or end."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator

from torch import fx

from ...analysis.rules import rule_for
from ...ir import Role
from ...ir.aten import OPAQUE, ancestors, has_effect, origin_of, results_of, viewed
from ...ir.outline import Outliner
from ...ir.redistribution import redistribution_of
from ...ir.values import evaluate
from ...strategy.units import MIB

#: A layer is cut where it has read this many bytes of weights, or completed as many of gradients.
PIECE_BYTES = 4 * MIB
#: An accelerator's links would move a smaller piece in less time than the host needs to launch its transfers.
DEVICE_PIECE_BYTES = 1024 * MIB
#: The gradients that follow the last one are up to this many times its size. They need the link too, so it takes
#: several times as many for the link to catch up.
MOST_DEFERRED = 3


def _gradient_bytes(outliner: Outliner) -> dict[fx.Node, int]:
    results = results_of(outliner.graph)
    return {node: int(outliner.value(node).nbytes) for key, node in results.items() if key.role is Role.GRADIENT}


def cut(outliner: Outliner, runs: list[list[fx.Node]], on_host: bool) -> Iterator[list[fx.Node]]:
    """Split runs of nodes into pieces, before a large weight is read and after a large gradient is made.

    The cuts thus fall at matrix products, which nothing fuses. A piece then waits only for its own weights, and its
    gradients leave while the rest of the layer computes.
    """
    gradients, limit = _gradient_bytes(outliner), PIECE_BYTES if on_host else DEVICE_PIECE_BYTES
    for run in (_gradients_early(run, gradients) for run in runs):
        first, held, read = 0, 0, set[fx.Node]()
        for index, node in enumerate(run) if run[0].target is not OPAQUE else ():
            if origin_of(node).backward:
                size, boundary = gradients.get(run[index - 1], 0) if index else 0, node.target is not operator.getitem
                held += size
                full, size = held >= limit and 8 * size >= limit and boundary, 0
            else:
                weights = {n for n in outliner.sources([node]) if outliner.value(n).role is Role.WEIGHT} - read
                read |= weights
                size = sum(int(outliner.value(weight).nbytes) for weight in weights)
                full = held >= limit and 8 * size >= limit
            if full and not _parts_a_tuple(run, first, index):
                yield run[first:index]
                first, held = index, 0
            held += size
        yield run[first:]


def in_halves(outliner: Outliner, runs: list[list[fx.Node]]) -> list[list[fx.Node]]:
    """Split each run that a whole tensor group computes at its middle product, where another batch's owner works."""
    found = []
    for run in runs:
        products = [index for index, node in enumerate(run) if rule_for(node.target).product]
        middle = products[len(products) // 2] if products[1:] and run[0] not in outliner.owned else 0
        found += [run[:middle], run[middle:]] if middle and not _parts_a_tuple(run, 0, middle) else [run]
    return found


def _gradients_early(run: list[fx.Node], gradients: Collection[fx.Node]) -> list[fx.Node]:
    """Move the views that finish a weight's gradient to right after the op that computes it.

    Autograd takes its last view of a weight's gradient after the input's gradient, which would hold it up.
    """
    place = {node: index for index, node in enumerate(run)}
    for node in filter(gradients.__contains__, run):
        views = []
        while (source := viewed(node)) and source in place and node.target is not operator.getitem:
            views.append(node)
            node = source
        if all(len(place.keys() & view.all_input_nodes) == 1 for view in views):
            place |= dict.fromkeys(views, place[node])
    return sorted(run, key=place.__getitem__)


def _parts_a_tuple(run: list[fx.Node], first: int, index: int) -> bool:
    before = set(run[first:index])
    return any(node.target is operator.getitem and node.args[0] in before for node in run[index:])


def last_gradient_first(outliner: Outliner) -> list[fx.Node]:
    """The nodes, reordered so that some weight gradients are still to be computed when the last one is ready.

    The last is typically an embedding's: large, and made in no time, so that nothing would hide its reduction.
    """
    nodes, gradients = outliner.nodes, _gradient_bytes(outliner)
    made = [index for index, node in enumerate(nodes) if node in gradients]
    large = [index for index in made if gradients[nodes[index]] >= PIECE_BYTES]
    if not large or sum(gradients[nodes[index]] for index in made if index > large[-1]) >= PIECE_BYTES:
        return nodes
    last, needed = large[-1], ancestors([nodes[large[-1]]])
    backward = [node for node in nodes if origin_of(node).backward]
    # Backward starts with what forward saved, and ends with the gradients. Putting work off must not outgrow both.
    spare = max(_activation_bytes(outliner, backward) - sum(gradients.values()), 0)
    for factor in range(MOST_DEFERRED, 0, -1):
        start = _reach_back(nodes, last, gradients, factor * gradients[nodes[last]])
        later = [node for node in nodes[start:last] if node not in needed]
        if _activation_bytes(outliner, later) <= spare + sum(gradients.get(node, 0) for node in later):
            break
    return nodes[:start] + sorted(nodes[start : last + 1], key=lambda node: node not in needed) + nodes[last + 1 :]


def _reach_back(nodes: list[fx.Node], start: int, gradients: dict[fx.Node, int], budget: int) -> int:
    """The earliest position in backward from which no more than `budget` bytes of gradients are made."""
    while origin_of(nodes[start - 1]).backward and not has_effect(nodes[start - 1]):
        budget -= gradients.get(nodes[start - 1], 0)
        if budget < 0 or redistribution_of(nodes[start - 1]):  # earlier ones hide transfers
            break
        start -= 1
    return start


def _activation_bytes(outliner: Outliner, nodes: list[fx.Node]) -> int:
    """The memory that these nodes read and others made."""
    values = (outliner.value(source) for source in outliner.sources(nodes) if source.op != "placeholder")
    blocks = {value.storage for value in values if value.storage}
    return sum(evaluate(block.nbytes, outliner.trace.example_sizes) for block in blocks)
