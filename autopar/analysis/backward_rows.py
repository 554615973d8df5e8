"""Carries the proof about rows on through backward.

torch's own derivatives of a forward that keeps rows apart do so too. This is for a model with a custom function or a
hook, whose backward may do anything.
"""

from __future__ import annotations

from typing import Any

import sympy
from torch import Tensor, fx

from ..ir.aten import arguments, origin_of
from . import einsums
from .factors import Factors, Signature
from .linearity import is_linear_in, zeros_in
from .rows import Form, Mixed, Replicated, RowAnalysis, Sum
from .rules import rule_for

#: What forward hands to backward for its own bookkeeping. A loss's total weight becomes the whole batch's.
_BOOKKEEPING = {"total_weight", "philox_seed", "philox_offset", "rng_state", "unused", "cum_seq_q", "cum_seq_k"}


class JointRowAnalysis(RowAnalysis):
    """Gives backward's nodes their forms too."""

    def __init__(self, graph: fx.Graph, rows: sympy.Symbol) -> None:
        self.zeros = zeros_in(graph)
        super().__init__(graph, rows)

    def covers(self, node: fx.Node) -> bool:
        return True

    def _result(self, node: fx.Node, name: str, sources: list[fx.Node], fake: Any, index: int) -> Form:
        if not origin_of(node).backward or not name:
            return super()._result(node, name, sources, fake, index)
        if not isinstance(fake, Tensor):  # a gradient that was not asked for
            return Replicated()
        given = arguments(node)
        ignored = [given[key] for key in given.keys() & _BOOKKEEPING if self._is_bookkeeping(given[key])]
        sources = [source for source in sources if source not in ignored]
        forms = {source: self.forms[source] for source in sources if self.forms[source] != Replicated()}
        of_sums = set(forms.values()) == {Sum()} and not self.dims(fake) and not self._counting_sizes(node)
        if of_sums and is_linear_in(node, forms, self.zeros):
            return Sum()
        return super()._result(node, name, sources, fake, index)

    def _is_bookkeeping(self, node: Any) -> bool:
        maker: Any = node.args[0] if isinstance(node, fx.Node) and node.args else None
        if not isinstance(maker, fx.Node) or not isinstance(forms := self.forms[maker], list):
            return False
        keeps_books = rule_for(maker.target).einsum in (einsums.class_loss, einsums.attention)
        return keeps_books and not isinstance(forms[0], Mixed)

    def _can_sum(self, node: fx.Node, factors: Factors, index: int) -> bool:
        if factors.addend is not None:
            return Signature(node).operands[factors.addend] in self.zeros
        return super()._can_sum(node, factors, index)
