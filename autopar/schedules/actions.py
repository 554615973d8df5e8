"""What a schedule is made of: actions, cells, and one row of cells for each rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from statistics import multimode
from typing import NamedTuple

from ..errors import ScheduleError

MAX_FORWARDS = 2**18  # stages x microbatches; 64 ranks of 4 stages with 1,024 microbatches just fit


class ActionKind(StrEnum):
    """What an action does. The values are spelled as in torch's CSV files."""

    FORWARD = "F"
    BACKWARD = "B"
    INPUT_GRAD = "I"
    WEIGHT_GRAD = "W"
    SEND_F = "SEND_F"
    RECV_F = "RECV_F"
    SEND_B = "SEND_B"
    RECV_B = "RECV_B"
    UNSHARD = "UNSHARD"
    RESHARD = "RESHARD"
    REDUCE_GRAD = "REDUCE_GRAD"


COMPUTE = frozenset({ActionKind.FORWARD, ActionKind.BACKWARD, ActionKind.INPUT_GRAD, ActionKind.WEIGHT_GRAD})
SENDS = frozenset({ActionKind.SEND_F, ActionKind.SEND_B})
RECEIVES = frozenset({ActionKind.RECV_F, ActionKind.RECV_B})
TRANSFERS = SENDS | RECEIVES
_OTHER_END = {
    ActionKind.SEND_F: (1, ActionKind.RECV_F),
    ActionKind.RECV_F: (-1, ActionKind.SEND_F),
    ActionKind.SEND_B: (-1, ActionKind.RECV_B),
    ActionKind.RECV_B: (1, ActionKind.SEND_B),
}


class Action(NamedTuple):  # a tuple, since large schedules hash millions of these
    """One thing that a stage does. UNSHARD, RESHARD and REDUCE_GRAD have no microbatch."""

    stage: int
    kind: ActionKind
    microbatch: int | None = None

    @property
    def actions(self) -> tuple[Action, ...]:
        return (self,)

    @property
    def computes(self) -> bool:
        return self.kind in COMPUTE

    @property
    def other_end(self) -> Action:
        """The receive that matches this send, or the send that matches this receive."""
        offset, kind = _OTHER_END[self.kind]
        return Action(self.stage + offset, kind, self.microbatch)

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{'' if self.microbatch is None else self.microbatch}"


@dataclass(frozen=True, slots=True)
class Overlap:
    """A forward and a backward in one cell. They run in the order written."""

    first: Action
    second: Action

    @property
    def actions(self) -> tuple[Action, ...]:
        return (self.first, self.second)

    @property
    def computes(self) -> bool:
        return True

    def __str__(self) -> str:
        return f"({self.first};{self.second})OVERLAP_F_B"


Cell = Action | Overlap


@dataclass(frozen=True)
class Schedule:
    """A pipeline schedule.

    `rows[rank]` is what that rank does, in order; `placement[stage]` is the rank that holds the stage.
    """

    rows: tuple[tuple[Cell, ...], ...] = field(repr=False)
    placement: tuple[int, ...]
    microbatches: int
    name: str = field(default="custom", compare=False)

    @classmethod
    def from_rows(cls, rows: Iterable[Iterable[Cell]], name: str = "custom") -> Schedule:
        """Make a schedule from its rows.

        The placement and the microbatch count are inferred by majority, so that `validate` blames the stray cell.
        """
        grid = tuple(tuple(row) for row in rows)
        mentions = Counter((a.stage, rank) for rank, row in enumerate(grid) for cell in row for a in cell.actions)
        home = {stage: rank for (stage, rank), _ in reversed(mentions.most_common())}
        forwards = {a for row in grid for cell in row for a in cell.actions if a.kind is ActionKind.FORWARD}
        if not forwards:
            raise ScheduleError("the schedule has no forward cell. Every stage needs one, such as 0F0.")
        if gap := [stage for stage in range(len(home)) if stage not in home]:
            rank = home[max(home)]
            cell = next(cell for cell in grid[rank] if any(a.stage == max(home) for a in cell.actions))
            raise ScheduleError(
                f"rank {rank}, cell {cell}: stages are numbered from 0 without gaps, but no rank has stage {gap[0]}."
            )
        microbatches = max(multimode(Counter(a.stage for a in forwards).values()))
        return cls(grid, tuple(home[stage] for stage in range(len(home))), microbatches, name)

    @property
    def ranks(self) -> int:
        return len(self.rows)

    @property
    def stages(self) -> int:
        return len(self.placement)

    @cached_property
    def lowered(self) -> bool:
        """Whether communication is written out."""
        return not all(cell.computes for row in self.rows for cell in row)

    @cached_property
    def trains(self) -> bool:
        """Whether the schedule has backward work, which a forward-only one lacks."""
        return any(
            a.computes and a.kind is not ActionKind.FORWARD for rank in range(self.ranks) for a in self.actions(rank)
        )

    def stages_of(self, rank: int) -> tuple[int, ...]:
        return tuple(stage for stage, home in enumerate(self.placement) if home == rank)

    def actions(self, rank: int) -> Iterator[Action]:
        """A rank's actions in order, with overlapped cells taken apart."""
        return (action for cell in self.rows[rank] for action in cell.actions)

    def peer(self, transfer: Action) -> int:
        """The rank at the other end of a send or a receive."""
        return self.placement[transfer.stage + _OTHER_END[transfer.kind][0]]

    def compute_only(self) -> Schedule:
        return replace(self, rows=tuple(tuple(cell for cell in row if cell.computes) for row in self.rows))

    def unpaired(self) -> Schedule:
        """The same order, with each overlapped cell as two cells."""
        return replace(self, rows=tuple(tuple(self.actions(rank)) for rank in range(self.ranks)))


def loop_placement(ranks: int, stages_per_rank: int) -> tuple[int, ...]:
    """The rank of each stage when stages go round the ranks: 0 1 2 0 1 2."""
    return tuple(range(ranks)) * stages_per_rank


def v_placement(ranks: int) -> tuple[int, ...]:
    """The rank of each stage when stages go down and back: 0 1 2 2 1 0. Rank 0 holds both the input and the loss."""
    return (*range(ranks), *reversed(range(ranks)))


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int):
            raise ScheduleError(f"{name} must be a whole number, got {count!r}.")
        if count < 1:
            raise ScheduleError(f"{name} must be at least 1, got {count}.\nRaise {name} to 1 or more.")


def check_size(stages: int, microbatches: int) -> None:
    if stages * microbatches > MAX_FORWARDS:
        raise ScheduleError(
            f"{stages:,} stages x {microbatches:,} microbatches is past the limit of {MAX_FORWARDS:,} forwards a step."
            "\nUse fewer stages or microbatches, and accumulate gradients over several steps."
        )
