"""Works out which calls of a joint graph run on the members' parts of split weights, and which leave partial sums.

Any splits of the weights give the right result: where a call cannot run on parts, it gets its operands whole.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping

from torch import Tensor, fx

from ...ir.aten import arguments, aten, origin_of
from ...ir.cuts import Cut, Split
from ...ir.placement import Partial
from ...ir.values import Role
from .. import einsums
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
from .vocabulary import follow_vocabulary


class GraphPlacements:
    """How each tensor is made and how each call wants it, and so which tensors must travel.

    A member turns a whole tensor into a split one by slicing it, and a whole or split one into a partial sum by putting
    zeros for what others supply. Only the ways back need a transfer.

    Making it regroups the graph's chains of additions, so that their partial terms are added first and travel as one.
    """

    def __init__(self, graph: fx.Graph, splits: Mapping[str, Split]) -> None:
        #: The tensors that are not whole on every member.
        self.held: dict[fx.Node, Held] = {}
        #: The calls that do not run on whole tensors.
        self.calls: dict[fx.Node, SplitCall] = {}
        #: The cut of each dimension that forward has sliced, by the slice and its cut. Backward puts it together again.
        self._sliced: dict[tuple[int, range, Cut], Cut] = {}
        self._tables: dict[int, Split] = {}  # of the embeddings that are split by vocabulary, by their rows
        for node in list(graph.nodes):
            if node.op == "placeholder":
                if node.meta["value"].role is Role.WEIGHT and node.meta["value"].name in splits:
                    self.held[node] = splits[node.meta["value"].name]
            elif node.op == "call_function":
                self._regroup(node)
                self.note(node, self._place(node))
        self._complete_sums_early()

    def note(self, call: fx.Node, found: SplitCall | None) -> None:
        """Record how a call runs. None stands for whole tensors."""
        if found is not None:
            self.calls[call] = found
            self.held |= results_held(call, found)

    def is_partial(self, tensor: fx.Node) -> bool:
        return self.held.get(tensor) == Partial()

    def _regroup(self, call: fx.Node) -> None:
        """Rewrite `(other + term) + last`, so that the partial terms are added to each other, and to the rest last."""
        if not adds_alike(call) or len(call.all_input_nodes) != 2:
            return
        inner, last = sorted(call.all_input_nodes, key=self._is_mixed_sum, reverse=True)
        if not self._is_mixed_sum(inner) or len(inner.users) > 1 or isinstance(self.held.get(last), Split):
            return
        other, term = sorted(inner.all_input_nodes, key=self.is_partial)
        call.prepend(inner)
        inner.meta["origin"] = call.meta["origin"]
        if self.is_partial(last):
            inner.args, call.args = (term, last), (other, inner)
            self.note(inner, on_terms(inner))
        else:
            inner.args, call.args = (other, last), (inner, term)

    def _is_mixed_sum(self, call: fx.Node) -> bool:
        if not adds_alike(call) or call in self.calls or len(call.all_input_nodes) != 2:
            return False
        return sum(map(self.is_partial, call.all_input_nodes)) == 1

    def _place(self, call: fx.Node) -> SplitCall | None:
        if call.target is aten.embedding_dense_backward.default and arguments(call)["num_weights"] in self._tables:
            return SplitCall({}, {0: self._tables[arguments(call)["num_weights"]]})
        if self.held.keys().isdisjoint(call.all_input_nodes):
            return None
        operands = operands_read(call)
        splits = {key: held for key, operand in operands.items() if isinstance(held := self.held.get(operand), Split)}
        if splits:
            with contextlib.suppress(Unsplittable):
                return self._on_parts(call, splits)
            is_partial = leads_to_a_sum(call)
        else:
            is_partial = is_linear_in_terms(call) and all(map(self.is_partial, operands.values()))
            is_partial = is_partial and all(readers_of(operand) == [call] for operand in operands.values())
        return on_terms(call) if is_partial else None

    def _on_parts(self, call: fx.Node, splits: dict[OperandKey, Split]) -> SplitCall:
        (key, (dim, cut)), *_ = splits.items()
        if _replays_dropout(call) and not any(key.argument in ("query", "key", "value") for key in splits):
            raise Unsplittable("forward has drawn for all heads at once")
        if found := follow_vocabulary(call, splits):
            if call.target is aten.embedding.default:
                self._tables[int(cut.size)] = splits[key]
            return found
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

    def _complete_sums_early(self) -> None:
        """Put off completing a sum only if that saves a transfer or shrinks it."""
        for call in reversed(list(self.calls)):
            moves_terms = Partial() in self.calls[call].operands.values() and moves_elements(call)
            if moves_terms and not any(self._takes_terms(reader, call) for reader in readers_of(call)):
                del self.calls[call], self.held[call]

    def _takes_terms(self, reader: fx.Node, tensor: fx.Node) -> bool:
        if reader.op == "output":
            return origin_of(tensor).backward
        return reader in self.calls and Partial() in self.calls[reader].operands.values()


def _replays_dropout(call: fx.Node) -> bool:
    if rule_for(call.target).einsum is not einsums.attention or not origin_of(call).backward:
        return False
    return bool(arguments(call).get("dropout_p") or arguments(call).get("dropout"))


def on_terms(call: fx.Node) -> SplitCall:
    """The way to run a call on each member's terms of its operands."""
    return SplitCall(dict.fromkeys(operands_read(call), Partial()), {0: Partial()})


def is_linear_in_terms(call: fx.Node) -> bool:
    """Whether a call only adds or moves the elements of its operands, and so may run on their terms at no cost."""
    if not isinstance(result := call.meta.get("val"), Tensor) or not result.is_floating_point():
        return False
    if call.target in SUMS or adds_alike(call):
        return all(source.meta["val"].is_floating_point() for source in call.all_input_nodes)
    return moves_elements(call) and math.prod(shape_of(call)) == math.prod(shape_of(call.all_input_nodes[0]))


def adds_alike(call: fx.Node) -> bool:
    """Whether a call adds two tensors of its own type."""
    if call.target is not aten.add.Tensor or call.kwargs:
        return False
    terms = [term.meta["val"] if isinstance(term, fx.Node) else term for term in call.args]
    if not all(isinstance(term, Tensor) and term.dtype == call.meta["val"].dtype for term in terms):
        return False
    return all(shape_of(term) == shape_of(call) for term in call.all_input_nodes)


def moves_elements(call: fx.Node) -> bool:
    return rule_for(call.target).layout and call.target is not aten.view.dtype


def leads_to_a_sum(call: fx.Node) -> bool:
    """Whether a result is only viewed and then summed, as the gradient of a repeated key head is.

    Summing the small result over the members sends less than gathering the operand would.
    """
    while is_linear_in_terms(call) and moves_elements(call) and len(readers := readers_of(call)) == 1:
        (call,) = readers
        if call.target in SUMS:
            return True
    return False
