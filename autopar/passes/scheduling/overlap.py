"""Hides communication behind computation."""

from __future__ import annotations

import math
from collections import deque

from torch import fx

from ...ir import Plan, arrange, calls, change_collective, collective_of, gathers, ops, reductions
from ..registry import register_pass
from ..sharding.exchange import overlap_schedule

#: How many regions' worth of whole gradients may be in flight before backward waits for the oldest.
REDUCTIONS_IN_FLIGHT = 2


@register_pass("overlap")
def overlap(plan: Plan) -> None:
    """Move collectives to side streams, start gathers `prefetch` regions early, and wait as late as memory allows.

    Needs: collectives.
    Leaves: bucket `i` of a graph on stream `i mod k`, in a sequence that is still the same on every rank.
    """
    strategy = plan.strategy
    if not strategy.overlap:
        return
    if plan.staging:
        overlap_schedule(plan)
        return
    ahead = strategy.prefetch * plan.window
    # Below ZeRO-2 a reduction works in place, so waiting for it early would free nothing.
    behind = REDUCTIONS_IN_FLIGHT * plan.window if strategy.zero >= 2 and plan.mesh.shard > 1 else math.inf
    for program in plan.programs:
        for graph in program.entries().values():
            for index, node in enumerate(gathers(graph)):
                change_collective(plan, node, stream=f"param{index % strategy.param_streams}")
            for index, node in enumerate(reductions(graph)):
                change_collective(plan, node, stream=f"grad{index % strategy.grad_streams}")
        for computing in filter(None, (program.forward, program.backward)):
            arrange(computing, _hoist_gathers(calls(computing, ops.start), ahead), ahead=ahead, behind=behind)


def _hoist_gathers(sequence: list[fx.Node], ahead: int) -> list[fx.Node]:
    """Put before each reduction the `ahead` bytes of gathers that follow it, which would else queue behind it."""
    later = deque(node for node in sequence if not collective_of(node).reduces)
    hoisted: set[fx.Node] = set()
    result, early = [], 0
    for node in sequence:
        if node in hoisted:
            early -= collective_of(node).nbytes
        elif not collective_of(node).reduces:
            result.append(later.popleft())
        else:
            while later and early < ahead:
                early += collective_of(later[0]).nbytes
                hoisted.add(later[0])
                result.append(later.popleft())
            result.append(node)
    return result
