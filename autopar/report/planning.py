"""`explain`, and what `plan` needs around the compiler."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..cost.hardware import HardwareLike
from ..cost.regions import model_flops
from ..cost.step import peak_at_worst_routing, predict_at, sizes_for, sizes_in_calls
from ..errors import UsageError
from ..ir import Plan, Role
from ..ir.aten import Derived, Trace
from ..ir.values import Sizes, evaluate
from ..runtime import model as compiled
from ..runtime.sharded.tensor import FORMER_CLASS, ShardedTensor
from ..strategy.options import MAX_RANKS, sharers_of
from ..strategy.units import format_bytes
from .explain import Report
from .splits import layouts_of, mixing_of


def explain(
    plan_or_model: Plan | nn.Module,
    hardware: HardwareLike | None = None,
    *,
    optimizer: str | None = None,
    sizes: Mapping[str, int] | None = None,
) -> Report:
    """Predict the memory, time and traffic of a plan, or of a compiled model's latest call. It needs no other rank.

    `hardware` is a preset's name, such as "h100", or the path of a hardware file; by default, the plan's own.
    `optimizer` is by default the one that the strategy assumes.
    `sizes`, such as `{"batch": 8}`, evaluates a symbolic plan at other sizes than its example's.
    """
    captures: tuple[str, ...] = ()
    validations: tuple[str, ...] = ()
    quantised: tuple[str, ...] = ()
    calls: Sequence[Sizes] = ()
    if isinstance(plan_or_model, Plan):
        plan = plan_or_model
    elif isinstance(plan_or_model, nn.Module) and compiled.find_forward(plan_or_model):
        engine = compiled.forward_of(plan_or_model).engine
        plan, calls, captures = engine.latest, engine.latest_sizes, tuple(engine.captures.reasons)
        validations = (*engine.validator.history(), *engine.layers.history())
        quantised = _quantised(engine.captures.settings.parameters, engine.captures.settings.foreign)
    else:
        raise UsageError(
            f"explain takes the result of autopar.plan or of autopar.compile, and this {type(plan_or_model).__name__} "
            f"is neither."
        )
    if plan.trace is None:
        raise UsageError(
            "The model has not been called yet, so its step is unknown. Call it once, or use autopar.plan."
        )
    at = sizes_in_calls(plan, calls) if calls and not sizes else sizes_for(plan, sizes)
    prediction = predict_at(plan, hardware, at, optimizer)
    named = {each.name: at[symbol] for symbol, each in plan.trace.symbols.items() if not isinstance(each, Derived)}
    notes = tuple(plan.trace.notes)
    return Report(
        plan.strategy,
        plan.mesh,
        prediction,
        (optimizer or plan.strategy.assumed_optimizer).lower(),
        named,
        notes,
        captures,
        plan.choice,
        validations,
        quantised,
        tuple(_savings(plan.trace)),
        layouts_of(plan),
        mixing_of(plan.trace),
        dict(plan.trace.routes),
        peak_at_worst_routing(plan, hardware, at, optimizer) if plan.mesh.expert > 1 else None,
        *_work(plan, at),
    )


def _work(plan: Plan, sizes: Sizes) -> tuple[float | None, float]:
    """The tokens and the model's flops that fall to one rank in a step."""
    trace, split = plan.captured, plan.trace
    if trace is None or split is None:
        return None, 0
    if split.whole_rows:
        sizes = {**sizes, **dict.fromkeys(split.row_counts, sizes[split.whole_rows])}
    share = (plan.strategy.assumed_accumulation if trace.trains else 1) / sharers_of(plan.strategy)
    inputs = (value for value in trace.operands if value.role is Role.INPUT and len(value.shape) > 1)
    ids = next((value for value in inputs if value.dtype in (torch.int32, torch.int64)), None)
    tokens = None if ids is None else share * evaluate(math.prod(ids.shape), sizes)
    return tokens, share * model_flops(trace.graph, sizes)


def _savings(trace: Trace) -> Iterator[str]:
    for (width, step), products in itertools.groupby(trace.chunked, lambda each: (each.width, each.step)):
        first, *others = (each.path for each in products)
        subject = f"{first} and {len(others)} more run" if others else f"{first} runs"
        yield f"{subject} in chunks of {step:,} tokens by {width:,}."
    yield from trace.unchunked
    if trace.recomputed and trace.recomputed.nbytes:
        yield f"Backward recomputes {format_bytes(trace.recomputed.nbytes)} of activations, at the example's sizes."


def _quantised(parameters: Mapping[str, Any], foreign: Mapping[str, Any]) -> tuple[str, ...]:
    """A sentence for each class of parameter that is no plain one."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, parameter in {**parameters, **foreign}.items():
        if name in foreign:
            how = "replicated, since only their own code can read them. The figures above leave them out"
        elif isinstance(parameter, ShardedTensor):
            how = "sharded, but for their scales"
        else:
            how = "replicated; zero=3 shards them"
        kind = vars(parameter).get(FORMER_CLASS, nn.Parameter) if type(parameter) is ShardedTensor else type(parameter)
        if kind is not nn.Parameter:
            groups.setdefault((kind.__name__, how), []).append(name)
    return tuple(f"{len(names)} of class {kind}, such as {names[0]}: {how}." for (kind, how), names in groups.items())


def check_request(model: Any, example: Any, world_size: Any) -> None:
    if type(world_size) is not int or not 1 <= world_size <= MAX_RANKS:
        raise UsageError(f"world_size={world_size!r} must be a whole number from 1 to {MAX_RANKS}.")
    if example is None:
        raise UsageError(
            "A plan needs an example: one rank's batch, as a dict of keyword arguments, a tuple or a tensor."
        )
    if isinstance(model, nn.Module) and compiled.find_forward(model):
        raise UsageError("This model is compiled already. Use autopar.explain(model), or plan a fresh one.")
