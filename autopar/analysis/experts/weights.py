"""Follows a split by expert from grouped products back to the weights, and on to their gradients."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from torch import fx

from ...ir.aten import has_effect, origin_of, results_of
from ...ir.cuts import Split
from ...ir.values import Role
from ..factors import OperandKey
from ..linearity import is_linear_in, is_zero
from ..rules import reads_values
from ..splitting.calls import SplitCall, Unsplittable, follow, operands_read, readers_of, results_held
from ..tokens import Slot, maker_of, tensors_of
from .pairs import is_constant


class ExpertWeights:
    """The weights and the calls of which each rank needs only its own experts' parts. Raises `Unsplittable`.

    `seeds` have a matrix for each expert: the products' operands, and their results. The calls that are `settled` read
    and make them in parts already.
    """

    def __init__(self, graph: fx.Graph, seeds: Mapping[fx.Node, Split], settled: Collection[fx.Node]) -> None:
        self.calls: dict[fx.Node, SplitCall] = {}
        self.splits: dict[fx.Node, Split] = {}
        self._settled, self._todo = settled, list(seeds.items())
        while self._todo:
            self._spread(*self._todo.pop())
        #: By name.
        self.weights = {
            node.meta["value"].name: split for node, split in self.splits.items() if node.op == "placeholder"
        }
        for key, node in results_of(graph).items():
            if self.splits.get(node) != (self.weights.get(key.name) if key.role is Role.GRADIENT else None):
                raise Unsplittable(f"{key} is not split as the experts are")

    def require_linear(self) -> None:
        """Raise unless all that follows the products' gradients is linear: they are sums over other ranks' tokens."""
        varying = {tensor for tensor in self.splits if maker_of(tensor)[0] in self._settled}
        for call in sorted(self.calls):
            if not varying.isdisjoint(reads_values(call)):
                if not is_linear_in(call, varying, set(filter(is_zero, call.all_input_nodes))):
                    raise Unsplittable(f"{call.target} needs each rank's own gradient of their weights")
                varying.update(tensors_of(call))

    def _spread(self, tensor: fx.Node, split: Split) -> None:
        if tensor in self.splits:
            if self.splits[tensor] != split:
                raise Unsplittable(f"{tensor} would have to be split in two ways")
            return
        self.splits[tensor] = split
        if tensor.op != "placeholder":
            self._include(*maker_of(tensor), split)
        elif tensor.meta["value"].role is not Role.WEIGHT:
            raise Unsplittable(f"the experts' matrices depend on {tensor.meta['value'].key}, which is no parameter")
        for reader in (reader for reader in readers_of(tensor) if reader.op != "output"):
            key: OperandKey = next(key for key, operand in operands_read(reader).items() if operand is tensor)
            self._include(reader, key, split)

    def _include(self, call: fx.Node, slot: Slot, split: Split) -> None:
        if call in self.calls or call in self._settled:
            return
        where = origin_of(call).path or "the model"
        try:
            found = self.calls[call] = follow(call, slot, split)
        except Unsplittable as reason:
            raise Unsplittable(f"{where} uses the experts' weights otherwise too, and {reason}") from None
        operands, results = operands_read(call), results_held(call, found)
        others = set(call.all_input_nodes).difference(operands[key] for key in found.operands)
        is_by_expert = all(map(is_constant, others)) and all(isinstance(each, Split) for each in results.values())
        if not (is_by_expert and results) or has_effect(call):
            raise Unsplittable(f"{call.target} in {where} mixes the experts' weights with other values")
        held = [*((operands[key], each) for key, each in found.operands.items()), *results.items()]
        self._todo += [(tensor, each) for tensor, each in held if isinstance(each, Split)]
