"""Runs the check, and on a difference finds the pass without which there is none."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import api
from ..capture import Call
from ..capture.tracing import attention
from ..driver.settings import mesh_for, settings_for
from ..errors import CheckError, Error, UsageError
from ..ir import Plan, calls, collective_of, ops, value_of
from ..passes.registry import BUILT_IN, Pass, adopt, pass_order
from ..runtime.model import find_forward
from ..strategy import Strategy, StrategyLike, as_strategy
from ..strategy.options import from_fields, sharers_of
from .processes import forks_can_differentiate, without_gpus
from .subject import Batch, are_alike, batch_for, cpu_copy, turn_off_dropout
from .trial import Difference, Trial

MAX_RANKS = 64
#: Parameters times ranks. Each takes about 20 bytes.
MAX_ELEMENTS = 2**32

#: A built-in pass, and the fields without which it does nothing.
_SWITCHES: tuple[tuple[str, tuple[str, ...]], ...] = (
    ("split_hierarchical", ("hierarchical",)),
    ("cut_stages", ("pipeline", "schedule", "microbatches", "stages_per_rank", "cuts")),
    ("split_sequence", ("context", "context_exchange")),
    ("exchange_tokens", ("expert",)),
    ("split_layers", ("tensor", "shared_batch")),
    ("prune_outputs", ("outputs",)),
    ("cast", ("reduce_dtype",)),
)


@dataclass(frozen=True, repr=False)
class Checked:
    """A check that passed. `difference` is the largest relative one, and `where` says what has it."""

    world_size: int
    parameters: int
    difference: float
    where: str
    tolerance: float
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        found = f"{self.difference:.1e}, in {self.where}" if self.difference else "0"
        return "\n".join(
            [
                f"A step on {self.world_size} ranks equals one plain process's, in all {self.parameters} parameters.",
                f"The largest relative difference is {found}; the tolerance is {self.tolerance:.1e}.",
                *self.notes,
            ]
        )


def check(
    model: nn.Module, strategy: StrategyLike, example: Any, world_size: int, *, loss_fn: api.LossFunction | None = None
) -> Checked:
    """Train a copy of the model for a step on local CPU ranks, and in one plain process, and compare the two.

    On a difference, raises a `CheckError` that names the parameter and the pass at fault.
    """
    strategy = as_strategy(strategy)
    if type(world_size) is not int or not 1 <= world_size <= MAX_RANKS:
        raise UsageError(f"check starts 1 to {MAX_RANKS} local ranks, not {world_size!r}. A few show what many do.")
    if find_forward(model):
        raise UsageError("This model is compiled already. Check it before autopar.compile.")
    parameters = settings_for(model, strategy, loss_fn).parameters
    if any(tensor.is_meta for tensor in (*parameters.values(), *model.buffers())):
        raise UsageError("check needs real weights, and these are on the meta device. Build a small model on the CPU.")
    if (elements := sum(parameter.numel() for parameter in parameters.values())) * world_size > MAX_ELEMENTS:
        raise UsageError(
            f"{world_size} ranks of {elements:,} parameters are more than the {MAX_ELEMENTS:,} that check holds on "
            f"one machine. Check the model with fewer or narrower layers."
        )
    mesh_for(strategy, world_size)
    plugins = [step for step in pass_order(strategy.passes) if step.name not in BUILT_IN]
    call = Call.of_example(example, parameters, "cpu")
    subject, batch = cpu_copy(model), batch_for((call.args, call.kwargs), 0)

    def work() -> Checked:
        adopt(plugins)
        with torch.random.fork_rng(devices=()), torch.inference_mode(False), torch.enable_grad():
            return _check(subject, strategy, batch, world_size, loss_fn, plugins)

    return without_gpus(work) if _has_gpu() or not forks_can_differentiate() else work()


def _has_gpu() -> bool:
    return torch.cuda.device_count() > 0


def _check(
    model: nn.Module, strategy: Strategy, batch: Batch, world_size: int, loss_fn: Any, plugins: list[Pass]
) -> Checked:
    notes = ["Dropout was turned off for the comparison."] if turn_off_dropout(model) else []
    if strategy.offload:
        notes.append("Nothing was offloaded, as the ranks ran on CPUs.")
        strategy = from_fields({name: value for name, value in strategy.to_dict().items() if name != "offload"})
    if are_alike([batch_for(batch, index) for index in range(world_size // sharers_of(strategy))]):
        notes.append("Every rank had the same data, as the example has no variety. A varied one checks more.")
    trial = Trial(model, batch, world_size, loss_fn, strategy)
    if trial.draws and (mesh_for(strategy, world_size).divides_model or strategy.backend != "eager"):
        raise UsageError(
            "The model draws random numbers even with its dropout rates at 0, and under this strategy they match "
            "only in distribution. Check it after model.eval()."
        )
    plan = api.plan(model, strategy, batch[1] or batch[0], world_size, loss_fn=loss_fn)
    tolerance = _tolerance(plan)

    def fault(differences: list[Difference]) -> Difference | None:
        return next((difference for difference in differences if difference.size > tolerance), None)

    differences = trial.differences(strategy)
    if not (found := fault(differences)):
        worst = max(differences, key=lambda difference: difference.size)
        return Checked(world_size, len(list(model.parameters())), worst.size, worst.what, tolerance, tuple(notes))
    culprit, advice = "capture", "It remains under the simplest strategy, so the traced graph itself differs."
    simpler = strategy
    for name, simpler in _simpler(strategy, plugins):
        with contextlib.suppress(Error):  # a plugin may need one that is gone, and then this trial says nothing
            if not (remaining := fault(trial.differences(simpler))):
                culprit, advice = name, f"Without it, under {simpler}, they agree."
                break
            found = remaining
    else:
        if plan.trace and plan.trace.rewrites and not fault(trial.differences(simpler, keeps_masks=True)):
            culprit, advice = attention.NAME, "With the attention's masks kept, they agree. Name that module in opaque."
    who = "Capture" if culprit == "capture" else f"The pass {culprit!r}"
    ratio = f", with {found.ratio:.3g} times its norm" if math.isfinite(found.ratio) else ""
    raise CheckError(
        f"{who} changes {found.what}: on rank {found.rank} it differs from one plain process's by "
        f"{found.size:.1e} of its size{ratio}, where {tolerance:.1e} is allowed. {advice}",
        found.parameter,
        culprit,
    )


def _tolerance(plan: Plan) -> float:
    """The relative difference that a check allows.

    It demands two thirds of the digits of the coarsest dtype in which a weight or a gradient is held or sent.
    """
    dtypes: set[Any] = {dtype for p in plan.parameters.values() for dtype in (p.dtype, p.compute_dtype)}
    for graph in plan.graphs():
        dtypes |= {value_of(node).dtype for node in calls(graph, ops.apply)}
        dtypes |= {
            collective_of(n).dtype for n in calls(graph, ops.start) if collective_of(n).names[0] in plan.parameters
        }
    return 2 * max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point or dtype.is_complex) ** (2 / 3)


def _simpler(strategy: Strategy, plugins: list[Pass]) -> Iterator[tuple[str, Strategy]]:
    """Ever simpler strategies, each with the pass that it is the first to do without."""
    fields, seen = strategy.to_dict(), {strategy}

    def without(name: str, dropped: tuple[str, ...], **changed: Any) -> Iterator[tuple[str, Strategy]]:
        for field in dropped:
            fields.pop(field, None)
        fields.update(changed)
        if (simpler := Strategy(**fields)) not in seen:
            seen.add(simpler)
            yield name, simpler

    for step in reversed(plugins):
        yield from without(step.name, (), passes=[name for name in fields["passes"] if name != step.name])
    yield from without(strategy.backend, ("backend",))
    yield from without("recompute", ("recompute_layers",), recompute="none")
    for name, dropped in _SWITCHES:
        yield from without(name, dropped)
    yield from without("overlap", ("prefetch", "grad_streams", "param_streams"), overlap=False)
    yield from without("bucket_gradients", (), grad_bucket_mb=0)
    if strategy.zero:
        yield from without("bucket_parameters", (), param_bucket_mb=0)
    for name, zero in (("shard_parameters", 2), ("shard_gradients", 1), ("shard_optimizer_states", 0)):
        if zero < strategy.zero:
            yield from without(name, () if zero else ("shard_degree", "partition", "param_bucket_mb"), zero=zero)
