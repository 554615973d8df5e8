"""Attention for which each member keeps its queries, and gathers all keys and values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from ...analysis.tokens import shape_of
from ...ir.aten import arguments, origin_of
from ...ir.placement import Partial
from ...kernels.attention import Keys
from .methods import ExchangeMethod
from .parts import WHOLE


class KeyExchange(ExchangeMethod):
    """A member attends to its own keys while the others' travel. Backward gathers them again, to save none."""

    description = "gathers keys and values"

    def traffic(self, trains: bool) -> tuple[float, int]:
        rounds = 3 if trains else 1
        return rounds * (self.builder.members - 1) * self.nbytes(*self.operands[1:]), 2 * rounds

    def _gathered(self) -> dict[str, Any]:
        key, value = (
            self.builder.transfer(part, self.keys, WHOLE, self.whole(part, self.keys)) for part in self.operands[1:]
        )
        return {"key": key, "value": value, "keys": (Keys.OTHERS if self.overlaps else Keys.ALL).value}

    def _own(self) -> dict[str, Any]:
        """The arguments for attention on the member's own keys."""
        given = self.shared | {"members": self.builder.members, "member": self.builder.index}
        spans = self.kernels.spans(given, shape_of(self.operands.query)[2])
        return given | self.operands._asdict() | {"spans": spans, "seed": self.seed(), "keys": Keys.OWN.value}

    def forward(self, call: fx.Node) -> Sequence[fx.Node]:
        with self.builder.at(call):
            gathered, given = self._gathered(), self._own()
            if self.overlaps:
                given |= zip(("earlier", "earlier_logsumexp"), self.kernels.forward(given))
            return self.kernels.forward(given | gathered)

    def backward(self, call: fx.Node) -> Sequence[fx.Node]:
        builder, kernels = self.builder, self.kernels
        with builder.at(self._start_of_layer(call) if self.overlaps else call):
            gathered = self._gathered()
        with builder.at(call):
            given = {name: arguments(call)[name] for name in ("gradient", "result", "logsumexp")} | self._own()
            for_query, *terms = kernels.backward(given | gathered)
            made = [for_query, *(builder.transfer(term, Partial(), self.keys, term.meta["val"]) for term in terms)]
            return list(map(kernels.sum, kernels.backward(given), made)) if self.overlaps else made

    def _start_of_layer(self, call: fx.Node) -> fx.Node:
        """The first node of a layer's backward, unless the keys are made in that."""
        first, origin = call, origin_of(call)
        while (node := first.prev).op == "call_function" and node not in self.operands:
            if not origin_of(node).backward or origin_of(node).block != origin.block:
                break
            first = node
        return first
