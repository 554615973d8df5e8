"""Writes the graph that the members of a context group run, from the placements of the whole graph's tensors."""

from __future__ import annotations

from typing import Any

from torch import fx

from ...analysis.sequence.placements import SequencePlacements, views_state
from ...analysis.splitting.calls import SplitCall
from ...analysis.tokens import FILLS, SLICES, shape_of, sliced_dim
from ...ir import Role
from ...ir.aten import Trace, arguments, aten
from ...ir.deals import Dealt
from ...ir.placement import Partial, Placement
from ...ir.redistribution import OWNER
from ...ir.routing import ROUTING
from ...ir.values import Key
from ...kernels.attention import ATTENTION, ATTENTION_BACKWARD, Keys
from ..layers.calls import Rewritten, on_parts
from ..layers.copying import WHOLE, TraceCopier
from .parts import SequenceBuilder


class SequenceWriter(TraceCopier):
    """If it `averages`, each member's script gives a tangent of its own for each output."""

    _builder: SequenceBuilder

    def __init__(self, trace: Trace, placements: SequencePlacements, members: int, averages: bool) -> None:
        self.builder = SequenceBuilder(fx.Graph(), trace, members)
        super().__init__(trace, self.builder, placements.held, placements.calls)
        self._ways, self._averages, self._tangents = placements.ways, averages, dict[fx.Node, fx.Node]()

    def _begin_backward(self) -> None:
        for node in self._trace.graph.find_nodes(op="placeholder") if self._averages else ():
            if node.meta["value"].role is Role.TANGENT:
                self._tangents[node] = self._forms[node][WHOLE]

    def _result(self, key: Key, node: fx.Node) -> fx.Node:
        return self._get(node, Partial() if key.role is Role.GRADIENT else WHOLE)

    def _copy(self, call: fx.Node) -> None:
        super()._copy(call)
        for dealt, found in self._ways.get(call, {}).items():
            self._forms[call][dealt] = self._call(call, found, dealt)

    def _rewritten(self, call: fx.Node, found: SplitCall, given: dict[str, Any]) -> Rewritten:
        builder, result = self._builder, found.results.get(0)
        if call.target in (ATTENTION, ATTENTION_BACKWARD):
            return call.target, given | {"keys": Keys.DEALT.value}
        if call.target in ROUTING:
            return call.target, given
        if call.target in FILLS and result:
            fake, value = call.meta["val"], given.get("fill_value", FILLS[call.target])
            size = list(map(builder.size, builder.local_shape(shape_of(call), result)))
            return aten.full.default, {"size": size, "fill_value": value, "dtype": fake.dtype, "device": fake.device}
        if call.target in SLICES and isinstance(result, Dealt) and sliced_dim(call) == result.dim:
            return self._slice(call, found, given)
        return on_parts(builder, call, found, given)

    def _slice(self, call: fx.Node, found: SplitCall, given: dict[str, Any]) -> Rewritten:
        """A member's positions lie in their order, so those of a window are one run of them."""
        both: Any = *found.operands.values(), found.results[0]
        builder, operand = self._builder, next(iter(given.values()))
        (dim, longer), (_, shorter) = both if call.target is aten.slice.Tensor else reversed(both)
        if longer == shorter:
            return aten.alias.default, {"self": operand}
        start = builder.own(longer.window(0, shorter.start - longer.start))
        bounds = {
            "dim": dim,
            "start": builder.size(start),
            "end": builder.size(start + builder.own(shorter)),
            "step": 1,
        }
        if "input_sizes" in arguments(call):
            bounds["input_sizes"] = list(map(builder.size, builder.local_shape(shape_of(call), both[1])))
        return call.target, given | bounds

    def _get(self, node: fx.Node, wanted: Placement) -> fx.Node:
        if node in self._tangents:
            return self._averaged(node, wanted)
        if isinstance(wanted, Dealt) and views_state(node):
            return self._builder.take(self._get(node, WHOLE), wanted)
        return super()._get(node, wanted)

    def _averaged(self, tangent: fx.Node, wanted: Placement) -> fx.Node:
        """The mean of what the members' scripts have given for an output, which DDP takes in effect."""
        builder, own, forms = self._builder, self._tangents[tangent], self._forms[tangent]
        if wanted == Partial():
            return builder.term(self._averaged(tangent, WHOLE))
        if forms.get(wanted, own) is own:
            forms[wanted] = builder.transfer(own, Partial(), wanted, tangent.meta["val"], builder.members)
        return forms[wanted]

    def _convert(self, node: fx.Node, held: Placement, wanted: Placement) -> fx.Node:
        builder, forms = self._builder, self._forms[node]
        if wanted == Partial():
            return builder.term(forms[held] if held == OWNER else self._get(node, WHOLE))
        if wanted == WHOLE or (held == Partial() and WHOLE not in forms):
            return builder.transfer(forms[held], held, wanted, node.meta["val"])
        return builder.take(self._get(node, WHOLE), wanted)
