"""Compares a plan's results with the eager model's, and tells a fault from rounding."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...capture import Capture
from ...capture.structure import unflatten
from ...errors import Error, RankError
from ...ir import Plan, Role
from ...ir.values import Key
from ...strategy.options import recomputes_layers
from ..meeting import Batch
from ..pipeline.batches import take_rows
from ..regions import Regions
from .compiled import run_compiled
from .deferred import Deferring
from .eager import Frugality, run_eagerly
from .shadow import Differs, Fetch, Shadow
from .sketches import Quantity, Sketches, noise, unobserved

#: A difference is rounding if it is at most this many times what a disturbance of the weights' last bits causes.
MARGIN = 4
#: If two eager runs' outputs are further apart, then forward reads something that a trace freezes, such as a clock.
MAX_DRIFT = 0.01

Distances = dict[Quantity, float]

log = logging.getLogger("autopar")


@dataclass(frozen=True)
class Judgement:
    """What a comparison found. `text` describes the difference, the agreement, or why nothing was compared."""

    text: str
    differs: bool = False
    compared: bool = True
    roots: frozenset[int] = frozenset()  # the outputs that had a tangent


class Comparison:
    """Compares one batch's results under one plan.

    `roots` are outputs to give a tangent, and `patience` is how many disturbed runs may try to explain a difference.
    """

    def __init__(
        self, batch: Batch, plan: Plan, fetch: Fetch, regions: Regions, roots: Collection[int], patience: int
    ) -> None:
        self._plan, self._fetch, self._regions, self._roots, self._patience = plan, fetch, regions, roots, patience
        self._batch, self._microbatches = _part_to_compare(batch, plan)
        eps = _coarsest_rounding(batch.capture)
        #: The relative difference that needs no explanation, and the relative disturbance of the weights.
        self._tolerance: float = 4 * eps if eps > 1e-4 else 2 * eps ** (2 / 3)
        self._spread = eps if eps > 1e-4 else 32 * eps

    def judge(self, deferring: Deferring | None) -> Judgement:
        """`deferring` is for a plan that runs products in chunks."""
        strategy, trace, autocast = self._plan.strategy, self._plan.trace, self._batch.call.mode.autocast
        assert trace
        # In these cases a compiled step holds far less than eager code would.
        drops = (
            recomputes_layers(strategy) or bool(trace.recomputed and trace.recomputed.nbytes) or bool(strategy.offload)
        )
        checkpoints = drops or any(self._plan.thrift) or strategy.pipeline > 1
        frugality = Frugality(checkpoints or bool(autocast and strategy.zero == 3), deferring)
        judgement = self._compare(frugality)
        if judgement.differs and any(frugality):  # not every layer can run twice, nor every op be put off
            plain = self._compare(Frugality())
            return plain if plain.compared else judgement
        return judgement

    def _compare(self, frugality: Frugality) -> Judgement:
        shadow = Shadow(self._batch, self._plan, self._fetch, set(self._roots))
        expected = _attempt(functools.partial(run_eagerly, shadow, self._fetch, frugality))
        if isinstance(expected, Judgement) and (self._batch.capture.opaque or not expected.differs):
            # Without the results of its opaque modules, a plan cannot run.
            return replace(expected, differs=expected.compared, text=_of_eager_code(expected))
        found = _attempt(functools.partial(run_compiled, shadow, self._regions, self._microbatches))
        if isinstance(expected, Judgement):
            both_raise = isinstance(found, Judgement) and not expected.compared
            return Judgement(_of_eager_code(expected), differs=not both_raise, compared=not both_raise)
        if isinstance(found, Judgement):
            return Judgement(f"the compiled code {found.text}", found.differs, found.differs)

        distances = found.distances(expected)
        exact = {quantity for quantity, sketch in expected.items() if sketch.exact}
        suspects = {q: distance for q, distance in distances.items() if distance > self._tolerance * (q not in exact)}

        def rerun(fetch: Fetch) -> Distances:
            again = _attempt(functools.partial(run_eagerly, shadow, fetch, frugality))
            return {} if isinstance(again, Judgement) else again.distances(expected)

        faults = suspects if suspects.keys() - (expected.keys() & found.keys()) else self._unexplained(suspects, rerun)
        if faults:
            return Judgement(_describe(next(iter(faults)), distances, found, expected), differs=True)
        return Judgement(self._summary(distances, expected), roots=frozenset(shadow.roots))

    def _unexplained(self, suspects: Distances, rerun: Callable[[Fetch], Distances]) -> Distances:
        """The differences that are larger than rounding makes them in this model, on this batch."""
        left = suspects
        for attempt in range(self._patience):
            rounding = rerun(self._disturbed(attempt)) if left else {}
            left = {quantity: size for quantity, size in left.items() if size > MARGIN * rounding.get(quantity, 0)}
        if left or not any(quantity.is_output for quantity in suspects):
            return left
        drift, most = rerun(self._fetch), max(self._tolerance, MAX_DRIFT)
        return {
            quantity: size
            for quantity, size in suspects.items()
            if quantity.is_output and drift.get(quantity, 0) > most
        }

    def _disturbed(self, attempt: int) -> Fetch:
        def disturb(name: str, weight: Tensor) -> Tensor:
            if not (weight.is_floating_point() or weight.is_complex()):
                return weight
            wide = torch.promote_types(weight.dtype, torch.float32)
            factors = noise(f"{attempt} {name}", weight.shape, wide, weight.device).mul_(self._spread).add_(1)
            return (weight * factors).to(weight.dtype)

        def fetch(names: Sequence[str]) -> dict[str, Tensor]:
            weights = self._fetch(names)
            with unobserved(self._batch.capture.settings.device):
                return {name: disturb(name, weight) for name, weight in weights.items()}

        return fetch

    def _summary(self, distances: Distances, expected: Sketches) -> str:
        gradients = sum(quantity.module is not None for quantity in expected)
        what = f"outputs, buffers and {gradients} weights' gradients" if gradients else "outputs and buffers"
        trace, rows = self._plan.trace, ""
        if trace and trace.rows:
            parts = "in one piece" if self._microbatches == 1 else f"as {self._microbatches} microbatches"
            rows = f", on {self._batch.sizes[trace.rows]} rows {parts}"
        return f"{what} within {max(distances.values(), default=0):.0e}{rows}"


def _attempt(run: functools.partial[Sketches]) -> Sketches | Judgement:
    """Return a run's sketches, or why it has none. An error `differs` if only a fault of the other run explains it."""
    try:
        return run()
    except RankError:
        raise
    except Differs as difference:
        return Judgement(str(difference), differs=True)
    except torch.OutOfMemoryError:
        return Judgement("runs out of memory", compared=False)
    except Exception as error:
        log.debug("a run of a validation raised", exc_info=True)
        text = f"raises {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return Judgement(text, differs=not isinstance(error, Error), compared=False)


