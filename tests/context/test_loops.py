"""What a script does around a model whose sequence is dealt out gives DDP's result, or a clear error on every rank."""

import functools

import pytest
import torch
from torch import nn

import autopar
from tests import models
from tests.oracle import assert_close, assert_equals_ddp, sgd, train, whole_state
from tests.ranks import on_ranks
from tests.tensor.test_loops import accumulating

from .sequences import WIDTH, Attention, Decoder, Function, attending

CONTEXT = dict(context=2)


def batch_for(rank):
    return functools.partial(models.tokens, rank=rank // 2, length=9)


@on_ranks(4)
def test_accumulation_under_no_sync(rank):
    assert_equals_ddp(rank, attending, functools.partial(accumulating, batch=batch_for(rank)), [CONTEXT])


def own_losses(model, module, rank):
    """Each rank makes its loss of other outputs, with a scale of its own and a penalty."""
    optimizer, seen = sgd(module.parameters()), []
    for step in range(3):
        output = model(**batch_for(rank)(step))
        loss = output[("loss", "logits")[step * rank % 2]].square().mean() * (1 + rank) / 10
        (loss + module.head.weight.square().sum() / 100).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            seen += output["logits"].detach(), model(**batch_for(rank)(step))["logits"]
    return seen


@on_ranks(2)
def test_losses_that_differ_between_the_members(rank):
    assert_equals_ddp(rank, attending, own_losses, [CONTEXT])


@on_ranks(2)
def test_a_loss_in_chunks_takes_the_mean_of_the_members_scales(rank):
    def script(model, module, rank):
        (model(**models.tokens(0, 0, length=600))["loss"] * (1 + rank)).backward()
        sgd(module.parameters()).step()

    make = functools.partial(Decoder, vocabulary=8200, positions=600)
    model = assert_equals_ddp(rank, make, script, [CONTEXT | dict(outputs=["loss"])])
    assert autopar.explain(model).savings


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.attention = nn.Linear(4, WIDTH), nn.BatchNorm1d(WIDTH), Attention("bidirectional")

    def forward(self, x):
        return self.attention(self.norm(self.first(x).transpose(1, 2)).transpose(1, 2), None)


@on_ranks(2)
def test_gradients_of_inputs_and_running_statistics(rank):
    def script(model, module, rank):
        x = torch.randn(2, 7, 4, generator=models.seeded(0, 0), requires_grad=True)
        model(x).square().sum().backward()
        return x.grad

    assert_equals_ddp(rank, Features, script, [CONTEXT])


@on_ranks(2)
def test_a_module_that_runs_eagerly_gets_all_positions(rank):
    def script(model, module, rank):
        return train(model, lambda step, rank: batch_for(rank)(step), rank)

    make = functools.partial(attending, "causal", "window")
    model = assert_equals_ddp(rank, make, script, [CONTEXT | dict(zero=3, opaque=["blocks.0.mixer"])], opaque=True)
    assert "blocks.0.mixer: gets operands whole, since it runs eagerly" in str(autopar.explain(model))


class Dropping(Decoder):
    def forward(self, input_ids, labels):
        ones = torch.ones_like(self.table(input_ids))
        return [block.mixer(ones, None) for block in self.blocks]


@on_ranks(2)
def test_positions_are_dropped_each_by_itself_and_rows_as_a_whole(rank):
    torch.manual_seed(0)  # alike on both ranks
    by_row = Function(lambda x: x * (torch.rand(x.shape[0], 1, 1) < 0.5))
    model = autopar.compile(Dropping(Function(nn.Dropout()), by_row), CONTEXT)
    elements, rows = model(**models.tokens(0, 0, rows=30))
    assert len(elements.transpose(0, 1).unique(dim=0)) == 8
    assert rows.mean((1, 2)).unique().tolist() == [0, 1]


@on_ranks(2)
def test_members_with_different_batches_are_told(rank):
    model = autopar.compile(attending(), CONTEXT)
    assert autopar.data_parallel(model) == (0, 1)
    with pytest.raises(autopar.Error, match=r"same batch under context=2, but their calls differ.*data_parallel"):
        model(**models.tokens(0, 0, length=8 + rank))
    with pytest.raises(autopar.Error, match=r"same batch under context=2, but the values.*leave context out"):
        model(**models.tokens(0, rank))


@on_ranks(2)
def test_a_hook_on_a_parameter_is_refused(rank):
    model = autopar.compile(attending(), CONTEXT)
    with pytest.raises(autopar.Error, match="context group"):
        model.head.weight.register_hook(torch.neg)
        model(**models.tokens(0, 0))["loss"].backward()


@on_ranks(2)
def test_a_checkpoint_opens_without_the_context(rank, tmp_path):
    model = autopar.compile(attending(), CONTEXT | dict(zero=3))
    train(model, lambda step, rank: models.tokens(step, 0), rank, steps=1)
    autopar.save(tmp_path, model)
    other = autopar.compile(attending(), {})
    autopar.load(tmp_path, other)
    assert_close(whole_state(other), whole_state(model))
