"""Tensors that share a parameter's memory go on sharing it."""

import pytest
import torch
from torch import nn

import autopar
from autopar.capture.ties import Tie, find_ties
from tests.cases.scripts import loop
from tests.models import features
from tests.oracle import assert_equals_ddp
from tests.ranks import on_ranks


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.mix, self.decode = nn.Linear(8, 5), nn.Linear(5, 5), nn.Linear(5, 8)
        self.again = nn.Linear(5, 5)
        self.decode.weight = nn.Parameter(self.encode.weight.t())
        self.again.weight.data = self.mix.weight.data
        self.offset = self.encode.bias.detach()
        self.register_buffer("first", self.mix.bias.data[:1])

    def forward(self, x):
        hidden = self.again(self.mix(self.encode(x).tanh() * self.offset).tanh()) + self.first
        return (self.decode(hidden) - x).square().mean()


def _accumulate_and_clip(model, module, rank):
    def before(module, step):
        with model.no_sync():
            model(**features(step + 5, rank, rows=2 + step)).backward()

    def clip(module, step):
        return nn.utils.clip_grad_norm_(module.parameters(), 0.3).item()

    return loop(before=before, after_backward=clip)(model, module, rank)


@on_ranks(2)
def test_ties_last_at_every_stage(rank):
    assert_equals_ddp(rank, Autoencoder, _accumulate_and_clip, [dict(zero=0)])
    with pytest.warns(UserWarning, match=r"again\.weight and mix\.weight share memory, as do 3 more"):
        strategies = [dict(zero=1), dict(zero=2, partition="use_order"), dict(zero=3)]
        assert_equals_ddp(rank, Autoencoder, _accumulate_and_clip, strategies)


@on_ranks(2)
def test_a_pipeline_and_the_meta_device_refuse_a_tie(rank):
    with torch.device("meta"):
        model = Autoencoder()
    with pytest.raises(autopar.UsageError, match="share memory on the meta device"):
        autopar.compile(model, dict(zero=3))
    model = Autoencoder()
    before = model.mix.weight.clone()
    with pytest.raises(autopar.Error, match=r"again\.weight and mix\.weight share memory"):
        autopar.compile(model, dict(pipeline=2))
    assert torch.equal(model.again.weight, before) and type(model.mix.weight) is nn.Parameter


def test_a_forward_that_writes_a_weight_through_a_buffer_is_refused():
    class Writing(Autoencoder):
        def forward(self, x):
            self.first.add_(1)
            return super().forward(x)

    with pytest.raises(autopar.CaptureError, match=r"mix\.bias and first share memory, and forward writes"):
        autopar.plan(Writing(), dict(zero=0), features(0, 0), 2)


def test_only_views_with_an_element_in_common_are_tied():
    flat, model = torch.zeros(6, 4), nn.Module()
    model.top, model.left, model.right = map(nn.Parameter, (flat[:2], flat[2:, :2], flat[2:, 2:]))
    model.same, model.listed = model.top, [model.left]
    assert find_ties(model) == []
    model.listed.append(flat[5, 3:].view(torch.uint8)[1:])
    assert find_ties(model) == [Tie("right", "listed[1]")]
