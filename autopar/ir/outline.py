"""Cuts runs of a trace's nodes out into regions."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from . import aten as graphs
from .aten import aten, origin_of
from .bodies import Bodies
from .members import owners_nodes, tangents_of
from .ops import Collective
from .placement import Placements
from .plan import Plan, copy_graph
from .redistribute import step_between
from .redistribution import OWNER, placement_of, redistribute
from .region import OpaqueBody, Region
from .values import Key, Role, Storage, Value, describe, size_of


class Outliner:
    """Builds regions from a trace, and the values that cross between them. `nodes` are the ops to share out.

    Numbers, and views and casts of weights, are not among them: each region that reads one computes it anew, so that
    weights enter a region only as themselves, and can be freed between forward and backward.

    Unless the strategy has plugins, equal regions get one and the same body.
    """

    def __init__(self, plan: Plan) -> None:
        assert plan.trace
        self.trace = trace = plan.trace
        self.graph, self._plan, self._bodies = trace.graph, plan, Bodies(shares=not plan.strategy.passes)
        self._values: dict[fx.Node, Value] = {}
        self._find_cheap()
        if self._borrowed_results() or self._borrowed_operands():
            self.graph = copy_graph(trace.graph)
            self._find_cheap()
            self._give_results_memory()
        self.nodes = [node for node in self.graph.nodes if node.op == "call_function" and node not in self._cheap]
        self._sizes = [node for node in self.graph.find_nodes(op="placeholder") if _role(node) is Role.SIZE]
        self._keys: dict[fx.Node, list[Key]] = {}
        for key, node in graphs.results_of(self.graph).items():
            self._keys.setdefault(node, []).append(key)
        self.flowing = graphs.carrying_gradient(self.graph)
        #: The nodes that only the member whose batch it is computes.
        self.owned = owners_nodes(self.graph) if plan.own_batches else set()
        self._names: Counter[str] = Counter()

    def _find_cheap(self) -> None:
        self._cheap: set[fx.Node] = set()
        for node in self.graph.nodes:
            if node.op == "call_function" and (graphs.is_number(node) or self._shows_weight(node)):
                self._cheap.add(node)

    def _shows_weight(self, node: fx.Node) -> bool:
        source: Any = node.args[0] if node.target is aten._to_copy.default else graphs.viewed(node)
        return isinstance(source, fx.Node) and (source in self._cheap or _role(source) is Role.WEIGHT)

    def _give_results_memory(self) -> None:
        """Clone results, and operands of opaque regions, where they need memory of their own.

        What leaves the graph, or enters an opaque region, is computed by some region, and views no operand.
        """
        calls = [node for node in self.graph.nodes if node.op == "call_function"]
        results = graphs.results_of(self.graph)
        for key, node in self._borrowed_results().items():
            backward = key.role is not Role.OUTPUT
            phase = [call for call in calls if origin_of(call).backward == backward]
            later = [call for call in calls if origin_of(call).backward > backward]
            origin = origin_of(phase[-1]) if phase else graphs.Origin("", 0, "inputs", backward=backward)
            with self.graph.inserting_before(later[0] if later else self.graph.output_node()):
                results[key] = graphs.add_node(self.graph, aten.clone.default, node, like=node)
            results[key].meta["origin"] = replace(origin, routed=False)
        graphs.set_results(self.graph, results)
        for node, source in self._borrowed_operands():
            with self.graph.inserting_before(node):
                node.replace_input_with(source, graphs.add_node(self.graph, aten.clone.default, source, like=node))

    def _borrowed_results(self) -> dict[Key, fx.Node]:
        return {key: node for key, node in graphs.results_of(self.graph).items() if self._is_borrowed(key, node)}

    def _borrowed_operands(self) -> list[tuple[fx.Node, fx.Node]]:
        opaque = self.graph.find_nodes(op="call_function", target=graphs.OPAQUE)
        return [(node, source) for node in opaque for source in node.all_input_nodes if source in self._cheap]

    def _is_borrowed(self, key: Key, node: fx.Node) -> bool:
        if node in self._cheap or node.op == "placeholder":
            return True
        if key.role is Role.OUTPUT:
            return graphs.owner(node).op == "placeholder"
        # An opaque region's result has one name only.
        opaque = node.target is operator.getitem and node.args[0].target is graphs.OPAQUE  # type: ignore[union-attr]
        return not origin_of(node).backward or (opaque and list(graphs.results_of(self.graph).values()).count(node) > 1)

    def value(self, node: fx.Node) -> Value:
        """The value as which a node crosses between regions."""
        if node not in self._values:
            self._values[node] = self._describe(node)
        return self._values[node]

    def _describe(self, node: fx.Node) -> Value:
        if node.op == "placeholder":
            value: Value = node.meta["value"]
            if value.role is Role.WEIGHT:
                return replace(value, placements=value.placements or Placements())
            return replace(value, placements=Placements(tensor=OWNER)) if node in self.owned else value
        memory = graphs.owner(node)
        fake = memory.meta["val"]
        nbytes = math.prod(map(size_of, fake.shape)) * fake.itemsize if isinstance(fake, torch.Tensor) else 0
        value = describe(Role.ACTIVATION, node.name, node.meta["val"], Storage(memory.name, nbytes))
        placement = OWNER if node in self.owned else placement_of(node)
        return value if placement is None else replace(value, placements=Placements(tensor=placement))

    def sources(self, nodes: Sequence[fx.Node]) -> list[fx.Node]:
        """What these nodes read from outside themselves."""
        inside, found = set(nodes), dict[fx.Node, None]()

        def visit(node: fx.Node) -> None:
            for source in node.all_input_nodes:
                if source in self._cheap:
                    visit(source)
                elif source not in inside:
                    found[source] = None

        for node in nodes:
            visit(node)
        return list(found)

    def _results(self, node: fx.Node, inside: set[fx.Node]) -> list[Value]:
        values = [self.value(node)] if any(user not in inside and user.op != "output" for user in node.users) else []
        for key in self._keys.get(node, ()):
            value = replace(self.value(node), role=key.role, name=key.name)
            if key.role is Role.GRADIENT:
                parameters = self._plan.parameters  # a stage's term is named `parameter@stage`
                parameter = parameters.get(key.name) or parameters[key.name.rpartition("@")[0]]
                placements = self._plan.unreduced_of(parameter)
                value = replace(value, shape=parameter.member_shape, placements=placements, storage=None)
            values.append(value)
        return values

    @functools.cached_property
    def _tangents(self) -> dict[fx.Node, frozenset[str] | None]:
        return tangents_of(self.graph)

    def transfer(self, node: fx.Node) -> Collective:
        """The collective for a `redistribute` node."""
        args: Any = node.args
        moved = replace(args[0], tangents=self._tangents.get(node))
        step = replace(step_between(self._plan.mesh, moved.axis, moved.source, moved.target), divisor=moved.divisor)
        operands, results = tuple(map(self.value, args[1:])), (self.value(node),)
        return Collective((step,), operands, results, node.meta["val"].dtype, redistribution=moved)

    def region(self, name: str, nodes: Sequence[fx.Node]) -> Region:
        """The region for nodes in graph order: ATen ops, or one opaque call. A `getitem` stays with its source.

        Its pending sums count as tangents: each is None until something has been added to it.
        """
        self._names[name] += 1
        name += f"_{self._names[name]}" if self._names[name] > 1 else ""
        inside = set(nodes)
        results = [(node, value) for node in nodes for value in self._results(node, inside)]
        is_opaque = nodes[0].target is graphs.OPAQUE
        operands: Any = nodes[0].args[0] if is_opaque else list(dict.fromkeys([*self._sizes, *self.sources(nodes)]))
        given = tuple(map(self.value, operands))
        tangents = frozenset(position for position, node in enumerate(operands) if node in self.flowing)
        body: Any
        if is_opaque:
            body = OpaqueBody(self.trace.opaque[nodes[0].args[2]], tuple(node.args[1] for node, _ in results))  # type: ignore[index, misc]
        else:
            body = self._bodies.get(list(zip(operands, given)), nodes, results, tangents)
        tangents |= {position for position, value in enumerate(given) if value.role is Role.PENDING}
        made, origin = tuple(value for _, value in results), origin_of(nodes[-1])
        return Region(name, given, made, body, tangents, origin.label, nodes[0] in self.owned, routed=origin.routed)


def weights_shown(node: fx.Node) -> list[str]:
    """The name of the weight that a node is, or is a view or a cast of. Empty for any other node."""
    while source := node.all_input_nodes[0] if node.target is aten._to_copy.default else graphs.viewed(node):
        node = source
    return [node.meta["value"].name] if _role(node) is Role.WEIGHT else []


def _role(node: fx.Node) -> Role | None:
    return node.meta["value"].role if node.op == "placeholder" else None


def runs(nodes: Iterable[fx.Node], owned: Collection[fx.Node] = ()) -> list[list[fx.Node]]:
    """Split nodes wherever the block or the phase changes, and between those that are routed or `owned` and the others.

    An opaque call stands alone. So does a transfer, and its first reader starts a new run.
    """
    found: list[list[fx.Node]] = []
    run_of: dict[object, list[fx.Node]] = {}
    previous, travelling = None, set[fx.Node]()
    for node in nodes:
        if node.target is operator.getitem:
            run = run_of[node.args[0]]
        else:
            origin, alone = origin_of(node), node.target is graphs.OPAQUE or node.target is redistribute
            label = node if alone else (origin.backward, origin.block, origin.routed, node in owned)
            arrived = travelling and travelling.intersection(node.all_input_nodes)
            if label != previous or arrived:
                found.append([])
            run, previous = found[-1], label
            travelling.difference_update(arrived)
            if node.target is redistribute:
                travelling.add(node)
        run.append(node)
        run_of[node] = run
    return found
