"""Habits of real models and scripts, on one rank. The oracle is the plain model."""

import copy
import gc
import types
import warnings
import weakref

import pytest
import torch
from torch import nn

import autopar
from tests.capture.support import eager_modules
from tests.capture.test_guards import Host, Inner, _compare
from tests.oracle import assert_close, engine_of
from tests.ranks import on_ranks

scale = None  # a script's variable, which `Scaled.forward` does not read


def _same(model, script, **strategy):
    """Returns the compiled model."""

    def results(each):
        torch.manual_seed(0)
        return script(each), [p.grad for p in each.parameters()], list(each.buffers())

    expected = results(copy.deepcopy(model))
    with warnings.catch_warnings(action="ignore", category=autopar.OpaqueWarning):
        assert_close(results(autopar.compile(model, strategy)), expected, type(model).__name__)
    return model


def _steps(model):
    losses = [model(torch.randn(3, 4)) for _ in range(2)]
    for loss in losses:
        loss /= 2
        loss.backward()
    return losses


class Scaled(Inner):
    scale = 2

    def forward(self, x):
        return self.linear(x) * self.scale


@on_ranks(1)
def test_a_global_named_like_an_attribute_causes_no_capture(rank):
    model = Host(Scaled())
    assert _compare(model, lambda _, step: globals().update(scale=step)) == (set(), [])
    assert len(engine_of(model).captures.reasons) == 2  # the first shape, and any


@on_ranks(1)
def test_rebound_tensors_are_noticed_and_stop_causing_captures(rank):
    class Measures(Inner):
        def forward(self, x):
            return self.linear(x) * len(self.plain)

    class Sums(Inner):
        def forward(self, x):
            return self.linear(x) * self.plain.sum()

    class Nests(Inner):
        def forward(self, x):
            return self.linear(x) * self.mask.mask

    def grow(model):
        for step in range(1, 9):
            model.inner.plain = torch.ones(step) / step
            model(torch.ones(2, 4)).mul(0.1).backward()

    def mask(model, step):
        model.inner.mask.mask = torch.tensor(step)

    for inner in (Measures, Sums):
        assert len(engine_of(_same(Host(inner()), grow)).captures.reasons) == 5
    model = Host(Nests())
    model.inner.mask = types.SimpleNamespace(mask=torch.tensor(0))
    _compare(model, mask)


@on_ranks(1)
def test_an_argument_given_twice_is_one_object(rank):
    class Attends(Inner):
        def forward(self, query, key):
            return self.linear(query * key).mean() * (2 if query is key else 1)

    class Calls(Host):
        def forward(self, query, key):
            return self.inner(query, key)

    def script(model):
        x, y = torch.randn(3, 4, requires_grad=True), torch.randn(4).expand(3, 4)
        losses = [model(*pair) for pair in ((x, x), (x, y), (y, y))]
        sum(losses).backward()
        return losses, x.grad

    _same(Attends(), script)
    _same(Attends(), script, opaque=[""])
    _same(Calls(Attends()), script, opaque=["inner"])


@on_ranks(1)
def test_a_forward_that_seeds_or_forks_the_generator(rank):
    class Seeds(Inner):
        def forward(self, x):
            torch.manual_seed(1)
            return self.linear(x) * torch.rand(4)

    class Forks(Inner):
        def forward(self, x):
            with torch.random.fork_rng([]):
                noise = torch.rand(4)
            return self.linear(x) * noise + torch.rand(4)

    class Owns(Inner):
        def forward(self, x):
            return self.linear(x) * torch.rand(4, generator=torch.Generator().manual_seed(1))

    for inner in (Seeds, Forks, Owns):
        _same(Host(inner()), _steps)


