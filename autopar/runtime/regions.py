"""Turns regions into functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from ..capture import Frame
from ..ir import Region
from ..ir.aten import aten, completed_output
from ..ir.loops import in_chunks
from ..ir.variants import Variant
from .bindings import use_bindings
from .inductor import Fuser
from .loops import LoopRunner

Function = Callable[..., Sequence[Any]]
#: For some outputs, a function from the complete gradient to the one that backward goes on with.
Observers = Mapping[int, Callable[[Tensor], Tensor]]


class Regions:
    """Runs regions. Each variant of a body is lowered, and made into a Python function, at its first run."""

    def __init__(self, lower: Callable[[Variant], fx.Graph]) -> None:
        self._lower, self.fuser = lower, Fuser()
        self._built: WeakKeyDictionary[fx.Graph, dict[tuple[tuple[int, ...], bool], Function]] = WeakKeyDictionary()

    def run(
        self, region: Region, operands: Sequence[Any], frame: Frame | None, observers: Observers | None = None
    ) -> Sequence[Any]:
        if not isinstance(region.body, fx.Graph):
            return region.body(frame, *operands)
        absent = tuple(position for position in region.tangents if operands[position] is None)
        observed = any(completed_output(node) in observers for node in _aliases(region.body)) if observers else False
        functions = self._built.setdefault(region.body, {})
        if (function := functions.get((absent, observed))) is None:
            function = functions[absent, observed] = self._build(Variant(region, absent, observed))
        return function(observers, *operands) if observed else function(*operands)

    def _build(self, variant: Variant) -> Function:
        """Generate the code for a variant's lowered graph. This changes only how its ops are called."""
        graph = self._lower(variant)
        if variant.observed:
            with graph.inserting_before(None):
                observers = graph.placeholder("observers")
            for node in [node for node in _aliases(graph) if completed_output(node) is not None]:
                node.target, node.args = _observe, (observers, completed_output(node), *node.args)
        for node in graph.find_nodes(op="call_function", target=in_chunks):
            loop, *operands = node.args
            node.target, node.args = LoopRunner(loop, self._build(Variant(loop.region))).run, tuple(operands)
        self.fuser.bind(graph, variant.region.name)
        use_bindings(graph)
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
