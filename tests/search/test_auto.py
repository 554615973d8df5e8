import copy
import itertools
import re
import tomllib
from dataclasses import replace

import pytest
import torch

import autopar
from autopar import Strategy
from autopar.cost.hardware import PRESETS, Link
from autopar.cost.step import predict
from tests import models, oracle, ranks
from tests.cost.stack import Stack, meta_stack, rows
from tests.experts.mixtures import family

GIB = 2**30


def planned(strategy, world_size=16, hardware="h100", count=16384, **options):
    return autopar.plan(meta_stack(6, 4096, **options), strategy, rows(count, 4096), world_size, hardware=hardware)


@pytest.mark.parametrize(
    ("hardware", "limit"), [pytest.param("h100-ethernet", 21 * GIB, marks=pytest.mark.slow), ("a100", 14 * GIB)]
)
def test_the_choice_fits_and_no_strategy_of_a_grid_beats_it(hardware, limit):
    plan = planned(Strategy.auto(memory_limit=limit), hardware=hardware)
    chosen = predict(plan)
    assert chosen.peak_bound <= limit
    assert (plan.strategy.compute_dtype, plan.strategy.reduce_dtype, plan.strategy.pipeline) == (None, None, 1)
    grid = itertools.product((1, 2, 3), (None, 8), ("none", "full"))
    others = [predict(planned(Strategy(zero=z, shard_degree=d, recompute=r), hardware=hardware)) for z, d, r in grid]
    assert chosen.step_seconds <= 1.01 * min(other.step_seconds for other in others if other.peak_bound <= limit)

    again = predict(planned(tomllib.loads(plan.choice.toml()), hardware=hardware))
    assert (again.step_seconds, again.peak_bytes) == (chosen.step_seconds, chosen.peak_bytes)
    assert all(other.reason in str(autopar.explain(plan)) for other in plan.choice.runners_up)
    assert plan.choice.runners_up


def test_only_as_much_is_recomputed_as_memory_demands():
    pinned = {"zero": 3, "overlap": False, "grad_bucket_mb": 0, "param_bucket_mb": 0}
    limit = predict(planned(pinned | {"recompute": "none"})).peak_bound - 15 * GIB // 2  # a layer keeps 2 GiB
    chosen = predict(planned(Strategy.auto(**pinned, memory_limit=limit)))
    by_layer = predict(planned(pinned | {"recompute": "full", "recompute_layers": [f"layers.{i}" for i in range(4)]}))
    assert max(chosen.peak_bound, by_layer.peak_bound) <= limit
    assert chosen.step_seconds < 0.99 * by_layer.step_seconds


def test_a_model_with_regions_that_compute_nothing_is_searched():
    model = models.gpt2(n_layer=1, use_cache=False)
    plan = autopar.plan(model, Strategy.auto(zero=0, grad_bucket_mb=8, overlap=True), models.tokens(0, 0), 2)
    assert plan.strategy.recompute == "auto"


@pytest.mark.slow
def test_pinned_fields_stay_even_at_their_defaults():
    slow = replace(PRESETS["h100"], inter=Link(1e8, 1e-5))
    assert planned(Strategy.auto(hierarchical=False), hardware=slow).strategy.shard_degree is not None
    auto = Strategy.auto(zero=2, shard_degree=None, grad_bucket_mb=8, compute_dtype="bf16")
    pinned = planned(auto, hardware=slow)
    assert (pinned.strategy.zero, pinned.strategy.shard_degree, pinned.strategy.grad_bucket_mb) == (2, None, 8)
    assert pinned.strategy.compute_dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("pinned", "implied"),
    [
        ({"prefetch": 2}, {"zero": 3}),
        ({"recompute_layers": ("layers.0",), "recompute": "full"}, {}),
        ({"microbatches": 4, "pipeline": "auto"}, {"pipeline": 2}),
        ({"schedule": "1F1B", "pipeline": "auto"}, {"pipeline": 2}),
        ({"cuts": ("layers.1",), "pipeline": "auto"}, {"pipeline": 2}),
        ({"tensor": 2}, {"shared_batch": False}),
        ({"zero": 0, "partition": "rows", "hierarchical": False}, {}),
    ],
)
def test_a_pinned_field_brings_along_what_it_needs(pinned, implied):
    chosen = autopar.plan(meta_stack(2), Strategy.auto(**pinned), rows(4), 2).strategy
    assert {name: getattr(chosen, name) for name in pinned | implied} == pinned | implied


