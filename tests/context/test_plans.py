"""What a context group's plan chooses, holds and refuses."""

import pytest
import torch

import autopar
from autopar.driver.settings import mesh_for
from autopar.ir import Axis, Mesh, collective_of, ops
from autopar.ir.rewrite import redistributions
from autopar.strategy.options import from_fields
from tests import models
from tests.tensor.layers import decoder

from .sequences import Attention, Decoder, attending


def planned(model, world_size, batch, hardware="h100", symbolic=False, **fields):
    strategy = dict(context=world_size, outputs=["loss"]) | fields
    return autopar.plan(model, strategy, batch, world_size, hardware=hardware, symbolic=symbolic)


@pytest.mark.parametrize(
    ("key_heads", "ranks", "expected"), [(1, 2, "gathers keys"), (6, 3, "trades positions"), (6, 4, "gathers keys")]
)
def test_the_cost_model_picks_the_exchange(key_heads, ranks, expected):
    """Few key heads are cheap to gather, and six heads would keep one of four ranks idle a quarter of the time."""
    model, batch = Decoder(Attention(key_heads=key_heads), positions=2**16), models.tokens(0, 0, 1, 2**16)
    assert autopar.explain(planned(model, ranks, batch)).mixing["blocks.0.mixer"].startswith(expected)


@pytest.mark.parametrize("exchange", ["keys", "heads"])
def test_computation_stands_between_a_transfer_and_its_wait(exchange):
    program = planned(attending(), 2, models.tokens(0, 0), context_exchange=exchange).programs[0]
    for graph in (program.forward, program.backward):
        nodes = list(graph.nodes)
        spans = [nodes[nodes.index(start) : nodes.index(*start.users)] for start in redistributions(graph)]
        assert sum(any(node.target is ops.run for node in span) for span in spans) >= 2


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_backward_gathers_keys_and_values_once(recompute):
    plan = planned(attending(), 2, models.tokens(0, 0), context_exchange="keys", recompute=recompute)
    kinds = [str(collective_of(start).steps[0].kind) for start in redistributions(plan.programs[0].backward)]
    assert kinds == ["all_reduce", "all_gather", "all_gather", "reduce_scatter", "reduce_scatter"]


def test_activations_grow_with_a_members_positions():
    model = decoder("mistral", 4, 4, sliding_window=4096, use_cache=True, num_hidden_layers=4)
    batch, fields = models.padded_tokens(0, 0, 1, 1000), dict(context_exchange="heads", recompute="none")
    plans = [planned(model, ranks, batch, symbolic=True, **fields) for ranks in (2, 4)]
    (base, longer), (shared, _) = (
        [autopar.explain(plan, sizes={"length": length}).memory.activations for length in (10**5, 10**6)]
        for plan in plans
    )
    assert longer <= 10 * base and shared < 0.6 * base


@pytest.mark.slow
@pytest.mark.parametrize(("length", "offload"), [(2**18, []), (2**20, ["optimizer", "activations"])])
def test_a_large_llama_fits_eight_gpus(length, offload):
    sizes = dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, vocab_size=128256, head_dim=128)
    with torch.device("meta"):
        model = decoder("llama", 32, 8, **sizes)
    fields = dict(zero=3, compute_dtype="bfloat16", recompute="full", offload=offload)
    assert autopar.explain(planned(model, 8, models.tokens(0, 0, 1, length), **fields)).bound_bytes < 80 * 2**30


def test_a_context_group_lies_around_tensor_groups_and_within_the_shards():
    mesh = mesh_for(autopar.Strategy(tensor=2, context=2, pipeline=2), 16)
    assert mesh == Mesh(1, 2, 4, tensor=2, context=2) and mesh.world_size == 16
    assert (mesh.group(13, Axis.CONTEXT), mesh.team(13)) == ((13, 15), (12, 13, 14, 15))


def test_the_field_implies_a_shared_batch():
    strategy = autopar.Strategy(context=2)
    assert (
        strategy.shared_batch and strategy.to_dict() == dict(context=2) and from_fields(strategy.to_dict()) == strategy
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(context=3), "context=3 does not divide the 8 ranks. Degrees that do: 2, 4, 8."),
        (dict(context=4, tensor=4), "context=4 does not divide the 2 groups of tensor=4 ranks"),
        (dict(context=4, pipeline=2, shard_degree=2), "multiple of context=4"),
        (dict(context_exchange="keys"), "no effect without context=2 or more"),
        (dict(context=2, context_exchange="ring"), "one of 'auto', 'keys', 'heads'"),
    ],
)
def test_what_cannot_work_is_refused(fields, message):
    with pytest.raises(autopar.StrategyError, match=message):
        mesh_for(from_fields(fields), 8)
