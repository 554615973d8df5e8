from autopar.cost.calibrate import _pace


def rounds(*speeds):
    return [{"float32_flops": speed, "op_seconds": 1 / speed} for speed in speeds]


def test_ranks_that_take_turns_at_being_slow_are_slow_together():
    assert _pace([rounds(2, 2, 4, 4, 4), rounds(4, 4, 4, 2, 2)]) == rounds(2)[0]


def test_one_stalled_round_or_one_stalled_rank_of_many_does_not_set_the_pace():
    assert _pace([rounds(4, 1, 4, 4), rounds(4, 4, 4)]) == rounds(4)[0]
    assert _pace([rounds(1, 1, 1), *[rounds(4, 4, 4)] * 7]) == rounds(4)[0]
