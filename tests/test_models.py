"""Unmodified Hugging Face models train as one plain process does."""

import functools

import pytest

from tests import models, ranks
from tests.capture.test_templates import copied_layers
from tests.models import MODELS
from tests.oracle import STRATEGIES, adamw, assert_equals_plain, engine_of, sgd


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


@pytest.mark.slow
@ranks.on_ranks(2)
def test_a_deep_transformer_whose_layers_are_copies_trains_as_one_process_does(rank):
    def batches(step, rank):
        return models.padded_tokens(step, rank, length=8 + step)

    make = functools.partial(models.llama, num_hidden_layers=5)
    assert_equals_plain(rank, 2, make, models.tokens, [dict(pipeline=2, microbatches=4, validate=False)])
    model = assert_equals_plain(rank, 2, make, batches, [dict(zero=3, recompute="full", validate=False)])
    assert [len(copied_layers(each)) for each in engine_of(model).captures] == [3, 3]
