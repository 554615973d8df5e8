"""Makes the plans that the search simulates."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..capture import Call, Capture, Captures, Settings
from ..cost.hardware import Hardware
from ..driver.compiler import Compiler
from ..driver.settings import mesh_for, node_size_for
from ..ir import Plan
from ..passes.stages.places import blocks_of
from ..strategy.options import Strategy, recomputes_layers


class CandidatePlanner:
    """Runs the passes for each strategy that the search tries. They raise an `autopar.Error` for what cannot work.

    Strategies that recompute alike share their regions, which take longest to form.
    """

    def __init__(self, settings: Settings, call: Call, capture: Capture, hardware: Hardware) -> None:
        self._call, self._capture, self._hardware = call, capture, hardware
        self.rows = min((shape[0] for shape in call.shapes[:1] if shape), default=1)
        self._captures = Captures(settings)  # which all pipelines share
        self._fronts: dict[Any, Plan] = {}
        self._compiler: Compiler | None = None

    def front(self, strategy: Strategy, world_size: int) -> Plan:
        """Return the plan as far as its regions."""
        mesh = mesh_for(strategy, world_size)
        node_size = node_size_for(strategy, mesh, self._hardware.node_size)
        # What shapes the regions. Their gradients' placements matter to a plugin, but not to a cost.
        shape = (
            recomputes_layers(strategy) and strategy.recompute,
            strategy.recompute_layers,
            world_size > 1,
            strategy.overlap and mesh.shard > 1,
        )
        by_layer = bool(self._capture.trace.opaque_layers) and Plan(strategy, mesh, {}).gathers
        key = shape, by_layer, strategy.passes and (mesh.replica > 1, mesh.shard > 1)
        if key not in self._fronts:
            # Under a limit that suffices, "auto" recomputes nothing.
            policy = strategy.recompute if recomputes_layers(strategy) else "none"
            unlimited = replace(strategy, memory_limit=None, recompute=policy)
            self._compiler = Compiler(self._captures, unlimited, mesh, node_size, self._hardware)
            front = self._fronts[key] = self._compiler.outline(self._capture)
            used = [name for group in front.order.forward for name in group]
            front.parameters = {name: front.parameters[name] for name in (*used, *front.parameters)}
        return replace(self._fronts[key], strategy=strategy, mesh=mesh, node_size=node_size)

    def finish(self, front: Plan) -> Plan:
        assert self._compiler
        return self._compiler.dry_run(front)

    def fitted(self, strategy: Strategy, world_size: int) -> Plan:
        """Return the whole plan, with what it must recompute to fit its `memory_limit`."""
        mesh = mesh_for(strategy, world_size)
        node_size = node_size_for(strategy, mesh, self._hardware.node_size)
        compiler = Compiler(self._captures, strategy, mesh, node_size, self._hardware)
        if strategy.partition != "rows":
            compiler.assign_owners_in(list(self.front(strategy, world_size).parameters))
        return compiler.dry_run(compiler.outline(self._capture))

    def pipelined(self, strategy: Strategy, world_size: int) -> Plan:
        """Return a pipeline's whole plan, whether it fits or not. Its strategy names the cuts that were chosen."""
        mesh = mesh_for(strategy, world_size)
        node_size = node_size_for(strategy, mesh, self._hardware.node_size)
        compiler = Compiler(self._captures, strategy, mesh, node_size, self._hardware, refuses=False)
        plan = compiler.dry_run(compiler.outline(compiler.capture(self._call)[0]))
        assert plan.staging and plan.trace
        starts = {stage: block for block, stage in reversed(list(plan.staging.blocks.items())) if stage}
        # Naming a module inside a layer would change the capture. Such cuts are left to be chosen again, alike.
        layers = {block for block in blocks_of(plan.trace.graph).values() if not block.occurrence}
        if not strategy.cuts and layers.issuperset(starts.values()):
            plan.strategy = replace(strategy, cuts=[starts[stage].label for stage in sorted(starts)])
        return plan
