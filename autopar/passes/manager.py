"""Runs passes, verifies what each leaves, and tells instruments about it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Protocol

from ..errors import Error, PassError
from ..ir import Plan, verify
from .registry import Pass


class Instrument(Protocol):
    def before(self, step: Pass, plan: Plan) -> None: ...

    def after(self, step: Pass, plan: Plan, seconds: float) -> None:
        """Called before the verifier, so that it sees a wrong result too."""


def run_passes(plan: Plan, passes: Iterable[Pass], instruments: Sequence[Instrument] = ()) -> None:
    for step in passes:
        for instrument in instruments:
            instrument.before(step, plan)
        started = time.perf_counter()
        try:
            returned: object = step.rewrite(plan)  # type: ignore[func-returns-value]
        except Error:
            raise
        except Exception as error:
            raise PassError(f"The pass {step.name!r} raised {type(error).__name__}: {error}") from error
        if returned is not None and returned is not plan:
            raise PassError(f"The pass {step.name!r} returned a value. A pass rewrites the plan that it is given.")
        for instrument in instruments:
            instrument.after(step, plan, time.perf_counter() - started)
        verify(plan, step.name)
