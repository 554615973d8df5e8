"""Turns regions into functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import fx, nn

from ..capture import Frame
from ..ir import Region
from ..ir.aten import aten
from ..ir.plan import copy_graph
from .inductor import Fuser
from .pipeline.accumulate import accumulate_in_place

Function = Callable[..., Sequence[Any]]


class Regions:
    """Builds each region at its first run, once for each set of tangents that turn out to be absent."""

    def __init__(self, backend: str) -> None:
        self.fuser = Fuser() if backend == "inductor" else None
        self._built: WeakKeyDictionary[Region, dict[tuple[int, ...], Function]] = WeakKeyDictionary()

    def run(self, region: Region, operands: Sequence[Any], frame: Frame | None) -> Sequence[Any]:
        if not isinstance(region.body, fx.Graph):
            return region.body(frame, *operands)
        absent = tuple(position for position in region.tangents if operands[position] is None)
        variants = self._built.setdefault(region, {})
        if absent not in variants:
            variants[absent] = self._build(region.without(absent))
        return variants[absent](*operands)

    def _build(self, region: Region) -> Function:
        assert isinstance(region.body, fx.Graph)
        graph = copy_graph(region.body)
        for node in graph.nodes:
            # Real kernels may give other strides than fake ones. In a functional graph a copy is as good as a view.
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
        if self.fuser:
            self.fuser.fuse(graph, region.name)
        accumulate_in_place(graph)
        return fx.GraphModule(nn.Module(), graph).forward