def _of_eager_code(failure: Judgement) -> str:
    return failure.text if failure.compared else f"eager code {failure.text}"


def _describe(quantity: Quantity, distances: Distances, found: Sketches, expected: Sketches) -> str:
    if quantity not in found or quantity not in expected:
        return f"{quantity.description} exists only in {'compiled' if quantity in found else 'eager'} code"
    size = f" by {distances[quantity]:.1e} of its size" if math.isfinite(distances[quantity]) else ""
    return f"{quantity.description} differs from eager code's{size}"


def _coarsest_rounding(capture: Capture) -> float:
    """The epsilon of the coarsest type in which a capture computes, up to bfloat16's."""
    values = [node.meta.get("val") for node in capture.trace.graph.nodes]
    dtypes = {t.dtype for t in values if isinstance(t, Tensor) and (t.is_floating_point() or t.is_complex())}
    if capture.settings.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)  # which has as many digits
    eps = max((torch.finfo(dtype).eps for dtype in dtypes), default=torch.finfo(torch.float32).eps)
    return float(min(eps, torch.finfo(torch.bfloat16).eps))


def _part_to_compare(batch: Batch, plan: Plan) -> tuple[Batch, int]:
    """The batch to compare on, and into how many microbatches to split it.

    A pipeline that splits its batches has no room for a whole one, so it compares as many rows as a microbatch has.
    """
    (call, capture, sizes), trace = batch, plan.trace
    if not trace or not trace.rows:
        return batch, 1
    total = sizes[trace.rows]
    count = min(total, max(2, math.ceil(total * plan.mesh.pipeline / plan.microbatches)))
    inputs = {Key(Role.INPUT, str(index)): tensor for index, tensor in enumerate(call.tensors)}
    tensors = list(take_rows(trace, capture, inputs, [range(count)])[0].values())
    args, kwargs = unflatten(tensors, call.structure)
    part = replace(call, args=args, kwargs=kwargs, tensors=tensors)
    if (fewer := capture.sizes(part)) is not None:
        batch = Batch(part, capture, fewer)
    # Microbatches draw other random numbers than their batch, and repeat its writes and its opaque calls.
    splits = count > 1 and not (capture.draws or capture.written or capture.opaque)
    return batch, 2 if splits else 1
