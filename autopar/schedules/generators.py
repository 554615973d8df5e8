"""The named schedules. Each writes one rank's row as counted phases, to be checked against its paper's figure."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from itertools import pairwise

from ..errors import ScheduleError
from .actions import Action, ActionKind, Cell, Overlap, Schedule, check_counts, check_size, loop_placement, v_placement

F, B, I, W = ActionKind.FORWARD, ActionKind.BACKWARD, ActionKind.INPUT_GRAD, ActionKind.WEIGHT_GRAD  # noqa: E741

# Below, p counts ranks, v stages a rank and m microbatches; r is the rank whose row is written.


class _Next:
    """Hands out each stage's next forward or backward, and the weight gradients still owed."""

    def __init__(self) -> None:
        self.forwards: Counter[int] = Counter()
        self.backwards: Counter[int] = Counter()
        self.owed: deque[Action] = deque()

    def f(self, stage: int) -> Action:
        self.forwards[stage] += 1
        return Action(stage, F, self.forwards[stage] - 1)

    def b(self, stage: int) -> Action:
        self.backwards[stage] += 1
        return Action(stage, B, self.backwards[stage] - 1)

    def i(self, stage: int) -> Action:
        microbatch = self.b(stage).microbatch
        self.owed.append(Action(stage, W, microbatch))
        return Action(stage, I, microbatch)

    def w(self, stage: int | None = None) -> Action:
        """The oldest weight gradient owed, by this stage or by any."""
        action = next(action for action in self.owed if stage in (None, action.stage))
        self.owed.remove(action)
        return action


def _forwards(p: int, v: int, m: int, r: int) -> Sequence[Cell]:
    return [Action(stage, F, k) for stage in range(r, p * v, p) for k in range(m)]


def _gpipe(p: int, v: int, m: int, r: int) -> Sequence[Cell]:
    return [Action(r, kind, k) for kind in (F, B) for k in range(m)]


def _1f1b(p: int, v: int, m: int, r: int) -> Sequence[Cell]:
    do, warmup = _Next(), min(m, p - r)
    row = [do.f(r) for _ in range(warmup)]
    for _ in range(m - warmup):
        row += do.b(r), do.f(r)
    return row + [do.b(r) for _ in range(warmup)]


def _looped_bfs(p: int, v: int, m: int, r: int) -> Sequence[Cell]:
    backwards = [Action(stage, B, k) for stage in range(r, p * v, p) for k in range(m)]
    return [*_forwards(p, v, m, r), *reversed(backwards)]


