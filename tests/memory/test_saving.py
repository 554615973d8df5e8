"""What forward keeps is chosen by cost, and changes no bit."""

import contextlib
import itertools
import random
import warnings
from unittest import mock

import networkx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import autopar
from autopar.cost import saving
from autopar.cost.saving import Activation, Computation, Problem
from autopar.passes.graph.recompute import choice
from tests import models, oracle
from tests.cost.stack import Stack, meta_stack, rows
from tests.ranks import on_ranks


@st.composite
def problems(draw):
    computations, activations = [], [Activation(None, draw(st.integers(0, 9)), draw(st.booleans()))]
    for position in range(draw(st.integers(1, 6))):
        reads = draw(st.sets(st.integers(0, len(activations) - 1), max_size=2))
        computations.append(Computation(draw(st.integers(1, 9)), tuple(reads), draw(st.integers(0, 2))))
        activations += [
            Activation(position, *each)
            for each in draw(st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=2))
        ]
    return Problem(tuple(computations), tuple(activations))


def kept(problem, chosen):
    read = {position for index in chosen for position in problem.computations[index].reads}
    needed = (each for position, each in enumerate(problem.activations) if each.wanted or position in read)
    return sum(each.nbytes for each in needed if each.maker not in chosen) + sum(
        problem.computations[i].copies for i in chosen
    )


@settings(max_examples=80, derandomize=True, deadline=None)
@given(problems(), st.fractions(0, 12, max_denominator=7))
def test_at_any_price_of_memory_an_option_is_as_good_as_any_set_of_ops(problem, price):
    def cost(chosen):
        return sum(problem.computations[index].nanoseconds for index in chosen) + price * kept(problem, chosen)

    every = range(len(problem.computations))
    best = min(cost(chosen) for count in range(len(every) + 1) for chosen in itertools.combinations(every, count))
    options = saving.options(problem)
    assert min(cost(option.computations) for option in options) == best
    assert all(option.nbytes == kept(problem, ()) - kept(problem, option.computations) for option in options)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(problems(), min_size=1, max_size=3), st.integers(0, 60))
def test_the_layers_together_spare_what_is_needed_or_all_that_they_can(layers, needed):
    options = list(map(saving.options, layers))
    spared = sum(option.nbytes for option in saving.cheapest(options, needed))
    assert spared >= min(needed, sum(each[-1].nbytes for each in options)) and (needed or not spared)


def test_a_layer_of_many_unlike_ops_is_not_cut_whole_for_each_option():
    count, draw = 200, random.Random(0).randint
    computations = tuple(Computation(draw(1, 10**6), (0,)) for _ in range(count))
    activations = (Activation(None, 0, True), *(Activation(each, draw(1, 10**6), True) for each in range(count)))
    with mock.patch.object(networkx, "minimum_cut", wraps=networkx.minimum_cut) as cut:
        assert len(saving.options(Problem(computations, activations))) == count + 1
    assert sum(len(call.args[0]) for call in cut.call_args_list) < 50 * count


def test_by_default_cheap_ops_are_recomputed_and_products_are_not():
    with torch.device("meta"):
        model = models.llama(hidden_size=512, intermediate_size=1408, num_attention_heads=8, use_cache=False)
    default, none = (
        autopar.plan(model, fields, models.tokens(0, 0, 4, 128), 2) for fields in ({}, {"recompute": "none"})
    )
    products = [
        len(plan.trace.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default))
        for plan in (default, none)
    ]
    assert products[0] == products[1] and not default.trace.reread
    assert default.trace.recomputed.nbytes >= 2 * 512 * (2 * 1408 + 4 * 512) * 4 - 2**16  # activation, gate, and norms
    assert 1 < autopar.explain(default).computation_seconds / autopar.explain(none).computation_seconds < 1.02


def test_a_tighter_limit_costs_more_time_and_is_met_closely():
    def report(**fields):
        return autopar.explain(autopar.plan(meta_stack(8, 256), fields, rows(2048, 256), 2))

    most, least = report(recompute="none"), report(recompute="full")
    limits = [int(least.bound_bytes + share * (most.bound_bytes - least.bound_bytes)) for share in (1, 0.75, 0.3, 0)]
    reports = [report(memory_limit=limit) for limit in limits]
    assert all(
        limit - 9 * 2**20 < each.bound_bytes <= limit for limit, each in zip(limits, reports)
    )  # one tensor: 8 MiB
    seconds = [each.step_seconds for each in reports]
    assert most.step_seconds == seconds[0] < seconds[1] < seconds[2] < seconds[3] <= least.step_seconds


@contextlib.contextmanager
def however_small():
    with mock.patch.multiple(choice, LEAST_BYTES=0, NEARLY_FREE=1):
        yield


