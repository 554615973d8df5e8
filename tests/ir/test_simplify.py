"""Simplifying a region, and reusing its temporaries, changes no value and no operand."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from autopar.analysis.reuse import reusable
from autopar.ir.aten import aten
from autopar.ir.plan import copy_graph
from autopar.ir.simplify import simplify
from autopar.passes.lowering.in_place import overwrite_temporaries

STEPS = {
    "add": lambda x, y: x + y,
    "scaled add": lambda x, y: torch.add(x, y, alpha=2),
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "one": lambda x, y: x * 1.0,
    "with its transpose": lambda x, y: x * x.t(),
    "with its row": lambda x, y: x + x[:1].expand(4, 4),
    "product": lambda x, y: x @ y.t() / 4,
    "views": lambda x, y: x.t().t().contiguous().view(2, 8).view(4, 4),
    "silu": lambda x, y: F.silu(x),
    "gelu": lambda x, y: F.gelu(x),
    "relu": lambda x, y: x.relu(),
    "tanh": lambda x, y: x.tanh(),
    "norm": lambda x, y: x * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt(),
    "rotate": lambda x, y: torch.cat([-x[:, 1:], x[:, :1]], -1),
    "overlap": lambda x, y: torch.cat([x[:, 1:3], x[:, :2]], -1),
    "entropy": lambda x, y: y * F.cross_entropy(x, torch.tensor([0, 3, -100, 1])),
    "narrow": lambda x, y: (x.bfloat16() * 2 + y).float(),
}
programs = st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 2), st.integers(0, 9)), max_size=7)


def joint(program):
    def both(a, b):
        values = [a * 2, b]
        for name, near, far in program:
            values.append(STEPS[name](values[-1 - near % len(values)], values[far % len(values)]))
        loss = (values[-1] * a * b).sum()
        return values[len(values) // 2].detach(), *torch.autograd.grad(loss, [a, b])

    operands = [torch.randn(4, 4, generator=torch.Generator().manual_seed(seed)) for seed in (0, 1)]
    return make_fx(both)(*(operand.clone().requires_grad_() for operand in operands)), operands


def targets(graph):
    return [node.target for node in graph.nodes]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(programs)
def test_results_and_operands_stay_as_they_were(program):
    module, operands = joint(program)
    graph, given_ = copy_graph(module.graph), [operand.clone() for operand in operands]
    simplify(graph)
    overwrite_temporaries(graph)
    torch.testing.assert_close(fx.GraphModule(module, graph)(*given_), module(*operands), rtol=0, atol=0)
    torch.testing.assert_close(given_, operands, rtol=0, atol=0)


def test_a_norm_and_a_rotation_lose_their_needless_ops():
    graph = joint([("norm", 1, 0), ("rotate", 0, 0), ("views", 0, 0)])[0].graph
    simplify(graph)
    assert aten.slice_backward.default not in targets(graph) and aten.t.default not in targets(graph)
    assert [node.args[1] for node in graph.nodes if node.target is aten.pow.Tensor_Scalar] == [2, 3]
    assert [node.meta["val"].shape for node in graph.nodes if node.target is aten.div.Scalar] == [(4, 1)]


def test_only_a_temporary_that_nothing_reads_again_is_overwritten():
    def function(x):
        kept, spent = x + 1, x + 2
        return kept * spent, kept.t()

    graph = make_fx(function)(torch.ones(2, 2)).graph
    assert [(node.target, operand.args[1]) for node, operand in reusable(graph).items()] == [(aten.mul.Tensor, 2)]


def test_the_gradient_of_a_loss_is_overwritten_by_that_of_its_logits():
    graph = joint([("entropy", 0, 0)])[0].graph
    assert aten._log_softmax_backward_data.default in [node.target for node in reusable(graph)]


TRAPS = {
    "softmax": lambda x, y: aten._log_softmax_backward_data(x * 2, y, 1, x.dtype),
    "gelu": lambda x, y: aten.gelu_backward(x * 2, y),
    "number": lambda x, y: aten.mul.Scalar(x.bfloat16(), 1.7),
    "scalar first": lambda x, y: (y[0, 0] * x.bfloat16(), y[0, 0] + x.bfloat16()),
    "offset": lambda x, y: (y[1:] * 1.0).as_strided((2, 2), (2, 1), 0) + 1,
}


@pytest.mark.parametrize("trap", TRAPS)
def test_no_bit_changes_with_other_strides_than_the_traced_ones_or_in_16_bits(trap):
    x, y = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    module = make_fx(TRAPS[trap])(x, y)
    graph = copy_graph(module.graph)
    simplify(graph)
    overwrite_temporaries(graph)
    torch.testing.assert_close(fx.GraphModule(module, graph)(x.t(), y), module(x.t(), y), rtol=0, atol=0)
