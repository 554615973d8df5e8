"""Training on GPUs. Each case also runs on the CPU, so that it cannot rot where there is no GPU."""

import functools
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import autopar
from autopar.ir.aten import arguments
from autopar.ir.loops import ADD_PRODUCT
from tests import models
from tests.context import sequences
from tests.context.sequences import attending
from tests.cuda.machines import on_devices
from tests.experts import mixtures
from tests.memory import heads
from tests.oracle import adamw, assert_close, assert_equals_plain, engine_of, train, whole_state
from tests.runtime.stack import Stack, batches
from tests.tensor.layers import NanoGpt, both_kinds, fed

pytestmark = pytest.mark.slow

SMALL = dict(grad_bucket_mb=0.004, param_bucket_mb=0.004)


def assert_trains(place, make, batches, strategies, **options):
    return assert_equals_plain(
        place.rank, place.world_size, place.model(make), place.batches(batches), strategies, steps=2, **options
    )


@on_devices(2, 1, 4)
def test_a_llama_equals_one_process(place):
    strategies = [dict(zero=0), dict(zero=2, partition="greedy_even", **SMALL), dict(zero=3, **SMALL)]
    assert_trains(place, functools.partial(models.llama, num_hidden_layers=1), models.tokens, strategies)


@on_devices(2, 4)
def test_a_pipeline_equals_one_process(place):
    strategies = [dict(pipeline=2, schedule=name, microbatches=4) for name in ("1F1B", "DualPipeV")]
    assert_trains(place, functools.partial(Stack, 4), batches, strategies)
    tied = functools.partial(models.llama, tie_word_embeddings=True)
    assert_trains(place, tied, models.tokens, [dict(pipeline=2, microbatches=4)])


@on_devices(2, 4)
def test_a_tensor_group_equals_one_process(place):
    for strategy in both_kinds([dict(tensor=2, zero=3)]):
        assert_trains(place, NanoGpt, fed(models.tokens, strategy), [strategy])


@on_devices(2, 4)
def test_a_context_group_equals_one_process(place):
    make, long = (
        functools.partial(attending, "packed", "window", positions=1100),
        functools.partial(models.tokens, length=1099),
    )
    for exchange in ("keys", "heads"):
        strategy = dict(context=2, zero=3, context_exchange=exchange)
        assert_trains(place, make, sequences.fed(long, strategy), [strategy])


@on_devices(2, 4)
def test_an_expert_group_equals_one_process(place):
    for make in (mixtures.Mixture, functools.partial(mixtures.family, "gpt_oss")):
        assert_trains(place, make, mixtures.own_shapes, [dict(expert=2, zero=3), dict(expert=2, recompute="full")])


@on_devices(2, 1)
def test_a_steady_step_does_not_synchronise(place):
    data = [place.batches(batches)(step, place.rank) for step in range(3)]
    strategies = [dict(zero=0), dict(zero=2), dict(zero=3, compute_dtype="bfloat16", recompute="full")]
    for strategy in strategies + [dict(pipeline=2)] * (place.world_size > 1):
        model = autopar.compile(place.model(functools.partial(Stack, dropout=0.1))(), strategy)
        optimizer = adamw(model.parameters())

        def step(batch, model=model, optimizer=optimizer):
            loss = model(**batch)["loss"]
            loss.backward()
            autopar.clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        step(data[0])
        with place.forbidding_synchronisation():
            losses = [step(batch) for batch in data[1:]]
        with pytest.raises(RuntimeError, match="synchronizing"), place.forbidding_synchronisation():
            losses[0].item()
        assert torch.stack(losses).isfinite().all()


@on_devices(2)
def test_recomputation_replays_dropout(place):
    def trained(recompute):
        torch.manual_seed(place.rank)
        model = autopar.compile(Stack(3, dropout=0.5).to(place.device), dict(zero=3, recompute=recompute))
        return train(model, place.batches(batches), place.rank, steps=2), whole_state(model)

    assert_close(trained("full"), trained("none"))


@on_devices(1, 2)
def test_offload_and_a_chunked_head_equal_one_process(place):
    everything = dict(zero=3, offload=["optimizer", "weights", "activations"], outputs=["loss"])
    with heads.small_chunks():
        model = assert_trains(
            place, heads.Tagger, heads.batches, [dict(offload=["optimizer"]), everything], optimizer=adamw
        )
    assert engine_of(model).latest.trace.chunked


@on_devices(1)
def test_products_of_bfloat16_are_summed_in_float32(place):
    left, right = torch.randn(2, 64, 64, device=place.device).bfloat16()
    total = ADD_PRODUCT(torch.ones(64, 64, device=place.device), left, right)
    assert_close(total.double(), 1 + left.double() @ right.double())


@on_devices(2)
def test_a_buffer_on_the_host_follows_rank_0(place):
    model = Stack().to(place.device)
    model.register_buffer("seen", torch.tensor([place.rank + 5]))
    train(autopar.compile(model, dict(zero=3)), place.batches(batches), place.rank, steps=1)
    assert model.seen.is_cpu and model.seen.tolist() == [5]


@on_devices(2)
def test_a_checkpoint_resumes_under_another_strategy(place):
    def started(strategy):
        with torch.device("meta") if strategy["zero"] == 3 else place.device:
            model = models.llama(num_hidden_layers=1)
        return autopar.compile(model, strategy), adamw(model.parameters())

    def trained(model, optimizer):
        return train(model, place.batches(models.tokens), place.rank, lambda _: optimizer, steps=1), whole_state(model)

    first, second = started(dict(zero=3)), started(dict(zero=1, partition="greedy_even"))
    trained(*first)
    with tempfile.TemporaryDirectory() as own:
        path = Path(engine_of(first[0]).control.all_gather_object("the test", own)[0], "checkpoint")
        autopar.save(path, *first)
        autopar.load(path, *second)
        assert_close(trained(*second), trained(*first))


@on_devices(2, imitated=False)
def test_a_rank_that_fails_in_mid_step_is_named(place):
    """The other rank has queued a reduction that will never be met. It must be aborted, or the device hangs."""
    model = autopar.compile(Stack(3).to(place.device), dict(zero=2, timeout=60, **SMALL))
    train(model, place.batches(batches), place.rank, steps=1)
    torch.distributed.barrier()  # or the fault may reach rank 0 in its first step
    if place.rank:
        engine_of(model).comm_context.launch = mock.Mock(side_effect=ValueError("out of luck"))
    with pytest.raises(ValueError if place.rank else autopar.RankError, match="out of luck"):
        train(model, place.batches(batches), place.rank, steps=1)


@on_devices(1)
def test_a_causal_mask_does_not_cost_the_fused_attention_kernel(place):
    model = autopar.compile(models.llama(num_hidden_layers=1).to(place.device), dict(compute_dtype="bfloat16"))
    train(model, place.batches(models.tokens), place.rank, steps=1)
    calls = [node for node in engine_of(model).latest.trace.graph.nodes if "scaled_dot_product" in str(node.target)]
    assert len(calls) == 2  # forward and backward
    for node in calls:
        given = arguments(node)
        assert "flash_attention" in str(node.target) or "cudnn_attention" in str(node.target)
        assert given["is_causal"] and given.get("attn_mask") is None and given.get("attn_bias") is None


@on_devices(2, imitated=False)
def test_inductor_equals_one_process(place):
    model = assert_trains(place, functools.partial(Stack, 3), batches, [dict(zero=3, backend="inductor")])
    assert engine_of(model).executor.regions.fuser.compilations
