"""What DDP trains and no graph can hold: writes to weights, sparse gradients, and second derivatives."""

import functools
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import autopar
from tests import models
from tests.cases.scripts import Net, loop
from tests.eager.support import STAGES, Block, Stack, eagerly, in_order, rows
from tests.oracle import assert_equals_ddp, sgd
from tests.ranks import on_ranks


class Distils(nn.Module):
    def __init__(self, assigns):
        super().__init__()
        self.assigns, self.student, self.teacher = assigns, Block(), Block().requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            for ours, theirs in zip(self.student.parameters(), self.teacher.parameters()):
                if self.assigns:
                    theirs.data = theirs.data * 0.7 + ours.data * 0.3
                else:
                    theirs.lerp_(ours, 0.3)
        return (self.student(x) - self.teacher(x)).square().mean()


def pruned():
    def mask(module, args):
        module.weight.data.mul_(module.weight.abs() > 0.1)

    model = Net()
    model.layers[0].register_forward_pre_hook(mask)
    prune.l1_unstructured(model.layers[1], "weight", 0.3)
    return model


def normed():
    model = Net()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        nn.utils.weight_norm(model.layers[0])
    nn.utils.spectral_norm(model.layers[1])
    parametrizations.weight_norm(model.layers[2])
    return model


@pytest.mark.slow
@on_ranks(2)
def test_forward_writes_to_weights(rank):
    for make in (functools.partial(Distils, False), functools.partial(Distils, True), pruned):
        assert_equals_ddp(rank, make, loop(rows), STAGES, opaque=True)


@pytest.mark.slow
@on_ranks(2)
def test_hooks_that_compute_a_weight(rank):
    assert_equals_ddp(rank, normed, loop(rows), STAGES, opaque=True)


@on_ranks(2)
def test_writes_that_cannot_be_kept_are_refused(rank):
    def own(self, x):
        self.layers[0].up.weight.data.add_(x.mean())
        return in_order(self, x)

    with warnings.catch_warnings(action="ignore", category=autopar.OpaqueWarning):
        with pytest.raises(autopar.CaptureError, match="compute_dtype"):
            autopar.compile(Distils(False), dict(compute_dtype="bfloat16"))(**rows(0, rank))
        with pytest.raises(autopar.UsageError, match="differ"):
            model = autopar.compile(Stack(own), dict(zero=2))
            loop(rows)(model, model, rank)


@pytest.mark.slow
@on_ranks(3)
def test_sparse_embeddings(rank):
    class Looks(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.block = nn.Embedding(models.VOCABULARY, 8, sparse=True), Block()

        def forward(self, ids):
            return self.block(self.table(ids)).square().mean()

    def script(model, module, rank):
        optimizers = [torch.optim.SparseAdam(module.table.parameters(), 0.01), sgd(module.block.parameters())]
        for step in range(3):
            with model.no_sync():
                model(models.tokens(step + 3, rank, 1, 4)["input_ids"]).backward()
            model(models.tokens(step, rank, 2, 3 + step)["input_ids"]).backward()
            assert module.table.weight.grad.is_sparse
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return []

    assert_equals_ddp(rank, Looks, script, STAGES, opaque=True)


def critic():
    first = parametrizations.spectral_norm(nn.Linear(8, 16))
    return nn.Sequential(first, nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))


@pytest.mark.slow
@on_ranks(2)
def test_a_gradient_penalty(rank):
    def script(model, module, rank):
        optimizer, seen = sgd(module.parameters()), []
        for step in range(3):
            torch.manual_seed(step + 5 * rank)
            x = rows(step, rank)["x"].requires_grad_()
            score = model(x).sin()
            (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
            (score.mean() + (slope.norm(dim=1) - 1).square().mean() / 10).backward()
            seen += [slope.detach(), x.grad, torch.rand(1), nn.utils.clip_grad_norm_(module.parameters(), 1.0)]
            optimizer.step()
            optimizer.zero_grad()
        return seen

    assert_equals_ddp(rank, critic, script, STAGES)


@on_ranks(2)
def test_a_penalty_on_the_gradient_of_weights(rank):
    def script(model, module, rank):
        optimizer, seen = sgd(module.parameters()), []
        for step in range(3):
            loss = model(**rows(step, rank))
            own = torch.autograd.grad(loss, list(module.layers[1].parameters()), create_graph=True)
            (loss + sum(gradient.square().sum() for gradient in own)).backward()
            seen += [gradient.detach() for gradient in own]
            optimizer.step()
            optimizer.zero_grad()
        return seen

    assert_equals_ddp(rank, Net, script, STAGES)


@on_ranks(1)
def test_second_derivatives_that_a_replay_cannot_give_are_refused(rank):
    def slope(strategy, requires_grad=True, between=lambda model: None):
        model, x = autopar.compile(critic(), strategy), torch.randn(4, 8, requires_grad=requires_grad)
        with warnings.catch_warnings(action="ignore", category=autopar.OpaqueWarning):
            score = model(x).sum()
        between(model)
        return torch.autograd.grad(score, x if requires_grad else model[3].weight, create_graph=True)

    for obstacle, given in {
        "3 runs eagerly": dict(strategy=dict(opaque=["3"])),
        "none of its inputs": dict(strategy={}, requires_grad=False),
        "training changed": dict(strategy={}, between=nn.Module.eval),
        "weight was modified": dict(strategy={}, between=lambda model: model[3].bias.detach().add_(1)),
    }.items():
        with pytest.raises(autopar.UsageError, match=obstacle):
            slope(**given)
    with pytest.raises(autopar.UsageError, match=r"weights' \.grad"), warnings.catch_warnings(action="ignore"):
        autopar.compile(Net(), {})(torch.ones(2, 8)).backward(create_graph=True)


class Freezes(Block):
    def __init__(self, at=None):
        super().__init__()
        self.at, self.calls = at, 0

    def forward(self, x):
        if self.at is not None:
            self.calls += 1
        if self.at in (None, self.calls):
            self.up.requires_grad_(False)
            self.down.bias.requires_grad = False
        return super().forward(x)


@pytest.mark.slow
@on_ranks(2)
def test_a_weight_that_forward_freezes_stays_frozen(rank):
    def script(model, module, rank):
        return loop(rows)(model, module, rank), [parameter.requires_grad for parameter in module.parameters()]

    for at, strategies in ((None, STAGES[::3]), (2, [STAGES[0], *eagerly(STAGES[3:])])):
        make = functools.partial(Stack, in_order, 2, functools.partial(Freezes, at))
        assert_equals_ddp(rank, make, script, strategies, opaque=bool(at))
