"""Finds the least that a plan must give up to fit its `memory_limit`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ..errors import StrategyError
from ..ir import Plan
from ..ir.aten import Recomputed
from ..ir.plan import Thrift
from ..passes.graph.split import CannotSplit

_EVERYTHING = 2**62
_ATTEMPTS = 5
#: A plan that leaves less than this share of the limit unused is not worth refining.
_CLOSE = 0.01


class _Attempt(NamedTuple):
    thrift: Thrift
    outcome: Plan | StrategyError  # a pipeline may find no schedule at all
    excess: float  # bytes over the limit

    @property
    def recomputed(self) -> Recomputed:
        found = self.outcome.trace.recomputed if isinstance(self.outcome, Plan) and self.outcome.trace else None
        return found or Recomputed(0 if isinstance(self.outcome, Plan) else self.thrift.recomputed or 0, 0)


def thriftiest_needed(make: Callable[[Thrift], Plan], excess: Callable[[Plan], int], policy: str, limit: int) -> Plan:
    """Return the plan that fits and recomputes least, or else the leanest. `policy` is the strategy's `recompute`."""

    def attempt(thrift: Thrift) -> _Attempt:
        try:
            plan = make(thrift)
        except CannotSplit:
            raise
        except StrategyError as error:
            return _Attempt(thrift, error, math.inf)
        return _Attempt(thrift, plan, excess(plan))

    tried: list[_Attempt] = []
    for chunks_layers in (False, True) if policy in ("auto", "full") else (False,):
        tried.append(found := attempt(Thrift(0, chunks_layers)))
        if chunks_layers and _chunked(found) == _chunked(tried[0]) is not None:
            break
        if found.excess > 0 and policy == "auto":
            tried.append(found := _recompute_enough(attempt, found, limit))
        if found.excess > 0 and policy == "auto":  # it copies no operand, and runs ops of any kind again
            tried.append(found := attempt(Thrift(0, chunks_layers, whole_layers=True)))
        if found.excess <= 0:
            break
    outcome = min(reversed(tried), key=lambda each: each.excess).outcome
    if isinstance(outcome, StrategyError):
        raise outcome
    return outcome


def _chunked(attempt: _Attempt) -> int | None:
    return len(attempt.outcome.trace.chunked) if isinstance(attempt.outcome, Plan) and attempt.outcome.trace else None


def _recompute_enough(attempt: Callable[[Thrift], _Attempt], low: _Attempt, limit: int) -> _Attempt:
    """Search between an attempt that does not fit and one that does. A byte recomputed takes about one off the peak."""
    high: _Attempt | None = None
    for count in range(_ATTEMPTS):
        least = low.recomputed.nbytes
        if high:
            share = 0.5 if math.isinf(low.excess) else low.excess / (low.excess - high.excess)
            wanted = least + share * (high.recomputed.nbytes - least)
        else:
            wanted = least + low.excess * 2**count if count < _ATTEMPTS - 2 else _EVERYTHING
        found = attempt(low.thrift._replace(recomputed=math.ceil(min(wanted, _EVERYTHING))))
        if high and found.recomputed.nbytes >= high.recomputed.nbytes:
            break
        if found.excess <= 0:
            high = found
            if -found.excess < _CLOSE * limit:
                break
        else:
            low = found
            is_leanest = isinstance(found.outcome, Plan) and found.recomputed.nbytes >= found.recomputed.most
            if is_leanest or wanted >= _EVERYTHING:
                break
    return high or low
