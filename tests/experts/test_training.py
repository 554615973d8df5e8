"""An expert group trains as one plain process does. SGD shows a gradient of the wrong scale, where Adam would not."""

import functools

import pytest
import torch

import autopar
from tests import models
from tests.oracle import adamw, assert_equals_plain, engine_of, sgd
from tests.ranks import on_ranks, run

from .mixtures import (
    FAMILIES,
    SLOW_LINK,
    Experts,
    Gathering,
    Lopsided,
    Mixing,
    Mixture,
    Shuffling,
    Transposed,
    Unsorting,
    family,
    fed,
    own_shapes,
)

SMALL = dict(grad_bucket_mb=0.004, param_bucket_mb=0.004)
ONCE, FOR_EACH = "sends a token once to a rank", "sends a token once for each of its experts"


def assert_trains(rank, world_size, make, batches, strategies, routes=None, hardware=SLOW_LINK, **options):
    """`routes` say how each layer's tokens must travel: by default, once."""
    for strategy in strategies:
        model = assert_equals_plain(
            rank, world_size, make, fed(batches, strategy), [strategy], hardware=hardware, **options
        )
        found = [text for _, text in engine_of(model).latest.trace.routes]
        assert found and found == (routes or [ONCE] * len(found))
        assert "equal to eager code" in engine_of(model).validator.history()[0]
    return model


@on_ranks(2)
def test_mixtral_with_its_balancing_loss(rank):
    model = assert_trains(rank, 2, functools.partial(family, "mixtral"), models.tokens, [dict(expert=2)])
    assert model.model.layers[0].mlp.experts.down_proj.local.shape[0] == 2
    assert engine_of(model).latest.token_chunks == 2


@on_ranks(2)
def test_a_fused_optimizer_gets_gradients_that_lie_as_their_weights_do(rank):
    def make():
        return Mixture(Experts(), Transposed())

    assert_trains(rank, 2, make, models.tokens, [dict(expert=2)], optimizer=adamw)


@on_ranks(2)
def test_each_way_to_write_a_mixture(rank):
    def make():
        return Mixture(Experts(), Gathering(), Unsorting(), Experts(picks=1), Shuffling(), Mixing())

    assert_trains(rank, 2, make, models.tokens, [dict(expert=2)], [ONCE] * 4 + [FOR_EACH] * 2)


@on_ranks(3)
def test_experts_that_do_not_divide_on_batches_of_other_shapes(rank):
    def make():
        return Mixture(Unsorting(4), Experts(5, 3))

    model = assert_trains(rank, 3, make, own_shapes, [dict(expert=3, zero=3, **SMALL)])
    assert len(model.blocks[1].experts.up.local) == (2, 2, 1)[rank]


@on_ranks(2)
def test_a_rank_that_gets_no_tokens(rank):
    assert_trains(rank, 2, lambda: Mixture(Lopsided()), models.tokens, [dict(expert=2), dict(expert=2, overlap=False)])


@pytest.mark.slow
@on_ranks(4)
def test_zero_shards_experts_across_their_replicas(rank):
    owners = dict(expert=2, zero=2, partition="greedy_even", **SMALL)
    strategies = [dict(expert=2, zero=0), owners, dict(expert=2, shard_degree=2), dict(expert=2, zero=3, **SMALL)]
    model = assert_trains(rank, 4, lambda: Mixture(Experts()), models.tokens, strategies)
    assert model.blocks[0].experts.up.local.shape == (1, 16, 24)


@pytest.mark.slow
@on_ranks(2)
def test_recomputation_replays_the_routing(rank):
    assert_trains(rank, 2, Mixture, models.tokens, [dict(expert=2, recompute=how) for how in ("full", "selective")])


@pytest.mark.slow
@on_ranks(4)
def test_with_tensor_groups(rank):
    strategies = [dict(expert=4, tensor=2), dict(expert=2, tensor=2, shared_batch=True, zero=3)]
    assert_trains(rank, 4, lambda: Mixture(Experts(shared=True)), models.tokens, strategies)


@on_ranks(2)
def test_with_a_context_group(rank):
    assert_trains(
        rank, 2, lambda: Mixture(Experts(), Shuffling()), models.tokens, [dict(expert=2, context=2)], [ONCE, FOR_EACH]
    )


@pytest.mark.slow
@on_ranks(4)
def test_a_pipeline_splits_its_batches(rank):
    def batches(step, rank):  # some microbatches are empty
        return models.tokens(step, rank, rows=(3, 2, 2, 5)[rank])

    model = assert_trains(rank, 4, Mixture, batches, [dict(expert=2, pipeline=2, microbatches=6)])
    assert engine_of(model).latest.trace.rows


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_the_large_families_of_transformers(world_size):
    run(world_size, train_families)


def train_families(rank, world_size):
    strategy = {2: dict(expert=2), 3: dict(expert=3, zero=2), 4: dict(expert=2, zero=3, **SMALL)}[world_size]
    for name in FAMILIES:
        batches = own_shapes if world_size == 3 else models.padded_tokens
        assert_trains(
            rank,
            world_size,
            functools.partial(family, name),
            batches,
            [strategy],
            optimizer=adamw if world_size == 2 else sgd,
        )


@pytest.mark.slow
@on_ranks(4)
def test_tensor_and_context_groups_on_the_large_families(rank):
    assert_trains(rank, 4, functools.partial(family, "gpt_oss"), models.tokens, [dict(expert=4, tensor=2, context=2)])
    assert_trains(rank, 4, functools.partial(family, "deepseek_v3"), own_shapes, [dict(expert=2, tensor=2, zero=3)])


@pytest.mark.slow
@on_ranks(4)
def test_schedules_that_halve_backward(rank):
    def make():
        return Mixture(*(Experts() for _ in range(4)))

    def batches(step, rank):
        return models.tokens(step, rank, rows=2 + rank // 3)

    assert_trains(rank, 4, make, batches, [dict(expert=2, pipeline=2, schedule="DualPipeV", microbatches=6, zero=3)])


@pytest.mark.slow
@on_ranks(4)
def test_a_pipeline_of_tensor_groups_with_their_own_batches(rank):
    assert_trains(rank, 4, Mixture, own_shapes, [dict(expert=2, tensor=2, pipeline=2, microbatches=6, zero=0)])


@pytest.mark.slow
@on_ranks(2)
def test_inductor(rank):
    assert_trains(rank, 2, lambda: Mixture(Experts()), models.tokens, [dict(expert=2, backend="inductor")])


@pytest.mark.slow
@on_ranks(2)
def test_without_an_expert_group_microbatches_and_positions_still_split(rank):
    for strategy in (dict(pipeline=2, microbatches=4), dict(context=2)):
        model = assert_equals_plain(rank, 2, Mixture, fed(models.tokens, strategy), [strategy])
        assert not engine_of(model).latest.trace.mixing


@on_ranks(2)
def test_bfloat16_is_as_near_to_float32_as_plain_bfloat16_is(rank):
    gradients = []
    for dtype, strategy in ((torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, dict(expert=2))):
        torch.manual_seed(0)
        model = Mixture(Experts(picks=4)).to(dtype)  # so that rounding changes no pick
        model = autopar.compile(model, strategy) if strategy else model
        for index in [rank] if strategy else range(2):
            (model(**models.tokens(0, index))["loss"] / (1 if strategy else 2)).backward()
        gradient = model.blocks[0].experts.up.grad
        gradients.append((gradient.whole() if strategy else gradient).float())
    exact, plain, found = gradients
    assert (found - exact).norm() < 1.5 * (plain - exact).norm()
