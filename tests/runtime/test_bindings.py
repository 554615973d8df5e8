"""A binding gives what its op gives, to the bit and in the same layout."""

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from autopar.runtime.bindings import _METHODS, use_bindings

aten = torch.ops.aten


def everything(x, y):
    cube, own = aten.unsqueeze(x, 0), aten.clone(x, memory_format=torch.contiguous_format)
    views = aten.reshape(x, [-1]), aten.t(x), aten.transpose(x, 0, 1), aten.permute(x, [1, 0]), aten.select(x, 1, -1)
    products = aten.mm(x, y), aten.bmm(cube, cube), aten.addmm(y, x, y, beta=0.3, alpha=2), aten.addmm_(own, x, y)
    sums = aten.sum(x, [0], True), aten.sum(x, None), aten.sum(x, []), aten.mean(x, [1], dtype=torch.float64)
    casts = aten._to_copy(x, dtype=x.dtype), aten._to_copy(x, dtype=torch.float64, device=x.device)
    results = [*views, *products, *sums, *casts, aten.squeeze(cube, 0), aten.expand(cube, [2, -1, -1])]
    results += [aten.cat([x, y], 1), aten.mul.Scalar(x, 0.3), aten.pow(x, 3), aten.div_.Scalar(aten.clone(x), 0.3)]
    for name in ("add", "sub", "mul", "div"):
        for op in (getattr(aten, name).Tensor, getattr(aten, f"{name}_").Tensor):
            results += [op(aten.clone(x), y), op(aten.clone(x), 0.3)]
    return results + [
        getattr(aten, name + suffix)(aten.clone(x)) for name in ("neg", "rsqrt", "tanh") for suffix in ("", "_")
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_binding_equals_its_op(dtype):
    operands = torch.rand(5, 5, dtype=dtype).t() + 1, torch.rand(5, 5, dtype=dtype) + 1
    graph = make_fx(everything)(*operands).graph
    for node in graph.find_nodes(op="call_function", target=aten._unsafe_view.default):
        node.target = aten.reshape.default
    assert {node.target for node in graph.nodes} >= _METHODS
    expected = fx.GraphModule(nn.Module(), graph)(*operands)
    use_bindings(graph)
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [torch.cat]
    found = fx.GraphModule(nn.Module(), graph)(*operands)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
    assert [t.is_set_to(operands[0]) for t in found] == [t.is_set_to(operands[0]) for t in expected]
