"""Validation raises no false alarm, and changes no bit of training."""

import functools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import autopar
from autopar.runtime.validation import comparison
from autopar.runtime.validation.sketches import Quantity, Sketches
from tests import models
from tests.eager.support import Stack, in_order, rows
from tests.oracle import engine_of, loss_of, sgd, whole_state
from tests.ranks import on_ranks
from tests.validation.support import Around, alarms_during, breaking


def validations(model):
    return autopar.explain(model).validations


def assert_changes_no_bit(rank, make, batches, strategy, steps=3, seen=lambda model: None):
    """Train with and without validation, and return the validated model."""
    results = []
    for validate in (False, True):
        torch.manual_seed(rank)
        random.seed(rank)
        model = autopar.compile(make(), strategy | dict(validate=validate))
        optimizer, losses = sgd(model.parameters()), []
        for step in range(steps):
            losses.append(loss_of(model(**batches(step, rank))))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        tensors = [losses, whole_state(model), torch.get_rng_state()]
        results.append((tensors, random.random(), seen(model), autopar.explain(model).captures))
        assert bool(validations(model)) == validate
    torch.testing.assert_close(results[0][0], results[1][0], atol=0, rtol=0)
    assert results[0][1:] == results[1][1:]
    assert all("equal to eager code;" in line for line in validations(model)), validations(model)
    return model


def _gpt2():
    return models.gpt2(resid_pdrop=0.1, embd_pdrop=0.1, attn_pdrop=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [
        dict(zero=3, compute_dtype="bfloat16", recompute="full"),
        dict(pipeline=2, microbatches=4),
        pytest.param(dict(zero=1, outputs=["loss"]), marks=pytest.mark.slow),
    ],
    ids=str,
)
@on_ranks(2)
def test_a_transformer_with_dropout(rank, strategy):
    assert_changes_no_bit(rank, _gpt2, functools.partial(models.padded_tokens, rows=4), strategy)


class Counts(nn.Linear):
    """Runs eagerly, and never does the same twice."""

    def __init__(self):
        super().__init__(8, 8)
        self.calls, self.norm = [], nn.BatchNorm1d(8)

    def forward(self, x):
        self.calls.append(random.random())
        return nn.functional.dropout(self.norm(super().forward(x)), 0.2) * (1 + self.calls[-1] / len(self.calls))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::autopar.OpaqueWarning")
@on_ranks(2)
def test_buffers_hooks_and_opaque_modules_see_nothing_of_it(rank):
    hooked = []

    def make():
        model = Stack(in_order, 0)
        model.layers += [
            nn.Linear(8, 8),
            nn.BatchNorm1d(8),
            Counts(),
            nn.Dropout(0.3),
            nn.Linear(8, 8),
            nn.Linear(8, 8),
        ]
        hooked.clear()
        model.layers[4].register_forward_hook(lambda module, args, output: hooked.append("forward"))
        model.layers[4].register_full_backward_hook(lambda *_: hooked.append("backward"))
        model.layers[0].weight.register_hook(lambda _: hooked.append("gradient"))
        return model

    def seen(model):
        return list(hooked), model.layers[2].calls

    for strategy in (dict(zero=0), dict(zero=3, recompute="full")):
        assert_changes_no_bit(rank, make, rows, strategy, seen=seen)


@on_ranks(1)
def test_the_scripts_graph_and_gradients_are_left_alone(rank):
    def run(validate):
        torch.manual_seed(0)
        model, outside = Around(lambda self, x: x * self.condition), nn.Linear(8, 8)
        model.middle.condition = outside(torch.ones(8))
        autopar.compile(model, dict(validate=validate))
        x = outside(rows(0, rank)["x"]).tanh()
        (model(x) + model(x[:2])).backward()
        return [parameter.grad for parameter in (*outside.parameters(), *model.parameters())]

    torch.testing.assert_close(run(True), run(False), atol=0, rtol=0)


@on_ranks(1)
def test_validations_thin_out_and_explain_lists_them(rank):
    model = autopar.compile(Around(lambda self, x: x), {})
    for _ in range(300):
        model(**rows(0, rank)).backward()
    with torch.no_grad():
        model(**rows(0, rank))
    training, evaluation = validations(model)
    assert training.startswith("Calls 1, 16, 256: equal to eager code; outputs, buffers and 5 weights' gradients")
    assert evaluation.startswith("Call 301: equal to eager code; outputs and buffers")
    assert training in str(autopar.explain(model))


@on_ranks(1)
def test_validation_can_be_turned_off(rank):
    model = autopar.compile(Around(lambda self, x: x), dict(validate=False, passes=[breaking("middle")]))
    assert alarms_during(lambda: model(**rows(0, rank)))[1] == [] and validations(model) == ()


@on_ranks(1)
def test_a_difference_that_rounding_explains_is_no_alarm(rank):
    """The compiled code scales by one step of float32, and the model magnifies that a thousand times and more."""

    def sensitive():
        torch.manual_seed(0)
        return Around(lambda self, x: (x * 3e4).sin())

    nudge = breaking("first", lambda node: node.target is torch.ops.aten.addmm.default and _nudge(node))
    model = autopar.compile(sensitive(), dict(passes=[nudge]))
    model(**rows(0, rank))
    assert float(validations(model)[0].split()[-1].rstrip(".")) > 1e-4


def _nudge(node):
    node.kwargs = {"alpha": 1 + 2**-23}
    return True


@on_ranks(1)
def test_a_validation_that_does_not_fit_is_skipped_and_says_so(rank):
    def run_out(*_):
        raise torch.OutOfMemoryError

    comparison.run_eagerly = run_out
    model = autopar.compile(Around(lambda self, x: x), {})
    model(**rows(0, rank)).backward()
    assert validations(model) == ("Call 1: not validated, as eager code runs out of memory.",)
    assert not engine_of(model).latest.trace.opaque


@on_ranks(1)
def test_a_call_that_fails_eagerly_too_raises_its_own_error(rank):
    model = autopar.compile(nn.Embedding(4, 4), {})
    with pytest.raises(IndexError):
        model(torch.tensor([7]))
    model(torch.tensor([3]))
    assert "Call 2: equal to eager code" in validations(model)[-1]


@given(st.integers(2, 3000), st.integers(0, 2**31), st.sampled_from([torch.float32, torch.float64, torch.complex64]))
def test_sketches_estimate_the_distance_of_their_tensors(count, seed, dtype):
    generator, quantity = torch.Generator().manual_seed(seed), Quantity("it")
    first, step = (torch.randn(count, 3, generator=generator, dtype=dtype) for _ in range(2))

    def distance(*terms):
        ours, theirs = Sketches(), Sketches()
        for term in terms:
            ours.add(quantity, term)
        theirs.add(quantity, first)
        return ours.distances(theirs)[quantity]

    assert distance(first.t().contiguous().t()) == 0 and distance(first - step, step) < 1e-5
    for other in (first + step / 100, first.roll(1, 0)):
        assert 0.5 < distance(other) / float((other - first).norm() / first.norm()) < 2
