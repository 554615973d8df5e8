"""The runs of passes that the driver starts one at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..ir import Plan
from ..ir.plan import copy_graph
from ..passes import Pass, pass_order, run_passes
from ..passes.manager import rewrite_with
from ..passes.registry import LOWERING, find


class Phases(NamedTuple):
    """All passes, in order."""

    #: They share a call's work out among ranks, which takes longest, and do not depend on what must be given up to fit.
    splitting: list[Pass]
    front: list[Pass]  # as far as the regions. Up to here passes look at one graph alone
    back: list[Pass]  # the first looks at a whole tensor group's graphs; the rest follow the order that ranks agree on
    lowering: list[Pass]

    @staticmethod
    def of(plugins: Sequence[str]) -> Phases:
        passes, interleave = pass_order(plugins), find("interleave_batches")
        passes.remove(interleave)
        saving, agreed = (passes.index(find(name)) for name in ("chunk_products", "shard_optimizer_states"))
        back = [interleave, *passes[agreed : -len(LOWERING)]]
        return Phases(passes[:saving], passes[saving:agreed], back, passes[-len(LOWERING) :])


def dry_run(plan: Plan, passes: Iterable[Pass]) -> Plan:
    """Run passes on a copy of a plan, only to cost it. Verifying the built-in ones would take most of the time."""
    plan = plan.copy()
    for step in passes:
        if step.name in plan.strategy.passes:
            run_passes(plan, [step])
        else:
            rewrite_with(step, plan)
    return plan


def with_own_trace(split: Plan) -> Plan:
    """Copy a plan that has been split. Later passes may edit its trace in place."""
    plan = split.copy()
    if plan.trace and plan.trace is not plan.captured:
        plan.trace = replace(plan.trace, graph=copy_graph(plan.trace.graph))
    return plan
