"""A context group trains as one plain process does, at any length and beside every other option."""

import functools

import pytest
import torch

import autopar
from tests import models
from tests.oracle import adamw, assert_equals_plain, engine_of, sgd
from tests.ranks import on_ranks
from tests.tensor.layers import NanoGpt, decoder, with_lora

from .sequences import Attention, Convolution, Decoder, attending, fed, lengths_of, packed_tokens

SMALL = dict(grad_bucket_mb=0.004, param_bucket_mb=0.004)
ODD = functools.partial(models.tokens, length=11)


def assert_trains(rank, world_size, make, batches, strategies, optimizer=sgd, steps=3, **options):
    for strategy in strategies:
        model = assert_equals_plain(
            rank, world_size, make, fed(batches, strategy), [strategy], optimizer, steps, **options
        )
        assert engine_of(model).latest.trace.lengths
    return model


def both_exchanges(**fields):
    return [fields | dict(context_exchange=exchange) for exchange in ("keys", "heads")]


@on_ranks(2)
def test_a_llama_on_packed_documents(rank):
    batches = functools.partial(packed_tokens, length=13)
    assert_trains(rank, 2, functools.partial(decoder, "llama"), batches, both_exchanges(context=2))


@pytest.mark.slow
@on_ranks(3)
def test_three_ranks_on_lengths_that_change(rank):
    make = functools.partial(attending, "left padding")
    assert_trains(rank, 3, make, lengths_of(models.tokens), both_exchanges(context=3), adamw)


@pytest.mark.slow
@on_ranks(4)
def test_each_stage_of_zero_shards_across_the_context_ranks(rank):
    owners = dict(context=2, zero=2, partition="greedy_even", **SMALL)
    strategies = [dict(context=2, zero=0), owners, dict(context=4, shard_degree=2), dict(context=4, zero=3, **SMALL)]
    model = assert_trains(rank, 4, attending, ODD, strategies)
    assert model.blocks[0].mixer.query.weight.local.shape == (12, 24)


@pytest.mark.slow
@on_ranks(4)
def test_tensor_groups_within_a_context_group(rank):
    model = assert_trains(rank, 4, attending, ODD, both_exchanges(context=2, tensor=2))
    assert model.blocks[0].mixer.query.weight.placed.split


@pytest.mark.slow
@on_ranks(4)
def test_a_pipeline_of_context_groups(rank):
    make = functools.partial(attending, "packed", "packed")
    assert_trains(rank, 4, make, ODD, [dict(context=2, pipeline=2, zero=0, microbatches=4)])


@pytest.mark.slow
@on_ranks(2)
def test_recomputation_and_transfers_in_line(rank):
    def make():
        return Decoder(Attention("window"), Convolution())

    strategies = both_exchanges(context=2, recompute="full") + both_exchanges(context=2, overlap=False, zero=3)
    assert_trains(rank, 2, make, ODD, strategies, steps=2)


@pytest.mark.slow
@on_ranks(4)
def test_pipelines_on_batches_that_leave_some_microbatches_empty(rank):
    schedules = [
        dict(schedule="ZBVZeroBubble", microbatches=8, context_exchange="heads"),
        dict(schedule="1F1B", microbatches=6, recompute="full", zero=3),
    ]
    make = functools.partial(attending, "causal", "packed", "causal", "packed")
    assert_trains(rank, 4, make, lengths_of(models.tokens), [dict(context=2, pipeline=2, **each) for each in schedules])


@pytest.mark.slow
@on_ranks(8)
def test_all_axes_at_once(rank):
    make = functools.partial(attending, "causal", "packed")
    assert_trains(
        rank, 8, make, ODD, [dict(context=2, tensor=2, pipeline=2, zero=3), dict(context=2, tensor=2, zero=2)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "vit", "mixtral"])
@on_ranks(2)
def test_models_of_each_family(rank, name):
    assert_trains(rank, 2, *models.MODELS[name], [dict(context=2)])


@pytest.mark.slow
@on_ranks(4)
def test_attention_that_is_written_out_keeps_its_heads_split(rank):
    model = assert_trains(rank, 4, NanoGpt, ODD, [dict(context=2, tensor=2)])
    assert model.a.weight.placed.split


@pytest.mark.slow
@on_ranks(2)
def test_adapters_on_frozen_weights(rank):
    assert_trains(rank, 2, with_lora, ODD, [dict(context=2)])


@pytest.mark.slow
@on_ranks(3)
def test_the_loss_runs_in_chunks_of_a_members_positions(rank):
    make = functools.partial(attending, vocabulary=8200, positions=900)
    model = assert_trains(rank, 3, make, lengths_of(models.tokens, (820, 3, 500)), [dict(context=3, outputs=["loss"])])
    assert [each.width for each in engine_of(model).latest.trace.chunked] == [8200]


@on_ranks(2)
def test_a_long_sequence_is_validated_on_its_first_positions(rank):
    make, batches = (
        functools.partial(attending, "packed", positions=1100),
        functools.partial(models.tokens, length=1100),
    )
    model = assert_trains(rank, 2, make, batches, [dict(context=2)], steps=1)
    (line,) = autopar.explain(model).validations
    assert "equal to eager code; on the first 550 positions" in line


@pytest.mark.slow
@on_ranks(2)
def test_inductor(rank):
    assert_trains(rank, 2, attending, ODD, [dict(context=2, backend="inductor", validate=False)], steps=2)


@on_ranks(2)
def test_bfloat16_stays_as_close_as_eager_code_does(rank):
    batch = models.tokens(0, 0, length=33)

    def gradient(model, autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            model(**batch)["loss"].backward()
        return torch.cat(
            [(parameter.grad + torch.zeros(parameter.shape)).flatten() for parameter in model.parameters()]
        )

    def make():
        torch.manual_seed(0)
        return attending("packed")

    exact, eager = gradient(make(), False), gradient(make(), True)
    for strategy in both_exchanges(context=2):
        found = gradient(autopar.compile(make(), strategy), True)
        assert (found - exact).norm() < 1.5 * (eager - exact).norm()
