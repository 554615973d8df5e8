"""Wide products in chunks of tokens: the results are one process's, and the wide tensors do not exist."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import autopar
from autopar.ir.loops import Window, loops_in
from autopar.passes.graph import chunks
from autopar.passes.graph.chunks import rewriter
from autopar.runtime import loops
from tests import models, oracle
from tests.memory.heads import CLASSES, LOSSES, Tagger, batches, products_in_loops, small_chunks
from tests.ranks import on_ranks

ONLY_LOSS = dict(outputs=["loss"])


def loops_of(model):
    return products_in_loops(oracle.engine_of(model).latest)


@pytest.mark.parametrize("first", range(3))
@on_ranks(1)
def test_losses_equal_one_process(rank, first):
    for index, (name, (loss, products)) in list(enumerate(LOSSES.items()))[first::3]:
        strategy = (ONLY_LOSS if index % 2 else {}) | dict(validate=index % 4 < 2)
        with small_chunks():
            model = oracle.assert_equals_plain(rank, 1, functools.partial(Tagger, loss), batches, [strategy])
        assert loops_of(model) == products, name
        assert len(autopar.explain(model).captures) == 2, name  # whatever the number of chunks


@pytest.mark.slow
@on_ranks(2)
def test_a_tied_head_equals_one_process_under_sharding_and_in_a_pipeline(rank):
    make = functools.partial(Tagger, LOSSES["smoothed and capped"][0], tied=True)
    with small_chunks(2):
        for strategy in (dict(zero=3, recompute="full"), dict(pipeline=2, schedule="1F1B", microbatches=4)):
            assert loops_of(oracle.assert_equals_plain(rank, 2, make, batches, [strategy])) == [3]


@pytest.mark.slow
@on_ranks(2)
def test_real_models_and_a_loss_fn_equal_one_process(rank):
    def tokens(step, rank):
        return models.tokens(step, rank, 2, 12 + 3 * step)

    def own_loss(output, batch):
        return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten())

    with small_chunks():
        assert loops_of(oracle.assert_equals_plain(rank, 2, models.gpt2, tokens, [ONLY_LOSS])) == [3]
        model = oracle.assert_equals_plain(rank, 2, models.llama, tokens, [dict(zero=3)], loss_fn=own_loss)
        assert loops_of(model) == [3]


def uses_logits(model, way):
    """The first step is planned for a script that does not use the logits' gradient."""
    seen = []
    for step in range(3):
        output, edited = model(**batches(step, 0)), model(**batches(step, 1))
        edited["logits"].detach().zero_()
        if way == "hook":
            output["logits"].register_hook(seen.append)
        if way == "grad":
            seen += torch.autograd.grad(output["loss"], output["logits"], retain_graph=True)
        own = {"both": output["loss"] + output["logits"].sin().mean(), "alone": output["logits"].square().mean()}
        (own.get(way, output["loss"] / 3) + edited["loss"]).backward()
    return seen, [parameter.grad for parameter in model.parameters()]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["smoothed and capped", pytest.param("for each sequence", marks=pytest.mark.slow)])
@on_ranks(1)
def test_returned_logits_keep_their_gradient(rank, loss):
    for way in ("both", "alone", "hook", "grad"):
        plain = Tagger(LOSSES[loss][0])
        with small_chunks():
            model = autopar.compile(copy.deepcopy(plain), dict(validate=False))
            oracle.assert_close(uses_logits(model, way), uses_logits(plain, way), way)
        assert loops_of(model) == [] and "the gradient of a wide output" in str(autopar.explain(model).captures)


