"""The verifier holds a region's lowered graph to its functional one."""

from unittest import mock

import pytest

import autopar
from autopar.ir.aten import aten
from autopar.ir.variants import Variant
from autopar.passes.lowering import in_place
from tests.passes.support import captured, compiler_for


def _lower_with(rewrite, name):
    settings, capture = captured()
    compiler = compiler_for(settings)
    regions = compiler.outline(capture).programs[0].regions
    with mock.patch.object(in_place, "overwrite_temporaries", rewrite):
        compiler.lower(Variant(next(region for region in regions if region.name == name)))


def _first(graph, target):
    return graph.find_nodes(op="call_function", target=target)[0]


def _overwrite_an_operand(graph):
    product = _first(graph, aten.addmm.default)
    product.target, product.args = aten.mul_.Tensor, (product.args[1], 2)


def _overwrite_what_is_read_again(graph):
    product = _first(graph, aten.addmm.default)
    with graph.inserting_after(product):
        view = graph.call_function(aten.t.default, (product,))
    with graph.inserting_after(view):
        graph.call_function(aten.neg_.default, (view,))


def _drop_a_result(graph):
    graph.output_node().args = ((),)


@pytest.mark.parametrize(
    ("rewrite", "rule"),
    [
        (_overwrite_an_operand, "operands are not written"),
        (_overwrite_what_is_read_again, "no use after overwrite"),
        (_drop_a_result, "results are delivered"),
    ],
)
def test_a_faulty_rewrite_is_charged_to_its_pass(rewrite, rule):
    with pytest.raises(autopar.VerificationError) as caught:
        _lower_with(rewrite, "layers.0.0_forward")
    assert (caught.value.pass_name, caught.value.rule) == ("reuse_memory", rule)
