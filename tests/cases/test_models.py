"""Models of every build train as under DDP, at every stage and partition."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from tests.cases.scripts import Net, TiedLM, loop
from tests.models import features, seeded, tokens
from tests.oracle import STRATEGIES, adamw, assert_close, assert_equals_ddp, train, whole_state
from tests.ranks import on_ranks


@on_ranks(2)
def test_an_embedding_tied_to_the_head_stays_tied(rank):
    model = assert_equals_ddp(rank, TiedLM, loop(tokens))
    assert model.lm_head.weight is model.embed.weight


@pytest.mark.slow
@on_ranks(3)
def test_uneven_widths_under_fused_adamw(rank):
    assert_equals_ddp(rank, Net, loop(optimizer=adamw))


class OddShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.row = nn.Parameter(torch.rand(()) + 1), nn.Parameter(torch.randn(1, 5))
        self.transposed, self.empty = nn.Parameter(torch.randn(5, 8).T), nn.Parameter(torch.empty(0, 5))
        self.first, self.second = nn.Parameter(torch.randn(4, 5)), nn.Parameter(torch.randn(4, 5))

    def forward(self, x):
        # `first` and `second` get one and the same tensor as their gradient.
        y = (x @ self.transposed).tanh() * self.scale + self.row + (self.first + self.second)
        return torch.cat([y, self.empty]).square().mean() + self.transposed.reshape(-1)[3]


@on_ranks(3)
def test_scalar_transposed_one_row_and_empty_parameters(rank):
    assert_equals_ddp(rank, OddShapes, loop())


class TwoHeads(Net):
    def __init__(self):
        super().__init__()
        self.rare, self.never = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, use_rare=False):
        hidden = self.hidden(x)
        return (self.rare(hidden) if use_rare else hidden).square().mean()


@pytest.mark.slow
@on_ranks(2)
def test_a_head_used_on_one_step_is_untouched_while_idle(rank):
    def idle(module, step):
        return [module.rare.weight.grad is None, module.never.weight.grad is None]

    script = loop(lambda step, rank: features(step, rank) | dict(use_rare=step == 1), adamw, after_backward=idle)
    assert_equals_ddp(rank, TwoHeads, script)


class Adapted(Net):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.down, self.up = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)

    def forward(self, x):
        return self.hidden(x + self.up(self.down(x))).square().mean()


@on_ranks(2)
def test_adapters_on_a_frozen_base(rank):
    assert_equals_ddp(rank, Adapted, loop())


class Checkpointed(Net):
    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(lambda x, layer=layer: nn.functional.dropout(layer(x), 0.3).tanh(), x, use_reentrant=False)
        return x.square().mean()


@pytest.mark.slow
@on_ranks(2)
def test_gradient_checkpointing_with_dropout(rank):
    assert_equals_ddp(rank, Checkpointed, loop(before=lambda module, step: torch.manual_seed(10 * step + rank)))


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 3, 2, bias=False), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(9, 2)
        )
        self.register_buffer("seen", torch.randn(8))

    def forward(self, x):
        if self.training:
            self.seen.lerp_(x.mean(0).float(), 0.5)
        return self.net((x + self.seen).view(-1, 1, 2, 4)).square().mean()


@pytest.mark.slow
@on_ranks(2)
def test_batch_norm_statistics_and_other_buffers_follow_rank_0(rank):
    def script(model, module, rank):
        losses = loop()(model, module, rank)
        module.eval()
        with torch.no_grad():
            return losses, model(**features(9, rank))

    assert_equals_ddp(rank, Normalised, script, [*STRATEGIES, dict(zero=3, recompute="full")])


@on_ranks(2)
def test_an_average_kept_in_a_copy(rank):
    def script(model, module, rank):
        inside = autopar.unsharded if model is module else torch.no_grad
        with inside(module) if model is module else inside():
            average = copy.deepcopy(module)

        def update(module, step):
            with torch.no_grad():
                for mean, parameter in zip(average.parameters(), module.parameters()):
                    mean.lerp_(parameter, 0.5)

        loop(before=update)(model, module, rank)
        return average.state_dict(), average(**features(0, 0))

    model = assert_equals_ddp(rank, Net, script)
    assert_close(copy.deepcopy(model).state_dict(), whole_state(model))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.attention = nn.LSTM(4, 6, batch_first=True), nn.MultiheadAttention(6, 2, batch_first=True)
        self.norm = nn.utils.parametrizations.weight_norm(nn.Linear(6, 3))

    def forward(self, x):
        y, _ = self.lstm(x.view(-1, 2, 4))
        return self.norm(self.attention(y, y, y)[0]).square().mean()


@pytest.mark.slow
@on_ranks(2)
def test_lstm_attention_and_parametrisations(rank):
    assert_equals_ddp(rank, Recurrent, loop(), STRATEGIES[::3], opaque=True)


@on_ranks(2)
def test_two_compiled_models_in_one_loss_and_gradients_for_inputs(rank):
    class Encoder(Net):
        def forward(self, x):
            return self.hidden(x)

    results = []
    for wrap in (
        nn.parallel.DistributedDataParallel,
        *(lambda m, z=z: autopar.compile(m, dict(zero=z)) for z in range(4)),
    ):
        torch.manual_seed(rank)
        first, second = wrap(Encoder()), wrap(Net())
        optimizer = adamw([*first.parameters(), *second.parameters()])
        for step in range(3):
            x = torch.randn(4, 8, generator=seeded(step, rank), requires_grad=True)
            loss = second(first(x))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append((loss.detach(), x.grad))
        assert_close(results[-1], results[0])


@on_ranks(2)
def test_unsharded_shows_plain_weights_and_keeps_edits(rank):
    for strategy in STRATEGIES:
        torch.manual_seed(0)
        plain, model = Net(), None
        model = autopar.compile(copy.deepcopy(plain), strategy)
        assert type(model) is Net and list(model.state_dict()) == list(plain.state_dict())
        with autopar.unsharded(model):
            assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
            for each in (model, plain):
                each.layers[0].weight.data.mul_(2)
                each.layers[1].bias.data = torch.ones(50)
            if rank == 0:
                assert_close(model(**features(0, 0)), plain(**features(0, 0)))
        assert_close(train(model, features, rank, steps=1)[0], plain(**features(0, rank)), strategy)
