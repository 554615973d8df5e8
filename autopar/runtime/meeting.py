"""What the ranks settle before a call of the model runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..capture import Call, Capture
from ..errors import Error
from ..ir.order import Order
from ..ir.redistribution import symbol_of_batch
from ..ir.values import Sizes
from .agreement import Executable


class Batch(NamedTuple):
    """One rank's call, and its capture. Another rank's tensors have the right types, and no values."""

    call: Call
    capture: Capture
    sizes: Sizes


@dataclass(frozen=True)
class Meeting:
    """What a rank knows of a call once it has met the ranks that it needs: the batches that it works on, and how."""

    batches: Sequence[Batch] = ()  # by pipeline rank
    executables: Sequence[Executable] = ()
    order: Order = field(default_factory=Order)
    buffers: int | None = None  # the OR of the ranks' flags for `Buffers`, if they have met
    refusal: Error | None = None  # every rank has one, or none has
    by_layer: bool = False  # some rank gathers for an opaque module layer by layer
    validates: bool = False  # this rank's capture is due for validation, or that of a rank which needs this one
    draws: bool = False  # the graphs of these batches, or of the other members', may draw at random
    # By pipeline rank: what the executables were planned for, and if they differ, the batches of its tensor group.
    planned: Sequence[Capture] = ()
    members: Sequence[Sequence[Batch]] = ()
    # For a schedule, which runs backward inside the call:
    runs_eagerly: bool = False  # some module, on any rank
    linear: bool = True  # if not, backward must be fed the very tangent that DDP would feed it

    def sizes_at(self, pp_rank: int) -> list[Sizes]:
        """The sizes of a pipeline rank's batch, or of each one in its tensor group if those differ."""
        members = self.members[pp_rank] if self.members else ()
        return [batch.sizes for batch in members or [self.batches[pp_rank]]]


def sizes_of_others(sizes: Sequence[Sizes], own: int) -> dict[Any, int]:
    """The sizes of the other members' batches, as the plan of the member `own` names them."""
    others = ((member, each) for member, each in enumerate(sizes) if member != own)
    return {symbol_of_batch(symbol, member): size for member, each in others for symbol, size in each.items()}
