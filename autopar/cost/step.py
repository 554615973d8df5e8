"""Predicts a plan's steady training step: its timeline, its memory and what it sends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ..errors import UsageError
from ..ir import Plan
from ..ir.aten import Derived, ExpertLoad
from ..ir.redistribution import symbol_of_batch
from ..ir.values import Sizes
from .hardware import Hardware, HardwareLike, as_hardware, default_hardware
from .memory import Memory, Optimizer, assumed_optimizer, held_gradients, optimizer_named
from .regions import RegionCosts
from .reserve import Reserve
from .simulator import Timeline, simulate
from .span import Span
from .walk import Walk

__all__ = [
    "Prediction",
    "costs_for",
    "hardware_of",
    "peak_at_worst_routing",
    "predict",
    "predict_at",
    "predict_with",
    "sizes_for",
    "sizes_in_call",
    "sizes_in_calls",
]


class Passage(NamedTuple):
    """One layer's forward or backward."""

    seconds: float = 0  # waits included
    grown: int = 0  # the bytes that it adds to those that are live
    most: int = 0  # the bound on live bytes meanwhile
    added: int = 0  # the most that it adds to them on the way


@dataclass(frozen=True)
class Prediction:
    """The predicted cost of one step, from the end of an optimizer's step to the end of the next.

    Figures are the busiest rank's. If the step accumulates several calls, the spans and the curve show one alone.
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
    host_bytes: int = 0  # the most that is offloaded
    #: Without a pipeline, the last call's course through each layer, by its label and whether that is backward.
    layers: Mapping[tuple[str, bool], Passage] = field(default_factory=dict)
    weight_seconds: float = 0  # that weights and their gradients spend on the links, in the last call

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory)

    @property
    def resting_bytes(self) -> int:
        return self.memory_curve[0][1]

    @property
    def exposed_seconds(self) -> float:
        """The time in which communication keeps the rank from computing."""
        return max(0.0, self.step_seconds * (1 - self.bubble) - self.computation_seconds)


def predict(
    plan: Plan,
    hardware: HardwareLike | None = None,
    sizes: Mapping[Any, int] | None = None,
    optimizer: str | None = None,
) -> Prediction:
    """Predict a plan's step, by default with the optimizer that its strategy assumes.

    `sizes` gives symbolic dimensions, by symbol or by name, other values than the example's.
    """
    return predict_at(plan, hardware, sizes_for(plan, sizes), optimizer)


def predict_at(plan: Plan, hardware: HardwareLike | None, sizes: Sizes, optimizer: str | None) -> Prediction:
    """`predict` with a size for every symbol."""
    costs = costs_for(plan, sizes, hardware)
    return predict_with(plan, costs, None if optimizer is None else optimizer_named(optimizer))


def costs_for(plan: Plan, sizes: Sizes, hardware: HardwareLike | None = None) -> RegionCosts:
    machine = hardware_of(plan) if hardware is None else as_hardware(hardware)
    return RegionCosts(sizes, machine, fuses=plan.strategy.backend == "inductor")


def peak_at_worst_routing(plan: Plan, hardware: HardwareLike | None, sizes: Sizes, optimizer: str | None) -> int:
    """Predict the peak memory of a rank to whose experts its group sends all that it can."""
    assert plan.trace
    symbols = {s: replace(d, even=d.most) if isinstance(d, ExpertLoad) else d for s, d in plan.trace.symbols.items()}
    trace = replace(plan.trace, symbols=symbols)
    return predict_at(replace(plan, trace=trace), hardware, trace.with_shares(sizes), optimizer).peak_bytes


def predict_with(plan: Plan, costs: RegionCosts, optimizer: Optimizer | None = None) -> Prediction:
    """`predict` with given region costs, so that the plans of a search can share them."""
    last = predict_call(plan, costs, optimizer)
    earlier = plan.strategy.assumed_accumulation - 1
    if not (earlier and plan.trace and plan.trace.trains):
        return last
    early, held = predict_call(plan, costs, optimizer, last=False), held_gradients(plan)
    seconds = last.step_seconds + earlier * early.step_seconds
    return replace(
        last,
        step_seconds=seconds,
        computation_seconds=last.computation_seconds + earlier * early.computation_seconds,
        bubble=(last.bubble * last.step_seconds + earlier * early.bubble * early.step_seconds) / seconds,
        wire_bytes=last.wire_bytes + earlier * early.wire_bytes,
        memory=last.memory._replace(gradients=last.memory.gradients + held),
        peak_bound=last.peak_bound + held,
    )


def predict_call(plan: Plan, costs: RegionCosts, optimizer: Optimizer | None = None, last: bool = True) -> Prediction:
    """Predict a step of one call, or else a call under `no_sync` that is not the `last` of its step."""
    if plan.batches and not (sizes := with_other_batches(plan, costs.sizes)).keys() <= costs.sizes.keys():
        costs = RegionCosts(sizes, costs.hardware, costs.fuses)
    optimizer = optimizer or assumed_optimizer(plan)
    walks = [Walk(plan, costs, optimizer, pp_rank, last) for pp_rank in range(len(plan.programs))]
    for walk in walks:
        walk.step()
    timeline = simulate(task for walk in walks for task in walk.track.tasks)
    memory, curve = max((walk.ledger.replay(timeline) for walk in walks), key=lambda replayed: sum(replayed[0]))
    bound, reserve = max(((walk.ledger.bound, walk.reserve) for walk in walks), key=lambda b: b[0] + sum(b[1]))
    calls = simulate(call for walk in walks for call in walk.calls)
    idle = calls.makespan - sum(calls.busy.values()) / len(walks)
    return Prediction(
        hardware=costs.hardware,
        step_seconds=timeline.makespan,
        computation_seconds=sum(walk.track.computation_seconds for walk in walks) / len(walks),
        bubble=idle / timeline.makespan if idle else 0.0,
        wire_bytes=max(walk.transfers.wire_bytes for walk in walks),
        memory=memory,
        peak_bound=bound + sum(reserve),
        reserve=reserve,
        spans=[span for walk in walks for span in walk.track.spans(timeline)],
        memory_curve=curve,
        host_bytes=max(walk.ledger.most_on_host for walk in walks),
        layers=_passages(walks[0], timeline),
        weight_seconds=max(walk.transfers.weight_seconds for walk in walks),
    )


def _passages(walk: Walk, timeline: Timeline) -> dict[tuple[str, bool], Passage]:
    passages, moment, before = dict[tuple[str, bool], Passage](), 0.0, sum(walk.ledger.base)
    for layer, backward, task, live, most in walk.marks:
        so_far = passages.get((layer, backward), Passage())
        passages[layer, backward] = Passage(
            so_far.seconds + timeline.end[task] - moment,
            so_far.grown + live - before,
            max(so_far.most, most),
            max(so_far.added, so_far.grown + most - before),
        )
        moment, before = timeline.end[task], live
    return passages


def with_other_batches(plan: Plan, sizes: Sizes) -> Sizes:
    """Add the sizes of the other members' batches: these as far as they go, and else those of their examples."""
    found = dict(sizes)
    for member, batch in enumerate(plan.batches):
        own = {**sizes_for(batch), **sizes}
        found = {**own, **found, **{symbol_of_batch(symbol, member): size for symbol, size in own.items()}}
    return found