def _rounds(p: int, m: int) -> list[range]:
    """Microbatches in rounds of at least p, which keep the ring full. Sizes differ by at most one, largest first."""
    count = max(1, m // p)
    size, larger = divmod(m, count)
    return [range(*ends) for ends in pairwise(k * size + min(k, larger) for k in range(count + 1))]


def _interleaved(p: int, v: int, m: int, r: int, *, split: bool) -> Sequence[Cell]:
    do, rounds, stages = _Next(), _rounds(p, m), range(r, p * v, p)
    forwards = [do.f(stage) for group in rounds for stage in stages for _ in group]
    backwards = [stage for group in rounds for stage in reversed(stages) for _ in group]
    warmup = (v - 1) * len(rounds[0]) + (1 if split else 2) * (p - 1 - r)
    row = forwards[:warmup]
    for k, stage in enumerate(backwards):
        row += forwards[warmup + k : warmup + k + 1]
        row.append(do.i(stage) if split else do.b(stage))
        if split and k >= r:
            row.append(do.w())
    return [*row, *do.owed]


def _zbv(p: int, v: int, m: int, r: int) -> Sequence[Cell]:
    do, a, b = _Next(), r, 2 * p - 1 - r
    n = max(m, 2 * p - 1)  # the phases need this many; the surplus is dropped at the end
    row = [do.f(a) for _ in range(2 * (p - r) - 1)]
    for _ in range(r):
        row += do.f(b), do.f(a)
    for _ in range(p - r):
        row += do.f(b), do.i(b), do.w(b)
    for _ in range(n - p):
        row += do.f(a), do.i(a), do.w(a), do.f(b), do.i(b), do.w(b)
    for _ in range(r):
        row += do.i(a), do.i(b)
    for _ in range(p - r):
        row += do.i(a), do.w(a)
    row += sorted(do.owed, key=lambda action: action.stage == a)
    return [action for action in row if action.microbatch in range(m)]


def _dualpipev(p: int, v: int, m: int, r: int) -> Sequence[Cell]:
    do, a, b = _Next(), r, 2 * p - 1 - r
    row: list[Cell] = [do.f(a) for _ in range(2 * (p - r - 1))]
    for _ in range(r + 1):
        row += do.f(a), do.f(b)
    for _ in range(p - r - 1):
        row += do.i(b), do.w(), do.f(b)
    for k in range(m - 2 * p + r + 1):
        pair = Overlap(do.f(a), do.b(b))
        # At the turn of the V the first gradient is still on its way, and the forward need not wait for it.
        row += pair.actions if k == 0 and r == p - 1 else [pair]
        row.append(Overlap(do.f(b), do.b(a)))
    for _ in range(p - r - 1):
        row += do.b(b), Overlap(do.f(b), do.b(a))
    for k, stage in enumerate([b, a] * (r + 1)):
        row.append(do.b(stage) if k <= r else do.i(stage))
    for _ in range(p - r - 1):
        row += do.w(), do.i(a)
    return [*row, *do.owed]


@dataclass(frozen=True)
class _Family:
    row: Callable[[int, int, int, int], Sequence[Cell]]
    stages_per_rank: int  # the default, and the only choice unless `loops`
    loops: bool = False


_FAMILIES = {
    "GPipe": _Family(_gpipe, 1),
    "1F1B": _Family(_1f1b, 1),
    "Interleaved1F1B": _Family(partial(_interleaved, split=False), 2, loops=True),
    "LoopedBFS": _Family(_looped_bfs, 2, loops=True),
    "InterleavedZeroBubble": _Family(partial(_interleaved, split=True), 2, loops=True),
    "ZBVZeroBubble": _Family(_zbv, 2),
    "DualPipeV": _Family(_dualpipev, 2),
    "forward-only": _Family(_forwards, 1, loops=True),
}
NAMES = tuple(_FAMILIES)


def _fold(name: object) -> str:
    return "".join(filter(str.isalnum, str(name).lower())).removeprefix("schedule")  # torch's classes start so


def canonical_name(name: str) -> str:
    """The entry of `NAMES` that `name` means, whatever its letter case and punctuation."""
    known, key = {_fold(entry): entry for entry in NAMES}, _fold(name)
    if key in known:
        return known[key]
    close = [entry for entry in known if key and entry.startswith(key)] or get_close_matches(key, known, n=1)
    hint = f' Did you mean "{known[close[0]]}"?' if close else ""
    raise ScheduleError(f"there is no schedule named {name!r}.{hint}\nUse one of {', '.join(NAMES)}, or a .csv file.")


def placement_of(name: str, ranks: int, stages_per_rank: int | None = None) -> tuple[int, ...]:
    """The rank of each stage under a named schedule."""
    name = canonical_name(name)
    family = _FAMILIES[name]
    v = family.stages_per_rank if stages_per_rank is None else stages_per_rank
    check_counts(ranks=ranks, stages_per_rank=v)
    check_size(ranks * v, 1)
    if family.loops:
        return loop_placement(ranks, v)
    if v != family.stages_per_rank:
        raise ScheduleError(
            f'schedule="{name}" needs stages_per_rank={family.stages_per_rank}, got {v}.\n'
            f'Set stages_per_rank to {family.stages_per_rank}, or use schedule="InterleavedZeroBubble".'
        )
    return v_placement(ranks) if v == 2 else loop_placement(ranks, 1)


def generate(name: str, ranks: int, microbatches: int, stages_per_rank: int | None = None) -> Schedule:
    """Generate a named schedule, without its communication."""
    name = canonical_name(name)
    placement = placement_of(name, ranks, stages_per_rank)
    check_counts(microbatches=microbatches)
    check_size(len(placement), microbatches)
    if name == "DualPipeV" and microbatches < 2 * ranks:
        raise ScheduleError(
            f'schedule="DualPipeV" on {ranks} ranks needs at least {2 * ranks} microbatches, got {microbatches}.\n'
            f'Raise microbatches to {2 * ranks}, or use schedule="ZBVZeroBubble".'
        )
    row = partial(_FAMILIES[name].row, ranks, len(placement) // ranks, microbatches)
    return Schedule(tuple(tuple(row(rank)) for rank in range(ranks)), placement, microbatches, name)


def forward_only(like: Schedule | Sequence[int], microbatches: int) -> Schedule:
    """A forward-only schedule, for evaluation, on a schedule's placement or on the given rank of each stage."""
    placement = like.placement if isinstance(like, Schedule) else tuple(like)
    ranks = len(set(placement))
    check_counts(stages=len(placement), microbatches=microbatches)
    check_size(len(placement), microbatches)
    if set(placement) != set(range(ranks)):
        raise ScheduleError(f"the placement {placement} must give a stage to every rank from 0 to {max(placement)}.")
    # Every rank follows one global order in which a stage comes after the one before it, so none can deadlock.
    # Round a ring, whole rounds keep the ranks busy; elsewhere a diagonal wavefront does.
    ring = placement == loop_placement(ranks, len(placement) // ranks)
    order = [(stage, k) for group in _rounds(ranks, microbatches) for stage in range(len(placement)) for k in group]
    if not ring:
        order.sort(key=lambda at: (at[0] + at[1] * (len(placement) // ranks), at[1]))
    rows: list[list[Cell]] = [[] for _ in range(ranks)]
    for stage, k in order:
        rows[placement[stage]].append(Action(stage, F, k))
    return Schedule(tuple(map(tuple, rows)), placement, microbatches, "forward-only")
