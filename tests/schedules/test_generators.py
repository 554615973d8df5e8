import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autopar import ScheduleError
from autopar.cost.schedule import time_schedule
from autopar.schedules import canonical_name, forward_only, generate, lower, v_placement, validate

from .support import TORCH_MULTI, arbitrary, named, runs_under_nccl, texts, torch_schedule


@pytest.mark.parametrize("name", TORCH_MULTI)
def test_the_order_is_torchs_wherever_torch_has_one(name):
    shapes = [(2, 4, 2), (3, 8, 2), (4, 8, 2), (4, 10, 2)]
    shapes += [] if name == "DualPipeV" else [(4, 1, 2), (4, 3, 2), (4, 7, 2)]
    shapes += [(3, 6, 3), (2, 4, 4)] if "V" not in name else []
    for shape in shapes:
        assert texts(generate(name, *shape).rows) == texts(torch_schedule(name, *shape).pipeline_order), shape


def test_single_stage_orders():
    assert texts(generate("GPipe", 2, 2).rows) == [["0F0", "0F1", "0B0", "0B1"], ["1F0", "1F1", "1B0", "1B1"]]
    assert [" ".join(row) for row in texts(generate("1F1B", 3, 2).rows)] == [
        "0F0 0F1 0B0 0B1",
        "1F0 1F1 1B0 1B1",
        "2F0 2B0 2F1 2B1",
    ]


@settings(max_examples=120)
@given(named())
def test_any_feasible_count_is_valid_and_meets_the_closed_formula(schedule):
    validate(schedule)
    p, m, work = schedule.ranks, schedule.microbatches, schedule.stages // schedule.ranks * schedule.microbatches
    expected, enough = {
        "forward-only": (work + p - 1, p),
        "GPipe": (3 * (work + p - 1), 1),
        "1F1B": (3 * (work + p - 1), 1),
        "LoopedBFS": (3 * (work + p - 1), p),
        "Interleaved1F1B": (3 * (work + p - 1), p),
        "InterleavedZeroBubble": (3 * work + p - 1, p),
        "ZBVZeroBubble": (3 * work + p - 1, 2 * p - 1),
        "DualPipeV": (3 * work + 2 * (p - 1), 2 * p),
    }[schedule.name]
    makespan = time_schedule(schedule).makespan
    assert makespan == expected if m >= enough else makespan >= expected


@pytest.mark.parametrize(("name", "makespan"), [("Interleaved1F1B", 63), ("InterleavedZeroBubble", 57)])
def test_uneven_rounds_add_no_bubble(name, makespan):
    assert time_schedule(generate(name, 4, 9)).makespan == makespan


@given(st.one_of(named(), arbitrary()), st.integers(1, 9))
def test_evaluation_runs_on_any_placement(schedule, microbatches):
    evaluation = forward_only(schedule, microbatches)
    assert (evaluation.placement, evaluation.trains) == (schedule.placement, False)
    validate(lower(evaluation), microbatches=microbatches)
    assert runs_under_nccl(lower(evaluation))


def test_evaluation_on_a_v_keeps_the_ranks_busy():
    assert time_schedule(forward_only(v_placement(4), 32)).makespan <= 2 * 32 + 8


def test_names_ignore_case_and_punctuation():
    spellings = ("dualpipev", "1f1b", "Schedule1F1B", "forward_only", "looped-bfs")
    assert [*map(canonical_name, spellings)] == ["DualPipeV", "1F1B", "1F1B", "forward-only", "LoopedBFS"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("DualPipeV", 4, 6), "at least 8 microbatches, got 6.\nRaise microbatches to 8"),
        (("DualPipe", 4, 8), 'Did you mean "DualPipeV"'),
        (("GPiep", 4, 8), 'Did you mean "GPipe"'),
        (("1F1B", 4, 8, 2), "Set stages_per_rank to 1"),
        (("ZBVZeroBubble", 4, 8, 3), "Set stages_per_rank to 2"),
        (("GPipe", 0, 8), "Raise ranks to 1"),
        (("GPipe", 2, 2.5), "microbatches must be a whole number"),
        (("GPipe", 2, 10**9), "past the limit"),
        (("LoopedBFS", 10**9, 1, 10**9), "past the limit"),
    ],
)
def test_a_refusal_names_what_works(arguments, message):
    with pytest.raises(ScheduleError, match=message):
        generate(*arguments)
