"""The script calls submodules and other methods, with gradients."""

import functools

import pytest
import torch
from torch import nn

import autopar
from tests import models
from tests.cases.scripts import Net, TiedLM
from tests.eager.support import STAGES, rows
from tests.oracle import assert_close, assert_equals_ddp, sgd, whole_state
from tests.ranks import on_ranks, run


def tokens(step, rank):
    return models.tokens(step, rank, 2, 5 + step + 3 * rank)["input_ids"]


def training(loss_of, accumulates=False):
    def script(model, module, rank):
        optimizer, seen = sgd(module.parameters()), []
        for step in range(3):
            if accumulates:
                with model.no_sync():
                    loss_of(model, module, step + 3, rank).backward()
            loss = loss_of(model, module, step, rank)
            loss.backward()
            seen += [loss.detach(), nn.utils.clip_grad_norm_(module.parameters(), 0.5)]
            optimizer.step()
            optimizer.zero_grad()
        return seen

    return script


@pytest.mark.slow
@on_ranks(2)
def test_embeddings_are_looked_up_before_the_call(rank):
    def loss_of(model, module, step, rank):
        ids = tokens(step, rank)
        return model(inputs_embeds=module.get_input_embeddings()(ids) * 1.5, labels=ids).loss

    make = functools.partial(models.llama, num_hidden_layers=1, tie_word_embeddings=True)
    assert_equals_ddp(rank, make, training(loss_of, accumulates=True), STAGES[::3])


class Fused(torch.autograd.Function):
    """Sums the weight's gradient in forward, as fused losses do."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.of_weight, ctx.of_hidden = torch.zeros_like(weight), []
        for chunk in hidden.split(3):
            logits = chunk @ weight.t()
            ctx.of_weight += logits.t() @ chunk
            ctx.of_hidden.append(logits @ weight)
        return (hidden @ weight.t()).square().sum() / 2

    @staticmethod
    def backward(ctx, tangent):
        return torch.cat(ctx.of_hidden) * tangent, ctx.of_weight * tangent


@pytest.mark.slow
@on_ranks(3)
def test_a_head_runs_in_chunks_of_which_each_rank_has_its_own_number(rank):
    def chunked(model, module, step, rank):
        ids = tokens(step, rank)
        pairs = zip(model(ids)["hidden"].flatten(0, 1).split(4), ids.flatten().split(4))
        return sum(nn.functional.cross_entropy(hidden @ module.lm_head.weight.t(), ids) for hidden, ids in pairs)

    def fused(model, module, step, rank):
        return Fused.apply(model(tokens(step, rank))["hidden"].flatten(0, 1), module.lm_head.weight) / 100

    for loss_of in (chunked, fused):
        assert_equals_ddp(rank, TiedLM, training(loss_of, accumulates=True), STAGES)


@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_method_is_all_that_the_script_calls(world_size):
    run(world_size, _encode)


def _encode(rank, world_size):
    def train(model, ranks, clip):
        optimizer = sgd(model.parameters())
        for step in range(3):
            for each in ranks:
                penalty = model.layers[0].weight.square().sum() * (1 + each // 2)
                ((model.hidden(**rows(step, each)).sin().mean() + penalty / 100) / len(ranks)).backward()
            clip(model)
            optimizer.step()
            optimizer.zero_grad()

    torch.manual_seed(0)
    train(plain := Net(), range(world_size), lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    for strategy in [*STAGES, dict(zero=3, shard_degree=2)]:
        torch.manual_seed(rank)
        train(model := autopar.compile(Net(), strategy), [rank], lambda model: autopar.clip_grad_norm_(model, 0.1))
        assert_close(whole_state(model), plain.state_dict(), strategy)
        weights, x = [model.layers[1].weight, plain.layers[1].weight], rows(0, rank)["x"]
        own = [torch.autograd.grad(each.hidden(x).sum(), weight) for each, weight in zip((model, plain), weights)]
        assert_close(*own, strategy)


@on_ranks(2)
def test_ranks_that_call_other_submodules_get_an_error(rank):
    heads = autopar.compile(nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(2)), dict(zero=1))
    with pytest.raises(autopar.Error):
        heads[rank](torch.ones(1, 4)).sum().backward()


@on_ranks(2)
def test_a_gradient_that_was_edited_before_it_was_averaged_is_refused(rank):
    model = autopar.compile(Net(), dict(zero=0))
    model.hidden(**rows(0, rank)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with pytest.raises(autopar.UsageError, match=r"autopar\.clip_grad_norm_"):
        sgd(model.parameters()).step()
