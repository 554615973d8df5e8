"""Stages own their weights, a tied weight has two owners, and without an example all is placed at the first call."""

import functools

import pytest
import safetensors.torch
import torch
from torch import nn

import autopar
from tests import ranks
from tests.checkpoint.support import adamw, assert_same, batch, build, contents, shard_files, train


class Stack(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(7, 5)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Dropout(dropout)) for _ in range(4))
        self.head = nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        h = self.embed(ids)
        for layer in self.layers:
            h = layer(h)
        return nn.functional.cross_entropy(self.head(h), ids)


def _built(strategy, seed, example):
    torch.manual_seed(seed)
    model = autopar.compile(Stack(0.2), strategy, example=example)
    return model, adamw(model)


def _resume(rank, world_size, folder, strategy):
    model, optimizers = _built(strategy, rank, None)
    untrained = contents(model)
    autopar.save(folder / "untrained", model)
    train(model, optimizers, rank, range(2))
    autopar.save(folder / "trained", model, optimizers)
    autopar.export(folder, model)
    saved = contents(model, optimizers)
    train(model, optimizers, rank, range(2, 4))
    expected = contents(model, optimizers)
    for example in (None, batch(0, rank)):
        model, optimizers = _built(strategy, 50 + rank, example)
        autopar.load(folder / "trained", model, optimizers)
        train(model, optimizers, rank, range(2, 4))
        assert_same(contents(model, optimizers), expected, (strategy, example))
    autopar.load(folder / "plain", model, optimizers)
    return untrained, saved, contents(model, optimizers)


@pytest.mark.slow
def test_a_pipeline_resumes_bit_for_bit_and_trades_checkpoints_with_one_process(tmp_path):
    plain = functools.partial(build, None, make=Stack)
    model, optimizers = plain(seed=9)
    train(model, optimizers, 0, range(1))
    autopar.save(tmp_path / "plain", model, optimizers)
    expected = contents(model, optimizers)
    for world_size, strategy in ((2, dict(pipeline=2)), (4, dict(pipeline=2, zero=1))):
        untrained, saved, loaded = ranks.run(world_size, _resume, tmp_path, strategy)[0]
        assert_same(loaded, expected)
        model, optimizers = plain()
        autopar.load(tmp_path / "untrained", model)
        assert_same(contents(model), untrained)
        autopar.load(tmp_path / "trained", model, optimizers)
        assert_same(contents(model, optimizers), saved)
        assert_same(safetensors.torch.load_file(tmp_path / "model.safetensors"), contents(model))
        parts = [
            item for file in shard_files(tmp_path / "trained") for item in safetensors.torch.load_file(file).items()
        ]
        stored = sum(tensor.numel() for key, tensor in parts if key.startswith("model/"))
        assert stored == sum(parameter.numel() for parameter in model.parameters())
