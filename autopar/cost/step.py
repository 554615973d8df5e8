"""Predicts a plan's steady training step: its timeline, its memory and what it sends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ..errors import UsageError
from ..ir import Plan, Role, Value, value_of
from ..ir.rewrite import placeholders
from ..ir.values import Key, Sizes, evaluate
from .hardware import Hardware, HardwareLike, as_hardware, default_hardware
from .memory import Memory, Optimizer, Use, optimizer_named
from .pipeline_walk import walk_pipeline
from .regions import RegionCosts
from .reserve import Reserve
from .simulator import simulate
from .span import Span
from .walk import Walk

__all__ = ["Prediction", "hardware_of", "predict", "predict_with", "sizes_for"]


@dataclass(frozen=True)
class Prediction:
    """The predicted cost of one step, from the end of an optimizer's step to the end of the next.

    Figures are the busiest rank's.
    """

    hardware: Hardware
    step_seconds: float
    computation_seconds: float
    bubble: float  # the share of a pipeline's time that its ranks are idle; 0 without one
    wire_bytes: int
    memory: Memory  # at the peak
    #: With the slowest links, an optimizer that is not fused, and `reserve`. `memory_limit` is held to this.
    peak_bound: int
    reserve: Reserve
    spans: list[Span]
    memory_curve: list[tuple[float, int]]  # live bytes from each moment on

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory)

    @property
    def exposed_seconds(self) -> float:
        """The time in which communication keeps the rank from computing."""
        return max(0.0, self.step_seconds * (1 - self.bubble) - self.computation_seconds)


def predict(
    plan: Plan, hardware: HardwareLike | None = None, sizes: Mapping[Any, int] | None = None, optimizer: str = "adamw"
) -> Prediction:
    """Predict a plan's step.

    `sizes` gives symbolic dimensions, by symbol or by name, other values than the example's.
    """
    costs = RegionCosts(sizes_for(plan, sizes), hardware_of(plan) if hardware is None else as_hardware(hardware))
    return predict_with(plan, costs, optimizer_named(optimizer))


def predict_with(plan: Plan, costs: RegionCosts, optimizer: Optimizer) -> Prediction:
    """`predict` with given region costs, so that the plans of a search can share them."""
    if plan.staging:
        walks, idle = walk_pipeline(plan, costs, optimizer)
        prediction = conclude(walks)
        return replace(prediction, bubble=idle / prediction.step_seconds if idle else 0.0)
    return conclude([_walk_program(plan, costs, optimizer)])


def conclude(walks: Sequence[Walk]) -> Prediction:
    """Simulate the walks of a plan's programs together."""
    timeline = simulate(task for walk in walks for task in walk.tasks)
    memory, curve = max((walk.ledger.replay(timeline) for walk in walks), key=lambda replayed: sum(replayed[0]))
    bound, reserve = max(((walk.ledger.bound, walk.reserve) for walk in walks), key=lambda b: b[0] + sum(b[1]))
    return Prediction(
        hardware=walks[0].hardware,
        step_seconds=timeline.makespan,
        computation_seconds=sum(walk.computation_seconds for walk in walks) / len(walks),
        bubble=0.0,
        wire_bytes=max(walk.wire_bytes for walk in walks),
        memory=memory,
        peak_bound=bound + sum(reserve),
        reserve=reserve,
        spans=[span for walk in walks for span in walk.spans(timeline)],
        memory_curve=curve,
    )


def hardware_of(plan: Plan) -> Hardware:
    """The hardware that the plan was made for, or else the preset for the device that it was traced on."""
    if plan.hardware is not None:
        return as_hardware(plan.hardware)
    fakes = (node.meta.get("val") for node in plan.trace.graph.nodes) if plan.trace else ()
    return default_hardware(next((fake.device for fake in fakes if isinstance(fake, torch.Tensor)), "cpu"))


def sizes_for(plan: Plan, given: Mapping[Any, int] | None = None) -> Sizes:
    """The example's sizes, but for those given. A name, such as `batch`, also sets the inputs that shared its size."""
    symbols = plan.trace.symbols if plan.trace else {}
    sizes = {symbol: dimension.example for symbol, dimension in symbols.items()}
    for name, size in (given or {}).items():
        named = [dimension for symbol, dimension in symbols.items() if name in (symbol, dimension.name)]
        if not named:
            known = ", ".join(dimension.name for dimension in symbols.values())
            hint = f"It has {known}." if known else "Plan with symbolic=True, and an example whose sizes are above 1."
            raise UsageError(f"The plan has no symbolic dimension {name!r}. {hint}")
        if type(size) is not int or size < 1:
            raise UsageError(f"The size of {name} must be a whole number above 0, not {size!r}.")
        for symbol, dimension in symbols.items():
            twin = isinstance(name, str) and (dimension.dim, dimension.example) == (named[0].dim, named[0].example)
            if dimension is named[0] or (twin and dimension.name not in (given or {})):
                sizes[symbol] = size
    return sizes


def present_tangents(backward: fx.Graph) -> list[Value]:
    """The outputs that a loss is taken to use: the scalars, or else the first."""
    tangents = [value_of(node) for node in placeholders(backward, Role.TANGENT).values()]
    return [value for value in tangents if not value.shape] or sorted(tangents, key=lambda value: int(value.name))[:1]


def _walk_program(plan: Plan, costs: RegionCosts, optimizer: Optimizer) -> Walk:
    (program,) = plan.programs
    walk = Walk(plan, costs, optimizer, plan.parameters.values())
    given: dict[Key, Any] = walk.graph(program.refresh, {}) if program.refresh and program.backward else {}
    if program.forward is None:
        return walk
    for key, node in placeholders(program.forward).items():
        if key.role is Role.INPUT:  # the script holds its batch through the step
            walk.new(Use.ACTIVATIONS, evaluate(value_of(node).nbytes, costs.sizes))
        elif key.role is Role.HANDLE and key not in given:
            given[key] = walk.settled(node)
    given = walk.graph(program.forward, given)
    if program.backward is None:
        return walk

    tangents = present_tangents(program.backward)
    used = {value.name for value in tangents}
    unused = [given.pop(key) for key in list(given) if key.role is Role.OUTPUT and key.name not in used]
    for block in unused:
        walk.ledger.release(block)
    droppable = sum(block.nbytes for block in set(unused) if not block.holders)
    given |= dict.fromkeys(placeholders(program.backward, Role.TANGENT))
    given |= {value.key: walk.new(Use.ACTIVATIONS, evaluate(value.nbytes, costs.sizes)) for value in tangents}
    for key, node in placeholders(program.backward, Role.PENDING).items():
        given[key] = walk.new(Use.GRADIENTS, int(value_of(node).nbytes))
    results = walk.graph(program.backward, given)
    walk.update()
    for block in (*results.values(), *given.values()):
        walk.ledger.release(block)
    walk.ledger.bound += droppable  # a script may as well hold its outputs until the next call returns
    return walk
