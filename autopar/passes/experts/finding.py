"""Finds the layers that route tokens to experts, and rewrites them for a rank that has only some of the experts."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from torch import fx

from ...analysis.experts.indices import Sorting
from ...analysis.experts.pairs import Unroutable
from ...analysis.experts.products import offsets_of, products_by_layer
from ...analysis.experts.weights import ExpertWeights
from ...analysis.splitting.calls import Unsplittable
from ...analysis.tokens import shape_of
from ...errors import StrategyError
from ...ir import Axis, Plan, Role
from ...ir.aten import Trace, origin_of
from ...ir.cuts import Split
from ...ir.plan import WeightSplits, copy_graph
from ..layers.symbols import allow_symbols
from ..registry import register_pass
from .effects import of_experts, take_effect
from .moving import Mover
from .parts import RowBuilder

_REASONS_SHOWN = 3
_FORM = """Keep the experts' weights in one parameter, and multiply by it in a grouped product:
    weights, picked = router(x).softmax(-1).topk(k)
    experts, order = picked.flatten().sort()
    ends = torch.bincount(experts, minlength=len(self.up)).cumsum(0, dtype=torch.int32)
    rows = torch._grouped_mm(act(torch._grouped_mm(x[order // k], self.up, ends)), self.down, ends)
    y = torch.zeros_like(x).index_add(0, order // k, rows * weights.flatten()[order, None])
A model of transformers does so after model.set_experts_implementation("grouped_mm"). Or leave expert out."""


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
    advice = "Leave expert out." if trace.routes else _FORM
    raise StrategyError(f"expert={plan.mesh.expert} finds no experts to share out. {causes} {advice}")


def _refuse_other_uses(trace: Trace, names: Collection[str]) -> None:
    for node in trace.graph.find_nodes(op="placeholder"):
        if node.users and (value := node.meta["value"]).role is Role.WEIGHT and value.name in names:
            causes = [f"{path} {text}." for path, text in trace.routes if text.startswith("keeps")] or trace.notes
            raise StrategyError(
                f"The experts of {value.name} are shared out, and this call needs them all on one rank. "
                f"{''.join(causes[:1])} Leave expert out, or evaluate inside `with autopar.unsharded(model):`."
            )


class _Finder:
    """Layers go by number. If one's weights cannot be split, a new attempt moves less of it, or nothing."""

    def __init__(self, plan: Plan, trace: Trace, fixed: Mapping[str, Split] | None) -> None:
        self._plan, self._trace, self._fixed = plan, trace, fixed
        self._paths = [origin_of(products[0]).path or "model" for products in products_by_layer(trace.graph)]
        self._reasons, self._unsorted = dict[int, str](), set[int]()

    def run(self) -> tuple[Trace, dict[str, Split]]:
        """Return the new trace, and the splits of the weights that it reads in parts."""
        trace, splits, movers = self._trace, dict[str, Split](), dict[int, Mover]()
        while len(self._reasons) < len(self._paths):
            graph = copy_graph(self._trace.graph)
            allow_symbols(graph)
            builder, old = RowBuilder(self._plan, replace(self._trace, graph=graph)), set(graph.nodes)
            written = self._write(builder)
            settled = set(graph.nodes).difference(old).union(*(mover.settled for mover in written.values()))
            weights = [self._weights(graph, layer, mover, settled) for layer, mover in written.items()]
            if written and all(weights):
                splits = take_effect(builder, written.values(), list(filter(None, weights)))
                trace, movers = replace(self._trace, graph=graph, symbols=builder.symbols), written
                break
        notes = {self._paths[layer]: f"keeps all its experts, since {why}" for layer, why in self._reasons.items()}
        notes |= {self._paths[layer]: _description(mover) for layer, mover in movers.items()}
        return replace(trace, routes=tuple(notes.items()) * (self._plan.mesh.expert > 1)), splits

    def _write(self, builder: RowBuilder) -> dict[int, Mover]:
        blocks: dict[int, list[fx.Node]] = {}
        for node in (node for node in builder.graph.nodes if node.op == "call_function"):
            blocks.setdefault(origin_of(node).block, []).append(node)
        written = {}
        for layer, products in enumerate(products_by_layer(builder.graph)):
            nodes = sorted(node for block in {origin_of(each).block for each in products} for node in blocks[block])
            try:
                if layer not in self._reasons:
                    written[layer] = self._mover(builder, products, nodes, layer not in self._unsorted)
            except Unroutable as reason:
                self._reasons[layer] = str(reason)
        return written

    def _mover(
        self, builder: RowBuilder, products: Sequence[fx.Node], nodes: Sequence[fx.Node], may_sort: bool
    ) -> Mover:
        (experts,), failure = shape_of(offsets := offsets_of(products[0])), Unroutable("its tokens are not sorted")
        if not isinstance(experts, int) or experts < builder.members:
            raise Unroutable(f"it has {experts}, and each rank needs one")
        sortings = [sorting] if may_sort and (sorting := Sorting.of(offsets)) else []
        for each in [*sortings, *[None] * (self._plan.strategy.expert > 1)]:
            builder.added.clear()
            try:
                mover = Mover(builder, products, each)
                mover.write(nodes)
                return mover
            except Unroutable as reason:
                failure = reason
                builder.undo()
        raise failure

    def _weights(self, graph: fx.Graph, layer: int, mover: Mover, settled: set[fx.Node]) -> ExpertWeights | None:
        try:
            found = ExpertWeights(graph, mover.by_expert, settled)
            if self._trace.custom_backward:  # torch's own derivatives are linear
                found.require_linear()
        except Unsplittable as reason:
            if mover.sorting and self._plan.strategy.expert > 1:  # it may have taken some table for a weight
                self._unsorted.add(layer)
            else:
                self._reasons[layer] = str(reason)
            return None
        if self._fixed is not None and any(self._fixed.get(name) != of_experts(s) for name, s in found.weights.items()):
            self._reasons[layer] = "the first call did not share them out"
            return None
        return found


def _description(mover: Mover) -> str:
    return "sends a token once to a rank" if mover.sorting else "sends a token once for each of its experts"
