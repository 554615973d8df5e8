"""Removes the in-place ops from a traced graph.

Torch's functionaliser does the work. Tracing is slow, so it is given only the ops that make, view or write memory which
some op writes. Each other op then reads the value that such memory holds at its place in the graph.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ...ir import aten as graphs
from ...ir.aten import aten, origin_of
from ...ir.region import size_node
from ...ir.values import Key, Role, Sizes, evaluate, size_of
from ...torch_compat.operators import schema_of
from ...torch_compat.tracing import record, recorded_graph
from ..aliases import StorageView
from ..twins import on_copies, through_twin, written_tensors


class NotFunctional(Exception):
    """Raised for a node whose effect no functional graph can have."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node


def written_memory(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """For each node whose memory is written, the ops that declare such a write."""
    writers: dict[fx.Node, list[fx.Node]] = {}
    for node in filter(graphs.is_mutation, graph.nodes):
        for target in graphs.written(node):
            writers.setdefault(memory_of(target), []).append(node)
    return writers


def sibling_arguments(graph: fx.Graph) -> dict[tuple[StorageView, StorageView], fx.Node]:
    """Find the pairs of views of one storage that a custom op is given, of which it writes the first.

    The op's functional twin writes to a copy, so the two no longer share memory there.
    """
    found = {}
    for node in filter(graphs.is_mutation, graph.nodes):
        for target in graphs.written(node) if node.target.namespace != "aten" else ():
            for other in node.all_input_nodes:
                if other is not target and memory_of(other) is memory_of(target):
                    found[StorageView.of(target.meta["val"]), StorageView.of(other.meta["val"])] = node
    return found


def functionalise(graph: fx.Graph, sizes: Sizes) -> None:
    """Replace the graph's in-place ops by functional ones.

    The only writes left are a `copy_` into each buffer, at the end of the phase that changes it. Needs the fake mode.
    """
    if not (writers := written_memory(graph)):
        return
    for root, nodes in writers.items():
        _check_writable(root, nodes)
    try:
        replay = _Replay(graph, writers, sizes, copying=False)
    except NotFunctional:  # an op's functional form may choose other strides than those that later views need
        replay = _Replay(graph, writers, sizes, copying=True)
    replay.splice()


def _shared(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one's result is: the one that it views, or that it writes and returns."""
    op: Any = node.args[0] if node.target is operator.getitem else node
    if not graphs.is_mutation(op):
        return graphs.viewed(node)
    schema, position = schema_of(op.target), node.args[1] if op is not node else 0
    alias = schema.returns[position].alias_info if op is not node or len(schema.returns) == 1 else None
    for argument in schema.arguments if alias else ():
        if argument.alias_info and argument.alias_info.before_set == alias.before_set:  # type: ignore[union-attr]
            source: fx.Node = graphs.arguments(op)[argument.name]
            return source
    return None


def memory_of(node: fx.Node) -> fx.Node:
    """The node that made this one's memory, through views and in-place ops."""
    while source := _shared(node):
        node = source
    return node


def _changes_layout(node: fx.Node) -> bool:
    return torch.Tag.inplace_view in getattr(node.target, "tags", ())


def _outlives_the_call(root: fx.Node) -> bool:
    return root.op == "placeholder" and root.meta["value"].role in (Role.STATE, Role.CONSTANT)


def _check_writable(root: fx.Node, writers: list[fx.Node]) -> None:
    for node in writers:
        if node.target.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):  # type: ignore[union-attr]
            raise NotFunctional(node)
        # Other calls may write a buffer between this one's forward and its backward.
        if _outlives_the_call(root) and origin_of(node).backward != origin_of(writers[0]).backward:
            raise NotFunctional(writers[0])


class _Replay:
    """A trace of the ops on written memory, under the functionaliser.

    With `copying`, each op writes to a copy, which is then copied back. That is slower, and keeps all strides.
    """

    def __init__(self, graph: fx.Graph, writers: dict[fx.Node, list[fx.Node]], sizes: Sizes, copying: bool) -> None:
        self.graph, self.writers, self.sizes, self.copying = graph, writers, sizes, copying
        self.replayed = {node: None for node in graph.nodes if self._is_replayed(node)}
        sources = (source for node in self.replayed for source in node.all_input_nodes)
        self.given = [node for node in dict.fromkeys([*writers, *sources]) if node not in self.replayed]
        self.values: dict[fx.Node, Any] = {}
        #: The node with the type that each written tensor has by now.
        self.types = {root: root for root in writers}
        self.current = graph.output_node()
        fakes = [fx.node.map_aggregate(node.meta["val"], _detached) for node in self.given]
        try:
            with torch.no_grad():
                self.traced = record(torch.func.functionalize(self._run), fakes).graph
        except Exception as error:
            raise NotFunctional(self.current) from error

    def _is_replayed(self, node: fx.Node) -> bool:
        if node.op != "call_function":
            return False
        if graphs.updates_statistics(node) and any(
            memory_of(target) in self.writers for target in graphs.written(node)
        ):
            raise NotFunctional(node)  # a write that its schema does not declare
        takes_result = node.target is operator.getitem and graphs.is_mutation(node.all_input_nodes[0])
        return (
            takes_result or graphs.is_mutation(node) or (node not in self.writers and memory_of(node) in self.writers)
        )

    def _run(self, given: list[Any]) -> None:
        self.values.update(zip(self.given, given))
        for root in filter(self.writers.__contains__, self.given):
            self.values[root] = self._marked(root, "stands for", root)
        calls = [node for node in self.graph.nodes if node.op == "call_function"]
        forward = [node for node in calls if not origin_of(node).backward]
        self._run_phase(forward, calls[len(forward) :], backward=False)
        self._run_phase(calls[len(forward) :], [], backward=True)

    def _run_phase(self, nodes: list[fx.Node], later: list[fx.Node], backward: bool) -> None:
        for node in nodes:
            self.current = node
            if node in self.replayed:
                self._replay(node)
            else:
                for source in self._changing(node.all_input_nodes):
                    self._marked(source, "read", (node, source))
            self._place(node, origin_of(node))
        for key, source in graphs.results_of(self.graph).items():
            if (key.role is not Role.OUTPUT) == backward and self._changing([source]):
                self._marked(source, "result", key)
        for root, writers in self.writers.items():
            if _outlives_the_call(root) and origin_of(writers[0]).backward == backward:
                self._marked(root, "write back", root)
        last = replace(origin_of(nodes[-1] if nodes else self.current), checkpoint=None, backward=backward)
        self._place(later[0] if later else self.graph.output_node(), last)

    def _changing(self, nodes: Collection[fx.Node]) -> list[fx.Node]:
        return [node for node in nodes if node in self.replayed or node in self.writers]

    def _replay(self, node: fx.Node) -> None:
        op: Any = node.target
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        if not graphs.is_mutation(node):
            returned = op is operator.getitem and graphs.is_mutation(node.all_input_nodes[0]) and _shared(node)
            self.values[node] = self.values[returned] if returned else op(*args, **kwargs)
            return
        targets = graphs.written(node)
        if _changes_layout(node):
            self.values[node] = op(*args, **kwargs)
            if args[0] is self.values[root := memory_of(targets[0])]:
                if root.op == "placeholder":
                    raise NotFunctional(node)
                self.types[root] = node
            return
        if graphs.is_random(node) and not all(self._is_dense(target.meta["val"]) for target in targets):
            raise NotFunctional(node)  # its functional form has another kernel, which draws other numbers
        if op is aten.bernoulli_.float:  # it draws in the order of memory, and its functional form in that of indices
            args = (self._in_memory_order(self.values[targets[0]], targets[0].meta["val"]), *args[1:])
        if op.namespace == "aten" and (op is aten.copy_.default or not self.copying):
            self.values[node] = op(*args, **kwargs)
        else:
            result, copies = (on_copies if op.namespace == "aten" else through_twin)(op, args, kwargs)
            for tensor, copy in zip(written_tensors(op, args, kwargs), copies):
                tensor.copy_(copy)
            self.values[node] = result
        if source := _shared(node):
            self.values[node] = self.values[source]
        for root in dict.fromkeys(map(memory_of, targets)):
            self._check_layout(root, node)

    def _check_layout(self, root: fx.Node, writer: fx.Node) -> None:
        """Raise `NotFunctional` if a write has changed the dtype, shape or strides of `root`.

        Views of the memory count on its strides. A write through `out=` may resize it, which no view survives.
        """
        self._marked(root, "unused", None)
        found = graphs.last_node(recorded_graph()).all_input_nodes[0].meta["val"]
        expected = self.types[root].meta["val"]
        if evaluate(size_of(expected.numel()), self.sizes) and self._layout(found) != self._layout(expected):
            raise NotFunctional(writer)

    def _layout(self, fake: Tensor) -> list[Any]:
        pairs = [[evaluate(size_of(number), self.sizes) for number in pair] for pair in zip(fake.shape, fake.stride())]
        return [fake.dtype, *((size, stride if size > 1 else None) for size, stride in pairs)]

    def _in_memory_order(self, tensor: Tensor, fake: Tensor) -> Tensor:
        strides = [evaluate(size_of(stride), self.sizes) for stride in fake.stride()]
        order = sorted(range(fake.dim()), key=lambda dim: -strides[dim])
        return tensor if order == sorted(order) else tensor.permute(order)

    def _is_dense(self, fake: Tensor) -> bool:
        _, *dims = self._layout(fake)
        return sum((size - 1) * (stride or 0) for size, stride in dims) < math.prod(size for size, _ in dims)

    def _marked(self, node: fx.Node, purpose: str, subject: Any) -> Any:
        """Clone a node's tensor, and mark the clone's node for `splice`.

        Cloning makes the functionaliser bring the tensor up to date, so the marked node reads its current value.
        """
        copy = self.values[node].clone()
        graphs.last_node(recorded_graph()).meta["mark"] = purpose, subject
        return copy

    def _place(self, before: fx.Node, origin: graphs.Origin) -> None:
        """Say where the newest nodes of the trace belong in the graph."""
        for new in reversed(recorded_graph().nodes):
            if "before" in new.meta or new.op == "placeholder":
                break
            new.meta.update(before=before, origin=origin)

    def splice(self) -> None:
        """Put the traced ops into the graph, in place of the replayed ones."""
        graph, results = self.graph, graphs.results_of(self.graph)
        copies = dict(zip(self.traced.find_nodes(op="placeholder"), self.given))
        reads: dict[fx.Node, dict[fx.Node, fx.Node]] = {}
        for new in (node for node in self.traced.nodes if node.op == "call_function"):
            purpose, subject = new.meta.get("mark", (None, None))
            with graph.inserting_before(new.meta["before"]):
                args, kwargs = fx.map_arg((new.args, new.kwargs), functools.partial(self._operand, copies, new))
                if purpose is None:
                    copies[new] = graph.call_function(new.target, args, kwargs)
                    copies[new].meta.update(val=new.meta.get("val"), origin=new.meta["origin"])
                elif purpose == "write back":
                    write = graph.call_function(aten.copy_.default, (subject, args[0]))
                    write.meta.update(val=subject.meta["val"], origin=new.meta["origin"])
            if purpose == "stands for":
                copies[new] = subject
            elif purpose == "read":
                reads.setdefault(subject[0], {})[subject[1]] = args[0]
            elif isinstance(subject, Key):
                results[subject] = args[0]
        for reader, current in reads.items():
            reader.args, reader.kwargs = fx.map_arg((reader.args, reader.kwargs), lambda n: current.get(n, n))  # noqa: B023
        graphs.set_results(graph, results)
        for node in reversed(self.replayed):
            graph.erase_node(node)

    def _operand(self, copies: dict[fx.Node, fx.Node], reader: fx.Node, source: fx.Node) -> Any:
        """The graph's node for an operand of a traced op.

        For a size, the tracer may have picked an equal one that comes later; it is then computed anew.
        """
        node = copies[source]
        if not graphs.is_number(node) or node < reader.meta["before"]:
            return node
        return size_node(self.graph, node.meta["val"], like=reader)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
