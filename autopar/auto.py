"""Turns `Strategy.auto(...)` into a strategy: joins the search to the passes, and the ranks to one answer."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from .capture import Call, Capture, Captures, Settings
from .capture.collector import collecting_rarely
from .comm.watch import Watch
from .compiler import Compiler, mesh_for, node_size_for
from .cost.calibrate import calibrate
from .cost.hardware import Hardware
from .cost.regions import RegionCosts
from .cost.search import search
from .errors import Error, StrategyError
from .ir import Plan
from .passes.pipeline.balance import balance
from .passes.pipeline.places import blocks_of
from .passes.pipeline.split import CannotSplit
from .report.choice import Choice
from .stager import Stager
from .strategy.options import AutoStrategy, Strategy

log = logging.getLogger("autopar")


@collecting_rarely()
def choose(
    auto: AutoStrategy, settings: Settings, call: Call, capture: Capture, world_size: int, hardware: Hardware
) -> Choice:
    """A pure function of its arguments: it needs no process group and no device."""
    costs = RegionCosts(capture.trace.example_sizes, hardware)
    return Choice.of(search(auto, world_size, _Sketcher(settings, call, capture, hardware), costs))


def choose_together(
    auto: AutoStrategy, captures: Captures, example: Any, hardware: Hardware | None, watch: Watch
) -> tuple[Choice, Hardware]:
    """Collective. The rank with the largest example searches, and all take its answer."""
    settings = captures.settings
    hardware = hardware or calibrate(settings.device, watch)
    call = Call.of_example(example, settings.parameters, settings.device.type)
    capture, _ = captures.get(call)
    leader, answer = largest_example(call, watch), None
    if leader == dist.get_rank():
        try:
            choice = choose(auto, settings, call, capture, dist.get_world_size(), hardware)
            log.info("chose %r. %s", choice.strategy, choice)
            answer = choice.to_dict()
        except Error as error:
            answer = {"error": str(error)}
    (answer,) = watch.share("the search", answer, [leader])
    if "error" in answer:
        raise StrategyError(answer["error"])
    return Choice.from_dict(answer), hardware


def largest_example(call: Call, watch: Watch) -> int:
    """Collective: the first of the ranks whose example has most elements."""
    sizes: list[int] = watch.share("compile", sum(tensor.numel() for tensor in call.tensors))
    return sizes.index(max(sizes))


class _Sketcher:
    """Strategies that recompute alike share their regions, which take longest to form."""

    def __init__(self, settings: Settings, call: Call, capture: Capture, hardware: Hardware) -> None:
        self._settings, self._call, self._capture, self._hardware = settings, call, capture, hardware
        self.rows = min((shape[0] for shape in call.shapes[:1] if shape), default=1)
        self._stager: Stager | None = None
        self._fronts: dict[Any, Plan] = {}
        self._compiler: Compiler | None = None

    def front(self, strategy: Strategy, world_size: int) -> Plan:
        mesh = mesh_for(strategy, world_size)
        node_size = node_size_for(strategy, mesh, self._hardware.node_size)
        # What shapes the regions. Their gradients' placements matter to a plugin, but not to a cost.
        shape = strategy.recompute, strategy.recompute_layers, world_size > 1, strategy.overlap and mesh.shard > 1
        key = shape, strategy.passes and (mesh.replica > 1, mesh.shard > 1)
        if key not in self._fronts:
            unlimited = replace(strategy, memory_limit=None)
            self._compiler = Compiler(self._settings, unlimited, mesh, node_size, self._hardware)
            front = self._fronts[key] = self._compiler.outline(self._capture)
            used = [name for group in front.order.forward for name in group]
            front.parameters = {name: front.parameters[name] for name in (*used, *front.parameters)}
        return replace(self._fronts[key], strategy=strategy, mesh=mesh, node_size=node_size)

    def finish(self, front: Plan) -> Plan:
        assert self._compiler
        return self._compiler.sketch(front)

    def pipelined(self, strategy: Strategy, world_size: int) -> Plan:
        mesh = mesh_for(strategy, world_size)
        node_size = node_size_for(strategy, mesh, self._hardware.node_size)
        compiler = Compiler(self._settings, strategy, mesh, node_size, self._hardware, refuses=False)
        stager, earlier = Stager(self._settings, compiler), self._stager
        if earlier:
            stager.captures, stager.split_captures = earlier.captures, earlier.split_captures
        self._stager = stager
        plan = compiler.sketch(compiler.outline(stager.capture(self._call)[0]))
        assert plan.staging and plan.trace
        starts = {stage: block for block, stage in reversed(list(plan.staging.blocks.items())) if stage}
        # Naming a module inside a layer would change the capture. Such cuts are left to be chosen again, alike.
        layers = {block for block in blocks_of(plan.trace.graph).values() if not block.occurrence}
        if not strategy.cuts and layers.issuperset(starts.values()):
            plan.strategy = replace(strategy, cuts=[starts[stage].label for stage in sorted(starts)])
        return plan

    def forbids_splitting(self, error: Error) -> bool:
        return isinstance(error, CannotSplit)

    balance = staticmethod(balance)
