"""A pipeline's plan: where it is cut, what travels, what it costs, and what the verifier holds it to."""

import functools
import itertools
import operator
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import autopar
from autopar import ir
from autopar.ir.plan import Progress
from autopar.ir.verify import Verifier
from autopar.passes.stages.balance import balance
from tests import models

from . import zoo


def _plan(world_size=2, **fields):
    return autopar.plan(zoo.Tokens(3), dict(pipeline=2) | fields, zoo.tokens(0, 0), world_size)


@functools.cache
def _sharded():
    return _plan(4, microbatches=2, zero=3, schedule="InterleavedZeroBubble", stages_per_rank=1, compute_dtype="bf16")


def _starts(plan, position, kind):
    starts = ir.calls(plan.programs[position].forward, ir.ops.start)
    return [node for node in starts if ir.collective_of(node).steps[0].kind is kind]


def _wide(layers, head=256):
    with torch.device("meta"):
        return nn.Sequential(*(nn.Linear(256, 256) for _ in range(layers)), nn.Linear(256, head))


def _wide_plan(model, world_size, rows=1024, **fields):
    example = torch.empty(rows, 256, device="meta")
    return autopar.plan(model, fields, example, world_size, loss_fn=lambda output, _: output.sum())


def test_a_heavy_head_gets_fewer_layers_beside_it():
    plan = _wide_plan(_wide(7, head=1280), 2, pipeline=2, microbatches=2, schedule="1F1B")
    assert [plan.parameters[f"{layer}.weight"].state.pipeline.indices for layer in range(8)] == [(0,)] * 6 + [(1,)] * 2


def test_a_layer_with_a_parametrized_weight_is_still_a_layer():
    model = nn.Sequential(*(nn.utils.parametrizations.weight_norm(nn.Linear(256, 256)) for _ in range(2)))
    plan = _wide_plan(model.to("meta"), 2, pipeline=2, microbatches=2, schedule="1F1B")
    assert [parameter.state.pipeline.indices for parameter in plan.parameters.values()] == [(0,)] * 3 + [(1,)] * 3


def test_a_cut_may_name_a_container_of_layers():
    plan = _wide_plan(nn.Sequential(_wide(2), _wide(1)), 2, pipeline=2, microbatches=2, cuts=["1"])
    assert [parameter.state.pipeline.indices for parameter in plan.parameters.values()] == [(0,)] * 6 + [(1,)] * 4


def test_skips_are_relayed_masks_are_not_sent_and_tied_weights_have_two_holders():
    plan = _plan(4, pipeline=4, microbatches=4, schedule="GPipe", cuts=["layers.1", "layers.2", "head"])
    assert [[value.dtype for value in stage.forward_sends] for stage in plan.stages[:2]] == [
        [torch.float32],
        [torch.float32] * 2,
    ]
    assert [stage.inputs for stage in plan.stages] == [{0}, {0}, {0}, {1}]
    assert plan.parameters["embedding.weight"].state.pipeline == ir.Owned((0, 3))


def test_the_halves_of_backward_do_no_product_twice():
    def products(plan):
        bodies = [region.body for program in plan.programs for region in program.regions]
        return sum(node.target is torch.ops.aten.mm.default for b in bodies for node in getattr(b, "nodes", ()))

    assert products(_sharded()) == products(_plan(microbatches=2, schedule="1F1B")) > 0


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 20), min_size=4, max_size=9), st.integers(2, 4))
def test_no_cut_has_a_much_lighter_slowest_stage(seconds, stages):
    def slowest(starts):
        return max(sum(seconds[first:last]) for first, last in itertools.pairwise([*starts, len(seconds)]))

    starts = balance(seconds, range(stages), 8)
    assert starts == sorted(set(starts)) and len(starts) == stages and starts[0] == 0 and starts[-1] < len(seconds)
    assert slowest(starts) <= 1.1 * min(
        slowest([0, *cut]) for cut in itertools.combinations(range(1, len(seconds)), stages - 1)
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (dict(microbatches=1), "Raise microbatches to 2"),
        (dict(microbatches=3, schedule="DualPipeV"), "Raise microbatches to 4"),
        (dict(schedule="forward-only"), "cannot train"),
        (dict(schedule="missing.csv"), "Cannot read"),
        (dict(schedule="1F1B", cuts=["layers.1", "head"]), "2 stages on 2 ranks need 1"),
        (dict(microbatches=2, stages_per_rank=4), "too few for 8 stages"),
        (dict(microbatches=2, outputs=["logit"]), "Did you mean 'logits'"),
    ],
)
def test_an_infeasible_request_names_the_way_out(fields, words):
    with pytest.raises(autopar.StrategyError, match=words):
        _plan(**fields)


def test_weights_are_gathered_once_a_step_unless_memory_is_short():
    def gathered(plan):
        return sum(ir.collective_of(node).nbytes for node in ir.gathers(plan.programs[0].forward))

    fields = dict(rows=2, pipeline=2, microbatches=2, zero=3, schedule="LoopedBFS", stages_per_rank=4)
    roomy = _wide_plan(_wide(7), 16, **fields)
    assert gathered(roomy) == sum(parameter.nbytes for parameter in roomy.at(0).parameters.values())
    limit = autopar.explain(roomy).prediction.peak_bound - 1
    tight = _wide_plan(_wide(7), 16, **fields, memory_limit=limit)
    assert gathered(tight) > gathered(roomy) and autopar.explain(tight).peak_bytes <= limit


