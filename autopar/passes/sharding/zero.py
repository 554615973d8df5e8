"""The three stages of ZeRO, as placements."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from ...ir import Axis, Owned, Parameter, Partial, Plan, Shard
from ...ir.placement import Placement
from ..offload.parameters import offload_optimizer_states, offload_parameters
from ..registry import register_pass

#: Rows are cut unless another dimension spares the fullest rank this share of its part, and this many elements. Cutting
#: another one costs a copy in each collective.
_SPARED_SHARE, _SPARED_ELEMENTS = 0.2, 2**18


@register_pass("shard_optimizer_states")
def shard_optimizer_states(plan: Plan) -> None:
    """ZeRO-1: give each rank of a shard group a part of every update, by rows or by whole parameters.

    Needs: the parameters, in the order in which owners are to be assigned. Those that are `tied` stay whole.
    Leaves: each parameter's `state` placement. Gradients stay whole, and each rank reduces only its part of them.
    """
    if not plan.has_shards or plan.strategy.zero == 0 or not plan.is_cut:
        return
    stages: dict[tuple[Placement, int], list[Parameter]] = {}
    for parameter in plan.parameters.values():
        if not parameter.tied and (ranks := plan.mesh.folded(parameter.state).shard) > 1:
            stages.setdefault((parameter.state.pipeline, ranks), []).append(parameter)
    for (_, ranks), parameters in stages.items():
        for name, placement in _partition(parameters, plan.strategy.partition, ranks).items():
            parameter = plan.parameters[name]
            plan.parameters[name] = replace(
                parameter,
                state=parameter.state.having(Axis.SHARD, placement),
                gradient=parameter.gradient.having(Axis.SHARD, Partial()),
            )


@register_pass("shard_gradients")
def shard_gradients(plan: Plan) -> None:
    """ZeRO-2: keep only the part of each gradient that this rank's update reads.

    Needs: `state` placements.
    Leaves: each parameter's `gradient` placement.
    """
    if plan.strategy.zero >= 2:
        plan.parameters = {name: replace(p, gradient=p.state) for name, p in plan.parameters.items()}


@register_pass("shard_parameters")
def shard_parameters(plan: Plan) -> None:
    """ZeRO-3: keep only the part of each weight that this rank updates.

    Needs: `state` placements.
    Leaves: each parameter's `weight` placement.
    """
    if plan.strategy.zero == 3:
        plan.parameters = {name: replace(p, weight=p.state) for name, p in plan.parameters.items()}


def with_placements(plan: Plan) -> Plan:
    """Return a view of a plan that is yet to be sharded, with its parameters placed as the passes will."""
    placed = replace(plan, parameters=dict(plan.parameters))
    for rewrite in (
        shard_optimizer_states,
        shard_gradients,
        shard_parameters,
        offload_optimizer_states,
        offload_parameters,
    ):
        rewrite(placed)
    return placed


def _partition(parameters: list[Parameter], partition: str, ranks: int) -> dict[str, Placement]:
    """Place each parameter on the shard axis, by rows or with one owner.

    A parameter larger than one rank's fair share would unbalance any owner, so it is cut into rows after all.
    """
    sizes = {parameter.name: math.prod(parameter.member_shape) for parameter in parameters}
    placements: dict[str, Placement] = {each.name: _even_shard(each.member_shape, ranks) for each in parameters}
    if partition != "rows":
        total = sum(sizes.values())
        owned = {name: size for name, size in sizes.items() if 0 < size * ranks <= total}
        owners = _OWNERS[partition](list(owned.values()), ranks)
        placements |= {name: Owned((owner,)) for name, owner in zip(owned, owners)}
    return placements


def _even_shard(shape: tuple[int, ...], ranks: int) -> Shard:
    """Choose the dimension to cut: the first, unless it is too short to share out, as that of stacked experts is."""
    elements = math.prod(shape)
    if elements < _SPARED_ELEMENTS:
        return Shard()
    fullest = [-(-size // ranks) * (elements // size) for size in shape]
    worthwhile = fullest[0] - min(fullest) >= max(_SPARED_SHARE * fullest[0], _SPARED_ELEMENTS)
    return Shard(fullest.index(min(fullest))) if worthwhile else Shard()


def greedy_even(sizes: list[int], ranks: int) -> Iterable[int]:
    """Yield each parameter's owner: the rank that holds least so far."""
    loads = [(0, rank) for rank in range(ranks)]
    for size in sizes:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + size, rank))
        yield rank


def use_order(sizes: list[int], ranks: int) -> Iterable[int]:
    """Yield each parameter's owner: the rank in whose equal share of the whole its middle falls.

    Each owner thus gets a run of consecutive parameters.
    """
    placed, total = 0, sum(sizes)
    for size in sizes:
        yield (2 * placed + size) * ranks // (2 * total)
        placed += size


_OWNERS: dict[str, Callable[[list[int], int], Iterable[int]]] = {"greedy_even": greedy_even, "use_order": use_order}