def results(model, batch, meddle=lambda model, batch, output: None):
    torch.manual_seed(1)
    output = model(**batch)
    meddle(model, batch, output)
    output.loss.backward()
    return output.loss, [parameter.grad for parameter in model.parameters()], torch.rand(1)


@on_ranks(1)
def test_no_bit_changes(rank):
    def make():
        torch.manual_seed(0)
        return models.gpt2(resid_pdrop=0.2, attn_pdrop=0.2, use_cache=False)

    batch = models.tokens(0, 0, 16, 32)
    expected, leanest = results(make(), batch), autopar.explain(autopar.plan(make(), dict(recompute="full"), batch, 1))
    for fields in ({}, dict(memory_limit=leanest.bound_bytes)):
        with however_small():
            found = results(model := autopar.compile(make(), fields), batch)
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
        assert oracle.engine_of(model).latest.trace.recomputed.nbytes > 2**18


@on_ranks(1)
def test_by_default_edits_between_forward_and_backward_act_as_in_eager_code(rank):
    def meddle(model, batch, output):
        for parameter in model.parameters():
            parameter.data.mul_(1.5)
        output.hidden_states[1].data.add_(1)

    def make():
        torch.manual_seed(0)
        return models.llama(use_cache=False)

    batch = models.tokens(0, 0, 4, 16) | dict(output_hidden_states=True)
    with however_small():
        found = results(model := autopar.compile(make(), {}), batch, meddle)
    oracle.assert_close(found, results(make(), batch, meddle))
    assert oracle.engine_of(model).latest.trace.recomputed.nbytes


@on_ranks(2)
def test_a_larger_batch_recomputes_more_while_an_earlier_backward_is_still_due(rank):
    def script(model, module, rank):
        for counts in ((16,), (24,), (32, 1000), (40,)):
            batches = (torch.randn(n + rank, 64, generator=torch.Generator().manual_seed(n)) for n in counts)
            sum(map(model, batches)).backward()
            seen = [parameter.grad.norm() for parameter in module.parameters()]
            module.zero_grad()
        return seen

    limit = autopar.explain(autopar.plan(Stack(), dict(zero=3, recompute="selective"), rows(1001), 2)).bound_bytes
    model = oracle.assert_equals_ddp(rank, Stack, script, [dict(zero=3, memory_limit=limit)])
    assert autopar.explain(model, sizes={"batch": 1000}).bound_bytes <= limit
    assert oracle.engine_of(model).latest.trace.recomputed.nbytes


@pytest.mark.slow
@on_ranks(2)
def test_a_pipeline_recomputes_to_fit(rank):
    def batches(step, rank):
        return dict(x=torch.randn(600 - 40 * step, 64, generator=torch.Generator().manual_seed(2 * step + rank)))

    fields = dict(pipeline=2, schedule="GPipe", microbatches=4)
    limit = autopar.explain(autopar.plan(Stack(), fields | dict(recompute="selective"), rows(600), 2)).bound_bytes
    model = oracle.assert_equals_plain(rank, 2, Stack, batches, [fields | dict(memory_limit=limit)])
    assert oracle.engine_of(model).latest.trace.recomputed.nbytes


calls = []


@torch.library.custom_op("memory_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor, by_python: bool) -> torch.Tensor:
    calls.append(1)
    return x * (random.uniform(1, 2) if by_python else torch.rand_like(x))


noisy.register_fake(lambda x, by_python: torch.empty_like(x))
noisy.register_autograd(lambda ctx, gradient: (gradient, None))


class Noisy(nn.Linear):
    def forward(self, x):
        return noisy(super().forward(x), self.by_python).sin()


@on_ranks(1)
def test_full_recomputes_custom_ops_and_one_that_cannot_be_repeated_is_noticed(rank):
    def gradients(by_python, **fields):
        torch.manual_seed(0), random.seed(0)
        model = nn.Sequential(Noisy(4, 4), Noisy(4, 4), nn.Linear(4, 1))
        model[0].by_python = model[1].by_python = by_python
        loss = (autopar.compile(model, fields) if fields else model)(torch.ones(3, 4)).sum()
        calls.clear()
        loss.backward()
        return [parameter.grad for parameter in model.parameters()], len(calls)

    for policy, repeats in (("full", 2), ("selective", 0)):
        torch.testing.assert_close(gradients(False, recompute=policy), (gradients(False)[0], repeats), atol=0, rtol=0)
    with pytest.warns(autopar.ValidationWarning):
        warnings.simplefilter("ignore", autopar.OpaqueWarning)
        oracle.assert_close(gradients(True, recompute="full"), gradients(True))
