"""Unmodified Hugging Face models train as one plain process does."""

import pytest

from tests import ranks
from tests.models import MODELS
from tests.oracle import STRATEGIES, adamw, assert_equals_plain, sgd


def _train(rank, world_size, name, strategies, optimizer):
    assert_equals_plain(rank, world_size, *MODELS[name], strategies, optimizer)


@pytest.mark.parametrize("optimizer", [pytest.param(sgd, marks=pytest.mark.slow), adamw])
@pytest.mark.parametrize("index, name", list(enumerate(MODELS)))
def test_training_equals_one_plain_process(index, name, optimizer):
    # Between them, the cases give every strategy both optimizers, and every model two rank counts.
    turn = 2 * index + (optimizer is adamw)
    strategies = [
        STRATEGIES[(index + 5 * (optimizer is adamw)) % 10],
        STRATEGIES[(index + 6 + 5 * (optimizer is adamw)) % 10],
    ]
    ranks.run((2, 3, 2, 4, 1, 2, 3)[turn % 7], _train, name, strategies, optimizer)
