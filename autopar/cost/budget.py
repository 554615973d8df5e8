"""Holds a fixed strategy to its `memory_limit`, and spends what is left over."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..errors import StrategyError
from ..ir import Plan
from ..ir.order import Order
from ..ir.pipeline import Staging
from ..strategy import Strategy
from ..strategy.units import format_bytes
from .memory import OPTIMIZERS
from .regions import RegionCosts
from .step import Prediction, hardware_of, predict, predict_with, sizes_for

__all__ = ["check_resting", "fit_schedule", "spend", "within_limit"]

_ATTEMPTS = 3


def within_limit(front: Plan, finish: Callable[[Plan], Plan]) -> Order:
    """The graph's own order, with the spare memory that gathered weights may use. `finish` runs the later passes."""
    costs = RegionCosts(sizes_for(front), hardware_of(front))
    order, prediction = spend(front, lambda plan: predict_with(finish(plan), costs, OPTIMIZERS["adamw"]))
    _refuse_excess(front.strategy, prediction, "A step needs")
    return order


def spend(front: Plan, cost: Callable[[Plan], Prediction]) -> tuple[Order, Prediction]:
    """Keep as many gathered weights as fit. If nothing fits, the result is the plan that keeps least."""
    limit: Any = front.strategy.memory_limit

    def keeping(spare: int | None) -> tuple[Order, Prediction]:
        order = replace(front.order, spare=spare)
        return order, cost(replace(front, order=order))

    if front.strategy.zero < 3 or front.mesh.shard == 1 or front.mesh.pipeline > 1 or not front.order.backward:
        return keeping(None)
    best, spare = keeping(0), 0
    most = sum(front.parameters[name].nbytes for turn in front.order.backward[1:] for name in turn.reads)
    # A kept byte adds about one to the peak, or none if it would have been gathered by then anyway.
    room = limit - best[1].peak_bound
    for _ in range(_ATTEMPTS):
        if room <= 0 or spare == most or (spare and room < front.window // 2):
            break
        trial = keeping(min(most, spare + room))
        if trial[1].peak_bound <= limit:
            best, spare, room = trial, min(most, spare + room), limit - trial[1].peak_bound
        else:
            room = min(room, most - spare) // 2
    return best


def fit_schedule(front: Plan, asked: Staging, redo: Callable[[Staging], Plan], finish: Callable[[Plan], Plan]) -> Plan:
    """A pipeline's schedule is chosen by an estimate. Choose again with room for what the estimate left out."""
    limit: Any = front.strategy.memory_limit
    reserve = 0
    for _ in range(2 * _ATTEMPTS):
        assert front.staging
        peak = predict(finish(front)).peak_bound
        if peak <= limit or front.staging.estimate + reserve > limit:
            break
        reserve = peak - front.staging.estimate
        front = redo(replace(asked, reserve=reserve))
    return front


def check_resting(placed: Plan) -> None:
    """What is known before the first call: weights and optimizer state alone must fit."""
    if placed.strategy.memory_limit and placed.mesh.pipeline == 1:
        _refuse_excess(placed.strategy, predict(placed), "Between steps a rank holds")


def _refuse_excess(strategy: Strategy, prediction: Prediction, subject: str) -> None:
    limit: Any = strategy.memory_limit
    if prediction.peak_bound <= limit:
        return
    parts = ", ".join(f"{format_bytes(size)} of {use}" for use, size in prediction.memory._asdict().items() if size)
    ways = ["zero=3"] * (strategy.zero < 3) + ["recompute='full'"] * (strategy.recompute != "full")
    raise StrategyError(
        f"{subject} {format_bytes(prediction.peak_bound)} ({prediction.peak_bound:,} bytes), over memory_limit="
        f"{format_bytes(limit)}: {parts}. Try {', '.join([*ways, 'more ranks or a smaller batch'])}; "
        f"or let Strategy.auto(memory_limit=...) look for a fit."
    )
