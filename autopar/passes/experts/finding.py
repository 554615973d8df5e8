"""Finds the layers that route tokens to experts, and rewrites them for a rank that has only some of the experts."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from ...analysis.experts.indices import Sorting
from ...analysis.experts.pairs import Unroutable
from ...analysis.experts.products import offsets_of, products_by_layer
from ...analysis.experts.weights import ExpertWeights
from ...analysis.rules import reads_only_type
from ...analysis.splitting.calls import SplitCall, Unsplittable
from ...analysis.tokens import FILLS, shape_of, tensors_of
from ...errors import StrategyError
from ...ir import Axis, Placements, Plan, Role
from ...ir.aten import Trace, ancestors, arguments, aten, has_effect, origin_of, remove_dead
from ...ir.cuts import ExpertCut, Split
from ...ir.plan import WeightSplits, copy_graph
from ...torch_compat.tensors import pytree
from ...torch_compat.tracing import faking, mode_of
from ..layers.calls import on_parts
from ..layers.symbols import allow_symbols
from ..registry import register_pass
from .parts import WHOLE, RowBuilder
from .stretch import Stretch

_REASONS_SHOWN = 3
_FORM = """Keep the experts' weights in one parameter, and multiply by it in a grouped product:
    weights, picked = router(x).softmax(-1).topk(k)
    experts, order = picked.flatten().sort()
    ends = torch.bincount(experts, minlength=len(self.up)).cumsum(0, dtype=torch.int32)
    rows = torch._grouped_mm(act(torch._grouped_mm(x[order // k], self.up, ends)), self.down, ends)
    y = torch.zeros_like(x).index_add(0, order // k, rows * weights.flatten()[order, None])
A model of transformers does so after model.set_experts_implementation("grouped_mm"). Or leave expert out."""
_FILLS: dict[Any, Any] = FILLS | {aten.ones_like.default: 1}


@register_pass("find_experts")
def find_experts(plan: Plan) -> None:
    """Run each layer's grouped products, and the ops around them, where the experts are. The first splits stay.

    Without an expert group it does the same for a context group or for microbatches, which can then cut the tokens.
    Needs: the trace, or the splits of an earlier one.
    Leaves: the placement of each expert's weight. Routed ops, between ops of routing that stand for transfers.
    """
    if plan.trace and _is_wanted(plan, plan.trace):
        finder = _Finder(plan, plan.trace, plan.experts.splits if plan.experts else None)
        plan.trace, splits = finder.run()
        if plan.mesh.expert > 1:
            plan.experts = plan.experts or _first_splits(plan, plan.trace, splits)
            _refuse_other_uses(plan.trace, plan.experts.splits.keys() - splits.keys())
    for name, split in plan.experts.splits.items() if plan.experts else ():
        placements = plan.parameters[name].state.having(Axis.TENSOR, split)
        plan.parameters[name] = replace(plan.parameters[name], state=placements, gradient=placements, weight=placements)


def _is_wanted(plan: Plan, trace: Trace) -> bool:
    cuts_tokens = plan.strategy.context > 1 or bool(plan.staging and trace.rows is not None)
    return plan.strategy.expert > 1 or (cuts_tokens and plan.mesh.tensor == 1)


def _first_splits(plan: Plan, trace: Trace, splits: Mapping[str, Split]) -> WeightSplits:
    if splits:
        return WeightSplits(splits, {})
    reasons = [f"{path} {text}." for path, text in trace.routes[:_REASONS_SHOWN]] or trace.notes[:1]
    causes = " ".join(reasons) or "The model's graph has no grouped product."
    raise StrategyError(f"expert={plan.mesh.expert} finds no experts to share out. {causes} {_FORM}")


def _refuse_other_uses(trace: Trace, names: Collection[str]) -> None:
    for node in trace.graph.find_nodes(op="placeholder"):
        if node.users and (value := node.meta["value"]).role is Role.WEIGHT and value.name in names:
            causes = "".join(f" {path} {text}." for path, text in trace.routes if text.startswith("keeps"))
            raise StrategyError(
                f"The first call shared out the experts of {value.name}, and this call needs them all on one rank."
                f"{causes or ''.join(f' {note}' for note in trace.notes[:1])} Make such calls inside "
                f"`with autopar.unsharded(model):`, or leave expert out."
            )


class _Finder:
    """Layers are known by their numbers. Those whose weights cannot be split are left out of a new attempt."""

    def __init__(self, plan: Plan, trace: Trace, fixed: Mapping[str, Split] | None) -> None:
        self._plan, self._trace, self._fixed = plan, trace, fixed
        self._paths = [origin_of(products[0]).path or "model" for products in products_by_layer(trace.graph)]
        self._reasons: dict[int, str] = {}

    def run(self) -> tuple[Trace, dict[str, Split]]:
        """Return the new trace, and the splits of the weights that it reads in parts."""
        trace, splits, stretches = self._trace, dict[str, Split](), dict[int, Stretch]()
        while len(self._reasons) < len(self._paths):
            graph = copy_graph(self._trace.graph)
            allow_symbols(graph)
            builder, old = RowBuilder(self._plan, replace(self._trace, graph=graph)), set(graph.nodes)
            written = self._write(builder)
            settled = set(graph.nodes).difference(old).union(*(stretch.settled for stretch in written.values()))
            weights = [self._weights(graph, layer, stretch, settled) for layer, stretch in written.items()]
            if written and all(weights):
                splits = _apply(builder, written.values(), list(filter(None, weights)))
                trace, stretches = replace(self._trace, graph=graph, symbols=builder.symbols), written
                break
        notes = {self._paths[layer]: f"keeps all its experts, since {why}" for layer, why in self._reasons.items()}
        notes |= {self._paths[layer]: _description(stretch) for layer, stretch in stretches.items()}
        return replace(trace, routes=tuple(notes.items()) * (self._plan.mesh.expert > 1)), splits

    def _write(self, builder: RowBuilder) -> dict[int, Stretch]:
        blocks: dict[int, list[fx.Node]] = {}
        for node in (node for node in builder.graph.nodes if node.op == "call_function"):
            blocks.setdefault(origin_of(node).block, []).append(node)
        written = {}
        for layer, products in enumerate(products_by_layer(builder.graph)):
            nodes = sorted(node for block in {origin_of(each).block for each in products} for node in blocks[block])
            try:
                if layer not in self._reasons:
                    written[layer] = self._stretch(builder, products, nodes)
            except Unroutable as reason:
                self._reasons[layer] = str(reason)
        return written

    def _stretch(self, builder: RowBuilder, products: Sequence[fx.Node], nodes: Sequence[fx.Node]) -> Stretch:
        (experts,), failure = shape_of(offsets := offsets_of(products[0])), Unroutable("its tokens are not sorted")
        if not isinstance(experts, int) or experts < builder.members:
            raise Unroutable(f"it has {experts}, and each rank needs one")
        sortings = [sorting] if (sorting := Sorting.of(offsets)) else []
        for each in [*sortings, *[None] * (self._plan.strategy.expert > 1)]:
            builder.added.clear()
            try:
                stretch = Stretch(builder, products, each)
                stretch.write(nodes)
                return stretch
            except Unroutable as reason:
                failure = reason
                builder.undo()
        raise failure

    def _weights(self, graph: fx.Graph, layer: int, stretch: Stretch, settled: set[fx.Node]) -> ExpertWeights | None:
        try:
            found = ExpertWeights(graph, stretch.by_expert, settled)
        except Unsplittable as reason:
            self._reasons[layer] = str(reason)
            return None
        if self._fixed is not None and any(
            self._fixed.get(name) != _of_experts(s) for name, s in found.weights.items()
        ):
            self._reasons[layer] = "the first call did not share them out"
            return None
        return found


def _description(stretch: Stretch) -> str:
    return "sends a token once to a rank" if stretch.sorting else "sends a token once for each of its experts"


def _of_experts(split: Split) -> Split:
    return Split(split.dim, ExpertCut(split.cut.segments, split.cut.members))


def _apply(builder: RowBuilder, stretches: Collection[Stretch], found: Sequence[ExpertWeights]) -> dict[str, Split]:
    """Make the graph use the new nodes, and the parts of the weights. Returns their splits."""
    graph, settled = builder.graph, {call for stretch in stretches for call in stretch.settled}
    for tensor in (tensor for call in settled for tensor in tensors_of(call)):
        for user in [
            user
            for user in tensor.users
            if user not in settled and reads_only_type(user.target) and not has_effect(user)
        ]:
            _fill_without_template(builder, user)
    calls = {call: each for weights in found for call, each in weights.calls.items()}
    splits = {tensor: split for weights in found for tensor, split in weights.splits.items()}
    _take_parts(builder, calls, splits)
    for old, new in (pair for stretch in stretches for pair in stretch.replacements.items()):
        old.replace_all_uses_with(new)
    for call in filter(has_effect, settled):  # one that draws would not count as dead
        call.target = aten.alias.default
    remove_dead(graph)
    for node in sorted(node for call in calls for node in {call, *tensors_of(call)}):
        _retype(node)
    assert settled.isdisjoint(ancestors([graph.output_node()])), "an op that has moved to the experts is still read"
    return {name: _of_experts(split) for weights in found for name, split in weights.weights.items()}


def _fill_without_template(builder: RowBuilder, call: fx.Node) -> None:
    fake, value = call.meta["val"], arguments(call).get("fill_value", _FILLS.get(call.target) or 0)
    builder.origin = origin_of(call)
    with builder.at(call):
        shape = list(map(builder.size, shape_of(call)))
    call.target, call.args, call.kwargs = (
        aten.full.default,
        (shape, value),
        {"dtype": fake.dtype, "device": fake.device},
    )


def _retype(node: fx.Node) -> None:
    """Work out a node's type from its operands', whose strides may have changed."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    target: Any = aten.reshape.default if node.target is aten.view.default else node.target
    if node.users and node.all_input_nodes:
        with faking(mode_of(pytree.tree_leaves(node.meta["val"])[0])):
            node.meta["val"] = target(*args, **kwargs)


def _take_parts(builder: RowBuilder, calls: Mapping[fx.Node, SplitCall], splits: Mapping[fx.Node, Split]) -> None:
    rewritten = {}
    for call, found in calls.items():
        builder.origin, passed = (
            replace(origin_of(call), routed=True),
            {*list(arguments(call))[: len(call.args)], *call.kwargs},
        )
        with builder.at(call):
            target, given = on_parts(builder, call, found, {k: v for k, v in arguments(call).items() if k in passed})
            rewritten[call] = builder.call(target, given, None, WHOLE)
    for call, model in rewritten.items():
        call.target, call.args, call.kwargs = model.target, model.args, model.kwargs
        for node in (call, *tensors_of(call)):
            node.meta["origin"] = origin_of(model)
        builder.graph.erase_node(model)
    for tensor, split in splits.items():
        tensor.meta["val"] = builder.local_fake(tensor.meta["val"], split)
        if tensor.op == "placeholder" and builder.members > 1:
            value, placements = tensor.meta["value"], Placements(tensor=_of_experts(split))
            tensor.meta["value"] = replace(value, shape=split.local_shape(value.shape, 0), placements=placements)
