"""Writes the graph that one member of a tensor group runs, from the placements of the whole graph's tensors."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ...analysis import einsums
from ...analysis.factors import OperandKey
from ...analysis.rows import from_inputs_alone
from ...analysis.rules import rule_for
from ...analysis.splitting.calls import SplitCall, operands_read
from ...analysis.splitting.placements import GraphPlacements, moves_elements
from ...analysis.tokens import FILLS, maker_of, shape_of
from ...ir import Placements, Plan, Role
from ...ir.aten import (
    Trace,
    arguments,
    aten,
    completed_output,
    has_effect,
    is_number,
    origin_of,
    owner,
    remove_dead,
    viewed,
    written,
)
from ...ir.cuts import Cut, Segment, Split, SplitTokens
from ...ir.outline import weights_shown
from ...ir.placement import Partial, Placement, Replicate
from ...ir.redistribution import OWNER, Redistribution, placement_of, redistribute
from ...ir.values import Key
from ...torch_compat.graphs import copy_node
from ...torch_compat.operators import schema_of
from .calls import looks_up, lookup, on_parts
from .parts import PartBuilder, Shape, mark, resized

WHOLE = Replicate()


class MemberWriter:
    """Copies a trace call by call. An operand is brought into the form that a call wants, once for all calls."""

    def __init__(self, plan: Plan, trace: Trace, placements: GraphPlacements) -> None:
        assert plan.splitting
        self._plan, self._trace, self._placements, self._splits = plan, trace, placements, plan.splitting.splits
        self._graph = fx.Graph()
        self._builder = PartBuilder(self._graph, trace.example_sizes, plan.mesh.tensor, plan.member)
        #: For each node of the trace, the new node for each placement in which it has been needed.
        self._forms: dict[fx.Node, dict[Placement, fx.Node]] = {}
        self._pure = set() if trace.opaque else from_inputs_alone(trace.graph)  # eager code may write their operands
        self._changing = {owner(target) for node in trace.graph.nodes for target in written(node)}
        self._changing.update(trace.graph.find_nodes(op="placeholder") if trace.opaque else ())
        self._repeated: dict[fx.Node, fx.Node] = {}  # the calls with several results that have run again, whole
        #: The outputs whose complete gradient no member holds.
        self.unobservable: set[int] = set()

    def write(self) -> fx.Graph:
        results: dict[Key, fx.Node] = {}
        keys: dict[fx.Node, list[Key]] = {}
        for key, node in self._trace.results.items():
            keys.setdefault(node, []).append(key)
        for node in self._trace.graph.find_nodes(op="placeholder"):
            self._forms[node] = {self._held(node): self._placeholder(node)}
        for node in self._trace.graph.nodes:
            if node.op == "call_function":
                begins_backward = origin_of(node).backward and not self._builder.origin.backward
                if begins_backward:
                    results = {key: self._delivered(result) for key, result in results.items()}
                self._builder.origin = replace(origin_of(node), completes=None)
                if begins_backward and not (self._plan.own_batches or self._plan.staging):
                    self._average_tangents()
                self._forms[node] = {self._held(node): self._call(node)}
                results |= {key: self._result(key, node) for key in keys.get(node, ()) if not self._is_late(key, node)}
        results |= {key: self._result(key, node) for key, node in self._trace.results.items() if key not in results}
        delivered: Any = {key: self._delivered(results[key]) for key in self._trace.results}
        self._graph.output(delivered)
        remove_dead(self._graph)
        return self._graph

    def _held(self, node: fx.Node) -> Placement:
        return self._placements.held.get(node, WHOLE)

    def _placeholder(self, node: fx.Node) -> fx.Node:
        copy, held = copy_node(self._graph, node, ((), {}), lambda source: source), self._held(node)
        copy.meta.update(node.meta, val=self._builder.local_fake(node.meta["val"], held), placement=held)
        if isinstance(held, Split):
            value = node.meta["value"]
            copy.meta["value"] = replace(
                value, shape=held.local_shape(value.shape, 0), placements=Placements(tensor=held)
            )
        return copy

    def _average_tangents(self) -> None:
        """Average what the members' scripts have given for a shared batch's outputs, as DDP does in effect."""
        for node in self._trace.graph.find_nodes(op="placeholder"):
            if node.meta["value"].role is Role.TANGENT:
                own = mark(self._forms[node][WHOLE], Partial())
                self._forms[node][WHOLE] = self._transfer(node, Partial(), WHOLE, own, divisor=self._plan.mesh.tensor)

    # Results

    @staticmethod
    def _is_late(key: Key, node: fx.Node) -> bool:
        """Whether a result of backward is made in forward."""
        return key.role is not Role.OUTPUT and not origin_of(node).backward

    def _result(self, key: Key, node: fx.Node) -> fx.Node:
        if key.role is not Role.GRADIENT:
            return self._get(node, OWNER if self._plan.own_batches else WHOLE)
        if split := self._splits.get(key.name):
            part = self._get(node, split)
            return part if self._held(node) == split else self._builder.clone(part, split)
        if self._plan.own_batches and self._held(node) == OWNER:  # the other members have no term
            return self._get(node, OWNER)
        return self._get(node, Partial())

    def _delivered(self, result: fx.Node) -> fx.Node:
        """A result as some region makes it."""
        if result.target is not redistribute:
            return result
        return self._builder.add(aten.alias.default, (result,), result.meta["val"], placement_of(result) or WHOLE)

    # Calls

    def _call(self, call: fx.Node) -> fx.Node:
        builder, found, held = self._builder, self._placements.calls.get(call), self._held(call)
        if call.target is operator.getitem:
            (source,) = self._forms[call.all_input_nodes[0]].values()
            return builder.add(call.target, (source, call.args[1]), self._fake(call), held)
        if is_number(call) or schema_of(call.target) is None:
            wanted = OWNER if found else WHOLE
            args, kwargs = fx.map_arg((call.args, call.kwargs), lambda source: self._get(source, wanted))
            return builder.add(call.target, args, call.meta.get("val"), held, kwargs)
        target, given = call.target, self._arguments(call, found)
        if found and call.target is aten.logsumexp.default and not found.results:
            target, given = self._logsumexp(call, found, given)
        elif found:
            target, given = (lookup if looks_up(call, found) else on_parts)(builder, call, found, given)
        copy = self._add(target, given, self._fake(call), held)
        if (output := completed_output(call)) is not None:
            if held in (WHOLE, OWNER):
                copy.meta["origin"] = origin_of(call)
            else:
                self.unobservable.add(output)
        return copy

    def _add(self, target: Any, given: dict[str, Any], fake: Any, held: Placement) -> fx.Node:
        """Add a call, with each argument in its place in the op's schema."""
        declared = [argument for argument in schema_of(target).arguments if argument.name in given]
        names = [argument.name for argument in schema_of(target).arguments]
        count = next((i for i, each in enumerate(declared) if each.kwarg_only or each.name != names[i]), len(declared))
        kwargs = {argument.name: given[argument.name] for argument in declared[count:]}
        return self._builder.add(target, [given[name] for name in names[:count]], fake, held, kwargs)

    def _fake(self, node: fx.Node) -> Any:
        fake, found = node.meta.get("val"), self._placements.calls.get(node)
        if not isinstance(fake, list | tuple):
            return self._builder.local_fake(fake, self._held(node))
        held = found.results if found else {}
        return [self._builder.local_fake(each, held.get(position, WHOLE)) for position, each in enumerate(fake)]

    def _arguments(self, call: fx.Node, found: SplitCall | None) -> dict[str, Any]:
        """The arguments that a call was given, by name, with the forms that it wants of its operands."""
        read, passed = operands_read(call), {*list(arguments(call))[: len(call.args)], *call.kwargs}

        def operand(key: OperandKey, value: Any) -> Any:
            if not isinstance(value, fx.Node):
                return value
            if key in read:
                return self._get(value, found.operands.get(key, WHOLE) if found else WHOLE)
            return self._forms[value][self._held(value)]  # a number, or a tensor of which only the type is read

        return {
            name: [operand(OperandKey(name, index), item) for index, item in enumerate(value)]
            if isinstance(value, list | tuple)
            else operand(OperandKey(name), value)
            for name, value in arguments(call).items()
            if name in passed
        }

    def _logsumexp(self, call: fx.Node, found: SplitCall, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Take it over each member's part, and then over the members' results."""
        builder, members, ((dim, _),) = self._builder, self._plan.mesh.tensor, found.operands.values()  # type: ignore[misc]
        each, shape = Split(dim, Cut.of([Segment(1, members, 1)], members)), shape_of(call.all_input_nodes[0])
        own = self._add(
            call.target, given | {"keepdim": True}, builder.fake(call.meta["val"], resized(shape, dim, 1)), each
        )
        shape = resized(shape, dim, members)
        return call.target, given | {"self": self._send(own, each, WHOLE, shape, builder.fake(call.meta["val"], shape))}

    # Forms

    def _get(self, node: fx.Node, wanted: Placement) -> fx.Node:
        """The node for a tensor as the members are to hold it."""
        forms = self._forms[node]
        if not isinstance(node.meta.get("val"), Tensor):
            return forms[self._held(node)]
        if wanted not in forms:
            if wanted == OWNER and WHOLE in forms:
                return forms[WHOLE]
            forms[wanted] = self._convert(node, self._held(node), wanted)
        return forms[wanted]

    def _convert(self, node: fx.Node, held: Placement, wanted: Placement) -> fx.Node:
        builder, forms = self._builder, self._forms[node]
        if wanted == WHOLE:
            if self._repeating(node) <= self._nbytes(node):
                return self._repeat(node)
            source = next((each for each in forms if isinstance(each, SplitTokens) or each == OWNER), held)
            return self._transfer(node, source, WHOLE, forms[source])
        if wanted == Partial():
            if isinstance(held, Split):
                return builder.pad(forms[held], held)
            return builder.term(forms[held] if held == OWNER and not self._plan.own_batches else self._get(node, WHOLE))
        if WHOLE not in forms and (wanted == OWNER or (held == Partial() and isinstance(wanted, SplitTokens))):
            return self._transfer(node, held, wanted, forms[held])
        assert isinstance(wanted, Split | SplitTokens)
        return builder.take(self._get(node, WHOLE), wanted)

    def _transfer(
        self, node: fx.Node, source: Placement, target: Placement, part: fx.Node, divisor: int = 1
    ) -> fx.Node:
        builder, fake, shape = self._builder, node.meta["val"], shape_of(node)
        order = None if isinstance(target, SplitTokens) else builder.order_of(fake)
        return self._send(
            part, source, target, shape, builder.fake(fake, builder.local_shape(shape, target), order), divisor
        )

    def _send(
        self, part: fx.Node, source: Placement, target: Placement, shape: Shape, fake: Tensor, divisor: int = 1
    ) -> fx.Node:
        builder = self._builder
        if weights_shown(part):  # a weight enters only regions
            part = builder.clone(part, source)
        moved = Redistribution(source, target, shape, builder.order_of(fake), divisor, on_host=fake.is_cpu)
        return builder.add(redistribute, (moved, part), fake, target)

    # Making a whole tensor again from whole operands, where that sends less

    def _nbytes(self, node: fx.Node) -> float:
        fake = node.meta["val"]
        if getattr(maker_of(node)[0].target, "namespace", None) == "autopar" and self._is_repeatable(node):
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
                self._repeated[call] = self._add(call.target, self._arguments(call, None), call.meta["val"], WHOLE)
            return builder.add(node.target, (self._repeated[call], node.args[1]), node.meta["val"], WHOLE)
        if call.target in FILLS:
            fake, value = call.meta["val"], arguments(call).get("fill_value", FILLS[call.target])
            args = [builder.size(size) for size in shape_of(call)], fx.map_arg(value, lambda n: self._get(n, WHOLE))
            return builder.add(aten.full.default, args, fake, WHOLE, {"dtype": fake.dtype, "device": fake.device})
        return self._add(call.target, self._arguments(call, None), call.meta["val"], WHOLE)


def _broadcasts(call: fx.Node) -> bool:
    """Whether a call computes each element from expanded tensors alone, as the backward of a mean does."""
    operands = operands_read(call).values()
    is_pointwise = rule_for(call.target).einsum is einsums.elementwise and not has_effect(call)
    return is_pointwise and all(operand.target is aten.expand.default for operand in operands)
