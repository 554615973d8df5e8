from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autopar import ScheduleError
from autopar.cost.schedule import StageCost, peak_activations, time_schedule
from autopar.cost.schedule_search import search, steady_schedules
from autopar.schedules import NAMES, generate, lower, v_placement, validate


def test_the_bubble_of_1f1b_is_the_textbooks():
    assert time_schedule(generate("1F1B", 4, 8)).bubble == pytest.approx(3 / 11)


def test_the_slowest_stage_sets_the_pace_and_links_delay():
    costs = [StageCost(1, backward=3, link=0.5), StageCost(4, backward=5, link=100)]
    assert time_schedule(generate("GPipe", 2, 6), costs).makespan == 1 + 0.5 + 6 * 9 + 0.5 + 3


def test_lowered_transfers_between_two_ranks_queue():
    schedule, costs = generate("forward-only", 2, 4), [StageCost(link=10)] * 2
    assert time_schedule(schedule, costs).makespan == 4 + 10 + 1
    assert time_schedule(lower(schedule), costs).makespan >= 1 + 4 * 10 + 1


def test_peak_activations_are_the_published_ones():
    assert peak_activations(generate("GPipe", 4, 8)) == (8, 8, 8, 8)
    assert peak_activations(generate("1F1B", 4, 8), [1, 10, 100, 1000]) == (4, 30, 200, 1000)
    assert peak_activations(generate("ZBVZeroBubble", 4, 16)) == (8, 8, 8, 8)
    assert peak_activations(generate("DualPipeV", 4, 16)) == (9, 9, 9, 9)
    assert peak_activations(generate("forward-only", 2, 8)) == (1, 1)


def named_timings(costs, sizes, *shape):
    for name in NAMES:
        with suppress(ScheduleError):
            if (schedule := generate(name, *shape)).trains:
                yield time_schedule(schedule.unpaired(), costs, sizes)


@given(st.integers(1, 4), st.integers(1, 8), st.integers(1, 3), st.randoms(use_true_random=True))
def test_the_search_fits_and_is_never_slower_than_a_named_schedule_that_fits(p, m, v, random):
    costs = [StageCost(*(random.randrange(5) for _ in "FIW"), link=random.randrange(2)) for _ in range(p * v)]
    sizes = [random.randint(1, 4) for _ in costs]
    limit = 4 * v + random.randrange(8 * p)
    found = search(costs, sizes, limit, p, m, v)
    validate(found, ranks=p, microbatches=m, training=True)
    timing = time_schedule(found, costs, sizes)
    assert max(timing.peak_activations) <= limit
    for rival in named_timings(costs, sizes, p, m, v):
        assert timing.makespan <= rival.makespan or max(rival.peak_activations) > limit


@given(st.integers(1, 4), st.integers(1, 8), st.integers(1, 3), st.randoms(use_true_random=True))
def test_the_search_counts_what_waits_for_a_weight_gradient(p, m, v, random):
    costs = [StageCost(*(random.randrange(5) for _ in "FIW"), link=random.randrange(2)) for _ in range(p * v)]
    saved, deferred = ([random.randint(1, most) for _ in costs] for most in (4, 12))
    limit = 4 * v + random.randrange(12 * p)
    found = search(costs, saved, limit, p, m, v, deferred_bytes=deferred)
    steady = steady_schedules(costs, saved, deferred, found.placement, m)
    for schedule in (found, *steady):
        validate(schedule, ranks=p, microbatches=m, training=True)
    assert max(peak_activations(found, saved, deferred)) <= limit
    for name in NAMES:
        with suppress(ScheduleError):
            rival = generate(name, p, m, v).unpaired()
            if rival.trains and max(peak_activations(rival, saved, deferred)) <= limit:
                assert time_schedule(found, costs).makespan <= time_schedule(rival, costs).makespan


def test_a_pipeline_stays_full_if_there_is_room_to_put_off_only_a_few_weight_gradients():
    costs, saved, deferred = [StageCost()] * 8, [1] * 8, [4] * 8
    assert max(peak_activations(generate("ZBVZeroBubble", 4, 16), saved, deferred)) > 14
    found = search(costs, saved, 14, 4, 16, 2, placement=v_placement(4), deferred_bytes=deferred)
    assert time_schedule(found, costs).bubble < 0.1


def test_the_search_spends_no_memory_on_a_gain_that_is_a_tie():
    costs, sizes = [StageCost(1, 1, 1), StageCost(1.03, 1, 1)], [1, 1]
    roomy = search(costs, sizes, None, 2, 8, 1)
    assert max(peak_activations(roomy)) <= max(peak_activations(generate("InterleavedZeroBubble", 2, 8, 1)))


def test_the_search_beats_every_named_schedule_on_unequal_stages():
    costs = [StageCost(k, k, k) for k in (1, 3, 1, 2, 3, 1, 2, 1)]
    found = search(costs, [1] * 8, 12, 4, 12, 2)
    best = min(timing.makespan for timing in named_timings(costs, None, 4, 12, 2))
    assert found.name == "auto" and time_schedule(found, costs).makespan < best


def test_the_search_runs_where_no_named_schedule_fits_and_says_when_nothing_can():
    costs, sizes = [StageCost()] * 8, [10] * 8
    found = search(costs, sizes, [20, 30, 30, 30], 4, 8, 2, placement=v_placement(4))
    assert found.placement == v_placement(4) and peak_activations(found, sizes)[0] == 20
    with pytest.raises(ScheduleError, match="20 bytes on rank 2, which has room for 19"):
        search(costs, sizes, [99, 99, 19, 99], 4, 8, 2)
