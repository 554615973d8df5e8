"""Nothing is frozen into a graph: each change is either noticed, or runs eagerly. The oracle is the plain model."""

import copy
import functools
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import autopar
from autopar.capture.cache import MAX_CAPTURES
from tests.oracle import assert_close, engine_of
from tests.ranks import on_ranks


class Host(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.before, self.inner, self.after = nn.Linear(4, 4), inner, nn.Linear(4, 4)

    def forward(self, x):
        return self.after(self.inner(self.before(x))).square().mean()


class Inner(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.calls, self.history, self.table = 0, [], np.ones(4, np.float32)
        self.plain = torch.ones(4)
        self.register_buffer("total", torch.zeros(4))

    def linear(self, x):
        return super().forward(x)


class Counts(Inner):
    def forward(self, x):
        self.calls += 1
        return self.linear(x) * self.calls


class CountsOnItsClass(Inner):
    count = 0

    def forward(self, x):
        CountsOnItsClass.count += 1
        return self.linear(x) * CountsOnItsClass.count


class Appends(Inner):
    def forward(self, x):
        self.history.append(x.detach().mean())
        return self.linear(x) + sum(self.history)


class RebindsBuffer(Inner):
    def forward(self, x):
        self.total = self.total + x.detach().mean(0)
        return self.linear(x) + self.total


class AssignsData(Inner):
    def forward(self, x):
        self.total.data = self.total + 1
        return self.linear(x) + self.total


class DrawsFromNumpy(Inner):
    def forward(self, x):
        return self.linear(x) * np.random.rand()


class Iterates(Inner):
    def __init__(self):
        super().__init__()
        self.counter = iter([1, 2, 3, 4, 5, 6])

    def forward(self, x):
        return self.linear(x) * next(self.counter)


class Selects(Inner):
    def forward(self, x):
        return self.linear(x[x[:, 0] > x[:, 0].median() - x[0, 1].abs()])


class FirstCallDiffers(Inner):
    started = None

    def forward(self, x):
        scale, self.started = 1 if self.started else 3, True
        return self.linear(x) * scale


class WritesViews(Inner):
    def forward(self, x):
        y = self.linear(x)
        row = y[0]
        y[:, 1:].mul_(2)
        self.total[1:] += x.detach().sum()
        return y + row + self.total


class ReadsTables(Inner):
    def forward(self, x):
        return self.linear(x) * torch.tensor(self.table) * self.plain


class ReadsItsChild(Host):
    def forward(self, x):
        return super().forward(x) * self.inner.calls


def _run(model, change=None):
    CountsOnItsClass.count = 0
    np.random.seed(0)
    seen = []
    for step in range(4):
        if change:
            change(model, step)
        loss = model(torch.randn(3 + step // 2, 4, generator=torch.Generator().manual_seed(step)))
        loss.backward()
        seen.append(loss.detach())
    return seen, [parameter.grad for parameter in model.parameters()], list(model.buffers())


def _compare(model, change=None):
    """Returns the opaque modules, and the warnings."""
    expected = _run(copy.deepcopy(model), change)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(_run(autopar.compile(model, {}), change), expected, type(model.inner).__name__)
    opaque = {path for found in engine_of(model).captures for path in found.opaque}
    return opaque, [str(warning.message) for warning in caught if warning.category is autopar.OpaqueWarning]


@on_ranks(1)
def test_only_the_smallest_module_runs_eagerly(rank):
    for inner in (Counts, CountsOnItsClass, Appends, RebindsBuffer, AssignsData, DrawsFromNumpy, FirstCallDiffers):
        opaque, warned = _compare(Host(inner()))
        assert opaque == {"inner"} and len(warned) == 1 and f"{__file__}:" in warned[0], (inner, opaque, warned)
    line = Counts.forward.__code__.co_firstlineno + 1
    assert f"changes calls, at {__file__}:{line}" in _compare(Host(Counts()))[1][0]


@on_ranks(1)
def test_the_caller_runs_eagerly_too_when_it_must(rank):
    for model in (Host(Selects()), Host(Iterates()), ReadsItsChild(Counts())):
        assert "" in _compare(model)[0]


@on_ranks(1)
def test_writes_through_views_and_edited_tables_are_traced(rank):
    def edit(model, step):
        model.inner.table[0] = step // 2
        model.inner.plain = model.inner.plain + 1

    assert _compare(Host(WritesViews())) == (set(), [])
    assert _compare(Host(ReadsTables()), edit) == (set(), [])


@on_ranks(1)
def test_a_loss_stored_on_a_module_reaches_the_weights(rank):
    class Stores(Inner):
        def forward(self, x):
            y = self.linear(x)
            self.auxiliary = y.abs().mean()
            return y

    plain = Host(Stores())
    model = autopar.compile(copy.deepcopy(plain), {})
    for each in (plain, model):
        with warnings.catch_warnings(action="ignore"):
            for _ in range(2):
                (each(torch.ones(2, 4)) + each.inner.auxiliary).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


@on_ranks(1)
def test_restless_values_stop_causing_captures_and_each_says_why(rank):
    class Scales(Inner):
        def forward(self, x, factor=1):
            return self.linear(x) * self.calls * factor

    for change in ("attribute", "argument"):
        model = autopar.compile(Scales(), {})
        with pytest.warns(autopar.OpaqueWarning):
            for step in range(1, 20):
                model.calls, factor = (step, 1) if change == "attribute" else (1, float(step))
                assert_close(model(torch.ones(4), factor=factor), step * (model.weight.sum(1) + model.bias))
        reasons = engine_of(model).captures.reasons
        assert len(reasons) <= 6
        assert ("calls changed from 1 to 2" if change == "attribute" else "not tensors changed") in reasons[1]


@on_ranks(1)
def test_hooks_that_pile_up_count_unless_they_only_require_a_gradient(rank):
    def requires(module, args, output):
        output.requires_grad_(True)

    def doubles(module, args, output):
        return output * 2

    doubles.__module__ = "peft"  # so that it is traced
    for hook, count in ((requires, 2), (doubles, 4)):
        model = Host(nn.Linear(4, 4))
        assert _compare(model, lambda model, _, hook=hook: model.inner.register_forward_hook(hook)) == (set(), [])
        assert len(engine_of(model).captures.reasons) == count


@on_ranks(1)
def test_the_cache_is_bounded(rank):
    model = autopar.compile(nn.PReLU(), {})
    with torch.no_grad():
        for ndim in range(MAX_CAPTURES + 2):
            model(torch.ones([1] * ndim))
    assert len(list(engine_of(model).captures)) == MAX_CAPTURES


@on_ranks(1)
def test_results_keep_their_structure(rank):
    @dataclass
    class Output:
        values: dict
        rows: int
        given: torch.Tensor

    class Returns(Inner):
        def forward(self, x):
            return Output({"y": (self.linear(x), None), "weight": self.weight}, x.shape[0], x)

    model = autopar.compile(Returns(), {})
    for rows in (2, 3, 5):
        output = model(x := torch.randn(rows, 4))
        assert type(output) is Output and output.rows == rows and output.values["y"][1] is None
        assert_close((output.given, output.values["y"][0]), (x, model.linear(x)))
    output.values["weight"].sum().backward()
    assert torch.equal(model.weight.grad, torch.ones(4, 4)) and model.bias.grad is None
    assert len(engine_of(model).captures.reasons) == 2


@on_ranks(1)
def test_what_cannot_equal_ddp_is_refused(rank):
    class Clamps(Inner):
        def forward(self, x):
            self.weight.data.clamp_(-0.1, 0.1)
            return self.linear(x)

    class ClampsEagerly(Clamps):
        def forward(self, x):
            return super().forward(x * x.sum().item())

    compile = functools.partial(autopar.compile, strategy={})
    for inner in (Clamps, ClampsEagerly):
        with pytest.raises(autopar.CaptureError, match="writes to a weight"), warnings.catch_warnings(action="ignore"):
            compile(Host(inner()), strategy=dict(compute_dtype="bfloat16"))(torch.ones(2, 4))
    model = compile(Host(Inner()))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):  # the model's own error, as it is
        model(torch.ones(2, 5))
    model.after.weight = nn.Parameter(torch.ones(4, 4))
    with pytest.raises(autopar.UsageError, match=r"after\.weight was added or replaced"):
        model(torch.ones(2, 4))
    with pytest.raises(autopar.UsageError, match="compiled already"):
        compile(model)
    with pytest.raises(autopar.StrategyError, match="sparse=False"):
        autopar.plan(nn.Embedding(3, 3, sparse=True), dict(pipeline=2), torch.tensor([1]), 2)
