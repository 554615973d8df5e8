"""Hides communication behind computation."""

from __future__ import annotations

import math
from collections import deque

from torch import fx

from ...ir import Axis, Plan, arrange, calls, change_collective, collective_of, gathers, ops, reductions
from ...ir.rewrite import redistributions
from ...strategy.options import offloads_state
from ..registry import register_pass

#: How many regions' worth of whole gradients may be in flight before backward waits for the oldest.
REDUCTIONS_IN_FLIGHT = 1.5
#: The stream for the gradients of weights that pipeline ranks share. Those ranks run different programs, so their
#: other reductions would not queue alike.
TIED = "tied"


@register_pass("overlap")
def overlap(plan: Plan) -> None:
    """Move collectives to side streams, start gathers `prefetch` regions early, and wait as late as memory allows.

    Needs: collectives.
    Leaves: bucket `i` of a graph on stream `i mod k`, in a sequence that is still the same on every rank.
    """
    strategy = plan.strategy
    if not strategy.overlap:
        return
    window = plan.window
    for program in plan.programs:
        for graph in program.entries().values():
            _assign_streams(plan, graph)
        for graph in program.computing().values():
            ahead, behind = strategy.prefetch * window, REDUCTIONS_IN_FLIGHT * window
            if program.bodies and graph not in program.bodies.values():
                # A schedule starts its gathers itself, and hands over a whole stage's gradients at once.
                ahead, behind = 0, sum(collective_of(node).nbytes for node in reductions(graph)) + 1
                _pack_late(graph)
            # Below ZeRO-2 a reduction works in place, so waiting for it early would free nothing.
            frees = (strategy.zero >= 2 and plan.has_shards) or offloads_state(strategy)
            starts = [node for node in calls(graph, ops.start) if not collective_of(node).redistribution]
            sequence = _hoist_gathers(starts, ahead)
            arrange(graph, sequence, ahead=ahead, behind=behind if frees else math.inf)


def _assign_streams(plan: Plan, graph: fx.Graph) -> None:
    for node in redistributions(graph):
        change_collective(plan, node, stream=collective_of(node).steps[0].axis.value)
    for index, node in enumerate(gathers(graph)):
        stream = f"param{index % plan.strategy.param_streams}"
        change_collective(plan, node, stream=stream if collective_of(node).steps else ops.TO_DEVICE)
    for index, node in enumerate(reductions(graph)):
        steps, stream = collective_of(node).steps, f"grad{index % plan.strategy.grad_streams}"
        stream = TIED if any(step.axis is Axis.PIPELINE for step in steps) else stream
        change_collective(plan, node, stream=stream if steps else ops.TO_HOST)


def _pack_late(graph: fx.Graph) -> None:
    """Move each `pack` of weights that are waited for to its bundle's first reader. The waits follow it."""
    for pack in calls(graph, ops.pack):
        (bundle,) = pack.users
        sources = (source for operand in pack.all_input_nodes for source in operand.all_input_nodes)
        if bundle.users and any(source.target is ops.wait for source in sources):
            reader = min(bundle.users)
            reader.prepend(pack)
            reader.prepend(bundle)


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
