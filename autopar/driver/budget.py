"""Holds a fixed strategy to its `memory_limit`, and spends what is left over."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ..cost.memory import held_gradients
from ..cost.step import Prediction, costs_for, predict, predict_with, sizes_for, sizes_in_call
from ..errors import OpaqueWarning, StrategyError
from ..ir import Plan
from ..ir.order import Order
from ..ir.pipeline import Staging
from ..ir.values import Sizes
from ..passes.stages.request import is_auto, searches_schedule
from ..strategy.options import OFFLOADS
from ..strategy.units import format_bytes

__all__ = ["Load", "check_resting", "excess", "fit_schedule", "refit", "sparing", "spend", "spent", "within_limit"]

_ATTEMPTS = 3


class Load(NamedTuple):
    """What decides the memory of a call, its capture aside."""

    sizes: Sizes
    holds_gradients: bool  # of an earlier backward

    def within(self, other: Load) -> bool:
        smaller = all(size <= other.sizes[symbol] for symbol, size in self.sizes.items())
        return smaller and self.holds_gradients <= other.holds_gradients


def within_limit(front: Plan, finish: Callable[[Plan], Plan]) -> Order:
    """The graph's own order, with the spare memory that gathered weights may use. `finish` runs the later passes."""
    order, prediction = spent(front, finish)
    _refuse_excess(front, prediction, "A step needs")
    if front.trace and front.trace.opaque:
        warnings.warn(
            "memory_limit does not count the activations inside modules that run eagerly. Leave room for them.",
            OpaqueWarning,
            stacklevel=2,
        )
    return order


def spent(front: Plan, finish: Callable[[Plan], Plan]) -> tuple[Order, Prediction]:
    """`spend` at the example's sizes."""
    costs = costs_for(front, sizes_for(front))
    return spend(front, lambda plan: predict_with(finish(plan), costs))


def excess(front: Plan, finish: Callable[[Plan], Plan], load: Load) -> int:
    """By how many bytes a step is over the limit if it keeps no gathered weight. Negative if it fits."""
    limit: Any = front.strategy.memory_limit
    plan = finish(replace(front, order=replace(front.order, spare=None if _most_kept(front) is None else 0)))
    costs = costs_for(front, sizes_in_call(front, load.sizes) if load.sizes else sizes_for(front))
    held = _unforeseen_gradients(plan, load)
    return int(predict_with(plan, costs).peak_bound + held - limit)


def sparing(front: Plan) -> Order:
    """The graph's own order, with room for every gathered weight."""
    return replace(front.order, spare=_most_kept(front))


def refit(front: Plan, finish: Callable[[Plan], Plan], load: Load) -> Order:
    """The order for a call that is heavier than the one that the plan was made for. It may keep fewer weights."""
    limit: Any = front.strategy.memory_limit
    costs, plan = costs_for(front, sizes_in_call(front, load.sizes)), finish(front)
    held = _unforeseen_gradients(plan, load)
    order, prediction = front.order, predict_with(plan, costs)
    if order.spare and prediction.peak_bound + held > limit:
        order, prediction = spend(front, lambda plan: predict_with(finish(plan), costs), held)
    _refuse_excess(front, prediction, "This batch is larger than those before it, and its step needs")
    # Not an error: the script may drop them before backward, and under no_sync new gradients are added in place.
    if prediction.peak_bound + held > limit:
        warnings.warn(
            f"The gradients of an earlier backward are still held, as in gradient accumulation. With their "
            f"{format_bytes(held)}, a step may need up to {format_bytes(prediction.peak_bound + held)}, over "
            f"memory_limit={format_bytes(limit)}. Keep that much memory free, set assumed_accumulation, or call "
            f"zero_grad() before forward.",
            RuntimeWarning,
            stacklevel=2,
        )
    return order


def _unforeseen_gradients(plan: Plan, load: Load) -> int:
    """The bytes of an earlier backward's gradients, unless predictions count them already."""
    return held_gradients(plan) if load.holds_gradients and plan.strategy.assumed_accumulation == 1 else 0


def _most_kept(front: Plan) -> int | None:
    """The spare bytes with which every gathered weight is kept. None if nothing depends on them."""
    if not front.gathers:
        return None
    if front.stages:
        views = (front.at(pp_rank) for pp_rank in range(front.mesh.pipeline))
        return max(sum(parameter.nbytes for parameter in view.parameters.values()) for view in views)
    if not front.order.backward:
        return None
    return sum(front.parameters[name].nbytes for access in front.order.backward[1:] for name in access.reads)


def spend(front: Plan, cost: Callable[[Plan], Prediction], held: int = 0) -> tuple[Order, Prediction]:
    """Keep as many gathered weights as fit beside `held` bytes. If nothing fits, the result keeps least."""
    limit = int(front.strategy.memory_limit or 0) - held

    def keeping(spare: int | None) -> tuple[Order, Prediction]:
        order = replace(front.order, spare=spare)
        return order, cost(replace(front, order=order))

    if (most := _most_kept(front)) is None:
        return keeping(None)
    # A schedule is chosen for whole stages if they fit, so that is the likely case.
    if front.stages and (best := keeping(most))[1].peak_bound <= limit:
        return best
    best, spare = keeping(0), 0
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
    """Choose a pipeline's schedule again while its predicted peak is over `memory_limit`.

    A schedule is chosen by an estimate, so each attempt reserves room for what the last estimate left out.
    """
    limit: Any = front.strategy.memory_limit
    reserve = 0
    for _ in range(2 * _ATTEMPTS if searches_schedule(front.strategy, asked) or front.gathers else 0):
        assert front.staging
        peak = predict(finish(front)).peak_bound
        if peak <= limit or front.staging.estimate + reserve > limit:
            break
        reserve = peak - front.staging.estimate
        front = redo(replace(asked, reserve=reserve))
    return front


def check_resting(placed: Plan) -> None:
    """Refuse a plan whose weights and optimizer state alone exceed `memory_limit`, before the first call."""
    if placed.strategy.memory_limit and placed.mesh.pipeline == 1 and placed.is_cut:
        _refuse_excess(placed, predict(placed), "Between steps a rank holds")


def _refuse_excess(plan: Plan, prediction: Prediction, subject: str) -> None:
    strategy = plan.strategy
    limit: Any = strategy.memory_limit
    if prediction.peak_bound <= limit:
        return
    parts = ", ".join(f"{format_bytes(size)} of {use}" for use, size in prediction.memory._asdict().items() if size)
    if reserve := sum(prediction.reserve):
        parts += f", and {format_bytes(reserve)} that the allocator and the communicators hold beside them"
    ways = ["zero=3"] * (strategy.zero < 3) + ["recompute='auto'"] * (strategy.recompute in ("none", "selective"))
    ways += ["offload"] * (not plan.on_host and len(strategy.offload) < len(OFFLOADS))
    advice = (
        f"Try {', '.join([*ways, 'more ranks or a smaller batch'])}; "
        f"or let Strategy.auto(memory_limit=...) look for a fit."
    )
    if plan.staging and is_auto(strategy):
        advice += " If earlier batches were smaller, give compile the largest as example=: a schedule is chosen once."
    if plan.choice:
        advice = "The strategy was chosen for the example. Give compile a larger one, or use a smaller batch."
    raise StrategyError(
        f"{subject} {format_bytes(prediction.peak_bound)} ({prediction.peak_bound:,} bytes), over memory_limit="
        f"{format_bytes(limit)}: {parts}. {advice}"
    )
