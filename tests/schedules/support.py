"""Strategies and oracles for schedule tests."""

from collections import defaultdict, deque
from unittest.mock import MagicMock

from hypothesis import strategies as st

from autopar.schedules import NAMES, Action, ActionKind, Schedule, generate

LOOPED = ("Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "forward-only")
TORCH_MULTI = ("Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV")


@st.composite
def named(draw, names=NAMES, ranks=(1, 6), microbatches=15):
    name, p = draw(st.sampled_from(names)), draw(st.integers(*ranks))
    m = draw(st.integers(1, microbatches)) + (2 * p - 1 if name == "DualPipeV" else 0)
    return generate(name, p, m, draw(st.integers(1, 3)) if name in LOOPED else None)


@st.composite
def arbitrary(draw):
    """Any placement and any order that can run: a random serial execution, dealt out to the ranks."""
    random, ranks, m = draw(st.randoms(use_true_random=True)), draw(st.integers(1, 4)), draw(st.integers(1, 4))
    placement = [*range(ranks), *draw(st.lists(st.integers(0, ranks - 1), max_size=4))]
    random.shuffle(placement)
    stages = range(len(placement))
    chains = [
        [Action(s, ActionKind.FORWARD, k) for s in stages]
        + [Action(s, random.choice([ActionKind.BACKWARD, ActionKind.INPUT_GRAD]), k) for s in reversed(stages)]
        for k in range(m)
    ]
    rows = [[] for _ in range(ranks)]
    while chains := [chain for chain in chains if chain]:
        action = random.choice(chains).pop(0)
        rows[placement[action.stage]].append(action)
        if action.kind is ActionKind.INPUT_GRAD:
            chains.append([action._replace(kind=ActionKind.WEIGHT_GRAD)])
    return Schedule.from_rows(rows)


def torch_schedule(name, ranks, microbatches, stages_per_rank=2):
    from torch.distributed.pipelining import schedules

    def stage():
        return MagicMock(num_stages=ranks * stages_per_rank, group_size=ranks, group_rank=0, submod=None)

    return schedules.get_schedule_class(name)([stage() for _ in range(stages_per_rank)], microbatches)


def texts(rows):
    rows = rows.values() if isinstance(rows, dict) else rows
    return [[str(cell) for cell in row if cell is not None] for row in rows]


def runs_under_nccl(schedule):
    """Move values through untagged queues, in which a send completes only with the receive at the other head."""
    rows = [deque(schedule.actions(rank)) for rank in range(schedule.ranks)]
    held, queues = [set() for _ in rows], defaultdict(deque)

    def value(stage, kind, k):
        way, step = ("F", 1) if kind.endswith("F") else ("B", -1)
        return (way, stage - step if kind.startswith("RECV") else stage, k), step

    def advance(rank):
        stage, kind, k = rows[rank][0]
        if kind[:4] in ("SEND", "RECV"):
            carried, step = value(stage, kind, k)
            if kind[:4] == "SEND" and carried not in held[rank]:
                return False
            peer = schedule.placement[stage + step if kind[:4] == "SEND" else stage - step]
            queues[rank, peer].append((kind[:4], carried))
            ours, theirs = queues[rank, peer], queues[peer, rank]
            if theirs and ours[0][0] != theirs[0][0] and ours[0][1] == theirs[0][1]:
                held[rank].add(ours.popleft()[1])
                held[peer].add(theirs.popleft()[1])
        elif kind in ("F", "B", "I", "W"):
            needs = {"F": [("F", stage - 1, k)], "W": [("B", stage, k)]}.get(
                kind, [("F", stage, k), ("B", stage + 1, k)]
            )
            if any(need not in held[rank] for need in needs if 0 <= need[1] < schedule.stages):
                return False
            held[rank].add(("F" if kind == "F" else "B", stage, k))
        rows[rank].popleft()
        return True

    while any(row and advance(rank) for rank, row in enumerate(rows)):
        pass
    return not any(rows) and not any(queues.values())
