"""A slice of what tools/differ.py runs at length."""

import pytest
import torch

from tests.ranks import on_ranks
from tools.differential.verdicts import Verdict, judge


def _assert_right(results, least):
    assert not [result for result in results if result.is_fault]
    assert sum(result.verdict is Verdict.COMPILED for result in results) >= least


def test_the_judge_tells_faults():
    def verdict(compiled):
        return judge("", lambda flag: compiled() if flag else 1.0, torch.testing.assert_close).verdict

    assert [verdict(f) for f in (lambda: 1.0, lambda: 2.0, lambda: 1 / 0)] == ["right", "wrong", "crashed"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["operator", "module"])
@on_ranks(1)
def test_torchs_own_samples(rank, kind):
    from tools.differential import samples  # takes seconds

    names, run = (
        (samples.OPERATORS, samples.run_operator) if kind == "operator" else (samples.MODULES, samples.run_module)
    )
    _assert_right([result for name in list(names)[::14] for result in run(name, 1)], least=12)


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 12])
@on_ranks(2)
def test_generated_programs(rank, first):
    from tools.differential.training import run_program

    _assert_right([run_program(seed) for seed in range(first, first + 6)], least=1)
