"""Writes the graph that one member of a tensor group runs, from the placements of the whole graph's tensors."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ...analysis import einsums
from ...analysis.rows import from_inputs_alone
from ...analysis.rules import rule_for
from ...analysis.splitting.calls import SplitCall, operands_read
from ...analysis.splitting.placements import GraphPlacements, moves_elements
from ...analysis.tokens import FILLS, maker_of, shape_of
from ...ir import Placements, Plan, Role
from ...ir.aten import Trace, arguments, aten, completed_output, has_effect, owner, viewed, written
from ...ir.cuts import Cut, Segment, Split, SplitTokens
from ...ir.placement import Partial, Placement
from ...ir.redistribution import OWNER, redistribution_of
from ...ir.routing import ROUTING
from ...ir.values import Key
from .calls import Rewritten, looks_up, lookup, on_parts
from .copying import WHOLE, TraceCopier
from .parts import PartBuilder, resized


class MemberWriter(TraceCopier):
    def __init__(self, plan: Plan, trace: Trace, placements: GraphPlacements) -> None:
        assert plan.splitting
        builder = PartBuilder(fx.Graph(), trace.example_sizes, plan.mesh.tensor, plan.member)
        super().__init__(trace, builder, placements.held, placements.calls)
        self._plan, self._splits = plan, plan.splitting.splits
        self._pure = set() if trace.opaque else from_inputs_alone(trace.graph)  # eager code may write their operands
        self._changing = {owner(target) for node in trace.graph.nodes for target in written(node)}
        self._changing.update(trace.graph.find_nodes(op="placeholder") if trace.opaque else ())
        self._repeated: dict[fx.Node, fx.Node] = {}  # the calls with several results that have run again, whole

    def _placeholder(self, node: fx.Node) -> fx.Node:
        copy, held = super()._placeholder(node), self._held(node)
        copy.meta.update(val=self._builder.local_fake(node.meta["val"], held), placement=held)
        if isinstance(held, Split):
            value = node.meta["value"]
            copy.meta["value"] = replace(
                value, shape=held.local_shape(value.shape, 0), placements=Placements(tensor=held)
            )
        return copy

    def _begin_backward(self) -> None:
        """Average what the members' scripts have given for a shared batch's outputs, as DDP does in effect."""
        builder, averages = self._builder, not (self._plan.own_batches or self._plan.staging)
        for node in self._trace.graph.find_nodes(op="placeholder") if averages else ():
            if node.meta["value"].role is Role.TANGENT:
                own = builder.mark(self._forms[node][WHOLE], Partial())
                self._forms[node][WHOLE] = builder.transfer(own, Partial(), WHOLE, node.meta["val"], builder.members)

    def _result(self, key: Key, node: fx.Node) -> fx.Node:
        if key.role is not Role.GRADIENT:
            return self._get(node, OWNER if self._plan.own_batches else WHOLE)
        if split := self._splits.get(key.name):
            part = self._get(node, split)
            return part if self._held(node) == split else self._builder.clone(part, split)
        if self._plan.own_batches and self._held(node) == OWNER:  # the other members have no term
            return self._get(node, OWNER)
        return self._get(node, Partial())

    def _call(self, call: fx.Node, found: SplitCall | None, held: Placement) -> fx.Node:
        copy = super()._call(call, found, held)
        if moved := redistribution_of(call):  # each member's context group moves its part
            copy.update_arg(0, replace(moved, shape=self._builder.local_shape(moved.shape, held)))  # type: ignore[arg-type]
        return copy

    def _rewritten(self, call: fx.Node, found: SplitCall, given: dict[str, Any]) -> Rewritten:
        if call.target in ROUTING:
            return call.target, given
        if call.target is aten.logsumexp.default and not found.results:
            return self._logsumexp(call, found, given)
        return (lookup if looks_up(call, found) else on_parts)(self._builder, call, found, given)

    def _logsumexp(self, call: fx.Node, found: SplitCall, given: dict[str, Any]) -> Rewritten:
        """Take it over each member's part, and then over the members' results."""
        builder, members, ((dim, _),) = self._builder, self._plan.mesh.tensor, found.operands.values()  # type: ignore[misc]
        each, shape = Split(dim, Cut.of([Segment(1, members, 1)], members)), shape_of(call.all_input_nodes[0])
        one, whole = (builder.fake(call.meta["val"], resized(shape, dim, size)) for size in (1, members))
        own = builder.call(call.target, given | {"keepdim": True}, one, each)
        return call.target, given | {"self": builder.transfer(own, each, WHOLE, whole)}

    def _convert(self, node: fx.Node, held: Placement, wanted: Placement) -> fx.Node:
        builder, forms = self._builder, self._forms[node]
        if wanted == WHOLE:
            if self._repeating(node) <= self._nbytes(node):
                return self._repeat(node)
            source = next((each for each in forms if isinstance(each, SplitTokens) or each == OWNER), held)
            return builder.transfer(forms[source], source, WHOLE, node.meta["val"])
        if wanted == Partial():
            if isinstance(held, Split):
                return builder.pad(forms[held], held)
            return builder.term(forms[held] if held == OWNER and not self._plan.own_batches else self._get(node, WHOLE))
        if wanted == OWNER and isinstance(held, SplitTokens):
            return self._get(node, WHOLE)
        if WHOLE not in forms and (wanted == OWNER or (held == Partial() and isinstance(wanted, SplitTokens))):
            return builder.transfer(forms[held], held, wanted, node.meta["val"])
        assert isinstance(wanted, Split | SplitTokens)
        return builder.take(self._get(node, WHOLE), wanted)

    # Making a whole tensor again from whole operands, where that sends less

    def _nbytes(self, node: fx.Node) -> float:
        fake = node.meta["val"]
        if maker_of(node)[0].target is torch.ops.autopar.mask_blocks.default:
            return math.inf  # its results are not all that their types say
        return self._builder.at_example(math.prod(shape_of(node))) * fake.itemsize

    def _is_repeatable(self, node: fx.Node) -> bool:
        call = maker_of(node)[0]
        if call.op != "call_function" or isinstance(self._held(node), Split | Partial):
            return False
        if completed_output(call) is not None:  # a hook may have changed its result
            return False
        is_blocks = call.target is torch.ops.autopar.mask_blocks.default
        copies = (moves_elements(call) or _broadcasts(call)) and self._changing.isdisjoint(
            map(owner, call.all_input_nodes)
        )
        return is_blocks or copies or call.target in FILLS or viewed(call) is not None or node in self._pure

    def _repeating(self, node: fx.Node, seen: dict[fx.Node, float] | None = None) -> float:
        """The bytes that must travel for all members to run the call that makes a tensor."""
        if not self._is_repeatable(node):
            return math.inf
        seen, total, call = {} if seen is None else seen, 0.0, maker_of(node)[0]
        for source in operands_read(call).values():
            if WHOLE not in self._forms[source] and source not in seen:
                seen[source] = 0  # it travels once for all its readers
                total += min(self._nbytes(source), self._repeating(source, seen))
        return total

    def _repeat(self, node: fx.Node) -> fx.Node:
        call, builder = maker_of(node)[0], self._builder
        if call is not node:
            if call not in self._repeated:
                self._repeated[call] = builder.call(call.target, self._arguments(call, None), call.meta["val"], WHOLE)
            return builder.add(node.target, (self._repeated[call], node.args[1]), node.meta["val"], WHOLE)
        if call.target in FILLS:
            fake, value = call.meta["val"], arguments(call).get("fill_value", FILLS[call.target])
            args = [builder.size(size) for size in shape_of(call)], fx.map_arg(value, lambda n: self._get(n, WHOLE))
            return builder.add(aten.full.default, args, fake, WHOLE, {"dtype": fake.dtype, "device": fake.device})
        return builder.call(call.target, self._arguments(call, None), call.meta["val"], WHOLE)


def _broadcasts(call: fx.Node) -> bool:
    """Whether a call computes each element from expanded tensors alone, as the backward of a mean does."""
    operands = operands_read(call).values()
    is_pointwise = rule_for(call.target).einsum is einsums.elementwise and not has_effect(call)
    return is_pointwise and all(operand.target is aten.expand.default for operand in operands)