def test_explain_gives_the_known_bubble_and_the_search_holds_to_its_limit():
    fields = dict(rows=2**15, pipeline=4, microbatches=8)
    gpipe, steady = (autopar.explain(_wide_plan(_wide(15), 4, **fields, schedule=name)) for name in ("GPipe", "1F1B"))
    assert gpipe.bubble == pytest.approx(3 / 11, abs=0.03) and steady.bubble == pytest.approx(3 / 11, abs=0.04)
    assert steady.memory.activations < gpipe.memory.activations
    limit = (3 * steady.prediction.peak_bound + gpipe.prediction.peak_bound) // 4
    found = autopar.explain(_wide_plan(_wide(15), 4, **fields, schedule="auto", stages_per_rank=1, memory_limit=limit))
    assert found.peak_bytes <= limit and found.step_seconds <= steady.step_seconds


def _verified(plan):
    """The verifier of a run of passes, which has seen the plan sound and must notice any change."""
    verifier = Verifier()
    verifier.verify(plan, "sound")
    return functools.partial(verifier.verify, plan, "changed")


def test_deleting_any_node_is_caught():
    plan = _sharded()
    verify = _verified(plan)
    for graph in plan.graphs():
        for node in [node for node in graph.nodes if node.op == "call_function"]:
            after, arguments = node.next, node.args
            node.args = ()
            node._remove_from_list()
            node._erased = True
            graph._find_nodes_lookup_table.remove(node)
            with pytest.raises(autopar.VerificationError):
                verify()
            node._erased, node.args, node._prev, node._next = False, arguments, node, node
            graph._find_nodes_lookup_table.insert(node)
            after.prepend(node)
    verify()


def _swap_microbatch(plan):
    first = ir.calls(plan.programs[0].forward, ir.ops.call)[0]
    first.update_arg(0, replace(first.args[0], microbatch=1))


def _retype_operand(plan):
    node = plan.programs[1].bodies["stage1.forward"].find_nodes(op="placeholder")[0]
    node.meta["value"] = replace(node.meta["value"], dtype=torch.int8)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (_swap_microbatch, "not given its own bundles"),
        (_retype_operand, "dtypes agree"),
        (lambda plan: setattr(plan, "staging", replace(plan.staging, microbatches=3)), "microbatch 2 is missing"),
        (lambda plan: setattr(plan, "stages", plan.stages[::-1]), "stage0.forward does not return"),
        (lambda plan: plan.programs[0].bodies.pop("stage0.weight_grad"), "regions run in order"),
    ],
)
def test_what_was_proved_is_checked_again_once_a_premise_changes(change, words):
    plan = _sharded().copy()
    verify = _verified(plan)
    change(plan)
    with pytest.raises(autopar.VerificationError, match=words):
        verify()


def _move(node, before):
    """Move a node, with those that take its results apart, and the stand-in for what it receives."""
    absent = [source for source in node.all_input_nodes if source.target is ir.ops.absent]
    for moved in (*absent, node, *(user for user in node.users if user.target is operator.getitem)):
        before.prepend(moved)


def _without_frees():
    plan = _sharded().copy()
    plan.progress &= ~Progress.FREES
    for graph in plan.graphs():
        for node in ir.calls(graph, ir.ops.free):
            graph.erase_node(node)
    return plan


def test_transfers_in_another_order_than_the_peers_are_caught():
    plan = _sharded().copy()
    verify = _verified(plan)
    first, second = _starts(plan, 1, ir.Kind.RECEIVE)
    _move(second, first)
    with pytest.raises(autopar.VerificationError, match=r"transfers match.*posts 0F0.*posts 0F1"):
        verify()


def test_a_deadlock_is_shown_as_its_cycle():
    plan = _without_frees()
    verify = _verified(plan)
    (join,) = ir.calls(plan.programs[0].forward, ir.ops.join)
    exchange, receive = _starts(plan, 0, ir.Kind.ALL_TO_ALL)[1], _starts(plan, 0, ir.Kind.RECEIVE)[0]
    for node in (join, exchange, *exchange.users):
        _move(node, receive)
    (wait,) = _starts(plan, 1, ir.Kind.SEND)[1].users
    _move(wait, _starts(plan, 1, ir.Kind.ALL_TO_ALL)[1])
    with pytest.raises(autopar.VerificationError, match=r"no deadlock.*(?=.*all_to_all.*outputs)(?=.*wait\(1B1\))"):
        verify()


@pytest.mark.slow
def test_backward_stays_whole_if_its_weight_gradients_hide_a_tensor_group_s_transfers():
    sizes = dict(hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8)
    with torch.device("meta"):
        model = models.llama(num_hidden_layers=2, vocab_size=256, max_position_embeddings=4096, **sizes)
    tokens = torch.zeros(16, 4096, dtype=torch.long)
    fields = dict(tensor=8, shared_batch=True, pipeline=2, microbatches=32, compute_dtype="bf16", outputs=["loss"])

    def seconds(schedule):
        strategy, example = fields | dict(schedule=schedule, stages_per_rank=1), dict(input_ids=tokens, labels=tokens)
        return autopar.explain(autopar.plan(model, strategy, example, 16, hardware="h100")).step_seconds

    assert seconds("auto") <= 1.01 * seconds("1F1B") < seconds("InterleavedZeroBubble")
