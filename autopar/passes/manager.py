"""Runs passes, verifies what each leaves, and tells instruments about it."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from ..errors import Error, PassError
from ..ir import Plan
from ..ir.plan import Progress, copy_graph
from ..ir.verify import Verifier
from .registry import BUILT_IN, Pass

log = logging.getLogger("autopar")


class Instrument(Protocol):
    """An observer that is called before and after each pass."""

    def before(self, step: Pass, plan: Plan) -> None: ...

    def after(self, step: Pass, plan: Plan, seconds: float) -> None:
        """Observe a pass's result. It is called before the verifier, so that it sees a wrong result too."""

    def finish(self, plan: Plan, error: BaseException | None) -> None:
        """Called when a run of passes ends, well or not."""


def run_passes(plan: Plan, passes: Iterable[Pass], instruments: Sequence[Instrument] = ()) -> None:
    failure, verifier = None, Verifier()
    try:
        for step in passes:
            for instrument in instruments:
                instrument.before(step, plan)
            started = time.perf_counter()
            rewrite_with(step, plan)
            seconds = time.perf_counter() - started
            for instrument in instruments:
                instrument.after(step, plan, seconds)
            verifier.verify(plan, step.name)
    except BaseException as error:
        failure = error
        raise
    finally:
        for instrument in instruments:
            instrument.finish(plan, failure)


def rewrite_with(step: Pass, plan: Plan) -> None:
    """Run one pass. Whatever goes wrong in it is raised as one of autopar's errors."""
    plugin = step.name not in BUILT_IN
    if plugin and plan.trace and Progress.REGIONS not in plan.progress:
        plan.trace = replace(plan.trace, graph=copy_graph(plan.trace.graph))  # the capture may be planned again
    untouched = plan.copy() if plugin and plan.trace is None else None
    try:
        returned: object = step.rewrite(plan)  # type: ignore[func-returns-value]
    except Exception as error:
        if untouched is not None and not isinstance(error, Error):
            # It looked for a graph or a node that only a call brings. It runs, unshielded, on each call's plan.
            log.debug("the pass %r needs a call, and has no part in placing the parameters", step.name, exc_info=True)
            vars(plan).update(vars(untouched))
            return
        if isinstance(error, Error):
            raise
        raise PassError(f"The pass {step.name!r} raised {type(error).__name__}: {error}") from error
    if returned is not None and returned is not plan:
        raise PassError(f"The pass {step.name!r} returned a value. A pass rewrites the plan that it is given.")


def hold_to_placement(plan: Plan, placed: Plan) -> None:
    """Raise `PassError` if `plan` places a parameter otherwise than `placed`.

    Parameters are placed once, so no plugin may move them for one call.
    """
    for name, first in placed.parameters.items():
        now = plan.parameters[name]
        if (now.updated(), now.resting(), now.compute_dtype) != (first.updated(), first.resting(), first.compute_dtype):
            raise PassError(
                f"One of the passes {list(plan.strategy.passes)} places {name} differently for this call than before "
                f"any call. Decide placements and compute dtypes from plan.parameters, not from the graphs."
            )
