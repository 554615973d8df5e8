"""Every schedule, on real ranks, trains as one plain process does."""

import functools

import pytest

from autopar import schedules
from tests import models, oracle, ranks

from . import zoo

NAMES = [name for name in schedules.NAMES if name != "forward-only"]


def _train(rank, world_size, make, batches, strategies, optimizer=oracle.sgd, steps=2):
    oracle.assert_equals_plain(rank, world_size, make, batches, strategies, optimizer, steps)


@pytest.mark.slow
def test_every_schedule_on_two_ranks_keeps_all_five_rows():
    strategies = [dict(pipeline=2, schedule=name, microbatches=4) for name in [*NAMES, "auto"]]
    strategies += [dict(pipeline=2), dict(pipeline=2, microbatches=2, overlap=False), dict(pipeline=2, microbatches=14)]
    ranks.run(2, _train, functools.partial(zoo.Tokens, 2), zoo.tokens, strategies)


@pytest.mark.slow
def test_every_schedule_on_four_ranks_and_nine_microbatches():
    counts = {"Interleaved1F1B": 9, "DualPipeV": 9}  # whole batches trace faster
    strategies = [dict(pipeline=4, schedule=name, microbatches=counts.get(name, 4)) for name in NAMES]
    ranks.run(4, _train, functools.partial(zoo.Tokens, 5), zoo.tokens, strategies)


@pytest.mark.slow
def test_two_pipelines_of_two_under_every_zero_stage():
    small = dict(pipeline=2, microbatches=2, grad_bucket_mb=0.002)
    strategies = [
        dict(small, zero=0, schedule="1F1B"),
        dict(small, zero=1, schedule="DualPipeV", microbatches=4, param_bucket_mb=0.002),
        dict(small, zero=2, schedule="Interleaved1F1B", partition="greedy_even", grad_streams=2),
        dict(small, zero=3, schedule="InterleavedZeroBubble", param_bucket_mb=0.002, param_streams=2),
        dict(small, zero=3, schedule="GPipe", partition="use_order", overlap=False, recompute="full"),
    ]
    ranks.run(4, _train, functools.partial(zoo.Tokens, 2), zoo.tokens, strategies, oracle.adamw)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_unmodified_models_split_into_single_rows(name):
    make, batches = models.MODELS[name]
    ranks.run(2, _train, make, batches, [dict(pipeline=2, microbatches=4)])


def test_experts_train_with_whole_batches():
    ranks.run(2, _train, models.mixtral, models.tokens, [dict(pipeline=2, microbatches=2)])
