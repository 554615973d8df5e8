"""The search's shortcuts, against whole plans."""

import pytest
import torch

import autopar
from autopar import Strategy
from autopar.cost.hardware import PRESETS
from autopar.cost.step import predict
from autopar.search import search
from autopar.search.auto import prepare
from tests import models
from tests.cost.stack import meta_stack, rows

DEPTH, RANKS = 12, 16


@pytest.fixture(scope="module")
def deep():
    sizes = dict(hidden_size=2048, intermediate_size=4096, num_attention_heads=16, num_key_value_heads=4)
    with torch.device("meta"):
        model = models.llama(num_hidden_layers=DEPTH, vocab_size=4096, max_position_embeddings=4096, **sizes)
    tokens = torch.zeros(4, 2048, dtype=torch.long)
    auto = Strategy.auto(compute_dtype="bf16", outputs=["loss"], pipeline="auto", shared_batch="auto")
    return prepare(model, auto, dict(input_ids=tokens, labels=tokens.clone()), RANKS, PRESETS["h100"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "slack"),
    [
        (dict(zero=1), 0.05),
        (dict(zero=2, tensor=2, shared_batch=True, recompute="selective"), 0.05),
        (dict(zero=2, context=2, recompute="full", assumed_accumulation=2), 0.05),
        (dict(pipeline=2, microbatches=8, stages_per_rank=2, schedule="ZBVZeroBubble"), 0.15),
        (
            dict(tensor=4, shared_batch=True, pipeline=2, microbatches=8, schedule="ZBVZeroBubble", stages_per_rank=2),
            0.15,
        ),
    ],
)
def test_a_few_layers_tell_what_all_of_them_take(deep, fields, slack):
    trials, planner = deep
    assert trials.sketcher.gap.times >= DEPTH // 2
    strategy = trials.make(**fields)
    estimate, whole = trials.estimate(trials.request(strategy)), planner.plan(strategy, RANKS, 4).prediction
    assert estimate.seconds == pytest.approx(whole.step_seconds, rel=slack)
    assert estimate.peak == pytest.approx(whole.peak_bound, rel=slack)


@pytest.mark.parametrize(
    ("widen", "frozen", "unit"),
    [
        (lambda layer: 4, 0, 1),
        (lambda layer: 4, 19, 1),
        pytest.param(lambda layer: 4 + layer % 2, 0, 2, marks=pytest.mark.slow),
        pytest.param(lambda layer: 4 + layer, 0, None, marks=pytest.mark.slow),
    ],
)
def test_only_layers_that_repeat_are_left_out(widen, frozen, unit):
    model, example = meta_stack(22, 1024, widen), rows(4096, 1024)
    model.layers[:frozen].requires_grad_(False)
    trials, _ = prepare(model, Strategy.auto(), example, 4, PRESETS["a100"])
    assert (trials.sketcher.gap and len(trials.sketcher.gap.unit)) == unit
    estimate = trials.estimate(trials.request(trials.make(zero=2)))
    whole = predict(autopar.plan(model, dict(zero=2, recompute="none"), example, 4, hardware="a100"))
    assert estimate.seconds == pytest.approx(whole.step_seconds, rel=0.02)
    assert estimate.peak == pytest.approx(whole.peak_bound, rel=0.05)


@pytest.mark.slow
def test_a_pipeline_that_loses_only_by_its_idle_time_gets_more_stages_too():
    """With two stages a rank, a larger context group wins for its more microbatches. With eight it does not."""
    sizes = dict(hidden_size=16384, intermediate_size=53248, num_attention_heads=128, num_key_value_heads=8)
    with torch.device("meta"):
        model = models.llama(num_hidden_layers=126, vocab_size=128256, max_position_embeddings=2**17, **sizes)
    tokens, pinned = torch.zeros(1, 2**17, dtype=torch.long), dict(tensor=8, pipeline=16, recompute="full")
    auto = Strategy.auto(compute_dtype="bf16", outputs=["loss"], shared_batch="auto", **pinned)
    trials, planner = prepare(model, auto, dict(input_ids=tokens, labels=tokens.clone()), 16384, PRESETS["h100"], 2**24)
    best = search(trials, planner, confirms=False).best
    smaller = trials.make(best.strategy, context=16, microbatches=16, stages_per_rank=8)
    assert best.step.seconds <= trials.estimate(trials.request(smaller)).seconds
