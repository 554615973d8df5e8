"""A split never changes the result: it is proven, or refused by the name of the op at fault."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import autopar
from tests import models, oracle, ranks

from . import zoo


def _every_kind_of_sum(model, hidden, y):
    mask, classes = y > 0, (y.argmax(1) - 1).clamp(min=-1)
    terms = [
        functional.mse_loss(hidden, y),
        functional.smooth_l1_loss(hidden, y),
        functional.binary_cross_entropy_with_logits(hidden, mask.float()),
        functional.cross_entropy(hidden, classes, torch.arange(1.0, 9), ignore_index=-1, label_smoothing=0.1),
        (hidden.square() * mask).sum() / mask.sum().clamp(min=1),
        hidden.abs().sum() / hidden.shape[0],
        (hidden - y.mean(0)).mean(1, keepdim=True).squeeze().square().mean(),
        hidden[torch.arange(hidden.shape[0]), y.argmin(1)].mean(),
        hidden.t().softmax(0)[0].sum(),
        (hidden.t() @ y).mean(),
        (hidden.reshape(-1) * model.layers[-1].linear.bias.expand_as(hidden).reshape(-1)).mean(),
        hidden.mean(0).mean() * model.layers[-1].linear.bias.sum(),
    ]
    return 0.1 * sum(terms) + 2 - y.std() - functional.cross_entropy(y, y.argmin(1))


def _contrastive(model, hidden, y):
    return functional.cross_entropy(hidden @ y.t(), torch.arange(hidden.shape[0]))


def _add_up(rank, world_size):
    make, strategies = functools.partial(zoo.Stack, _every_kind_of_sum), [dict(pipeline=2, microbatches=7)]
    oracle.assert_equals_plain(rank, world_size, make, zoo.pairs, strategies, steps=2)
    make = functools.partial(zoo.Stack, _contrastive)
    model = oracle.assert_equals_plain(rank, world_size, make, zoo.pairs, [dict(pipeline=2)], steps=2)
    assert oracle.engine_of(model).latest.microbatches == 2


def _more_rows_than_positions(rank, world_size):
    def batches(step, rank):
        return models.padded_tokens(step, rank, rows=8 + step, length=4 + step)

    make = functools.partial(models.llama, num_hidden_layers=1)
    oracle.assert_equals_plain(rank, world_size, make, batches, [dict(pipeline=2, microbatches=4, stages_per_rank=1)])


def test_a_batch_with_more_rows_than_positions_is_split_when_its_length_changes():
    ranks.run(2, _more_rows_than_positions)


def test_sums_over_rows_add_up_and_other_losses_keep_their_batch_whole_by_default():
    ranks.run(2, _add_up)


class _Tiny(nn.Module):
    def __init__(self, loss, middle=None):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(8, 8), middle or nn.Identity(), nn.Linear(8, 8)
        self.loss = loss

    def forward(self, x, y):
        return self.loss(self, self.last(self.middle(self.first(x))), y)


def _zero_columns(hidden, columns):
    hidden[:, columns] = 0
    return hidden


def _roll_the_gradient_by_the_rows(model, hidden, y):
    (scale := model.last.bias * 1).register_hook(lambda gradient: gradient.roll(hidden.shape[0]))
    return (hidden * scale).sum()


MIXING = [
    ("aten.mm", _contrastive),
    ("aten._softmax", lambda m, h, y: (h.softmax(0) * y).sum()),
    ("aten.cumsum", lambda m, h, y: h.cumsum(0).sum()),
    ("aten.renorm", lambda m, h, y: h.renorm(2, 1, 0.1).sum()),
    ("aten.flip", lambda m, h, y: (h * y.flip(0)).sum()),
    ("aten.slice", lambda m, h, y: h[1:].sum()),
    ("aten.select", lambda m, h, y: h[0].sum()),
    ("aten.sqrt", lambda m, h, y: h.square().mean().sqrt()),
    ("aten.sub", lambda m, h, y: (h - h.mean(0)).square().sum()),
    ("aten.div", lambda m, h, y: h.sum() / h.abs().sum()),
    ("aten.view", lambda m, h, y: (h.view(8, -1).t() * y).sum()),
    ("aten.mul", lambda m, h, y: (h.t().reshape(-1) * y.reshape(-1)).sum()),
    ("aten.mul", lambda m, h, y: (h.sum(1) * torch.arange(h.shape[0])).sum()),
    ("aten.add", lambda m, h, y: h.mean() + m.last.weight.square().sum()),
    ("aten.index", lambda m, h, y: h[y.argmax(1) % 2].sum()),
    ("aten.index_fill", lambda m, h, y: h.index_fill(1, y.argmax(1), 0).sum()),
    ("aten.index_(put|fill)", lambda m, h, y: _zero_columns(h.clone(), y.argmax(1)).sum()),
    ("aten.gather", lambda m, h, y: h.gather(1, y.argmax(1)[None]).sum()),
    ("aten.view", lambda m, h, y: (m.last.bias.expand(h.shape[0], 8).clone().view(8, -1).t() * h).sum()),
    ("aten.randint", lambda m, h, y: (h.sum(1) * torch.randint(h.shape[0], h.shape[:1])).sum()),
    ("aten.slice", lambda m, h, y: h[: 2 * h.shape[0] - 3].sum()),
    ("aten.as_strided", lambda m, h, y: (h * y.as_strided(y.shape, (8, 1), 0)).sum()),
    ("aten.sum", lambda m, h, y: h.sum() + h.detach().sum(0).sum(dtype=torch.long)),
    ("aten.sum", lambda m, h, y: h.sum() + (h > 0).sum(dtype=torch.bool).float()),
    ("aten._to_copy", lambda m, h, y: (h[torch.arange(h.shape[0]).bool().long()] * y).sum()),
    ("aten.roll", _roll_the_gradient_by_the_rows),
    ("fixes the number of rows", lambda m, h, y: (h * torch.ones(5, 8)).sum()),
]


@pytest.mark.parametrize(("culprit", "loss"), MIXING)
def test_an_op_that_mixes_rows_is_named(culprit, loss):
    with pytest.raises(autopar.StrategyError, match=rf"(?s){culprit}.*Set microbatches=2"):
        autopar.plan(_Tiny(loss), dict(pipeline=2, microbatches=4), zoo.pairs(0, 0), 2)


def test_batch_statistics_refuse_a_split_and_running_ones_do_not():
    model, strategy = _Tiny(lambda m, h, y: h.sum(), nn.BatchNorm1d(8)), dict(pipeline=2, microbatches=4)
    model.middle.num_batches_tracked = None
    with pytest.raises(autopar.StrategyError, match="middle computes batch statistics"):
        autopar.plan(model, strategy, zoo.pairs(0, 0), 2)
    assert autopar.plan(model.eval(), strategy, zoo.pairs(0, 0), 2).microbatches == 4


def test_a_global_pool_with_channels_last_is_split():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    images = torch.ones(5, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    strategy = dict(pipeline=2, microbatches=4)
    assert autopar.plan(model, strategy, images, 2, loss_fn=lambda output, _: output.mean()).microbatches == 4
