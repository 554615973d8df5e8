"""A pipeline's transfers are typed collectives, and a steady step gathers nothing from the whole world."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import autopar
from autopar import ir
from autopar.distributed.control.plane import ControlPlane
from autopar.runtime.comm_context import CommContext
from tests import oracle, ranks
from tests.passes.support import Tiny, batch, plugin

from . import zoo


def _collectives(plan):
    return [ir.collective_of(node) for graph in plan.graphs() for node in ir.calls(graph, ir.ops.start)]


def test_each_transfer_has_its_purpose_and_scale_and_the_helpers_find_only_weights_and_gradients():
    model = zoo.Tokens(2)
    model.register_buffer("unused", torch.ones(1))
    plan = autopar.plan(model, dict(pipeline=2, zero=3, shard_degree=2, schedule="1F1B"), zoo.tokens(0, 0), 12)
    found = {(c.purpose, str(step.kind), str(step.axis), step.divisor) for c in _collectives(plan) for step in c.steps}
    assert {entry[1:] for entry in found if entry[0] is ir.Purpose.GRADIENT} == {
        ("reduce_scatter", "shard", 2),
        ("all_reduce", "replica", 3),
        ("all_reduce", "pipeline", 1),
    }
    assert {entry[1] for entry in found if entry[0] is ir.Purpose.ACTIVATION} == {"send", "receive", "all_to_all"}
    assert {entry[0] for entry in found} == set(ir.Purpose)
    for graph in plan.graphs():
        for node in ir.gathers(graph) + ir.reductions(graph):
            assert set(ir.collective_of(node).names) <= set(plan.parameters)


def test_a_step_that_a_plugin_makes_without_a_divisor_sums_along_a_pipeline():
    assert [ir.Step(ir.Kind.ALL_REDUCE, axis).divisor for axis in ir.Axis] == [None, 1, None]


@pytest.mark.parametrize(("divisor", "factor"), [(None, 1), (1, 2), (8, 0.25)])
@ranks.on_ranks(2)
def test_the_runtime_divides_by_what_the_step_says(rank, divisor, factor):
    def rewrite(plan):
        for node in (node for graph in plan.graphs() for node in ir.reductions(graph)):
            ir.change_collective(plan, node, steps=(replace(ir.collective_of(node).steps[0], divisor=divisor),))

    torch.manual_seed(0)
    plain = Tiny()
    ((plain(batch(0)) + plain(batch(1))) / 2).backward()
    torch.manual_seed(0)
    with plugin(rewrite, after="insert_collectives"):
        model = autopar.compile(Tiny(), dict(zero=0, passes=["plugin"]))
        model(batch(rank)).backward()
    oracle.assert_close(model.layers[1][0].weight.grad, factor * plain.layers[1][0].weight.grad)


@ranks.on_ranks(4)
def test_a_steady_step_gathers_nothing_from_the_whole_world(rank):
    model = autopar.compile(zoo.Stack(), dict(pipeline=2, microbatches=2, zero=3, opaque=["layers.1"]))
    with pytest.warns(autopar.OpaqueWarning):
        oracle.train(model, zoo.pairs, rank, steps=1)
    with (
        mock.patch.object(ControlPlane, "all_gather_object") as gather,
        mock.patch.object(CommContext, "from_each") as each,
    ):
        oracle.train(model, zoo.pairs, rank, steps=2)
    assert not gather.called and not each.called


class _Ways(zoo.Stack):
    def forward(self, x, y, way):
        return super().forward({"sin": x.sin, "cos": x.cos, "tan": x.tan}[way](), y)


def _by_graph(plan):
    """Treats one graph's gradients otherwise than the others', and refuses a third graph."""
    targets = {node.target for node in plan.trace.graph.nodes}
    if torch.ops.aten.tan.default in targets:
        raise autopar.StrategyError("no tangents")
    for graph in plan.graphs() if torch.ops.aten.cos.default in targets else ():
        for node in ir.reductions(graph):
            ir.change_collective(plan, node, dtype=torch.bfloat16)


@ranks.on_ranks(4)
def test_a_pass_s_refusal_leaves_the_model_usable_and_differing_collectives_are_never_run(rank):
    def step(way):
        model(**zoo.pairs(0, rank), way=way).backward()

    with plugin(_by_graph):
        model = autopar.compile(_Ways(), dict(pipeline=2, microbatches=2, schedule="1F1B", passes=["plugin"]))
        step("sin")
        with pytest.raises(autopar.Error, match="no tangents"):
            step("sin" if rank else "tan")
        step("cos")
        with pytest.raises(autopar.RankError, match=r"collectives.*plugin"):
            step("cos" if rank in (1, 2) else "sin")
