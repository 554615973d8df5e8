"""Gradients that a chunked forward computes early, or from logits that are computed again, are eager code's."""

import copy
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import autopar
from tests import oracle
from tests.memory.heads import CLASSES, Tagger, batches, products_in_loops, small_chunks
from tests.ranks import on_ranks

ONLY_LOSS = dict(outputs=["loss"])


def products_if_equal(plain, script, strategy=ONLY_LOSS):
    """Hold the gradients of three steps against eager code's, and return the products in each loop."""

    def gradients(model):
        found = []
        for step in range(3):
            model.zero_grad()
            script(model, step).backward()
            found.append([weight.grad.clone() for weight in model.parameters() if weight.grad is not None])
        return found

    with small_chunks(), warnings.catch_warnings():
        warnings.simplefilter("ignore", autopar.OpaqueWarning)
        warnings.simplefilter("error", autopar.ValidationWarning)
        model = autopar.compile(copy.deepcopy(plain), strategy)
        torch.testing.assert_close(gradients(model), gradients(plain), equal_nan=True)
    return products_in_loops(oracle.engine_of(model).latest)


def scaled_loss(model, step):
    return model(**batches(step, 0))["loss"] / 8


def each_loss(logits, labels, **options):
    return F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1), reduction="none", **options)


@on_ranks(1)
def test_a_division_by_no_labels_gives_zeros_if_they_are_ignored_and_nan_if_they_are_masked(rank):
    def divided(model, step):
        batch = batches(step, 0)
        labels = batch["labels"].fill_(-100) if step != 1 else batch["labels"]
        return model(**batch)["loss"] / (labels >= 0).sum()

    def binary(logits, labels):
        return F.softplus(logits).masked_fill(labels[..., None] < 0, 0).sum()

    for loss, products in [
        (lambda z, y: F.cross_entropy(z.view(-1, CLASSES), y.view(-1), reduction="sum", label_smoothing=0.1), [3]),
        (lambda z, y: (each_loss(z, y.clamp(min=0)) * (y.view(-1) >= 0)).sum(), [3]),
        (binary, [1, 3]),
    ]:
        assert products_if_equal(Tagger(loss), divided) == products


class Injects(torch.autograd.Function):
    """Gives a second loss a gradient of its own, as the routers of Megatron do."""

    @staticmethod
    def forward(context, hidden, loss):
        context.shape = loss.shape
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, torch.ones(context.shape)


class Carrier(nn.Sequential):
    def forward(self, hidden, loss=None):
        hidden = super().forward(hidden)
        return hidden if loss is None else Injects.apply(hidden, loss)


class WithSecondLoss(Tagger):
    def __init__(self, of_logits):
        super().__init__()
        self.of_logits, self.layers = of_logits, nn.ModuleList(Carrier(*layer) for layer in self.layers)

    def forward(self, tokens, labels):
        hidden = self.layers[0](self.embedding(tokens))
        logits = self.head(hidden)
        each = each_loss(logits, labels)
        second = logits.logsumexp(-1).square().mean() if self.of_logits else each
        return dict(loss=each.mean() + self.layers[1](hidden, second).square().mean())


@on_ranks(1)
def test_a_gradient_that_a_later_layer_injects_is_not_scaled_with_the_loss(rank):
    assert products_if_equal(WithSecondLoss(of_logits=True), scaled_loss) == []
    assert products_if_equal(WithSecondLoss(of_logits=False), scaled_loss) == [1, 3]


class Average(nn.Module):
    """Its branch makes it run eagerly."""

    def __init__(self):
        super().__init__()
        self.register_buffer("running_var", torch.ones(1))

    def forward(self, losses):
        if losses.isfinite().all():
            self.running_var.lerp_(losses.mean(), 0.5)
        return losses


class Balanced(Tagger):
    def __init__(self, statistics):
        super().__init__(each_loss)
        self.statistics = statistics

    def forward(self, tokens, labels):
        losses = super().forward(tokens, labels)["loss"]
        self.statistics(losses.detach()[:, None])
        return dict(loss=(losses / self.statistics.running_var.clone()).mean())


@on_ranks(1)
def test_a_buffer_that_is_written_after_the_head_is_read_after_that(rank):
    for statistics in (Average(), nn.BatchNorm1d(1, affine=False)):
        assert products_if_equal(Balanced(statistics), scaled_loss) == [1, 3]


@on_ranks(1)
def test_logits_are_compared_with_their_maximum_only_in_the_run_that_found_it(rank):
    def margins(logits):
        return logits.amax(-1) - logits[..., 0]

    assert products_if_equal(Tagger(lambda z, y: margins(z).mean()), scaled_loss) == [3]
    assert products_if_equal(Tagger(lambda z, y: margins(z).mean()), scaled_loss, {}) == []
    assert products_if_equal(Tagger(lambda z, y: margins(z).mean(1).square().mean()), scaled_loss) == []
