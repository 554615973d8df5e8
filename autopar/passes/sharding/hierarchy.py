"""Two-level collectives, for groups that span several nodes."""

from dataclasses import replace

from ...ir import Axis, Plan, calls, change_collective, collective_of, ops
from ..registry import register_pass


@register_pass("split_hierarchical")
def split_hierarchical(plan: Plan) -> None:
    """Reduce within each node before crossing to the others, and send weights to each node once.

    Needs: collectives, and the number of ranks in a node.
    Leaves: a node size on each step whose group may have several ranks in a node.
    """
    if plan.node_size is None:
        return
    split = {axis for axis in (*plan.mesh.data_axes, Axis.EXPERT_SHARD) if plan.mesh.stride(axis) < plan.node_size}
    for graph in plan.graphs():
        for node in calls(graph, ops.start):
            steps = [replace(s, node_size=plan.node_size) if s.axis in split else s for s in collective_of(node).steps]
            change_collective(plan, node, steps=tuple(steps))
