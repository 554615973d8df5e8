"""A module that runs eagerly gathers and reduces layer by layer, whatever its code does with those layers."""

import functools
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from tests import models
from tests.cases.scripts import loop
from tests.eager.support import SMALL, STAGES, Block, Stack, eagerly, in_order, rows, through
from tests.oracle import assert_equals_ddp, sgd
from tests.ranks import on_ranks

ZERO_3 = eagerly([STAGES[3]])


def backwards(self, x):
    return through(self.layers[::-1], x)


def twice(self, x):
    return in_order(self, x) * in_order(self, x.flip(0))


def by_the_data(self, x):
    return through([layer for layer, value in zip(self.layers, x[0]) if value > -0.3], x)


def by_the_rank(self, x):
    return through([self.layers[index] for index in ([0, 1, 2, 3, 4], [3, 1, 1], [])[dist.get_rank()]], x)


def reading_weights(self, x):
    first, last = self.layers[0].up.weight, self.layers[-1].down.weight.t()
    return in_order(self, x @ last.t() @ first) @ first.t() @ last


def checkpointed(self, x, reentrant=False):
    x = self.layers[0](x)
    for pair in (self.layers[1:3], self.layers[3:]):
        x = checkpoint(through, pair, x, use_reentrant=reentrant)
    return x


def with_a_force(self, x):
    x = x.clone().requires_grad_()
    (force,) = torch.autograd.grad(in_order(self, x).square().sum(), x, create_graph=True)
    return force


def with_collectives(self, x):
    for index, layer in enumerate(self.layers):
        if index != dist.get_rank():
            x = layer(x)
        mean = x.detach().mean()
        dist.all_reduce(mean)
        x = x - mean / 3
    return x


ROUTES = [in_order, backwards, twice, by_the_data, by_the_rank, reading_weights, checkpointed, with_a_force]


@pytest.mark.slow
@on_ranks(3)
def test_any_route_through_the_layers_equals_ddp(rank):
    for route in (*ROUTES, with_collectives):
        assert_equals_ddp(rank, functools.partial(Stack, route), loop(rows), ZERO_3, opaque=True)


@pytest.mark.slow
@on_ranks(3)
def test_any_route_under_the_other_strategies(rank):
    others = [*STAGES[:3:2], dict(zero=3, partition="use_order", **SMALL), dict(zero=3, overlap=False)]
    for route in (*ROUTES, with_collectives):
        assert_equals_ddp(rank, functools.partial(Stack, route), loop(rows), eagerly(others), opaque=True)


@pytest.mark.slow
@on_ranks(2)
def test_accumulation_hooks_and_a_second_backward(rank):
    def script(model, module, rank):
        optimizer, seen = sgd(module.parameters()), []
        module.layers[1].up.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        for step in range(3):
            with model.no_sync():
                loss = model(**rows(step + 5, rank))
                loss.backward(retain_graph=True)
                loss.backward()
            x = rows(step, rank)["x"].requires_grad_()
            model(x).backward()
            with torch.no_grad():
                seen += [x.grad, model(x)]
            optimizer.step()
            optimizer.zero_grad()
        return seen

    for route in (in_order, twice):
        assert_equals_ddp(rank, functools.partial(Stack, route), script, eagerly(STAGES[1::2]), opaque=True)


@pytest.mark.slow
@on_ranks(2)
def test_a_stack_between_traced_layers_and_a_rank_that_traces_it_all(rank):
    class Host(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.stack, self.last = Block(), Stack(by_the_data), nn.Linear(1, 1)
            self.skips = rank == 1

        def forward(self, x):
            x = self.first(x)
            return self.last((x.mean() if self.skips else self.stack(x))[None]).sum()

    assert_equals_ddp(rank, Host, loop(rows), STAGES[2:], opaque=True)


@on_ranks(2)
def test_a_language_model_with_tied_and_frozen_weights(rank):
    def make():
        model = models.llama(num_hidden_layers=3, tie_word_embeddings=True)
        model.model.layers[1].requires_grad_(False)
        model.gradient_checkpointing_enable()
        return model

    script = loop(lambda step, rank: models.padded_tokens(step, rank, 2, 6 + step + rank))
    assert_equals_ddp(rank, make, script, ZERO_3, opaque=True)


@pytest.mark.slow
@on_ranks(2)
def test_only_a_few_layers_are_whole_at_once(rank):
    def peak(depth):
        make = functools.partial(Block, 8, 20_000)
        model = autopar.compile(Stack(in_order, depth, make), ZERO_3[0])
        model(**rows(0, rank)).backward()
        model.zero_grad()
        gc.collect()  # or an earlier model's gradients could be freed within the profile
        with torch.profiler.profile(profile_memory=True) as profile:
            model(torch.ones(1, 8)).backward()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        sizes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
        return sizes.cumsum(0).max().item() / sum(p.nbytes for p in make().parameters())

    with pytest.warns(autopar.OpaqueWarning):
        assert peak(24) - peak(8) < 16  # each further layer adds half of its gradient, and neither of them whole


@on_ranks(2)
def test_a_weight_that_outlives_its_call_is_refused(rank):
    kept = []

    def keeps(self, x):
        kept.append(self.layers[2].up.weight)
        return in_order(self, x)

    with pytest.warns(autopar.OpaqueWarning):
        autopar.compile(Stack(keeps), ZERO_3[0])(**rows(0, rank)).backward()
    with pytest.raises(autopar.CaptureError, match="no longer gathered"):
        kept[0].sum()