@pytest.mark.slow
def test_when_nothing_fits_the_error_s_figures_are_true():
    def within(limit):
        return Strategy.auto(memory_limit=limit, offload=[], tensor=1)

    with pytest.raises(autopar.StrategyError) as refusal:
        planned(within("3GiB"), world_size=2, count=64)
    least, enough = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) (?:bytes|ranks\.$)", str(refusal.value)))
    planned(within(least), world_size=2, count=64)
    planned(within("3GiB"), world_size=enough, count=64)
    with pytest.raises(autopar.StrategyError, match="More ranks would not help"):
        planned(within("1GiB"))


def test_a_pinned_pipeline_that_cannot_fit_gives_the_least_memory_too():
    def plan(limit):
        auto = Strategy.auto(pipeline=2, stages_per_rank=1, microbatches=2, memory_limit=limit)
        return autopar.plan(meta_stack(2), auto, rows(2), 2)

    with pytest.raises(autopar.StrategyError, match=r"least memory reachable.*fit on 4 ranks") as refusal:
        plan("600KiB")
    least = int(re.search(r"([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    assert predict(plan(least)).peak_bound <= least


def test_outputs_that_a_pipeline_must_return_do_not_force_one():
    auto = Strategy.auto(pipeline="auto", outputs=["logits"])
    assert autopar.plan(meta_stack(1), auto, rows(2), 2).strategy.pipeline == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Strategy.auto(zero=0, shard_degree=2), "no effect without zero"),
        (lambda: Strategy.auto(zeor=1), "Did you mean 'zero'"),
        (lambda: Strategy.auto(microbatches=4), "no effect without pipeline"),
        (lambda: Strategy(pipeline="auto"), r"Strategy\.auto"),
        (lambda: Strategy(recompute_layers=["layers.0"]), "no effect without recompute"),
        (lambda: planned({"recompute": "full", "recompute_layers": ["layers.0.up"]}), "no layer of the model"),
        (lambda: planned(Strategy.auto(shard_degree=5)), "does not divide"),
        (lambda: autopar.compile(Stack(), "auto"), "needs example="),
    ],
)
def test_a_wrong_request_names_its_cause(call, message):
    with pytest.raises(autopar.Error, match=message):
        call()


def _train(rank, world_size):
    torch.manual_seed(0)
    batches = [torch.randn(256 + 256 * index, 64) for index in range(world_size)]
    reference = Stack()
    model = autopar.compile(copy.deepcopy(reference), "auto", example=batches[rank])
    hardware = autopar.explain(model).prediction.hardware
    limit = int(
        0.8
        * autopar.explain(autopar.plan(reference, {"zero": 3, "recompute": "none"}, batches[-1], world_size)).peak_bytes
    )
    auto = Strategy.auto(memory_limit=limit)
    tight = autopar.compile(copy.deepcopy(reference), auto, example=batches[rank], hardware="cpu")
    with pytest.raises(autopar.StrategyError, match="least memory reachable"):
        autopar.compile(Stack(), Strategy.auto(memory_limit=1000), example=batches[rank], hardware="cpu")

    for trained, own in ((reference, batches), (model, [batches[rank]]), (tight, [batches[rank]])):
        optimizer = torch.optim.SGD(trained.parameters(), lr=0.1)
        for _ in range(2):
            (sum(map(trained, own)) / len(own)).backward()
            optimizer.step()
            optimizer.zero_grad()
    for trained in (model, tight):
        with autopar.unsharded(trained):
            torch.testing.assert_close(trained.state_dict(), reference.state_dict())
    assert autopar.explain(tight).bound_bytes <= limit and (not rank or limit < autopar.explain(model).bound_bytes)
    return hardware, autopar.explain(model).strategy, autopar.explain(tight).strategy


@pytest.mark.slow
def test_ranks_with_different_examples_get_one_answer_and_train_as_one_process_would():
    first, second = ranks.run(2, _train)
    assert first == second
    hardware, loose, tight = first
    assert hardware.node_size == 2 and hardware.intra != PRESETS["cpu"].intra
    assert (loose.recompute, loose.memory_limit) == ("auto", hardware.memory)
    assert tight.memory_limit < loose.memory_limit


