"""Integer arguments that change from call to call. The oracle is the plain model."""

import copy
import json
import math
import warnings

import numpy as np
import torch
from torch import nn

import autopar
from autopar.capture.cache import PATIENCE
from tests import models, oracle
from tests.ranks import on_ranks

MANY = (5, 9, 2, 700, 3, 41, 8, 12)
ODD = (5, 9, 0, 1, -1, -7, True, -2, 6, False, -300, 2, 1)
LAST_SCALE = {}


class Scale(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, n, **others):
        return self.function(x, n, **others)


class Host(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.inner = nn.Parameter(torch.rand(4)), Scale(function)

    def forward(self, x, n, **others):
        return self.inner(x * self.weight, n, **others).sin().mean(), n


def captures(function, values, lengths=(4,), others=lambda step: {}, **strategy):
    """Hold `Host(function)` to the plain model. Returns how many captures it took, and what ran eagerly."""
    plain = Host(function)
    model = autopar.compile(copy.deepcopy(plain), strategy)
    for step, n in enumerate(values):
        x, results = torch.randn(3, lengths[step % len(lengths)], 4), []
        for each in (plain, model):
            each.zero_grad()
            with warnings.catch_warnings(action="ignore", category=autopar.OpaqueWarning):
                loss, returned = each(x, n, **others(step))
            loss.backward()
            assert returned == n and type(returned) is type(n)
            results.append((loss, each.weight.grad))
        oracle.assert_close(results[1], results[0], f"line {function.__code__.co_firstlineno}, n={n}")
    cache = oracle.engine_of(model).captures
    return len(cache.reasons), {path for found in cache for path in found.opaque}


class Reverses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, n):
        ctx.n = n
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / -ctx.n, None


@on_ranks(1)
def test_any_number_of_values_takes_two_captures(rank):
    for function in (
        lambda x, n: x,
        lambda x, n: x / n + torch.arange(n).float().mean() / n,
        lambda x, n: x * (2 if isinstance(n, int) else 1) * 0.9**n,
        Reverses.apply,
    ):
        assert captures(lambda x, n, function=function: function(x, n), MANY) == (2, set())
    assert captures(lambda x, n: x[:, 1:n] / n, (3, 4, 5, 6, 7, 3), lengths=(8, 9, 11)) == (2, set())
    assert captures(lambda x, n: x / n if n % 2 else x, MANY, opaque=["inner"]) == (2, {"inner"})


@on_ranks(1)
def test_branches_small_values_and_bools_take_one_capture_each(rank):
    assert captures(lambda x, n: x * min(1.0, n / 10), MANY) == (3, set())
    assert captures(lambda x, n: x * (n // 2 + n % 3 + (n is True)) / 300, ODD) == (8, set())


@on_ranks(1)
def test_floats_are_compared_as_python_rounds_them(rank):
    assert 10 * 0.7 * 0.1 * 100 == 70 != 10 * (0.7 * 0.1 * 100)
    assert not captures(lambda x, n: x if n * 0.7 * 0.1 * 100 < 70 else -x, (3, 4, 5, 10, 6))[1]


@on_ranks(1)
def test_code_that_cannot_take_a_symbol_gets_the_number(rank):
    def remembers(x, n):
        return x * LAST_SCALE.setdefault(x.requires_grad and n > 5, n / 10)

    for function in (
        lambda x, n: x * (2 if type(n) is int else 1),
        lambda x, n: x * (2 if n.__class__.__name__ == "int" else 1),
        lambda x, n: x * (2 if np.isscalar(n) else 1),
        lambda x, n: x * {2: 3}.get(n, 1),
        lambda x, n: x * {"2": 3}.get(f"{n}", 1),
        lambda x, n: x * len(json.dumps(n)) * math.log(n),
        lambda x, n: x * torch.tensor(n) / 10,
        remembers,
    ):
        assert not captures(function, (5, 19, 2))[1]
    assert captures(lambda x, n: x * len(range(n)) / 700, MANY) == (PATIENCE + 2, {""})


@on_ranks(1)
def test_a_key_with_few_values_leaves_the_other_integers_symbols(rank):
    count, eager = captures(lambda x, n, task: x / n * {2: 1, 3: 5}[task], MANY, others=lambda s: dict(task=2 + s % 2))
    assert count == 3 and not eager


@on_ranks(2)
def test_each_rank_of_a_pipeline_passes_its_own_value_to_its_microbatches(rank):
    class Stages(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

        def forward(self, x, n):
            for layer in self.layers:
                x = layer(x).roll(n, 1) * (3 / n)
            return x.square().mean()

    def batches(step, rank):  # in one batch, `n` happens to be the number of rows
        return models.features(step, rank, rows=4 + step % 3) | dict(n=3 + step + rank)

    strategy = dict(pipeline=2, schedule="1F1B", microbatches=4)
    model = oracle.assert_equals_plain(rank, 2, Stages, batches, [strategy], steps=6)
    assert len(oracle.engine_of(model).captures.variant(splits=True).reasons) == 2
