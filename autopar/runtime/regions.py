"""Turns regions into functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from ..analysis.reuse import reuse_memory
from ..capture import Frame
from ..ir import Region
from ..ir.aten import aten, completed_output
from ..ir.plan import copy_graph
from .inductor import Fuser
from .pipeline.accumulate import accumulate_in_place

Function = Callable[..., Sequence[Any]]
#: For some outputs, a function from the complete gradient to the one that backward goes on with.
Observers = Mapping[int, Callable[[Tensor], Tensor]]

#: The commonest ops. A tensor's methods of these names take the same arguments, and read them in a third of the time.
_METHODS = {
    *(aten.reshape.default, aten.t.default, aten.transpose.int, aten.unsqueeze.default, aten.permute.default),
    *(aten.mm.default, aten.bmm.default, aten.add.Tensor, aten.add_.Tensor, aten.mul.Tensor, aten.mul_.Tensor),
}


class Regions:
    """Builds each region at its first run, once for each set of tangents that turn out to be absent."""

    def __init__(self, backend: str) -> None:
        self.fuser = Fuser() if backend == "inductor" else None
        self._built: WeakKeyDictionary[Region, dict[tuple[Any, ...], Function]] = WeakKeyDictionary()

    def run(
        self, region: Region, operands: Sequence[Any], frame: Frame | None, observers: Observers | None = None
    ) -> Sequence[Any]:
        if not isinstance(region.body, fx.Graph):
            return region.body(frame, *operands)
        absent = tuple(position for position in region.tangents if operands[position] is None)
        variants = self._built.setdefault(region, {})
        if observers and any(completed_output(node) in observers for node in _aliases(region.body)):
            if (key := ("observed", *absent)) not in variants:
                variants[key] = self._build(region.without(absent), observed=True)
            return variants[key](observers, *operands)
        if absent not in variants:
            variants[absent] = self._build(region.without(absent))
        return variants[absent](*operands)

    def _build(self, region: Region, observed: bool = False) -> Function:
        assert isinstance(region.body, fx.Graph)
        graph = copy_graph(region.body)
        for node in graph.nodes:
            # Real kernels may give other strides than fake ones. In a functional graph a copy is as good as a view.
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
        marks = [node for node in _aliases(graph) if completed_output(node) is not None]
        if observed:
            with graph.inserting_before(None):
                observers = graph.placeholder("observers")
            for node in marks:
                node.target, node.args = _observe, (observers, completed_output(node), *node.args)
            return fx.GraphModule(nn.Module(), graph).forward
        for node in marks:
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        if self.fuser:
            self.fuser.fuse(graph, region.name)
        accumulate_in_place(graph)
        reuse_memory(graph)
        _call_methods(graph)
        return fx.GraphModule(nn.Module(), graph).forward


def _aliases(graph: fx.Graph) -> Sequence[fx.Node]:
    found: Sequence[fx.Node] = graph.find_nodes(op="call_function", target=aten.alias.default)
    return found


def _observe(observers: Observers, index: int, gradient: Tensor) -> Tensor:
    """Pass an output's gradient through its observer, if it has one.

    Both sides get a copy: the script may keep what it is given or returns, and the graph may write over its own values.
    """
    if index not in observers:
        return gradient
    return torch.empty_like(gradient).copy_(observers[index](gradient.clone()))


def _call_methods(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        subject = node.args[0] if node.target in _METHODS else None
        if isinstance(subject, fx.Node) and isinstance(subject.meta.get("val"), Tensor):
            with graph.inserting_before(node):
                call = graph.call_method(node.target.overloadpacket.__name__, node.args, node.kwargs)
            node.replace_all_uses_with(call, propagate_meta=True)
            graph.erase_node(node)
