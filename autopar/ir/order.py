"""The order in which all ranks gather weights and reduce gradients, whatever graph each of them runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from . import ops
from .values import Role

Names = tuple[str, ...]


class RegionAccess(NamedTuple):
    """One region of backward: the weights that it is first to read, and the gradients that it completes."""

    reads: Names
    completes: Names


@dataclass(frozen=True)
class Order:
    """The agreed order in which ranks gather weights and reduce gradients.

    The sequence of collectives is a function of this and of the strategy, never of a rank's own graph.
    """

    forward: tuple[Names, ...] = ()  # weights by first use, grouped by region
    backward: tuple[RegionAccess, ...] = ()
    #: Under a memory limit, the bytes of gathered weights that may be kept for backward, beyond its first region's.
    spare: int | None = None

    @staticmethod
    def of(forward: fx.Graph, backward: fx.Graph | None) -> Order:
        """The order that suits these graphs best."""
        accesses = _accesses(backward) if backward else []
        return Order(tuple(access.reads for access in _accesses(forward)), tuple(accesses))

    def merged(self, other: Order) -> Order:
        """The nearest order to this one that a graph with the `other` order can follow too.

        A rank can always gather early and reduce late. So only gathers move: each to before every reduction whose
        gradient the other graph cannot complete without that weight.
        """
        seen = {name for group in self.forward for name in group}
        forward = self.forward + _unseen(other.forward, seen)
        spare = min((size for size in (self.spare, other.spare) if size is not None), default=None)
        if not self.backward:
            return Order(forward, other.backward, spare)

        seen = {name for access in self.backward for name in access.completes}
        completes = [access.completes for access in self.backward]
        completes += _unseen([access.completes for access in other.backward], seen)
        done_at = {name: index for index, names in enumerate(completes) for name in names}
        read_at = {name: index for index, access in enumerate(self.backward) for name in access.reads}
        latest = len(completes) - 1
        for access in reversed(other.backward):
            latest = min([latest, *(done_at[name] for name in access.completes)])
            for name in access.reads:
                read_at[name] = min(read_at.get(name, latest), latest)
        reads: list[list[str]] = [[] for _ in completes]
        for name, index in read_at.items():
            reads[index].append(name)
        return Order(forward, tuple(RegionAccess(tuple(names), done) for names, done in zip(reads, completes)), spare)

    def to_json(self) -> Any:
        return [self.forward, self.backward, self.spare]

    @staticmethod
    def from_json(data: Any) -> Order:
        forward, backward, spare = data
        accesses = tuple(RegionAccess(tuple(reads), tuple(done)) for reads, done in backward)
        return Order(tuple(map(tuple, forward)), accesses, spare)


def _unseen(groups: Iterable[Sequence[str]], seen: set[str]) -> tuple[Names, ...]:
    return tuple(filter(None, (tuple(name for name in group if name not in seen) for group in groups)))


def _accesses(graph: fx.Graph) -> list[RegionAccess]:
    accesses, seen = [], set[str]()
    for node in graph.find_nodes(op="call_function", target=ops.run):
        region = node.args[0]
        reads = tuple(v.name for v in region.operands if v.role is Role.WEIGHT and v.name not in seen)
        completes = tuple(v.name for v in region.results if v.role is Role.GRADIENT)
        seen.update(reads)
        if reads or completes:
            accesses.append(RegionAccess(reads, completes))
    return accesses
