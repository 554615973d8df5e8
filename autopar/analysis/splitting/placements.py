"""Works out how a group holds every tensor of a joint graph, given the splits of its weights.

Any splits of the weights give the right result: where a call cannot run on parts, it gets its operands whole.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping

from torch import Tensor, fx

from ...ir.aten import Trace, aten
from ...ir.cuts import Cut, Split
from ...ir.placement import Partial
from ...ir.values import Role
from ..factors import OperandKey
from ..rules import rule_for
from ..tokens import SUMS, shape_of
from .calls import (
    Held,
    SplitCall,
    Unsplittable,
    follow_operands,
    follow_slicing,
    operands_read,
    readers_of,
    results_held,
    slicing_of,
)


class GraphPlacements:
    """How each tensor is made and how each call wants it, and so which tensors must travel.

    A member turns a whole tensor into a split one by slicing it, and a whole or split one into a partial sum by putting
    zeros for what others supply. Only the ways back need a transfer.
    """

    def __init__(self, trace: Trace, splits: Mapping[str, Split]) -> None:
        self._trace, self._splits = trace, splits
        #: The tensors that are not whole on every member.
        self.held: dict[fx.Node, Held] = {}
        #: The calls that do not run on whole tensors.
        self.calls: dict[fx.Node, SplitCall] = {}
        #: The cut of each dimension that forward has sliced, by the slice and its cut. Backward puts it together again.
        self._sliced: dict[tuple[int, range, Cut], Cut] = {}
        for node in trace.graph.nodes:
            if node.op == "placeholder":
                if node.meta["value"].role is Role.WEIGHT and node.meta["value"].name in splits:
                    self.held[node] = splits[node.meta["value"].name]
            elif node.op == "call_function" and (found := self._place(node)):
                self.calls[node] = found
                self.held |= results_held(node, found)

    @property
    def travelling(self) -> list[fx.Node]:
        """The tensors that are gathered if split and summed if partial, each once for all its readers."""
        needed = (
            tensor
            for tensor, wanted in self._uses()
            if tensor in self.held and wanted not in (self.held[tensor], Partial())
        )
        return sorted(set(needed))

    def _uses(self) -> Iterator[tuple[fx.Node, Held | None]]:
        for call in (node for node in self._trace.graph.nodes if node.op == "call_function"):
            wanted = self.calls[call].operands if call in self.calls else {}
            yield from ((operand, wanted.get(key)) for key, operand in operands_read(call).items())
        for key, result in self._trace.results.items():
            yield result, self._splits.get(key.name) if key.role is Role.GRADIENT else None

    def _place(self, call: fx.Node) -> SplitCall | None:
        if self.held.keys().isdisjoint(call.all_input_nodes):
            return None
        operands = operands_read(call)
        splits = {key: held for key, operand in operands.items() if isinstance(held := self.held.get(operand), Split)}
        if splits:
            with contextlib.suppress(Unsplittable):
                return self._on_parts(call, splits)
            is_partial = _leads_to_a_sum(call)
        else:
            is_partial = any(_passes_on_a_term(call, operand) for operand in operands.values() if operand in self.held)
        return SplitCall(dict.fromkeys(operands, Partial()), {0: Partial()}) if is_partial else None

    def _on_parts(self, call: fx.Node, splits: dict[OperandKey, Split]) -> SplitCall:
        (key, (dim, cut)), *_ = splits.items()
        slicing = slicing_of(call)
        if slicing is None or slicing.dim != dim:
            return follow_operands(call, splits)
        if call.target is aten.slice_backward.default:
            if whole := self._sliced.get((slicing.size, slicing.parts[key], cut)):
                return follow_slicing(call, slicing, {slicing.whole: whole})
        elif key == slicing.whole:
            for indices in slicing.parts.values():
                if part := cut.sliced(indices):
                    self._sliced[slicing.size, indices, part] = cut
        return follow_operands(call, splits)


def _passes_on_a_term(call: fx.Node, term: fx.Node) -> bool:
    """Whether a partial sum may as well be completed after this call, so that several terms can travel as one."""
    if readers_of(term) != [call] or not isinstance(result := call.meta.get("val"), Tensor):
        return False
    if call.target in SUMS:
        return result.is_floating_point()
    adds = call.target is aten.add.Tensor and all(isinstance(argument, fx.Node) for argument in call.args)
    adds = adds and len(operands_read(call)) == len(call.args)
    keeps_size = math.prod(shape_of(call)) == math.prod(shape_of(term))
    return (adds or _moves_elements(call)) and keeps_size and result.is_floating_point()


def _moves_elements(call: fx.Node) -> bool:
    return rule_for(call.target).layout and call.target is not aten.view.dtype


def _leads_to_a_sum(call: fx.Node) -> bool:
    """Whether a result is only viewed and then summed, as the gradient of a repeated key head is.

    Summing the small result over the members sends less than gathering the operand would.
    """
    while _moves_elements(call) and call.meta["val"].is_floating_point() and len(readers := readers_of(call)) == 1:
        (call,) = readers
        if call.target in SUMS:
            return True
    return False