def largest_allocation(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    return max(event.self_cpu_memory_usage for event in profile.events())


@on_ranks(1)
def test_the_logits_never_exist_not_even_in_a_validation(rank):
    batch = batches(200, 0)
    logits = batch["tokens"].numel() * CLASSES * 4
    capped, for_each_sequence = LOSSES["smoothed and capped"][0], LOSSES["for each sequence"][0]
    for loss in (capped, lambda z, y: for_each_sequence((z - z.mean(-1, keepdim=True)).tanh(), y)):
        with small_chunks(200):
            model = autopar.compile(Tagger(loss), ONLY_LOSS)
            assert largest_allocation(lambda: model(**batch)["loss"].backward()) < logits / 3  # noqa: B023
        assert "equal to eager code" in autopar.explain(model).validations[0]
    assert largest_allocation(lambda: Tagger()(**batch)) >= logits


@on_ranks(1)
def test_validation_notices_a_wrong_loop(rank):
    wrong = mock.patch.object(rewriter, "SCALE", lambda unit, scale, dtype: unit * scale * 1.1)
    with small_chunks(), wrong, pytest.warns(autopar.ValidationWarning):
        warnings.simplefilter("ignore", autopar.OpaqueWarning)
        autopar.compile(Tagger(), {})(**batches(0, 0))


def gradients(model, batch, scale=1.0):
    (model(**batch)["loss"] * scale).backward()
    return {name: parameter.grad.float() for name, parameter in model.named_parameters()}


@on_ranks(1)
def test_half_precision_is_as_exact_as_eager_code(rank):
    """Summed in bf16, 400 chunks would lose most digits. Without the loss's scale, float16 would underflow."""
    batch = batches(264, 0)
    for dtype, scale, products in ((torch.bfloat16, 1 / 3, [3]), (torch.float16, 2.0**14, [1, 3])):

        def make():
            torch.manual_seed(0)
            return Tagger(lambda z, y: LOSSES["shifted"][0](z, y) / 1000)

        exact, eager = gradients(make(), batch, scale), gradients(make().to(dtype), batch, scale)
        with small_chunks():
            found = gradients(model := autopar.compile(make().to(dtype), ONLY_LOSS), batch, scale)
        assert loops_of(model) == products
        for name in ("head.weight", "head.bias", "layers.1.0.weight"):
            assert (found[name] - exact[name]).norm() < 1.5 * (eager[name] - exact[name]).norm(), (dtype, name)


@on_ranks(1)
def test_a_batch_without_labels_leaves_zeros_as_in_eager_code(rank):
    def per_label(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / (labels >= 0).sum()

    batch = batches(0, 0) | dict(labels=torch.full((3, 7), -100))
    for loss in (per_label, LOSSES["plain"][0]):
        with small_chunks():
            found = gradients(model := autopar.compile(Tagger(loss), ONLY_LOSS), batch)
        assert loops_of(model) == [3] and not any(gradient.any() for gradient in found.values())


@on_ranks(1)
def test_an_edit_of_the_head_before_backward_is_refused(rank):
    for edit, cause in (
        (lambda w: w.data.mul_(2), "edited through"),
        (lambda w: w.detach().mul_(2), "modified in place"),
    ):
        with small_chunks():
            model = autopar.compile(Tagger(), ONLY_LOSS)
            for _ in range(2):
                model(**batches(0, 0))["loss"].backward()
            loss = model(**batches(0, 0))["loss"]
        edit(model.head.weight)
        with pytest.raises(autopar.UsageError, match=cause):
            loss.backward()


class Adjusted(Tagger):
    """Adds a buffer and an input to its logits. Eager code saves neither, so both may change before backward."""

    def __init__(self, loss):
        super().__init__(loss)
        self.register_buffer("prior", torch.zeros(CLASSES))

    def forward(self, tokens, labels, bonus):
        logits = self.head(self.embedding(tokens)) + self.prior + bonus
        loss = self.loss(logits, labels)
        self.prior.add_(torch.linspace(0, 2, CLASSES))
        return loss, logits


@on_ranks(1)
def test_backward_computes_from_what_forward_read(rank):
    def script(model, uses_logits):
        bonus = torch.zeros(CLASSES)
        loss, logits = model(**batches(0, 0), bonus=bonus)
        bonus.data[0], model.prior.data[1] = 3, 3
        (loss + logits.square().mean() if uses_logits else loss).backward()
        return model.head.weight.grad

    for name, uses_logits in (("plain", True), ("for each sequence", False)):
        plain = Adjusted(LOSSES[name][0])
        with small_chunks():
            model = autopar.compile(copy.deepcopy(plain), dict(validate=False))
            oracle.assert_close(script(model, uses_logits), script(plain, uses_logits))
        assert loops_of(model) == LOSSES[name][1]


def test_explain_says_what_runs_in_chunks_and_why_a_head_does_not():
    def savings(loss):
        with small_chunks(), mock.patch.object(chunks, "_HEAD_RATIO", 3):
            return str(autopar.explain(autopar.plan(Tagger(LOSSES[loss][0]), {}, batches(0, 0), 2)))

    assert "head runs in chunks of 4 tokens by 23." in savings("plain")
    assert "head does not run in chunks: aten.sub.Tensor" in savings("across tokens")


class AllButTheLast(nn.Module):
    def forward(self, hidden):
        return hidden[:, :-1]


def test_explain_names_a_head_that_torch_runs_as_a_batch_of_products():
    model = Tagger(lambda z, y: z.square().mean())
    model.head.requires_grad_(False)
    model.layers[1].append(AllButTheLast())
    with small_chunks(), mock.patch.object(chunks, "_HEAD_RATIO", 3):
        report = autopar.explain(autopar.plan(model, {}, batches(0, 0), 2))
    assert "head does not run in chunks: torch runs it as aten.bmm" in str(report)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 96), nn.Linear(8, 96, bias=False), nn.Linear(96, 8)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


class Long(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Gated(), Gated(), Gated(), nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(x).square().mean()


def sequences(step, rank):
    return dict(x=torch.randn(2, 200 - 7 * step - rank, 8, generator=torch.Generator().manual_seed(2 * step + rank)))


@on_ranks(2)
def test_an_mlp_runs_in_chunks_only_if_nothing_else_fits(rank):
    with small_chunks(32):
        leanest = autopar.explain(autopar.plan(Long(), dict(zero=3, recompute="full"), sequences(0, 0), 2)).bound_bytes
        assert not autopar.plan(Long(), dict(zero=3, memory_limit=2 * leanest), sequences(0, 0), 2).trace.chunked
        model = oracle.assert_equals_plain(rank, 2, Long, sequences, [dict(zero=3, memory_limit=leanest // 2)])
    plan = oracle.engine_of(model).latest
    assert len(plan.trace.chunked) == 3 and len(set(loops_in(plan.trace.graph))) == 3  # equal layers share theirs


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(1, 3), st.integers(2, 6), st.integers(1, 3), st.data())
def test_a_window_finds_the_tokens_of_its_slice(outer, length, inner, data):
    start = data.draw(st.integers(0, length - 1))
    kept = data.draw(st.integers(1, length - start))
    count = outer * length * inner
    sliced = torch.arange(count).view(outer, length, inner)[:, start : start + kept].flatten()
    outside, sources = loops._locate(Window(length, inner, start, kept), count, torch.device("cpu"))
    assert torch.equal(torch.arange(count)[~outside], sliced) and torch.equal(sliced[sources][~outside], sliced)
