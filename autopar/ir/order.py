"""The order in which all ranks gather weights and reduce gradients, whatever graph each of them runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import fx

from . import ops
from .redistribution import Delivery
from .values import Role

Names = tuple[str, ...]
#: Stands among the names of graphs for the gradients that backward completes.
COMPLETED = "completed"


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
    #: Under a memory limit, the bytes of gathered weights that may be kept: for backward, beyond its first region's;
    #: or between the calls of a pipeline rank's bodies.
    spare: int | None = None
    bodies: Mapping[str, tuple[Names, ...]] = field(default_factory=dict)  # each body's weights, as in `forward`
    #: By graph and weight, how many deliveries start before it is read; and under `COMPLETED`, before its gradient is.
    due: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    @staticmethod
    def of(forward: fx.Graph, backward: fx.Graph | None) -> Order:
        """The order that suits these graphs best."""
        accesses = _accesses(backward) if backward else []
        return Order(reads_of(forward), tuple(accesses), due=_due_in({"forward": forward, "backward": backward}))

    def with_bodies(self, bodies: Mapping[str, fx.Graph]) -> Order:
        """This order, with the one that suits a pipeline's bodies best."""
        return replace(self, bodies={name: reads_of(graph) for name, graph in bodies.items()}, due=_due_in(bodies))

    def accesses(self, graph: str) -> tuple[RegionAccess, ...]:
        """The weights and gradients of the graph with this name, region by region."""
        if graph == "backward":
            return self.backward
        groups = self.forward if graph in ("forward", "refresh") else self.bodies.get(graph, ())
        return tuple(RegionAccess(group, ()) for group in groups)

    def merged(self, other: Order) -> Order:
        """The nearest order to this one that a graph with the `other` order can follow too.

        A rank can always gather early and reduce late. So only gathers move: each to before every reduction whose
        gradient the other graph cannot complete without that weight.
        """
        forward = _extended(self.forward, other.forward)
        bodies = {**self.bodies, **{k: _extended(self.bodies.get(k, ()), groups) for k, groups in other.bodies.items()}}
        spare = min((size for size in (self.spare, other.spare) if size is not None), default=None)
        due = {
            key: _merged_due(key, self.due.get(key, {}), other.due.get(key, {})) for key in {**self.due, **other.due}
        }
        if not self.backward:
            return Order(forward, other.backward, spare, bodies, due)

        completes = _extended(*([access.completes for access in order.backward] for order in (self, other)))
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
        backward = tuple(RegionAccess(tuple(names), done) for names, done in zip(reads, completes))
        return Order(forward, backward, spare, bodies, due)

    def to_json(self) -> Any:
        return [self.forward, self.backward, self.spare, self.bodies, self.due]

    @staticmethod
    def from_json(data: Any) -> Order:
        forward, backward, spare, bodies, due = data
        accesses = tuple(RegionAccess(tuple(reads), tuple(done)) for reads, done in backward)
        bodies = {name: tuple(map(tuple, groups)) for name, groups in bodies.items()}
        return Order(tuple(map(tuple, forward)), accesses, spare, bodies, due)


def reads_of(graph: fx.Graph) -> tuple[Names, ...]:
    """A graph's weights by first use, grouped by region."""
    return tuple(access.reads for access in _accesses(graph) if access.reads)


def _due_in(graphs: Mapping[str, fx.Graph | None]) -> dict[str, dict[str, int]]:
    found: dict[str, dict[str, int]] = {}
    for name, graph in graphs.items():
        count, reads, completed = 0, dict[str, int](), dict[str, int]()
        for node in graph.nodes if graph else ():
            step: Any = node.args[0] if node.args else None
            if node.target is ops.start:
                count += isinstance(step.redistribution, Delivery)
            elif node.target is ops.run:
                reads |= {v.name: count for v in step.operands if v.role is Role.WEIGHT and v.name not in reads}
                completed |= {v.name: count for v in step.results if v.role is Role.GRADIENT}
        if count:
            found |= {name: reads} | ({COMPLETED: completed} if name == "backward" else {})
    return found


def _merged_due(key: str, first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    choose = max if key == COMPLETED else min
    return {**first, **{name: choose(due, first.get(name, due)) for name, due in second.items()}}


def _extended(groups: Sequence[Names], others: Iterable[Names]) -> tuple[Names, ...]:
    """`groups`, followed by the names that only `others` have."""
    seen = {name for group in groups for name in group}
    return *groups, *filter(None, (tuple(name for name in group if name not in seen) for group in others))


def _accesses(graph: fx.Graph) -> list[RegionAccess]:
    regions = [node.args[0] for node in graph.find_nodes(op="call_function", target=ops.run)]
    last = {v.name: region for region in regions for v in region.results if v.role is Role.GRADIENT}
    accesses, seen = [], set[str]()
    for region in regions:
        reads = tuple(v.name for v in region.operands if v.role is Role.WEIGHT and v.name not in seen)
        completes = tuple(v.name for v in region.results if v.role is Role.GRADIENT and last[v.name] is region)
        seen.update(reads)
        if reads or completes:
            accesses.append(RegionAccess(reads, completes))
    return accesses
