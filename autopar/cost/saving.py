"""What forward should keep for backward, and what backward should compute again: minimum cuts, and a knapsack."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

__all__ = ["Activation", "Computation", "Option", "Problem", "cheapest", "options"]


class Computation(NamedTuple):
    """An op that backward could run again."""

    nanoseconds: int
    reads: tuple[int, ...]  # positions of activations
    copies: int = 0  # the bytes of other operands, which forward would have to copy for it


class Activation(NamedTuple):
    """A block of memory that forward fills."""

    maker: int | None  # the position of its computation, or None if it can only be kept
    nbytes: int
    wanted: bool  # backward reads it


class Problem(NamedTuple):
    """One layer. Equal layers are equal problems."""

    computations: tuple[Computation, ...]
    activations: tuple[Activation, ...]


class Option(NamedTuple):
    """Computations to run again, the time that they take, and the bytes that forward then no longer keeps."""

    computations: frozenset[int] = frozenset()
    nanoseconds: int = 0
    nbytes: int = 0


@functools.lru_cache(maxsize=256)
def options(problem: Problem) -> tuple[Option, ...]:
    """The options that are best at some price of a byte, from that of keeping everything to the leanest.

    A higher price only adds computations. So each cut is of those that two known options differ in, which keeps a layer
    of hundreds of ops from taking minutes.
    """

    def between(first: Option, last: Option) -> list[Option]:
        nanoseconds, nbytes = last.nanoseconds - first.nanoseconds, last.nbytes - first.nbytes
        found = _best(problem, nanoseconds, nbytes, first.computations, last.computations)  # at this price the two tie
        if (found.nbytes - first.nbytes) * nanoseconds <= (found.nanoseconds - first.nanoseconds) * nbytes:
            return []
        return [*between(first, found), found, *between(found, last)]

    everything = frozenset(range(len(problem.computations)))
    leanest = _best(problem, 1 + sum(each.nanoseconds for each in problem.computations), 1, frozenset(), everything)
    return (Option(), *between(Option(), leanest), leanest) if leanest.nbytes > 0 else (Option(),)


def _best(problem: Problem, nanoseconds: int, nbytes: int, least: frozenset[int], most: frozenset[int]) -> Option:
    """The best option if `nbytes` of memory are worth `nanoseconds`, with all of `least` and nothing beyond `most`.

    On the sink's side of a cut lie the computations that backward runs, and the activations that it needs. So an edge
    from the source pays for a computation, and an edge into an activation pays for keeping it.
    """
    import networkx  # it takes a while to import, and small models do not need it

    network, first, undecided = networkx.DiGraph(), len(problem.computations), most - least
    network.add_nodes_from(("source", "sink"))
    for position in undecided:
        computation = problem.computations[position]
        price = computation.nanoseconds * nbytes + computation.copies * nanoseconds
        network.add_edge("source", position, capacity=price)
        network.add_edges_from((first + read, position) for read in computation.reads)
    needed = {first + read for position in least for read in problem.computations[position].reads}
    for position, (maker, size, wanted) in enumerate(problem.activations, first):
        if maker in undecided or (position in network and maker not in least):
            network.add_edge(maker if maker in undecided else "source", position, capacity=size * nanoseconds)
            network.add_edges_from([(position, "sink")] * (wanted or position in needed))
    _, (_, in_backward) = networkx.minimum_cut(network, "source", "sink")
    return _option(problem, least | (undecided & in_backward))


def _option(problem: Problem, chosen: frozenset[int]) -> Option:
    computations = [problem.computations[position] for position in chosen]
    read = {position for computation in computations for position in computation.reads}
    spared = -sum(computation.copies for computation in computations)
    for position, (maker, size, wanted) in enumerate(problem.activations):
        spared += size * (wanted - (maker not in chosen and (wanted or position in read)))
    return Option(chosen, sum(computation.nanoseconds for computation in computations), spared)


def cheapest(layers: Sequence[Sequence[Option]], needed: int) -> list[Option]:
    """One of each layer's `options`, which together spare `needed` bytes in little time; or else the leanest.

    Layers move on to their next option where a byte costs least, the earliest first: its memory is held for longest.
    The last move is the quickest of those that suffice.
    """
    moves = sorted(
        ((after.nanoseconds - before.nanoseconds) / (after.nbytes - before.nbytes), layer, position)
        for layer, found in enumerate(layers)
        for position, (before, after) in enumerate(itertools.pairwise(found), 1)
    )
    chosen = [found[0] for found in layers]
    for _, layer, position in moves:
        if needed <= 0:
            break
        option = layers[layer][position]
        if option.nbytes - chosen[layer].nbytes >= needed:
            enough = [
                (other.nanoseconds - chosen[index].nanoseconds, index, place)
                for index, found in enumerate(layers)
                for place, other in enumerate(found)
                if other.nbytes - chosen[index].nbytes >= needed
            ]
            _, layer, position = min(enough)
            option = layers[layer][position]
        needed -= option.nbytes - chosen[layer].nbytes
        chosen[layer] = option
    return chosen
