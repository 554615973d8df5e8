"""A backward of the model's own making trains as under DDP, or is refused."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import autopar
from tests import models, oracle
from tests.ranks import on_ranks


class _AddLoss(torch.autograd.Function):
    """How mixtures of experts inject their balancing loss."""

    forward = staticmethod(lambda ctx, x, loss: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: (gradient, torch.ones(())))


class _Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -0.5 * gradient)


def _hooked(hook):
    def middle(x):
        x.register_hook(hook)
        return x

    return middle


MIDDLES = {
    "balancing loss": lambda x: _AddLoss.apply(x, x.softmax(-1).mean(0).square().sum()),
    "mean as a loss": lambda x: _AddLoss.apply(x, x.square().mean()),
    "clamp": _hooked(lambda gradient: gradient.clamp(-0.002, 0.002)),
    "centre": _hooked(lambda gradient: gradient - gradient.mean(0)),
    "normalise": _hooked(lambda gradient: gradient / gradient.norm()),
    "shift": _hooked(lambda gradient: gradient + 0.01),
    "reverse": _Reverse.apply,
}
MIXING, LINEAR = {"balancing loss", "centre", "normalise"}, {"centre", "reverse"}


class _Middle(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        x = x * 1
        return self.function(x) if x.requires_grad else x


class _Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.layers, self.middle = nn.ModuleList(nn.Linear(8, 8) for _ in range(4)), middle

    def forward(self, x):
        hidden = self.middle(self.layers[1](self.layers[0](x).tanh()))
        return (self.layers[3](self.layers[2](hidden).tanh()) - 1).square().mean()


def _batch(step, rank):
    return models.features(step, rank, rows=3 + step)


def _train(model, module, rank, scale=1.0):
    optimizer = oracle.sgd(module.parameters())
    for step in range(3):
        (model(**_batch(step, rank)) * scale).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("name", ["balancing loss", "mean as a loss", "clamp", "centre"])
@on_ranks(2)
def test_a_custom_backward_trains_as_under_ddp(rank, name):
    script = functools.partial(_train, scale=0.25 if name in LINEAR else 1.0)
    oracle.assert_equals_ddp(rank, lambda: _Net(MIDDLES[name]), script, [dict(pipeline=2, schedule="1F1B")])


@pytest.mark.slow
@on_ranks(4)
def test_pipelines_side_by_side(rank):
    oracle.assert_equals_ddp(rank, lambda: _Net(MIDDLES["clamp"]), _train, [dict(pipeline=2, zero=2, microbatches=4)])


@pytest.mark.parametrize("name", MIDDLES)
def test_what_is_proven_of_a_backward(name):
    def plan(microbatches):
        return autopar.plan(_Net(MIDDLES[name]), dict(pipeline=2, microbatches=microbatches), _batch(1, 0), 2)

    if name in MIXING:
        with pytest.raises(autopar.StrategyError, match="mixes rows"):
            plan(4)
    assert plan(2 if name in MIXING else 4).trace.linear == (name in LINEAR)


class _Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(models.VOCABULARY, 8), nn.Parameter(torch.randn(20, 8))
        self.norm, self.mix, self.head = nn.LayerNorm(8), nn.Conv1d(8, 24, 1), nn.Linear(8, models.VOCABULARY)

    def forward(self, input_ids, labels):
        hidden = self.norm(self.embed(input_ids) + self.places[: input_ids.shape[1]])
        parts = self.mix(hidden.transpose(1, 2)).transpose(1, 2).contiguous()[:, None].chunk(3, -1)
        hidden = hidden + _Reverse.apply(functional.scaled_dot_product_attention(*parts, is_causal=True)[:, 0])
        logits = self.head(functional.gelu(hidden))
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@on_ranks(2)
def test_common_layers_still_split_around_a_custom_function(rank):
    strategy = dict(pipeline=2, microbatches=4, schedule="1F1B")
    model = oracle.assert_equals_plain(rank, 2, _Attending, models.tokens, [strategy])
    assert oracle.engine_of(model).latest.trace.linear


@pytest.mark.filterwarnings("ignore::autopar.OpaqueWarning")
@on_ranks(2)
def test_another_loss_scale_is_refused(rank):
    for name, opaque in (("clamp", []), ("clamp", ["middle"]), ("reverse", ["middle"])):
        net = _Net(_Middle(MIDDLES[name]))
        model = autopar.compile(net, dict(pipeline=2, microbatches=2, opaque=opaque))
        with pytest.raises(autopar.UsageError, match=r"scales the loss by 0\.5"):
            _train(model, model, rank, scale=0.5)


@on_ranks(2)
def test_the_loss_may_be_scaled_around_an_eager_module_of_torch_s_ops(rank):
    script, strategy = functools.partial(_train, scale=0.25), dict(pipeline=2, microbatches=2, opaque=["layers.2"])
    for middle in (torch.sin, MIDDLES["reverse"]):
        oracle.assert_equals_ddp(rank, functools.partial(_Net, middle), script, [strategy], opaque=True)


def test_the_experts_of_transformers_are_proven_linear():
    make, batch = models.MODELS["mixtral"]
    assert autopar.plan(make(), dict(pipeline=2, microbatches=2), batch(0, 0), 2).trace.linear
