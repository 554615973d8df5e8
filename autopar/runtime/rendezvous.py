"""Lets eager code on one rank have a weight out of turn, which under ZeRO-3 takes all ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntFlag, auto
from typing import Any

from torch import Tensor

from ..distributed.control.plane import ControlPlane
from ..ir import Plan, collective_of, gathers
from .collectives import Bucket, only
from .comm_context import CommContext
from .weights import Weights

#: A collective that returns weights by name, whole.
Gather = Callable[[Sequence[str]], dict[str, Tensor]]


class _AnyRank(IntFlag):
    """What at least one rank says in a round. Above these, a header has a bit for each weight that is wanted."""

    BUSY = auto()
    PAUSED = auto()  # it is about to make one of the model's own collectives
    MUST_GO_ON = auto()


class Rendezvous:
    """The rounds of headers in a call in which some rank runs a module layer by layer.

    Nobody knows beforehand which weights eager code reads, or when. So the ranks meet before each collective of the
    plan, and at its end. A rank that lacks a weight asks for it in the next round, and all gather it at once.
    """

    def __init__(self, names: Sequence[str], control: ControlPlane, gather: Gather) -> None:
        """`names` are those of all weights."""
        self._names, self._control, self._gather = names, control, gather
        self.members = control.members
        self._bits = {name: index for index, name in enumerate(names)}

    def go_on(self, must: bool) -> bool:
        """Serve the others until all are ready for the plan's next collective.

        Returns False if a rank has paused, and so cannot take part, unless this one `must` go on.
        """
        while True:
            said, gathered = self._round(_AnyRank.BUSY | _AnyRank.MUST_GO_ON * must)
            if not gathered and not (must and _AnyRank.PAUSED in said):
                return _AnyRank.PAUSED not in said
            del gathered

    def pause(self) -> None:
        """Serve the others until all have paused. Inside a collective of the model's, this rank could not."""
        while True:
            said, gathered = self._round(_AnyRank.PAUSED)
            if not gathered and (_AnyRank.BUSY not in said or _AnyRank.MUST_GO_ON in said):
                return
            del gathered

    def fetch(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Return these weights, whole."""
        wanted = sum(1 << self._bits[name] for name in set(names))
        _, gathered = self._round(_AnyRank.BUSY, wanted)
        return {name: gathered[name] for name in names}

    def _round(self, flags: int, wanted: int = 0) -> tuple[_AnyRank, dict[str, Tensor]]:
        """Collective: return what the ranks say, and the weights that any of them wants."""
        header = self._control.check_equal("an eager module", flags=wanted << len(_AnyRank) | int(flags))
        wanted, flags = divmod(header.result(), 1 << len(_AnyRank))
        names = []
        while wanted:
            lowest = wanted & -wanted
            names.append(self._names[lowest.bit_length() - 1])
            wanted ^= lowest
        return _AnyRank(flags), self._gather(names) if names else {}


def gather_as_planned(
    plan: Plan, weights: Weights, comm_context: CommContext, names: Sequence[str]
) -> dict[str, Tensor]:
    """Collective: gather weights as the plan's forward does."""
    forward: Any = plan.programs[0].forward
    found: dict[str, Tensor] = {}
    for collective in (only(collective_of(node), names) for node in gathers(forward)):
        if collective.operands:
            parts = [weights.tensor(value) for value in collective.operands]
            found |= zip(collective.names, Bucket(collective, comm_context).gather(parts, None).wait())
    others = [name for name in names if name not in found]
    return found | {name: weights.whole(name).to(plan.parameters[name].compute_dtype) for name in others}
