"""A stage runs every rank's batch, yet each batch meets its own rank's tensors, its traced layouts and fresh draws."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import autopar
from tests import models, oracle, ranks

from . import zoo

WHOLE = dict(pipeline=2, microbatches=2, schedule="1F1B")


class _Weighted(nn.Sequential):
    """Batch norm on each stage, and a tensor that is no buffer, so that each rank keeps its own."""

    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.BatchNorm1d(8))
        self.emphasis = torch.rand(8)

    def forward(self, x, y):
        return functional.mse_loss(super().forward(x) * self.emphasis, y)


def _recalibrate_and_accumulate(model, module, rank):
    """Buffers do not follow rank 0's between these calls."""
    with torch.no_grad():
        seen = [model(**zoo.pairs(step, rank)) for step in range(3)]
    with model.no_sync():
        model(**zoo.pairs(3, rank)).backward()
    return seen + oracle.train(model, zoo.pairs, rank, steps=1)


def _own_state(rank, world_size):
    oracle.assert_equals_ddp(rank, _Weighted, _recalibrate_and_accumulate, [WHOLE | dict(cuts=["2"])])


@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_batch_meets_the_buffers_and_attributes_of_its_own_rank(world_size):
    ranks.run(world_size, _own_state)


class _Dropping(zoo.Layer):
    def forward(self, hidden):
        return super().forward(hidden), functional.dropout(torch.ones(4096)) > 0


class _Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = _Dropping(), _Dropping()

    def forward(self, x):
        hidden, first = self.first(x)
        return first, *self.second(hidden)[::-1]


def _draws(rank, world_size):
    model, masks = autopar.compile(_Twice(), WHOLE), []
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        with torch.no_grad():
            masks += model(torch.ones(2, 8))[:2]
    alike = [(masks[0] == mask).float().mean().item() for mask in masks[1:5]]
    assert alike == pytest.approx([0.5, 0.5, 0.5, 1], abs=0.05)


def test_stages_of_ranks_with_one_seed_draw_independently_and_repeatably():
    ranks.run(2, _draws)


class _ByStrides(nn.Linear):
    def forward(self, hidden):
        return super().forward((hidden * 2).as_strided((hidden.shape[0], 8), (8, 1)))


class _Strided(nn.Module):
    """What crosses the cut is transposed, and is read by its strides. The predictions come before the loss."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), _ByStrides(8, 1)

    def forward(self, x, y):
        predictions = self.last(self.first(x.view(-1, 2, 4)).transpose(1, 2))
        return predictions, functional.mse_loss(predictions, y[:, :1])


def _one_row(model, module, rank):
    loss = model(**zoo.pairs(0, rank, rows=1))[1]
    loss.backward()
    oracle.sgd(module.parameters()).step()
    return loss.detach()


def _strides(rank, world_size):
    oracle.assert_equals_ddp(rank, _Strided, _one_row, [WHOLE])


def test_a_layout_survives_the_cut_and_one_rows_prediction_is_not_taken_for_the_loss():
    ranks.run(2, _strides)


class _Recurrent(nn.LSTM):
    def forward(self, hidden):
        return super().forward(hidden[None])[0][0]


class _Pooling(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))

    def forward(self, x):
        return functional.cross_entropy(super().forward(x), x[:, :, 0, 0].argmax(1))


def _images(step, rank):
    return dict(x=torch.randn(3, 6, 6, 3, generator=models.seeded(step, rank)).permute(0, 3, 1, 2))


def _recurrent_and_pooling(rank, world_size):
    recurrent = functools.partial(zoo.Stack, middle=functools.partial(_Recurrent, 8, 8))
    oracle.assert_equals_ddp(rank, recurrent, lambda m, _, r: oracle.train(m, zoo.pairs, r), [WHOLE], opaque=True)
    oracle.assert_equals_plain(rank, world_size, _Pooling, _images, [WHOLE | dict(microbatches=4)])


@pytest.mark.slow
def test_an_lstm_trains_and_channels_last_images_split():
    ranks.run(2, _recurrent_and_pooling)
