"""What each stage holds, and what crosses between nodes."""

import gc

import pytest
import torch
from torch import nn

import autopar
from autopar.distributed.transport import gloo
from autopar.passes.stages import pieces
from tests.cases.scripts import Net, TiedLM
from tests.models import features, tokens
from tests.oracle import STRATEGIES, adamw, assert_equals_plain, train
from tests.ranks import on_ranks


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(12)))

    def forward(self, x):
        return self.layers(x).square().mean()


def _live_bytes():
    """Of every plain tensor that Python can reach, whoever holds it."""
    gc.collect()
    tensors = [found for found in gc.get_objects() if type(found) in (torch.Tensor, nn.Parameter) and found.is_cpu]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


@pytest.mark.slow
@on_ranks(3)
def test_each_stage_holds_less(rank):
    model_bytes = 12 * 128 * 128 * 4
    for strategy in STRATEGIES:
        before = _live_bytes()
        model = autopar.compile(Deep(), strategy)
        optimizer = adamw(model.parameters())
        for step in range(2):
            optimizer.zero_grad()
            model(**features(step, rank, 2, 128)).backward()
            optimizer.step()
        gradients = [parameter.grad for parameter in model.parameters()]  # gives them Python objects
        # Weights, gradients and Adam's two moments, in units of the model.
        expected = (4, 2 + 2 / 3, 1 + 3 / 3, 4 / 3)[strategy["zero"]]
        assert abs((_live_bytes() - before) / model_bytes - expected) < 0.05, strategy
        with torch.no_grad():
            model(**features(0, rank, 2, 128))  # waits for the refresh, which would count in the next baseline
        del model, optimizer, gradients


@pytest.mark.slow
@on_ranks(2)
def test_overlap_streams_and_pieces_change_nothing(rank):
    pieces.PIECE_BYTES = 512  # so that a tiny model is cut, and its weight gradients are deferred
    small = dict(grad_bucket_mb=0, param_bucket_mb=0)
    strategies = [
        *(dict(zero=zero, overlap=False) for zero in range(4)),
        *(dict(zero=zero, grad_streams=2, param_streams=3, **small) for zero in (1, 2, 3)),
        *(dict(zero=3, prefetch=depth, **small) for depth in (0, 4)),
    ]
    assert_equals_plain(rank, 2, TiedLM, tokens, strategies)
    assert_equals_plain(rank, 2, Deep, lambda step, rank: features(step, rank, 2, 128), strategies[-3:])


@pytest.mark.slow
@on_ranks(4)
def test_groups_of_shards_and_nodes_of_any_size(rank):
    strategies = [strategy | dict(shard_degree=2) for strategy in STRATEGIES[1::2]]
    strategies += [strategy | dict(hierarchical=2 + index % 2) for index, strategy in enumerate(STRATEGIES)]
    strategies += [dict(zero=2, hierarchical=2, overlap=False), dict(zero=3, hierarchical=3, shard_degree=4)]
    assert_equals_plain(rank, 4, Net, features, strategies)


@pytest.mark.slow
@on_ranks(4)
def test_bytes_that_cross_between_two_nodes(rank):
    crossing, exchange = [0], gloo._Channel.exchange

    def counting(channel, sends, receives):
        for peer, tensors in sends.items():
            crossing.append(sum(t.nbytes for t in tensors) * (channel.ranks[peer] // 2 != rank // 2))
        return exchange(channel, sends, receives)

    gloo._Channel.exchange = counting
    # In units of the model, over all ranks, for one step.
    for strategy, expected in (
        (dict(zero=0), 4),
        (dict(zero=0, hierarchical=2), 2),
        (dict(zero=2), 4),
        (dict(zero=2, hierarchical=2), 2),
        (dict(zero=2, hierarchical=2, partition="use_order"), 2),
        (dict(zero=3, shard_degree=2), 2),
    ):
        model = autopar.compile(Deep(), strategy)
        crossing.clear()
        train(model, lambda step, rank: features(step, rank, 2, 128), rank, steps=1)
        with torch.no_grad():
            model(**features(0, rank, 2, 128))  # waits for the refresh
        total = torch.tensor(sum(crossing))
        torch.distributed.all_reduce(total)
        assert total == expected * 12 * 128 * 128 * 4, strategy