def sizes_in_calls(plan: Plan, calls: Sequence[Sizes]) -> Sizes:
    """The sizes of this rank's call, or of each member's own, as the plan reads them."""
    if not plan.batches:
        return sizes_in_call(plan, calls[0])
    found: dict[Any, int] = {}
    for member, batch in enumerate(plan.batches):
        sizes = sizes_in_call(batch, calls[member])
        found = {**sizes, **found, **{symbol_of_batch(symbol, member): size for symbol, size in sizes.items()}}
    return {**found, **sizes_in_call(plan, calls[plan.member])}


def hardware_of(plan: Plan) -> Hardware:
    """The hardware that the plan was made for, or else the preset for the device that it was traced on."""
    if plan.hardware is not None:
        return as_hardware(plan.hardware)
    fakes = (node.meta.get("val") for node in plan.trace.graph.nodes) if plan.trace else ()
    return default_hardware(next((fake.device for fake in fakes if isinstance(fake, torch.Tensor)), "cpu"))


def sizes_for(plan: Plan, given: Mapping[Any, int] | None = None) -> Sizes:
    """The example's sizes, but for those given. A name, such as `batch`, also sets the inputs that shared its size."""
    symbols = (
        {key: each for key, each in plan.trace.symbols.items() if not isinstance(each, Derived)} if plan.trace else {}
    )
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
    return plan.trace.with_shares(sizes) if plan.trace else sizes


def sizes_in_call(plan: Plan, sizes: Sizes) -> Sizes:
    """A call's sizes as the plan reads them. A pipeline that splits batches runs its regions on a share of the rows."""
    trace, sizes = plan.trace, {**sizes_for(plan), **sizes}
    if trace and trace.whole_rows:
        rows, splits = sizes[trace.rows], plan.microbatches // plan.mesh.pipeline
        sizes |= {**dict.fromkeys(trace.row_counts, -(-rows // splits)), trace.whole_rows: rows}
    return trace.with_shares(sizes) if trace else sizes
