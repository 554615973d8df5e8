from collections import Counter
from dataclasses import replace
from graphlib import TopologicalSorter
from itertools import accumulate, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autopar import ScheduleError
from autopar.cost.schedule import StageCost, time_schedule
from autopar.schedules import NAMES, Action, ActionKind, generate, lower, validate
from autopar.schedules.actions import RECEIVES, SENDS

from .support import arbitrary, named, runs_under_nccl, texts

schedules = st.one_of(named(microbatches=8), arbitrary())


@settings(max_examples=80)
@given(schedules, st.none() | st.integers(1, 3), st.lists(st.sampled_from([0, 1, 1, 2.5]), min_size=5, max_size=5))
def test_lowering_keeps_the_order_and_cannot_deadlock_whatever_the_estimates(schedule, resident, estimates):
    lowered = lower(schedule, resident, seconds=lambda a: estimates[(a.stage + a.microbatch) % 5])
    assert lowered.compute_only() == schedule.unpaired()
    assert runs_under_nccl(lowered)
    validate(lowered)
    one_order = TopologicalSorter()  # so it ends even if ranks stop at each transfer until it is done
    for row in lowered.rows:
        for first, second in pairwise(
            a if a.kind in SENDS else a.other_end for a in row if a.kind in {*SENDS, *RECEIVES}
        ):
            one_order.add(second, first)
    one_order.prepare()
    for row in lowered.rows:
        held = accumulate((a.kind is ActionKind.UNSHARD) - (a.kind is ActionKind.RESHARD) for a in row)
        assert max(held) <= (resident or schedule.stages)


@given(schedules)
def test_weights_are_gathered_once_and_one_computation_early(schedule):
    for rank, row in enumerate(lower(schedule).rows):
        counts = Counter(a for a in row if a.microbatch is None)
        kinds = [ActionKind.UNSHARD, ActionKind.RESHARD] + [ActionKind.REDUCE_GRAD] * schedule.trains
        assert counts == {Action(stage, kind): 1 for stage in schedule.stages_of(rank) for kind in kinds}
        for stage in schedule.stages_of(rank):
            first = next(k for k, a in enumerate(row) if a.computes and a.stage == stage)
            between = row[row.index(Action(stage, ActionKind.UNSHARD)) : first]
            assert sum(a.computes for a in between) == any(a.computes for a in row[:first])


@given(schedules)
def test_no_rank_waits_for_a_receive_to_be_posted(schedule):
    assert time_schedule(lower(schedule)).makespan == time_schedule(schedule.unpaired()).makespan


@pytest.mark.parametrize("name", NAMES)
def test_transfers_hide_behind_computation_about_as_well_as_on_ideal_links(name):
    schedule = generate(name, 4, 16)
    costs = [StageCost(link=0.25)] * schedule.stages
    assert time_schedule(lower(schedule), costs).makespan <= 1.02 * time_schedule(schedule.unpaired(), costs).makespan


def test_one_half_of_a_pair_is_sent_before_the_other_computes():
    schedule = generate("DualPipeV", 4, 8)
    assert "(0F7;7B3)OVERLAP_F_B" in texts(schedule.rows)[0]
    row = texts(lower(schedule).rows)[0]
    assert row.index("0F7") < row.index("0SEND_F7") < row.index("7B3")


def test_a_lowered_schedule_runs_as_written():
    lowered = lower(generate("ZBVZeroBubble", 2, 4))
    assert lower(lowered, resident=2) is lowered
    with pytest.raises(ScheduleError, match="holds 2 stages at once"):
        lower(lowered, resident=1)


@settings(max_examples=200)
@given(st.one_of(named(ranks=(2, 3), microbatches=4), arbitrary()), st.randoms(use_true_random=True))
def test_validation_accepts_a_reordering_exactly_when_it_runs(schedule, random):
    lowered = lower(schedule)
    rows = [list(row) for row in lowered.rows]
    for row, stages in zip(rows, map(lowered.stages_of, range(lowered.ranks))):
        # With the weights' actions at the ends, only the order of computations and transfers is at stake.
        last = [a for a in row if a.kind in (ActionKind.REDUCE_GRAD, ActionKind.RESHARD)]
        middle = [a for a in row if a.microbatch is not None]
        if random.random() < 0.6:
            k = random.randrange(len(middle))
            middle.insert(max(0, k + random.randint(-3, 3)), middle.pop(k))
        row[:] = [Action(stage, ActionKind.UNSHARD) for stage in stages] + middle + last
    changed = replace(lowered, rows=tuple(map(tuple, rows)))
    if runs_under_nccl(changed):
        validate(changed)
    else:
        with pytest.raises(ScheduleError, match=r"rank \d, cell"):
            validate(changed)
