"""Copies a trace for one member of a group, with a transfer wherever a call wants an operand held otherwise."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from ...analysis.factors import OperandKey
from ...analysis.splitting.calls import Held, SplitCall, operands_read
from ...ir import Role
from ...ir.aten import Trace, aten, completed_output, is_number, origin_of, passed_arguments, remove_dead
from ...ir.placement import Placement, Replicate
from ...ir.redistribution import OWNER, placement_of, redistribute
from ...ir.values import Key
from ...torch_compat.graphs import copy_node
from ...torch_compat.operators import schema_of
from .parts import PartBuilder

WHOLE = Replicate()


class TraceCopier(ABC):
    """Copies a trace call by call. An operand is brought into the form that a call wants, once for all calls."""

    def __init__(
        self, trace: Trace, builder: PartBuilder, held: Mapping[fx.Node, Held], calls: Mapping[fx.Node, SplitCall]
    ) -> None:
        self._trace, self._builder, self._graph, self._placed, self._calls = trace, builder, builder.graph, held, calls
        #: For each node of the trace, the new node for each placement in which it has been needed.
        self._forms: dict[fx.Node, dict[Placement, fx.Node]] = {}
        #: The outputs whose complete gradient no member holds.
        self.unobservable = set(trace.unobservable)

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
                if begins_backward:
                    self._begin_backward()
                self._copy(node)
                results |= {
                    key: self._returned(key, node) for key in keys.get(node, ()) if not self._is_late(key, node)
                }
        results |= {key: self._returned(key, node) for key, node in self._trace.results.items() if key not in results}
        delivered: Any = {key: self._delivered(results[key]) for key in self._trace.results}
        self._graph.output(delivered)
        remove_dead(self._graph)
        return self._graph

    @abstractmethod
    def _begin_backward(self) -> None:
        """Prepare the tangents."""

    @abstractmethod
    def _result(self, key: Key, node: fx.Node) -> fx.Node:
        """A result of the trace, in the form in which a member returns it."""

    @abstractmethod
    def _rewritten(self, call: fx.Node, found: SplitCall, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The op and the arguments with which a member runs a call. `given` has its parts as the operands."""

    @abstractmethod
    def _convert(self, node: fx.Node, held: Placement, wanted: Placement) -> fx.Node:
        """A tensor in a form in which it has not been needed yet."""

    def _returned(self, key: Key, node: fx.Node) -> fx.Node:
        """A gradient that is made at the experts is a member's own, for the tokens that have come to it."""
        is_routed = node.op == "call_function" and origin_of(node).routed
        return self._forms[node][WHOLE] if is_routed else self._result(key, node)

    def _held(self, node: fx.Node) -> Placement:
        return self._placed.get(node, WHOLE)

    def _placeholder(self, node: fx.Node) -> fx.Node:
        copy = copy_node(self._graph, node, ((), {}), lambda source: source)
        copy.meta.update(node.meta)
        return copy

    @staticmethod
    def _is_late(key: Key, node: fx.Node) -> bool:
        """Whether a result of backward is made in forward."""
        return key.role is not Role.OUTPUT and not origin_of(node).backward

    def _delivered(self, result: fx.Node) -> fx.Node:
        """A result as some region makes it."""
        if result.target is not redistribute:
            return result
        return self._builder.add(aten.alias.default, (result,), result.meta["val"], placement_of(result) or WHOLE)

    def _copy(self, call: fx.Node) -> None:
        self._forms[call] = {self._held(call): self._call(call, self._calls.get(call), self._held(call))}

    def _call(self, call: fx.Node, found: SplitCall | None, held: Placement) -> fx.Node:
        builder, fake = self._builder, self._fake(call, found, held)
        if call.target is operator.getitem:
            (source,) = self._forms[call.all_input_nodes[0]].values()
            return builder.add(call.target, (source, call.args[1]), fake, held)
        if is_number(call) or schema_of(call.target) is None:
            wanted = next(iter(found.operands.values()), WHOLE) if found else WHOLE
            args, kwargs = fx.map_arg((call.args, call.kwargs), lambda source: self._get(source, wanted))
            return builder.add(call.target, args, fake, held, kwargs)
        given = self._arguments(call, found)
        target, given = self._rewritten(call, found, given) if found else (call.target, given)
        copy = builder.call(target, given, fake, held)
        if (output := completed_output(call)) is not None:
            if held in (WHOLE, OWNER):
                copy.meta["origin"] = origin_of(call)
            else:
                self.unobservable.add(output)
        return copy

    def _fake(self, node: fx.Node, found: SplitCall | None, held: Placement) -> Any:
        fake = node.meta.get("val")
        if not isinstance(fake, list | tuple):
            return self._builder.local_fake(fake, held)
        results = found.results if found else {}
        return [self._builder.local_fake(each, results.get(position, WHOLE)) for position, each in enumerate(fake)]

    def _arguments(self, call: fx.Node, found: SplitCall | None) -> dict[str, Any]:
        """The arguments that a call was given, by name, with the forms that it wants of its operands."""
        read = operands_read(call)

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
            for name, value in passed_arguments(call).items()
        }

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