@on_ranks(1)
def test_custom_functions_tensor_hooks_and_gradients_inside_forward(rank):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: -gradient)

    class Mixes(Inner):
        def forward(self, x):
            y = self.linear(Reverse.apply(x)).tanh()
            y.register_hook(lambda gradient: gradient + 1)
            with torch.no_grad():
                target = self.linear(y)
            (force,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            return y * target + force

    _same(Host(Mixes()), _steps)
    _same(Host(Mixes()), _steps, recompute="full")


@on_ranks(1)
def test_recomputation_reads_no_buffer_that_was_written_since(rank):
    class Renormalises(nn.BatchNorm1d):
        def forward(self, x):
            return (x - self.running_mean).sin() + super().forward(x)

    class Shifts(Inner):
        def forward(self, x):
            return (self.linear(x) + self.total).sin()

    class Advances(Inner):
        def forward(self, x):
            self.total.add_(1)
            return self.linear(x)

    class ReadsFirst(Host):
        def forward(self, x):
            return self.after(self.inner((self.before(x) + self.inner.total).sin())).mean()

    _same(Host(Renormalises(4)), _steps, recompute="full")
    _same(ReadsFirst(Advances()), _steps, recompute="full", opaque=["inner"])

    def edits_before_backward(model):
        loss = model(torch.ones(2, 4))
        model.inner.total += 1
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    _same(Host(Shifts()), edits_before_backward, recompute="full")


@on_ranks(1)
def test_complex_weights_in_an_opaque_module(rank):
    class Rotates(Inner):
        def __init__(self):
            super().__init__()
            self.phase = nn.Parameter(torch.randn(4, dtype=torch.cfloat))

        def forward(self, x):
            return (self.linear(x) * (1 + 2j) * self.phase.conj()).real

    for opaque in ([], ["inner"]):
        _same(Host(Rotates()), _steps, opaque=opaque)


@on_ranks(1)
def test_a_forward_sees_the_gradients_that_have_accumulated_but_cannot_clear_them(rank):
    class Reads(Inner):
        def forward(self, x):
            return self.linear(x) if self.bias.grad is None else self.linear(x) * self.bias.grad.sigmoid()

    class Clears(Inner):
        def forward(self, x):
            self.zero_grad()
            return self.linear(x)

    def accumulate(model):
        losses = []
        for rows in (3, 4, 5):
            losses.append(model(torch.ones(rows, 4)))
            losses[-1].backward()
        return losses

    _same(Host(Reads()), accumulate)
    with pytest.raises(autopar.CaptureError, match="zero_grad"), warnings.catch_warnings(action="ignore"):
        accumulate(autopar.compile(Host(Clears()), {}))


@on_ranks(1)
def test_what_a_forward_does_to_its_weights_is_refused(rank):
    class Unfreezes(Inner):
        def forward(self, x):
            self.bias.requires_grad_()
            return self.linear(x)

    class Descends(Inner):
        def forward(self, x):
            self.linear(x.detach()).sum().backward()
            return self.linear(x)

    class ResetsLater(Inner):
        def forward(self, x):
            self.calls += 1
            if self.calls == 2:
                self.weight.data[0] = 0
            return self.linear(x)

    # `_steps` runs both forwards first, so the later one overwrites a weight that the first backward needs.
    for inner, message in ((Unfreezes, "requires_grad"), (Descends, "calls backward"), (ResetsLater, "modified in")):
        for opaque in ([], ["inner"]):
            model = Host(inner())
            model.inner.bias.requires_grad_(False)
            with pytest.raises(autopar.Error, match=message), warnings.catch_warnings(action="ignore"):
                _steps(autopar.compile(model, dict(opaque=opaque)))


@on_ranks(1)
def test_batches_and_outputs_are_freed_without_the_collector(rank):
    class Returns(Host):
        def forward(self, x):
            y = self.after(self.inner(self.before(x)))
            return y.square().mean(), y

    def run(model, how):
        x = torch.randn(3, 4)
        with torch.set_grad_enabled(how != "evaluated"):
            loss, y = model(x)
        if how == "logged":
            loss.backward()
        return how == "logged" and loss, [weakref.ref(tensor.untyped_storage()) for tensor in (x, y)]

    warnings.simplefilter("ignore", autopar.OpaqueWarning)
    gc.disable()
    for opaque in ([], ["inner"], [""]):
        model = autopar.compile(Returns(Scaled()), dict(opaque=opaque))
        for how in ("logged", "dropped", "evaluated"):
            run(model, how)  # captures
            _loss, memory = run(model, how)
            assert [each() for each in memory] == [None, None], (opaque, how)
        weight = weakref.ref(model.after.weight.untyped_storage())
        del model
        gc.collect()
        assert weight() is None, opaque


@on_ranks(1)
def test_what_no_node_records_runs_eagerly(rank):
    def assigns_data(_, x):
        y = x.sin()
        y.data = y.data * 0.5
        return y

    def changes_the_default_dtype(_, x):
        torch.set_default_dtype(torch.float64)
        small = (torch.ones(4) + 1e-10) - 1
        torch.set_default_dtype(torch.float32)
        return x * (small * 1e10).float()

    def swallows_the_refusal(_, x):
        try:
            torch.manual_seed(1)
        except BaseException:
            return x
        return x * torch.rand(4)

    for function in (assigns_data, changes_the_default_dtype, swallows_the_refusal):
        assert eager_modules(function, lengths=[5, 5], validate=False) == {"middle"}


@on_ranks(1)
def test_an_output_retains_its_gradient_if_forward_says_so(rank):
    class Retains(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            hidden.retain_grad()
            return hidden

    class Returns(Host):
        def forward(self, x):
            hidden = self.inner(self.before(x))
            return self.after(hidden).square().mean(), hidden

    def gradient(model):
        loss, hidden = model(torch.ones(3, 4))
        (loss + hidden.sum()).backward()
        return hidden.grad

    warnings.simplefilter("ignore", autopar.OpaqueWarning)
    plain = Returns(Retains(4, 4))
    for opaque in ([], ["inner"], [""]):
        assert_close(gradient(autopar.compile(copy.deepcopy(plain), dict(opaque=opaque))), gradient(plain))
