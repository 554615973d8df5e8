"""Stages may start inside a layer, where that balances them and little has to cross."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from autopar.passes.stages.balance import balance_parts
from tests import models, oracle, ranks

WIDTH = 128


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.first(x).tanh()
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    checkpointed = False

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x)
        return x.square().mean()


def batch(step, rank):
    return dict(x=torch.randn(4, 64, WIDTH, generator=models.seeded(step, rank)))


def second_stage(**fields):
    plan = autopar.plan(Stack(), dict(pipeline=2, schedule="1F1B", microbatches=2, **fields), batch(0, 0), 2)
    return next(block.label for block, stage in plan.staging.blocks.items() if stage)


def test_three_equal_layers_are_cut_where_only_the_residual_crosses():
    assert second_stage() == "layers.1.up"


def test_a_recomputed_layer_stays_whole():
    assert second_stage(recompute="full") in ("layers.1", "layers.2")


def _train(rank, world_size):
    losses, state = oracle.train_plain(Stack, batch, world_size, steps=2)
    torch.manual_seed(rank)
    model = autopar.compile(Stack(), dict(pipeline=2, schedule="1F1B", microbatches=4))

    def turn_on_checkpoints(step, rank):
        model.checkpointed = step > 0
        return batch(step, rank)

    oracle.assert_close(oracle.train(model, turn_on_checkpoints, rank, steps=2), losses[rank])
    oracle.assert_close(oracle.whole_state(model), state)


def test_a_cut_inside_a_layer_trains_as_one_process_even_if_the_layer_is_checkpointed_later():
    ranks.run(2, _train)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=2, max_size=6))
def test_two_stages_are_within_two_percent_of_the_best_cut(layers):
    seconds = [part for layer in layers for part in layer]
    firsts = [0, *itertools.accumulate(map(len, layers[:-1]))]
    _, start = balance_parts(seconds, firsts, (0, 1), 8)
    slowest = {cut: max(sum(seconds[:cut]), sum(seconds[cut:])) for cut in range(1, len(seconds))}
    assert 0.98 * slowest[start] <= min(slowest.values())
    assert start in firsts or slowest[start] < 0.98 * min(slowest[cut] for cut in firsts[1:])