@pytest.mark.slow
def test_a_pipeline_is_chosen_only_when_allowed_and_mentioned_when_it_would_have_won():
    slow = replace(PRESETS["h100"], intra=Link(1e9, 1e-5))  # weights take far longer to send than activations
    request = dict(world_size=2, hardware=slow, count=512)
    without, allowed = planned("auto", **request), planned(Strategy.auto(pipeline="auto"), **request)
    assert (without.mesh.pipeline, allowed.mesh.pipeline) == (1, 2)
    assert "a pipeline of 2 ranks would have won" in str(autopar.explain(without))
    assert predict(allowed).step_seconds < predict(without).step_seconds / 2
    assert allowed.strategy.cuts

    fast = planned(Strategy.auto(pipeline="auto"), world_size=2)
    assert fast.mesh.pipeline == 1 and "would have won" not in str(autopar.explain(fast))


def _pipelined(rank, world_size, make, batches):
    slow = replace(PRESETS["cpu"], intra=Link(1e5, 1e-4))
    auto, example = Strategy.auto(pipeline="auto"), batches(0, rank)
    oracle.assert_equals_plain(rank, world_size, make, batches, [auto], example=example, hardware=slow)
    return autopar.explain(autopar.compile(make(), auto, example=example, hardware=slow)).strategy


def _features(step, rank):
    return models.features(step, rank, rows=4 + 2 * rank, width=64)


def _tokens(step, rank):
    return models.padded_tokens(step, rank, length=8 - step)


@pytest.mark.parametrize(
    ("make", "batches"), [(Stack, _features), pytest.param(models.llama, _tokens, marks=pytest.mark.slow)]
)
def test_a_chosen_pipeline_trains_as_one_process_would(make, batches):
    first, second = ranks.run(2, _pipelined, make, batches)
    assert first == second and first.pipeline == 2


def _split_if_allowed(rank, world_size, make, batches, field):
    slow = replace(PRESETS["cpu"], intra=Link(1e5, 1e-5))
    options, allowing = dict(example=batches(0, rank), hardware=slow), Strategy.auto(**{field: "auto"})
    assert getattr(autopar.explain(autopar.compile(make(), allowing, **options)).strategy, field) == 2
    oracle.assert_equals_plain(rank, world_size, make, batches, [allowing], **options)

    hooked = make()
    next(hooked.parameters()).register_hook(lambda gradient: None)
    assert getattr(autopar.explain(autopar.compile(hooked, allowing, **options)).strategy, field) == 1


def _few_features(step, rank):
    return models.features(step, rank, rows=2 + rank + step, width=64)


def _few_tokens(step, rank):
    return models.padded_tokens(step, rank, length=5 - step)


def _mixtral():
    return family("mixtral")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "batches", "field"), [(Stack, _few_features, "tensor"), (_mixtral, _few_tokens, "expert")]
)
def test_layers_are_split_where_weights_are_dear_to_send_and_train_as_one_process_would(make, batches, field):
    ranks.run(2, _split_if_allowed, make, batches, field)


def test_unasked_layers_are_split_only_if_nothing_else_fits():
    def plan(**pinned):
        slow = replace(PRESETS["cpu"], intra=Link(1e5, 1e-5))
        auto = Strategy.auto(zero=0, pipeline=1, shared_batch=False, overlap=True, grad_bucket_mb=8, **pinned)
        return autopar.plan(meta_stack(2), auto, rows(2), 2, hardware=slow)

    whole = plan()
    assert whole.strategy.tensor == 1 and "With tensor='auto', the search" in whole.choice.notes[-1]
    tight = plan(memory_limit=int(0.7 * predict(whole).peak_bound))
    assert tight.strategy.tensor == 2 and "pin tensor=1" in tight.choice.notes[-1]


def test_pinned_cuts_decide_the_depth():
    auto = Strategy.auto(pipeline="auto", cuts=["layers.1", "layers.2"])
    assert autopar.plan(meta_stack(3), auto, rows(1), 6).mesh.pipeline == 3
