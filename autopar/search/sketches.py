"""Makes the plans that the search simulates: all from one capture, and of a deep model only a few layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ..capture import Call, Capture, Captures
from ..cost.hardware import Hardware
from ..cost.layers import LayerCost, layer_costs
from ..cost.regions import RegionCosts
from ..cost.step import costs_for, sizes_for, with_other_batches
from ..driver.compiler import Compiler
from ..driver.phases import Phases, dry_run, with_own_trace
from ..driver.settings import mesh_for, node_size_for
from ..errors import Error
from ..ir import Plan, Role
from ..ir.plan import Thrift
from ..ir.values import size_of
from ..passes.sharding.zero import with_placements
from ..passes.stages.places import blocks_of
from ..strategy.options import Strategy, offloads_state, recomputes_layers
from ..torch_compat.tensors import hook_tables
from .abridging import find_gap, without_layers
from .batches import rows_of, with_rows

Item = TypeVar("Item")


class Request(NamedTuple):
    """A plan to make. Its strategy has no pipeline."""

    strategy: Strategy
    world_size: int
    rows: int
    chunks_layers: bool = False
    keeps_weights: bool = False  # all that forward gathers, for backward


class Sketcher:
    """Runs the passes for each strategy that the search tries. They raise an `autopar.Error` for what cannot work.

    Strategies share what they can: the split of the trace, which takes longest, and then its regions. With a `gap`,
    each result comes twice: with the gap's unit, and without.
    """

    def __init__(self, captures: Captures, call: Call, auto: Strategy, hardware: Hardware, resizes: bool) -> None:
        self._captures, self.hardware, self._phases = captures, hardware, Phases.of(auto.passes)
        self.capture = _with_symbolic_rows(captures, call, resizes)
        trace = self.capture.trace
        #: Whether plans hold for any number of rows.
        self.resizes = trace.rows is not None
        names_layers = auto.recompute_layers or auto.cuts or auto.passes
        self.gap = None if names_layers or trace.opaque else find_gap(trace.graph)
        self.layer_count = sum(1 for number in blocks_of(trace.graph) if number)
        self.has_parameter_hooks = any(any(hook_tables(each)) for each in captures.settings.parameters.values())
        self._known: dict[Hashable, Any] = {}

    def _once(self, key: Hashable, make: Callable[[], Item]) -> Item:
        if key not in self._known:
            try:
                self._known[key] = make()
            except Error as error:
                self._known[key] = error.with_traceback(None)
        if isinstance(found := self._known[key], Error):
            raise found
        return found

    def _split(self, request: Request) -> list[Plan]:
        strategy = request.strategy
        mesh = mesh_for(strategy, request.world_size)
        plan = Compiler(self._captures, strategy, mesh, hardware=self.hardware).unplanned(self.capture)
        if not self.gap:
            return [dry_run(plan, self._phases.splitting)]
        trace, names, buffers = self._once("abridged", functools.partial(self._abridged, plan))
        parameters = {name: plan.parameters[name] for name in names}
        deep = dry_run(replace(plan, trace=trace, parameters=parameters, buffers=buffers), self._phases.splitting)
        return [deep, without_layers(deep, self.gap.unit)]

    def _abridged(self, plan: Plan) -> Any:
        assert self.gap
        abridged = without_layers(plan, self.gap.left_out)
        return abridged.trace, list(abridged.parameters), abridged.buffers

    def splits(self, request: Request) -> list[Plan]:
        """Return the plans whose work has been shared out."""
        strategy = request.strategy
        mesh = mesh_for(strategy, request.world_size)
        layout = {
            "strategy": strategy,
            "mesh": mesh,
            "node_size": node_size_for(strategy, mesh, self.hardware.node_size),
        }
        return [replace(plan, **layout) for plan in self._once(team_of(strategy), lambda: self._split(request))]  # type: ignore[arg-type]

    def fronts(self, request: Request) -> list[Plan]:
        """Return the plans as far as their regions."""
        strategy, splits = request.strategy, self.splits(request)
        first, mesh = splits[0], splits[0].mesh
        # What shapes the regions. Their gradients' placements matter to a plugin, but not to a cost.
        key = (
            team_of(strategy),
            (recomputes_layers(strategy) and strategy.recompute, strategy.recompute_layers, request.chunks_layers),
            (strategy.overlap, bool(mesh.data_axes), mesh.shard > 1 and mesh.team_size == 1),
            (self.capture.trace.opaque_layers and (first.gathers, offloads_state(strategy))) or None,
            strategy.passes and (mesh.replica > 1, mesh.shard > 1),
        )
        fronts = self._once(key, lambda: [self._front(split, request.chunks_layers) for split in splits])
        return [replace(front, strategy=strategy, mesh=mesh, node_size=first.node_size) for front in fronts]

    def _front(self, split: Plan, chunks_layers: bool) -> Plan:
        # Under a limit that suffices, "auto" recomputes nothing.
        strategy = split.strategy if recomputes_layers(split.strategy) else replace(split.strategy, recompute="none")
        plan = replace(with_own_trace(split), strategy=strategy, thrift=Thrift(0, chunks_layers))
        front = dry_run(plan, self._phases.front)
        used = [name for group in front.order.forward for name in group]
        front.parameters = {name: front.parameters[name] for name in (*used, *front.parameters)}
        return dry_run(front, self._phases.back[:1])

    def placed(self, request: Request) -> list[Plan]:
        """Return the plans without regions, but with their parameters placed."""
        strategy = request.strategy
        key = team_of(strategy), request.world_size, strategy.zero, strategy.shard_degree, strategy.offload
        return self._once(key, lambda: list(map(with_placements, self.splits(request))))

    def finished(self, front: Plan) -> Plan:
        return dry_run(front, self._phases.back)

    def costs(self, front: Plan, rows: int) -> RegionCosts:
        def make() -> RegionCosts:
            sizes = sizes_for(front, {self.capture.trace.rows: rows} if self.resizes else None)
            return costs_for(front, with_other_batches(front, sizes))

        return self._once((team_of(front.strategy), rows), make)

    def layers(self, request: Request) -> dict[str, LayerCost]:
        """Return the costs of the layers that the deeper plan has."""
        front = self.fronts(request)[0]
        key = id(front.programs), request.rows
        return self._once(key, lambda: layer_costs(front, self.costs(front, request.rows)))

    def of_all(self, layers: dict[str, Item]) -> list[Item]:
        """Return an item for each layer of the whole model."""
        return self.gap.filled(layers) if self.gap else list(layers.values())

    def of_whole(self, figures: list[float]) -> float:
        """Return the whole model's figure, from one for each plan."""
        return self.gap.extrapolate(*figures) if self.gap else figures[0]


def team_of(strategy: Strategy) -> Hashable:
    return strategy.tensor, strategy.shared_batch, strategy.context, strategy.expert


def _with_symbolic_rows(captures: Captures, call: Call, resizes: bool) -> Capture:
    """Capture a call for any number of rows, if those may change and the model lets them."""
    if rows_of(call) > 1 or resizes:
        capture, _ = captures.variant(splits=True).get(with_rows(call, max(2, rows_of(call))))
        sizes = (
            node for node in capture.trace.graph.find_nodes(op="placeholder") if node.meta["value"].role is Role.SIZE
        )
        if not capture.opaque and any(size_of(node.meta["val"]) == capture.trace.rows for node in sizes):
            return capture
    return captures.get(call)[0]
