"""Makes a region call its commonest ops through torch's Python bindings, which read arguments three times as fast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from ..ir.aten import aten

#: A tensor's methods of these names take the same arguments, and call the same kernels.
_METHODS = {
    *(aten.reshape.default, aten.t.default, aten.transpose.int, aten.unsqueeze.default, aten.permute.default),
    *(aten.squeeze.dim, aten.select.int, aten.expand.default, aten.clone.default),
    *(aten.mm.default, aten.bmm.default, aten.addmm.default, aten.addmm_.default),
    *(aten.add.Tensor, aten.add_.Tensor, aten.sub.Tensor, aten.sub_.Tensor, aten.neg.default, aten.neg_.default),
    *(aten.mul.Tensor, aten.mul_.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div_.Tensor, aten.div_.Scalar),
    *(aten.pow.Tensor_Scalar, aten.rsqrt.default, aten.rsqrt_.default, aten.tanh.default, aten.tanh_.default),
    *(aten.sum.dim_IntList, aten.mean.dim),
}


def use_bindings(graph: fx.Graph) -> None:
    """Change how the graph's ops are called, and nothing else. It is then good only for running."""
    for node in graph.nodes:
        target: Any = node.target
        subject = node.args[0] if node.op == "call_function" and node.args else None
        if target is aten.cat.default:
            node.target = torch.cat
        elif isinstance(subject, fx.Node) and isinstance(fake := subject.meta.get("val"), Tensor):
            if target in _METHODS:
                node.op, node.target = "call_method", target.overloadpacket.__name__
            elif target is aten._to_copy.default and _only_casts(node, fake):
                node.op, node.target = "call_method", "to"
                node.args, node.kwargs = (subject, node.kwargs["dtype"], False, True), {}


def _only_casts(node: fx.Node, source: Tensor) -> bool:
    unchanged = {"layout": source.layout, "device": source.device}
    others = (name for name in node.kwargs if name != "dtype")
    return bool(node.kwargs.get("dtype")) and all(node.kwargs[name] == unchanged.get(name) for name in others)
