"""A pipeline that is short of memory gives up whichever costs less: its schedule, or the activations that it keeps."""

import pytest
import torch
from torch import nn

import autopar
from tests import models, oracle, ranks
from tests.models import seeded

WIDTH = 512
FIELDS = dict(pipeline=2, microbatches=8, stages_per_rank=1)


class Saturating(nn.Module):
    """Most of its activations come from ops that take little time."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), *(nn.Tanh() for _ in range(6))) for _ in range(6)
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()


def batches(step, rank):
    return dict(x=torch.randn((1024, 1000, 900)[step] - rank, WIDTH, generator=seeded(step, rank)))


def report(**fields):
    return autopar.explain(autopar.plan(Saturating(), FIELDS | fields, batches(0, 0), 2))


def tight_limit():
    roomy = report(recompute="none", schedule="1F1B")
    return roomy.bound_bytes - roomy.memory.activations // 4


def test_cheap_ops_are_recomputed_before_ranks_are_left_idle():
    limit = tight_limit()
    idling, chosen = report(recompute="none", memory_limit=limit), report(memory_limit=limit)
    assert chosen.bound_bytes <= limit and chosen.step_seconds < 0.8 * idling.step_seconds


@pytest.mark.slow
@pytest.mark.parametrize(("stages", "whole"), [(1, "1F1B"), (2, "Interleaved1F1B")])
def test_backward_stays_whole_if_recomputing_cannot_make_room_for_its_halves(stages, whole):
    def seconds(**fields):
        model, batch = models.llama(num_hidden_layers=4, use_cache=False), models.tokens(0, 0, 32, 64)
        found = autopar.explain(autopar.plan(model, FIELDS | dict(stages_per_rank=stages) | fields, batch, 2))
        return found.step_seconds, found.bound_bytes

    named, least = seconds(schedule=whole, recompute="full")
    assert seconds(memory_limit=int(1.2 * least))[0] <= named


def _trains(rank, world_size, limit):
    oracle.assert_equals_plain(rank, world_size, Saturating, batches, [FIELDS | dict(memory_limit=limit)])


def test_that_plan_trains_as_one_process_does():
    ranks.run(2, _trains, tight_limit())
