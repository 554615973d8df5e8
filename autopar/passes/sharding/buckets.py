"""Merges neighbouring collectives, so that latency is paid once for each bucket."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from torch import fx

from ...ir import Plan, Role, arrange, collective_of, gathers, merge, reductions
from ...ir.rewrite import placeholders
from ...strategy.units import MIB
from ..registry import register_pass
from .exchange import neighbouring


@register_pass("bucket_gradients")
def bucket_gradients(plan: Plan) -> None:
    """Merge neighbouring reductions, up to `grad_bucket_mb`.

    Needs: one reduction for each gradient, in the agreed order.
    Leaves: each gradient in one bucket of one dtype and kind. A bucket may serve several owners.
    """
    groups = [access.completes for access in plan.order.backward]
    for program in plan.programs:
        if plan.staging:
            for run in neighbouring(program.backward or program.forward, reduces=True):
                for bucket in fill(plan, run, plan.order.forward, plan.strategy.grad_bucket_mb):
                    merge(bucket)
        elif program.backward:
            for bucket in fill(plan, reductions(program.backward), groups, plan.strategy.grad_bucket_mb):
                merge(bucket)
            arrange(program.backward)


@register_pass("bucket_parameters")
def bucket_parameters(plan: Plan) -> None:
    """Merge neighbouring gathers, up to `param_bucket_mb`.

    Needs: one gather for each use of a sharded weight, and one refresh for each unsharded copy.
    Leaves: each in one bucket of one dtype and kind. Frozen weights are refreshed apart from trained ones.
    """
    limit = plan.strategy.param_bucket_mb
    for program in plan.programs:
        if program.refresh:
            handles = placeholders(program.forward, Role.HANDLE) if program.forward else {}
            for bucket in fill(plan, gathers(program.refresh), plan.order.forward, limit):
                if handles:
                    merge([handles[collective_of(node).handle.key] for node in bucket])
                merge(bucket)
        if plan.staging:
            for run in neighbouring(program.forward, reduces=False):
                for bucket in fill(plan, run, plan.order.forward, limit):
                    merge(bucket)
            continue
        backward = [access.reads for access in plan.order.backward]
        for graph, groups in ((program.forward, plan.order.forward), (program.backward, backward)):
            if graph:
                for bucket in fill(plan, gathers(graph), groups, limit):
                    merge(bucket)
                arrange(graph)


def fill(
    plan: Plan, starts: Iterable[fx.Node], groups: Sequence[Sequence[str]], limit_mb: float
) -> list[list[fx.Node]]:
    """Share collectives out among buckets, looking at nothing that differs between ranks.

    `groups` are the parameters of each region. A bucket that is a quarter full ends with its region: what it would
    gain from the next region's tensors is less than it would lose by waiting for them.
    """
    group_of = {name: index for index, names in enumerate(groups) for name in names}
    limit = limit_mb * MIB
    buckets: list[list[fx.Node]] = []
    filling: dict[Hashable, tuple[list[fx.Node], int, int | None]] = {}
    for node in starts:
        collective = collective_of(node)
        name = collective.names[0]
        trained = collective.in_place and plan.parameters[name].trainable
        kind = (collective.steps, collective.dtype, collective.stream, collective.in_place, trained)
        bucket, size, group = filling.get(kind, ([], 0, None))
        if not bucket or size + collective.nbytes > limit or (group != group_of.get(name) and 4 * size >= limit):
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(node)
        filling[kind] = bucket, size + collective.nbytes, group_of.get(name)
    return buckets
