"""Makes a graph use what has moved to the experts, and only a rank's parts of their weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from ...analysis.experts.pairs import is_constant
from ...analysis.experts.weights import ExpertWeights
from ...analysis.rules import reads_only_type
from ...analysis.splitting.calls import SplitCall
from ...analysis.tokens import FILLS, shape_of, tensors_of
from ...ir import Placements
from ...ir.aten import arguments, aten, has_effect, origin_of, passed_arguments, remove_dead
from ...ir.cuts import ExpertCut, Split
from ...torch_compat.tensors import pytree
from ...torch_compat.tracing import faking, mode_of
from ..layers.calls import on_parts
from .moving import Mover
from .parts import WHOLE, RowBuilder

_FILLS: dict[Any, Any] = FILLS | {aten.ones_like.default: 1}


def of_experts(split: Split) -> Split:
    return Split(split.dim, ExpertCut(split.cut.segments, split.cut.members))


def take_effect(builder: RowBuilder, movers: Collection[Mover], found: Sequence[ExpertWeights]) -> dict[str, Split]:
    """Rewrite the graph, and return the splits of the weights."""
    graph, settled = builder.graph, {call for mover in movers for call in mover.settled}
    for user in sorted({user for call in settled for tensor in tensors_of(call) for user in tensor.users} - settled):
        if reads_only_type(user.target) and not has_effect(user):
            _fill_without_template(builder, user)
    calls = {call: each for weights in found for call, each in weights.calls.items()}
    _take_parts(builder, calls)
    for tensor, split in (pair for weights in found for pair in weights.splits.items()):
        if tensor.op == "placeholder":
            _hold_part(builder, tensor, split)
    for old, new in (pair for mover in movers for pair in mover.replacements.items()):
        old.replace_all_uses_with(new)
    remove_dead(graph)
    assert settled.isdisjoint(graph.nodes), "an op that has moved to the experts is still read"
    for node in sorted(node for call in calls for node in {call, *tensors_of(call)} if node.users):
        _retype(node)
    return {name: of_experts(split) for weights in found for name, split in weights.weights.items()}


def _fill_without_template(builder: RowBuilder, call: fx.Node) -> None:
    fake, value = call.meta["val"], arguments(call).get("fill_value", _FILLS.get(call.target) or 0)
    builder.origin = origin_of(call)
    with builder.at(call):
        call.target, call.args = aten.full.default, (list(map(builder.size, shape_of(call))), value)
    call.kwargs = {"dtype": fake.dtype, "device": fake.device}


def _take_parts(builder: RowBuilder, calls: Mapping[fx.Node, SplitCall]) -> None:
    """Each call's new arguments depend on the types of the others, so all are worked out first."""
    models = {}
    for call, found in calls.items():
        builder.origin = replace(origin_of(call), routed=True)
        with builder.at(call):
            given = fx.map_arg(
                passed_arguments(call), lambda each: builder.repeated(each) if is_constant(each) else each
            )
            models[call] = builder.call(*on_parts(builder, call, found, dict(given)), None, WHOLE)
    for call, model in models.items():
        call.target, call.args, call.kwargs = model.target, model.args, model.kwargs
        for node in (call, *tensors_of(call)):
            node.meta["origin"] = origin_of(model)
        builder.graph.erase_node(model)


def _hold_part(builder: RowBuilder, weight: fx.Node, split: Split) -> None:
    value = weight.meta["value"]
    weight.meta["val"] = builder.local_fake(weight.meta["val"], split)
    if builder.members > 1:
        placements = Placements(tensor=of_experts(split))
        weight.meta["value"] = replace(value, shape=split.local_shape(value.shape, 0), placements=placements)


def _retype(node: fx.Node) -> None:
    """Work out a node's type from its operands', whose strides may have changed too."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    target: Any = aten.reshape.default if node.target is aten.view.default else node.target
    with faking(mode_of(pytree.tree_leaves(node.meta["val"])[0])):
        node.meta["val"] = target(*args, **kwargs)
