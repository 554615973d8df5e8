"""Outlines each stage's bodies: forward, backward, and backward's two halves."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import sympy
import torch
from torch import fx

from ...errors import StrategyError
from ...ir import Plan, Program, Region, Role, Value, value_of
from ...ir import aten as graphs
from ...ir.aten import origin_of
from ...ir.bundles import Phase
from ...ir.outline import Outliner, runs
from ...ir.pipeline import Stage, body_name
from ...ir.redistribution import redistribute
from ...ir.rewrite import add_placeholder, add_results, chain, mark_interim, placeholders, regions_of
from ...ir.values import evaluate, size_of
from .cut import mark_stages
from .pieces import in_halves
from .request import is_auto, schedule_name

_WHOLE_BACKWARDS = ("GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS")

Nodes = dict[fx.Node, None]


def form_stages(plan: Plan) -> None:
    """Make a program for each pipeline rank, with its stages' bodies.

    What a later stage reads is relayed through the stages between.
    """
    assert plan.staging
    plan.programs = [Program() for _ in range(plan.mesh.pipeline)]
    if plan.trace:
        former = _StageBuilder(plan)
        plan.stages = tuple(former.stage(index) for index in range(len(plan.staging.placement)))
        for program in plan.programs:
            list_regions(program)


def list_regions(program: Program) -> None:
    program.regions = [region for graph in program.entries().values() for region in regions_of(graph)]


class _StageBuilder:
    def __init__(self, plan: Plan) -> None:
        assert plan.trace and plan.staging
        self.plan, self.staging = plan, plan.staging
        self.outliner = Outliner(plan)
        mark_stages(self.outliner.graph, plan.staging)
        self.nodes: dict[tuple[int, bool], list[fx.Node]] = defaultdict(list)
        for node in self.outliner.nodes:
            self.nodes[node.meta["stage"], origin_of(node).backward].append(node)
        #: What each stage sends forward (False) and backward (True).
        self.sends: dict[tuple[int, bool], Nodes] = defaultdict(dict)
        self.saved: dict[int, Nodes] = defaultdict(dict)
        for (stage, backward), nodes in self.nodes.items():
            for source in self.activations(nodes):
                self.route(source, stage, backward)
        self.writer = {
            value_of(graphs.owner(target)): node.meta["stage"]
            for node in self.outliner.nodes
            for target in graphs.written(node)
            if graphs.owner(target).op == "placeholder"
        }

    def activations(self, nodes: Sequence[fx.Node]) -> list[fx.Node]:
        return [source for source in self.outliner.sources(nodes) if source.op != "placeholder"]

    def route(self, source: fx.Node, stage: int, backward: bool) -> None:
        home = source.meta["stage"]
        if backward and not origin_of(source).backward:
            self.saved[max(home, stage)][source] = None
        if home != stage and self.has_routed_size(source):
            raise StrategyError(
                f"Stage {stage} starts among the experts of {origin_of(source).label}, where the number of rows "
                f"depends on the routing. Choose cuts that keep a router and its experts together."
            )
        if home != stage and not isinstance(source.meta["val"], torch.Tensor):
            raise StrategyError(
                f"Stage {stage} reads {source.name} from {origin_of(source).label}, and it is not a tensor that can "
                f"be sent. Choose cuts that keep the two together."
            )
        for sender in range(home, stage, 1 if home < stage else -1):
            self.sends[sender, home > stage][source] = None

    def has_routed_size(self, node: fx.Node) -> bool:
        sizes = sympy.Tuple(*self.outliner.value(node).shape).free_symbols
        return any(isinstance(self.outliner.trace.symbols.get(symbol), graphs.ExpertLoad) for symbol in sizes)

    def phases(self, stage: int) -> set[Phase]:
        """The forms of backward that the schedule may call."""
        if not self.outliner.trace.trains:
            return set()
        if self.staging.schedule:
            actions = self.staging.schedule.actions(self.staging.placement[stage])
            kinds = {str(action.kind) for action in actions if action.stage == stage}
        elif (name := schedule_name(self.plan.strategy)) in _WHOLE_BACKWARDS:
            kinds = {"B"}
        else:
            kinds = {"B", "I"} if name == "DualPipeV" or is_auto(self.plan.strategy) else {"I"}
        return {phase for kind, phase in (("B", Phase.BACKWARD), ("I", Phase.INPUT_GRAD)) if kind in kinds}

    def stage(self, index: int) -> Stage:
        forward, backward = self.nodes[index, False], self.nodes[index, True]
        bodies = {Phase.FORWARD: self.body(forward, "forward", self.sends[index, False] | self.saved[index])}
        phases, back, deferred = self.phases(index), self.sends[index, True], list[fx.Node]()
        if Phase.BACKWARD in phases:
            bodies[Phase.BACKWARD] = self.body(backward, "backward", back)
        if Phase.INPUT_GRAD in phases:
            # An opaque module's backward cannot be halved.
            urgent = _ancestors_among(backward, [*back, *(n for n in backward if n.target is graphs.OPAQUE)])
            later = [node for node in backward if node not in urgent]
            deferred = self.activations(later)
            first = [node for node in backward if node in urgent]
            bodies[Phase.INPUT_GRAD] = self.body(first, "input_grad", [*back, *deferred])
            bodies[Phase.WEIGHT_GRAD] = self.body(later, "weight_grad", ())
        program = self.plan.programs[self.staging.placement[index]]
        program.bodies |= {body_name(index, phase): graph for phase, graph in bodies.items()}

        read = {key for graph in bodies.values() for key in placeholders(graph)}
        self.check_reads(index, [value_of(node) for graph in bodies.values() for node in placeholders(graph).values()])
        outputs = graphs.results_of(bodies[Phase.FORWARD])
        value = self.outliner.value
        return Stage(
            forward_sends=tuple(map(value, self.sends[index, False])),
            backward_sends=tuple(map(value, back)),
            saved=tuple(map(value, self.saved[index])),
            deferred=tuple(map(value, deferred)),
            inputs=frozenset(int(key.name.removeprefix("whole_")) for key in read if key.role is Role.INPUT),
            outputs=tuple(value_of(node) for key, node in outputs.items() if key.role is Role.OUTPUT),
            writes=tuple(buffer for buffer, stage in self.writer.items() if stage == index),
            gradients=tuple(sorted(key.name for key in read if key.role is Role.PENDING)),
            state=tuple(sorted(key.name for key in read if key.role is Role.STATE)),
            orders={value(node).key: order for node in self.sends[index, False] | back if (order := self.order(node))},
        )

    def order(self, node: fx.Node) -> tuple[int, ...]:
        """A tensor's dimensions as they lie in memory, outermost first; empty if in order already, or if expanded.

        The reader needs the layout that was traced: `as_strided` depends on it, and so does a kernel's speed.
        """
        sizes = {symbol: max(size, 2) for symbol, size in self.outliner.trace.example_sizes.items()}
        strides = [evaluate(size_of(stride), sizes) for stride in node.meta["val"].stride()]
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        return tuple(order) if all(strides) and order != sorted(order) else ()

    def check_reads(self, index: int, values: Iterable[Value]) -> None:
        held, writers = set(self.staging.weights_of(index)), {value.key: stage for value, stage in self.writer.items()}
        for value in values:
            if value.role in (Role.WEIGHT, Role.PENDING) and value.name not in held:
                raise StrategyError(
                    f"This call uses {value.name} on stage {index}, which does not hold it: the stages were cut for "
                    f"the first call. Give autopar.compile an example that takes this path, or set cuts."
                )
            if writers.get(value.key, index) != index:
                raise StrategyError(
                    f"Stage {writers[value.key]} writes the buffer {value.name}, and stage {index} uses it. "
                    f"Choose cuts that keep its users together."
                )

    def body(self, nodes: Sequence[fx.Node], phase: str, returned: Iterable[fx.Node]) -> fx.Graph:
        outliner = self.outliner
        found = runs(nodes, outliner.owned)
        graph, made = chain(
            outliner.transfer(run[0]) if run[0].target is redistribute else self.region(run, phase)
            for run in (in_halves(outliner, found) if self.plan.own_batches else found)
        )
        for node in placeholders(graph, Role.WEIGHT).values():
            node.meta["kept"] = True  # the schedule hands it over
        values = [self.outliner.value(node) for node in returned]
        for value in values:
            made[value.key] = made.get(value.key) or add_placeholder(graph, value)
        add_results(graph, {value.key: made[value.key] for value in values})
        mark_interim(graph)
        return graph

    def region(self, run: Sequence[fx.Node], phase: str) -> Region:
        origin = origin_of(run[0])
        name = f"{origin.path or 'model'}_eager" if run[0].target is graphs.OPAQUE else origin.label
        region = self.outliner.region(f"{name}_{phase}", run)
        operands, results = (tuple(map(self.as_held, values)) for values in (region.operands, region.results))
        return replace(region, operands=operands, results=results)

    def as_held(self, value: Value) -> Value:
        """A weight or a gradient as a pipeline rank holds it: placed on the pipeline's axis, and named for no stage."""
        if value.role is Role.WEIGHT:
            return replace(value, placements=self.plan.parameters[value.name].whole.placements)
        if value.role in (Role.PENDING, Role.GRADIENT):
            return replace(value, name=value.name.rpartition("@")[0])
        return value


def _ancestors_among(nodes: Sequence[fx.Node], roots: Iterable[fx.Node]) -> set[fx.Node]:
    """The roots, what they need of these nodes, and the rest of those ops' results."""
    found = set(roots)
    for node in reversed(nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found | {node for node in nodes if node.target is operator.getitem and node.args[0] in found}
