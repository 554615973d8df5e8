"""Adds ops on rows whose number depends on the routing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
from torch import fx

from ...analysis.tokens import shape_of
from ...ir import Plan
from ...ir.aten import ExpertLoad, Trace, aten
from ...ir.placement import Placement, Replicate
from ...ir.routing import EXPERT_ROWS
from ...ir.values import Size, size_of
from ..layers.symbols import SymbolBuilder

WHOLE = Replicate()
#: The arguments in which ops take the shape of their result.
SHAPES = {"size", "input_size", "input_sizes"}


class RowBuilder(SymbolBuilder):
    """Such a number is a symbol in types, and is read off a tensor where an op takes it."""

    def __init__(self, plan: Plan, trace: Trace) -> None:
        super().__init__(trace.graph, trace, plan.mesh.expert, plan.expert_member)
        self._team_size = plan.mesh.team_size
        for call in trace.graph.find_nodes(op="call_function", target=EXPERT_ROWS):  # no placeholder has its symbol
            pairs = call.meta["val"][0].shape[0]
            self._symbols[str(size_of(pairs))] = pairs
        self.added: list[fx.Node] = []
        self._loads, self._counts = dict[object, sympy.Symbol](), dict[Size, fx.Node]()

    def add(self, target: Any, args: Sequence[Any], fake: Any, placement: Placement, kwargs: Any = None) -> fx.Node:
        self.added.append(super().add(target, args, fake, placement, kwargs))
        return self.added[-1]

    def undo(self) -> None:
        """Erase the nodes in `added`."""
        while self.added:
            self.graph.erase_node(self.added.pop())

    def load(self, role: str, tokens: Size, even: float, most: float) -> sympy.Symbol:
        """The symbol for rows of which there are so many for each of a rank's tokens. Equal layers get the same.

        `tokens` are those of a batch, which a team shares out.
        """
        if (key := (role, tokens, even, most)) not in self._loads:
            name, shares = f"{role}_{len(self.symbols)}", (even / self._team_size, most / self._team_size)
            self._loads[key] = self.declare(ExpertLoad(name, -1, -1, 0, tokens, *shares))
        return self._loads[key]

    def count_rows(self, tensor: fx.Node) -> None:
        """From now on, take the number of a tensor's rows from that tensor."""
        rows = tensor.meta["val"].shape[0]
        self._counts[shape_of(tensor)[0]] = self.add(aten.sym_size.int, (tensor, 0), rows, WHOLE)

    def size(self, size: Size) -> Any:
        return self._counts.get(size) or super().size(size)

    def repeated(self, constant: fx.Node) -> fx.Node:
        """A constant that is made anew, where the present ops run."""
        args, kwargs = fx.map_arg((constant.args, constant.kwargs), self.repeated)
        return self.add(constant.target, args, constant.meta["val"], WHOLE, kwargs)

    def transposed(self, tensor: fx.Node) -> fx.Node:
        """A view with the last two dimensions swapped."""
        *others, rows, columns = shape_of(tensor)
        order = [*range(len(others)), len(others) + 1, len(others)]
        fake = self.fake(tensor.meta["val"], (*others, columns, rows), order)
        return self.add(aten.transpose.int, (tensor, -2, -1), fake, WHOLE)
