"""Habits of real models and scripts, on two ranks. The oracle is DDP."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from tests.cases.scripts import Net, loop
from tests.models import features
from tests.oracle import assert_equals_ddp, sgd
from tests.ranks import on_ranks

STAGES = [dict(zero=zero) for zero in (0, 1, 3)]


@on_ranks(2)
def test_gradients_for_inputs_between_accumulation_steps(rank):
    def script(model, module, rank):
        optimizer = sgd(module.parameters())
        for step in range(4):
            x = features(step, rank)["x"].requires_grad_()
            with contextlib.nullcontext() if step % 2 else model.no_sync():
                (push,) = torch.autograd.grad(module(x), x)
                model(x.detach() + push).backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()

    assert_equals_ddp(rank, Net, script, STAGES)


class Criterion(nn.Module):
    def forward(self, hidden):
        count = hidden.new_full((), len(hidden))
        dist.all_reduce(count)
        return hidden.square().sum() / count.item()


class Detector(Net):
    def __init__(self):
        super().__init__()
        self.criterion = Criterion()

    def forward(self, x):
        return self.criterion(self.hidden(x))


@on_ranks(2)
def test_a_forward_that_communicates_while_one_rank_captures_again(rank):
    def batches(step, rank):
        return {"x": torch.randn(3 + step * rank, 8)}

    def seeded(module, step):
        torch.manual_seed(step + rank)

    assert_equals_ddp(rank, Detector, loop(batches, before=seeded), STAGES[1:], opaque=True)


class Unusual(Net):
    def __init__(self):
        super().__init__()
        self.phase = nn.Parameter(torch.randn(8, dtype=torch.cfloat))
        self.order = nn.Parameter(torch.randperm(8), requires_grad=False)

    def forward(self, x):
        return (self.hidden(x)[:, self.order] * self.phase.conj() + 1j).abs().mean()


@on_ranks(2)
def test_complex_and_integer_parameters_and_a_move_to_the_same_device(rank):
    def before(module, step):
        module.to("cpu").float()
        with torch.inference_mode():
            module(torch.ones(2, 8, requires_grad=True))

    assert_equals_ddp(rank, Unusual, loop(before=before), STAGES)


class Listed(Net):
    def __init__(self):
        super().__init__()
        self.decayed = tuple(layer.weight for layer in self.layers)

    def forward(self, x):
        return super().forward(x) + sum(weight.square().mean() for weight in self.decayed) * x.mean()


@on_ranks(2)
def test_weights_reached_through_a_tuple(rank):
    assert_equals_ddp(rank, Listed, loop(), STAGES[:1], opaque=True)
    with pytest.raises(autopar.CaptureError, match="through a tuple"):
        autopar.compile(Listed(), dict(zero=1))(torch.ones(2, 8))
