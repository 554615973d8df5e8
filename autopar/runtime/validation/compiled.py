"""The compiled run of a validation: all of a plan's regions in turn on this rank, without its collectives."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ...capture import Frame
from ...capture.eager.frame import Position
from ...ir import Plan, Region, Role, Value, calls, collective_of, ops
from ...ir.bundles import Phase
from ...ir.pipeline import body_name
from ...ir.region import StartBody
from ...ir.rewrite import regions_of
from ...ir.values import Key, Sizes, evaluate
from ..pipeline.batches import join_pieces, microbatch_sizes, take_rows
from ..regions import Regions
from ..stash import Stashed, is_stashable
from .shadow import Shadow, Stationary
from .sketches import Quantity, Sketches, tangent_for


def run_compiled(shadow: Shadow, regions: Regions, microbatches: int) -> Sketches:
    """Run forward and backward, on this many parts of the batch."""
    trace = shadow.plan.trace
    assert trace
    with shadow.run() as sketches, torch.no_grad(), torch.autocast(shadow.device.type, enabled=False):
        shadow.doubles.factor = _divisor(shadow.plan)
        pieces: dict[Value, list[Tensor]] = defaultdict(list)
        for operands, sizes in _microbatches(shadow, microbatches):
            for value, tensor in _results(shadow, regions, operands, sizes):
                if value.role is Role.OUTPUT and microbatches > 1:
                    pieces[value].append(tensor)
                elif quantity := _quantity(shadow, value):
                    sketches.add(quantity, tensor, 1 if value.role is Role.OUTPUT else _divisor(shadow.plan))
                del tensor
        for value, tensors in pieces.items():
            sketches.add(shadow.output(int(value.name)), join_pieces(trace, value, tensors))
    return sketches


def _divisor(plan: Plan) -> int:
    """What a pipeline divides the loss's tangent by, if it takes backward to be linear."""
    assert plan.trace
    return plan.mesh.pipeline if plan.trace.linear else 1


def _quantity(shadow: Shadow, value: Value) -> Quantity | None:
    if value.role is Role.OUTPUT:
        return shadow.output(int(value.name))
    if value.role is Role.GRADIENT:
        return Quantity.gradient_of(value.name)
    for index in range(len(shadow.batch.call.tensors)):
        if value.name == str(Key(Role.INPUT, str(index))):
            return Quantity(f"the gradient of input {index}")
    return None


def _microbatches(shadow: Shadow, count: int) -> Iterator[tuple[dict[Key, Any], Sizes]]:
    """Each microbatch's operands and sizes."""
    (call, capture, sizes), trace = shadow.batch, shadow.plan.trace
    assert trace
    operands = capture.operands(call, sizes)
    if not trace.rows:
        yield operands, sizes
        return
    inputs = {key: tensor for key, tensor in operands.items() if key.role is Role.INPUT}
    operands |= {Key(Role.INPUT, f"whole_{key.name}"): tensor for key, tensor in inputs.items()}
    total = sizes[trace.rows]
    spans = [range(total * part // count, total * (part + 1) // count) for part in range(count)]
    for own, taken in zip(microbatch_sizes(trace, sizes, spans), take_rows(trace, capture, inputs, spans)):
        yield operands | {Key(Role.SIZE, symbol.name): size for symbol, size in own.items()} | taken, own


def _results(
    shadow: Shadow, regions: Regions, operands: Mapping[Key, Any], sizes: Sizes
) -> Iterator[tuple[Value, Tensor]]:
    """Run all regions, and yield each output and gradient as it is made. Other values go after their last use."""
    order, held, position = _in_order(shadow.plan), dict(operands), Stationary(shadow.fetch)
    last_use = {value.key: index for index, region in enumerate(order) for value in region.operands}
    offloaded = _offloaded(shadow.plan, order, last_use)
    frame = Frame(shadow.batch.call, sizes, cursor=cast(Position, position), doubles=shadow.doubles)

    def operands_of(region: Region) -> list[Any]:
        is_traced = isinstance(region.body, torch.fx.Graph)
        weights = shadow.fetch([value.name for value in region.operands if value.role is Role.WEIGHT and is_traced])
        return [operand(value, weights) for value in region.operands]

    def operand(value: Value, weights: Mapping[str, Tensor]) -> Any:
        if value.role is Role.WEIGHT:
            return weights.get(value.name)
        if value.role is Role.TANGENT and int(value.name) in shadow.roots:
            assert value.dtype
            shape = [evaluate(size, sizes) for size in value.shape]
            return tangent_for(int(value.name), shape, value.dtype, shadow.device).div_(_divisor(shadow.plan))
        if isinstance(stashed := held.get(value.key), Stashed):
            return stashed.within(stashed.memory.to(shadow.device))
        return None if value.role in (Role.TANGENT, Role.PENDING) else held[value.key]

    for index, region in enumerate(order):
        position.given = operands_of(order[index + 1]) if isinstance(region.body, StartBody) else []
        results = dict(zip(region.results, regions.run(region, operands_of(region), frame)))
        for value in region.operands:
            if last_use[value.key] == index:
                held.pop(value.key, None)
        held |= {value.key: tensor for value, tensor in results.items() if last_use.get(value.key, 0) > index}
        held |= {
            key: Stashed.of(held[key], Tensor.cpu) for key in offloaded[index] if is_stashable(held[key], shadow.device)
        }
        returned = (Role.OUTPUT, Role.GRADIENT, Role.INPUT_GRADIENT)
        yield from (
            (value, tensor) for value, tensor in results.items() if value.role in returned and tensor is not None
        )
        del results


def _offloaded(plan: Plan, order: Sequence[Region], last_use: Mapping[Key, int]) -> dict[int, list[Key]]:
    """The activations that a plan offloads, by the position of the last region of forward that makes or reads them."""
    copies = [collective_of(node) for graph in plan.graphs() for node in calls(graph, ops.start)]
    keys = {value.key for each in copies for value in each.results if value.on_host and value.role is Role.ACTIVATION}
    last: dict[Key, int] = {}
    for index, region in enumerate(itertools.takewhile(lambda region: not region.tangents, order)):
        last |= {value.key: index for value in (*region.operands, *region.results) if value.key in keys}
    found: dict[int, list[Key]] = defaultdict(list)
    for key, index in last.items():
        found[index] += [key] * (last_use[key] > index)
    return found


def _in_order(plan: Plan) -> list[Region]:
    """The regions of one forward and its backward, through all stages."""
    graphs = [plan.programs[0].forward, plan.programs[0].backward]
    if plan.stages:
        bodies, stages = {k: v for program in plan.programs for k, v in program.bodies.items()}, range(len(plan.stages))
        graphs = [bodies[body_name(stage, Phase.FORWARD)] for stage in stages]
        for stage in reversed(stages):
            halves = [bodies.get(body_name(stage, phase)) for phase in (Phase.INPUT_GRAD, Phase.WEIGHT_GRAD)]
            graphs += halves if halves[0] else [bodies.get(body_name(stage, Phase.BACKWARD))]
    return [region for graph in graphs for region in regions_of(graph)]
