"""`memory_limit` holds for every call, not only for the one that made a capture."""

import warnings

import pytest
import torch

import autopar
from autopar.cost.step import predict
from tests import oracle, ranks
from tests.cost.stack import Stack

SMALL_BUCKETS = {"grad_bucket_mb": 0, "param_bucket_mb": 0}


def _batch(count, rank=0):
    return torch.randn(count, 64, generator=torch.Generator().manual_seed(count + rank))


def _bound(fields, count):
    return predict(autopar.plan(Stack(), fields, _batch(count), 2)).peak_bound


def _larger_batches(rank, world_size, fields):
    counts = [(8, 8), (12, 16), (16, 240), (240, 20), (8, 8)]
    limit = _bound(fields, 240)

    def batches(step, rank):
        return {"x": _batch(counts[step][rank], rank)}

    torch.manual_seed(0)
    model = autopar.compile(Stack(), fields | {"memory_limit": limit})
    losses, state = oracle.train_plain(Stack, batches, world_size, steps=len(counts))
    oracle.assert_close(oracle.train(model, batches, rank, steps=len(counts)), losses[rank])
    oracle.assert_close(oracle.whole_state(model), state)
    if fields.get("zero") == 3:  # the weights that small batches left room for are no longer kept
        model(x=_batch(240)).backward()
        assert autopar.explain(model, sizes={"batch": 240}).prediction.peak_bound <= limit
        model.zero_grad()
    with pytest.raises(autopar.Error, match=r"larger than those before it.*over memory_limit"):
        model(x=_batch(8 if rank and "pipeline" in fields else 400))


def _every_layout(rank, world_size):
    for fields in ({"pipeline": 2, "schedule": "1F1B", "microbatches": 4}, {"zero": 1}, {"zero": 3, **SMALL_BUCKETS}):
        _larger_batches(rank, world_size, fields | {"recompute": "none"})


@pytest.mark.slow
def test_a_later_larger_batch_trains_within_the_limit_or_is_refused():
    ranks.run(2, _every_layout)


def _accumulate(rank, world_size):
    limit = _bound({}, 64)
    tight, roomy = (
        autopar.compile(Stack(), {"memory_limit": size, "recompute": "none"}) for size in (limit, 2 * limit)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for model in (tight, roomy, roomy):
            model(_batch(64)).backward()
    with pytest.warns(RuntimeWarning, match="With their 512.0 KiB"):
        tight(_batch(64))


def test_gradients_that_accumulate_past_the_limit_are_reported():
    ranks.run(2, _accumulate)


@ranks.on_ranks(1)
def test_a_limit_says_that_it_cannot_see_inside_eager_modules(rank):
    model = autopar.compile(Stack(), {"memory_limit": "1GiB", "opaque": [""]})
    with pytest.warns(autopar.OpaqueWarning, match="memory_limit does not count"):
        model(_batch(8))
