"""A refusal's advice works when it is followed. Each case trains one way that is refused, and then as it is advised."""

import contextlib
import functools

import pytest
import torch
from torch import nn

import autopar
from tests.eager.support import Block, Stack, in_order, rows
from tests.oracle import assert_close, sgd, train, train_plain
from tests.ranks import on_ranks

CASES = {}


def advises(words):
    def register(case):
        CASES[words] = case
        return case

    return register


def stack(route=in_order, block=Block):
    return Stack(route, 2, block)


def trains(rank, make, strategy, **options):
    """Train, and hold the losses to one plain process's."""
    torch.manual_seed(0)
    found = train(autopar.compile(make(), strategy, **options), rows, rank, steps=2)
    assert_close(found, train_plain(make, rows, 2, steps=2)[0][rank])


@advises("Run the model once before autopar.compile")
def lazy_module(rank, follow):
    def make():
        model = stack(block=functools.partial(nn.LazyLinear, 8))
        if follow:
            model(**rows(0, 0))
        return model

    trains(rank, make, dict(zero=3))


@advises("build it again and load its weights")
def second_strategy(rank, follow):
    first = autopar.compile(stack(), dict(zero=3))
    second = stack() if follow else first
    second.load_state_dict(first.state_dict())
    assert_close(autopar.compile(second, dict(zero=1))(**rows(0, rank)), first(**rows(0, rank)))


@advises("cast or move the model before `autopar.compile`")
def casting(rank, follow):
    model = autopar.compile(stack().double() if follow else stack(), dict(zero=3)).double()
    assert model(rows(0, rank)["x"].double()).dtype is torch.float64


@advises("Finish building the model first")
def late_parameter(rank, follow):
    model = stack() if follow else autopar.compile(stack(), dict(zero=3))
    model.layers.append(Block())
    (autopar.compile(model, dict(zero=3)) if follow else model)(**rows(0, rank)).backward()


@advises("keep it in a list")
def weight_in_a_tuple(rank, follow):
    def make():
        model = stack(lambda self, x: in_order(self, x) + self.kept[0])
        model.kept = (list if follow else tuple)([model.norm.bias])
        return model

    trains(rank, make, dict(zero=3))


@advises("train with zero=0 or 1")
def own_gradient(rank, follow):
    model = autopar.compile(stack(), dict(zero=1 if follow else 2))
    with model.no_sync():
        model(**rows(0, rank)).backward()
    assert model.norm.weight.grad.abs().sum() > 0


@advises("Leave that block first")
def step_while_unsharded(rank, follow):
    model = autopar.compile(stack(), dict(zero=3))
    optimizer = sgd(model.parameters())
    model(**rows(0, rank)).backward()
    with contextlib.nullcontext() if follow else autopar.unsharded(model):
        optimizer.step()


@advises("Run backward before the optimizer's step")
def step_before_backward(rank, follow):
    model = autopar.compile(stack(), dict(zero=3))
    optimizer = sgd(model.parameters())
    model(**rows(0, rank)).backward()
    work = [model(**rows(1, rank)).backward, optimizer.step]
    for each in work if follow else reversed(work):
        each()


@advises(r"Pass autopar.compile\(..., loss_fn=...\)")
def pipeline_without_a_loss(rank, follow):
    loss_fn = (lambda output, batch: output.square().mean()) if follow else None
    model = autopar.compile(nn.Sequential(Block(), Block()), dict(pipeline=2), loss_fn=loss_fn)
    model(torch.ones(4, 8)).backward()


class Clamp(nn.Module):
    def forward(self, x):
        return x / 2 if x.max().item() > 100 else x * 1


@advises("Move that code into a submodule")
def pipeline_with_an_eager_root(rank, follow):
    def make():
        model = stack(lambda self, x: in_order(self, self.clamp(x) if follow else Clamp.forward(self, x)))
        model.clamp = Clamp()
        return model

    trains(rank, make, dict(pipeline=2))


@advises("Pass example=")
def pipeline_on_the_meta_device(rank, follow):
    with torch.device("meta"):
        model = stack()
    autopar.compile(model, dict(pipeline=2), example=rows(0, 0) if follow else None)(**rows(0, rank)).backward()


@advises("Keep one Parameter, and transpose or detach it in forward")
def pipeline_with_a_tie(rank, follow):
    def make():
        model = stack(lambda self, x: in_order(self, x) @ (self.square.t() if follow else self.transposed))
        model.square = nn.Parameter(torch.randn(8, 8))
        model.transposed = None if follow else nn.Parameter(model.square.t())
        return model

    trains(rank, make, dict(pipeline=2))


@advises("Use bfloat16")
def pipeline_in_float16(rank, follow):
    model = autopar.compile(stack(), dict(pipeline=2, compute_dtype="bfloat16" if follow else "float16"))
    model(**rows(0, rank)).backward()


@advises("Make that edit in the training loop")
def write_under_compute_dtype(rank, follow):
    def shrink(self):
        self.norm.weight.data.mul_(0.9)

    model = stack(in_order if follow else lambda self, x: shrink(self) or in_order(self, x))
    model = autopar.compile(model, dict(zero=3, compute_dtype="bfloat16"))
    if follow:
        shrink(model)
    model(**rows(0, rank)).backward()


@advises("Compute that gradient inside the model's forward")
def second_derivative(rank, follow):
    def with_slope(self, x):
        x = x.clone().requires_grad_()
        y = in_order(self, x)
        return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    if follow:
        trains(rank, functools.partial(stack, with_slope), dict(zero=3))
    else:
        autopar.compile(stack(), dict(zero=3))(**rows(0, rank)).backward(create_graph=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::autopar.OpaqueWarning")
@on_ranks(2)
def test_following_the_advice_works(rank):
    for words, case in CASES.items():
        with pytest.raises(autopar.Error, match=words):
            case(rank, follow=False)
        case(rank, follow=True)


@on_ranks(2)
def test_a_closure_may_end_an_accumulation(rank):
    def run(model):
        optimizer = sgd(model.parameters())
        with model.no_sync():
            model(**rows(0, rank)).backward()
        optimizer.step(lambda: model(**rows(1, rank)).backward())
        return model(**rows(2, rank)).detach()

    torch.manual_seed(0)
    expected = run(nn.parallel.DistributedDataParallel(stack()))
    for zero in (0, 1, 3):
        torch.manual_seed(0)
        assert_close(run(autopar.compile(stack(), dict(zero=zero))), expected)
