"""Merges neighbouring collectives, so that latency is paid once for each bucket."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence

from torch import fx

from ...ir import Plan, Role, arrange, collective_of, gathers, merge, ops, reductions
from ...ir.rewrite import placeholders
from ...strategy.units import MIB
from ..registry import register_pass


@register_pass("bucket_gradients")
def bucket_gradients(plan: Plan) -> None:
    """Merge neighbouring reductions, up to `grad_bucket_mb`.

    Needs: one reduction for each gradient, in the agreed order.
    Leaves: each gradient in one bucket of one dtype and kind. A bucket may serve several owners.
    """
    groups = [access.completes for access in plan.order.backward] or plan.order.forward
    for program in plan.programs:
        for graph in program.computing().values():
            _merge_buckets(plan, graph, reductions(graph), groups, plan.strategy.grad_bucket_mb)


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
        for name, graph in program.computing().items():
            _merge_buckets(plan, graph, gathers(graph), [access.reads for access in plan.order.accesses(name)], limit)


def _merge_buckets(
    plan: Plan, graph: fx.Graph, starts: Sequence[fx.Node], groups: Sequence[Sequence[str]], limit_mb: float
) -> None:
    if starts:
        for run in list(_runs(graph, set(starts))):
            for bucket in fill(plan, run, groups, limit_mb):
                merge(bucket)
        arrange(graph)


def _runs(graph: fx.Graph, starts: set[fx.Node]) -> Iterator[list[fx.Node]]:
    """Split collectives wherever a schedule packs weights or unpacks gradients: no bucket may span two of those."""
    run: list[fx.Node] = []
    for node in graph.nodes:
        if node in starts:
            run.append(node)
        elif run and (node.target in (ops.pack, ops.unpack) or node.op == "output"):
            yield run
            run = []


def fill(
    plan: Plan, starts: Iterable[fx.Node], groups: Sequence[Sequence[str]], limit_mb: float
) -> list[list[fx.Node]]:
    """Share collectives out among buckets, looking at nothing that differs between ranks.

    `groups` are the parameters of each region. A bucket that is a quarter full ends with its region: what it would
    gain from the next region's tensors is less than it would lose by waiting for them. On an accelerator that
    is the only end, since a grouped call moves any number of tensors without a copy.
    """
    group_of = {name: index for index, names in enumerate(groups) for name in names}
    limit = limit_mb * MIB
    buckets: list[list[fx.Node]] = []
    filling: dict[Hashable, tuple[list[fx.Node], int, int | None]] = {}
    for node in starts:
        collective = collective_of(node)
        name = collective.names[0]
        trained = collective.in_place and plan.parameters[name].trainable
        kind = (
            collective.steps,
            collective.direction,
            collective.dtype,
            collective.stream,
            collective.in_place,
            trained,
        )
        bucket, size, group = filling.get(kind, ([], 0, None))
        ends_region = group != group_of.get(name)
        if plan.on_host:
            is_full = size + collective.nbytes > limit or (ends_region and 4 * size >= limit)
        else:
            is_full = not limit or ((ends_region or group is None) and 4 * size >= limit)
        if not bucket or is_full:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(node)
        filling[kind] = bucket, size + collective.nbytes, group_of.get(name)
    return buckets
