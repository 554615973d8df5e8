"""What a plan knows about a pipeline: its stages, and the bundles that pass between their bodies.

A stage's bodies are graphs of regions, and exist once. A pipeline rank's forward graph calls those bodies by stage and
microbatch, and passes bundles of tensors between them. It is therefore the same for every trace.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .bundles import Bundle, BundleKind, Phase
from .order import Names
from .values import Key, Value


class Block(NamedTuple):
    """One call of a layer, named so that another trace can find it."""

    label: str
    occurrence: int


@dataclass(frozen=True)
class Staging:
    """A model's stages and schedule, which are fixed once.

    Until its first trace is cut, it holds only what the strategy asks for.
    """

    microbatches: int | None = None
    schedule: Any = None  # a `schedules.Schedule`; written out with its communication once it is `settled`
    settled: bool = False
    placement: tuple[int, ...] = ()  # each stage's pipeline rank
    blocks: Mapping[Block, int] = field(default_factory=dict)  # each block's stage
    weights: tuple[tuple[Names, ...], ...] = ()  # what each stage may read, grouped by block
    #: The peak bytes that the schedule was chosen by, and those that this estimate is known to leave out.
    estimate: int = 0
    reserve: int = 0
    by_layer: bool = False  # the schedule fits `memory_limit` only if weights are gathered layer by layer
    forgone: tuple[tuple[Any, float], ...] = ()  # faster schedules for which the limit had no room, and their seconds

    def stages_at(self, pp_rank: int) -> list[int]:
        return [stage for stage, home in enumerate(self.placement) if home == pp_rank]

    def weights_of(self, stage: int) -> Names:
        return tuple(name for group in self.weights[stage] for name in group)

    def links(self) -> dict[tuple[int, int], str]:
        """A stream for each pair of pipeline ranks that exchange messages. No rank has two peers on one stream."""
        streams: dict[tuple[int, int], int] = {}
        for ends in zip(self.placement, self.placement[1:]):
            pair = min(ends), max(ends)
            if pair[0] != pair[1] and pair not in streams:
                taken = {stream for other, stream in streams.items() if set(other) & set(pair)}
                streams[pair] = min(set(range(len(taken) + 1)) - taken)
        return {pair: f"link{stream}" for pair, stream in streams.items()}


@dataclass(frozen=True)
class Stage:
    """The values that a stage reads, writes, saves and sends to its neighbours, in one trace."""

    forward_sends: tuple[Value, ...]
    backward_sends: tuple[Value, ...]
    saved: tuple[Value, ...]  # from forward, for backward
    deferred: tuple[Value, ...]  # from the input gradient, for the weight gradient
    inputs: frozenset[int]  # the call's tensors that it reads
    outputs: tuple[Value, ...]
    writes: tuple[Value, ...]  # the buffers that it changes
    gradients: Names
    state: Names = ()  # the buffers and other tensors of the model that it reads
    #: For what it sends that is not contiguous: the dimensions as they lie in memory, outermost first.
    orders: Mapping[Key, tuple[int, ...]] = field(default_factory=dict)

    def values_in(self, bundle: Bundle) -> tuple[Value, ...]:
        """The values in a bundle that one of this stage's bodies returns. Their sizes may be symbolic."""
        return {
            BundleKind.ACTIVATIONS: self.forward_sends,
            BundleKind.GRADIENTS: self.backward_sends,
            BundleKind.SAVED: self.saved,
            BundleKind.DEFERRED: self.deferred,
            BundleKind.OUTPUTS: self.outputs + self.writes,
        }[bundle.kind]


def body_name(stage: int, phase: Phase) -> str:
    return f"stage{stage}.{phase}"
