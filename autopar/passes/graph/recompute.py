"""Trades activation memory for running parts of forward again in backward."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ...analysis.rules import rule_for
from ...ir import Plan, Role
from ...ir import aten as graphs
from ...ir.aten import Origin, origin_of
from ...ir.plan import copy_graph
from ...torch_compat.graphs import call_node
from ...torch_compat.operators import run_and_save_rng_state, run_with_rng_state
from ...torch_compat.tracing import mode_of
from ..registry import register_pass
from ..stages.places import Place, inner_cuts

#: Recomputation reads a copy of a buffer of up to this many elements. With a larger one, its readers' results are kept.
_COPIED_ELEMENTS = 2**20


@register_pass("recompute")
def recompute(plan: Plan) -> None:
    """Make backward compute activations again from each layer's inputs, in place of reading those of forward.

    "full" recomputes whole layers; "selective" keeps the results of matrix products, convolutions and attention.
    `recompute_layers` limits either to those layers.
    What the model itself checkpoints is always recomputed. Random ops are replayed from their generator's state.

    Needs: the trace.
    Leaves: a trace with the same results, bit for bit.
    """
    if plan.trace is None:
        return
    nodes = [node for node in plan.trace.graph.nodes if node.op == "call_function"]
    if plan.strategy.recompute != "none" or any(origin_of(node).checkpoint for node in nodes):
        plan.trace = replace(plan.trace, graph=copy_graph(plan.trace.graph))
        cuts = inner_cuts(plan.trace.graph, plan.staging) if plan.staging else []
        strategy, ends = plan.strategy, not plan.trace.is_layer
        _Recomputer(plan.trace.graph, strategy.recompute, strategy.recompute_layers, cuts, ends).run()


class _Recomputer:
    def __init__(
        self, graph: fx.Graph, policy: str, layers: Collection[str] = (), cuts: Sequence[Place] = (), ends: bool = True
    ) -> None:
        """`ends` says that the model's forward ends with this graph's."""
        self.graph, self.policy, self.layers, self.cuts = graph, policy, set(layers), cuts
        self.nodes = [node for node in graph.nodes if node.op == "call_function"]
        # Backward begins with the last block, so nothing is gained by dropping its activations.
        self.last_block = max(origin_of(node).block for node in self.nodes) if ends else None
        self.overwritten = {graphs.owner(target) for node in self.nodes for target in graphs.written(node)}
        self.copies: dict[fx.Node, fx.Node] = {}
        # The script, or another call, may change a buffer before backward. A checkpoint of the model's would see that.
        self.buffers = {n for n in graph.find_nodes(op="placeholder") if n.meta["value"].role is Role.STATE}
        self.large_buffers = {n for n in self.buffers if math.prod(n.meta["value"].shape) > _COPIED_ELEMENTS}
        if any(node.target is graphs.OPAQUE for node in self.nodes):  # eager code may write any buffer
            self.overwritten |= self.buffers

    def group(self, origin: Origin) -> Hashable:
        """What is recomputed together, from the values that enter it. None for what is kept."""
        if origin.checkpoint:  # it may have been turned on after a pipeline was cut; each stage has its own weights
            return "checkpoint", origin.checkpoint, bisect.bisect_right(self.cuts, Place(origin.block, *origin.part))
        if self.layers and origin.label not in self.layers:
            return None
        return ("block", origin.block) if self.policy != "none" and origin.block != self.last_block else None

    def can_drop(self, node: fx.Node, group: Hashable) -> bool:
        if node.op != "call_function" or origin_of(node).backward or self.group(origin_of(node)) != group:
            return False
        if node.target is operator.getitem:
            return self.can_drop(node.args[0], group)  # type: ignore[arg-type]
        is_product = rule_for(node.target).product
        unknown = getattr(node.target, "namespace", "aten") != "aten" and not is_product
        if graphs.is_number(node) or unknown or graphs.is_mutation(node):
            return False
        if self.policy == "selective" and not origin_of(node).checkpoint and is_product:
            return False
        read = set(map(graphs.owner, node.all_input_nodes))
        if not (origin_of(node).checkpoint or self.large_buffers.isdisjoint(read)):
            return False
        return graphs.updates_statistics(node) or self.overwritten.isdisjoint(read)

    def run(self) -> None:
        position = {node: index for index, node in enumerate(self.nodes)}
        for reader in self.nodes:
            group = self.group(origin_of(reader))
            if group is None or not origin_of(reader).backward or reader.target is graphs.OPAQUE:
                continue
            missing, todo = set(), list(reader.all_input_nodes)
            while todo:
                node = todo.pop()
                if node not in missing and node not in self.copies and self.can_drop(node, group):
                    missing.add(node)
                    todo += node.all_input_nodes
            with self.graph.inserting_before(reader):
                for node in sorted(missing, key=position.__getitem__):
                    self.copies[node] = self.copy(node, group, origin_of(reader))
            for source in reader.all_input_nodes:
                if source in self.copies and self.can_drop(source, group):
                    reader.replace_input_with(source, self.copies[source])
        for node in self.nodes:
            if node in self.copies and graphs.is_random(node):
                self.record_randomness(node)
        graphs.remove_dead(self.graph)

    def redirect(self, arguments: Any, group: Hashable) -> Any:
        return fx.map_arg(arguments, lambda n: self.copies[n] if n in self.copies and self.can_drop(n, group) else n)

    def copy(self, node: fx.Node, group: Hashable, origin: Origin) -> fx.Node:
        args, kwargs = self.redirect((node.args, node.kwargs), group)
        if graphs.updates_statistics(node):
            args = (*args[:3], None, None, *args[5:])
        if not origin_of(node).checkpoint:
            args, kwargs = fx.map_arg((args, kwargs), lambda n: self.as_read_by(node, n) if n in self.buffers else n)
        copy = call_node(self.graph, node.target, args, kwargs)
        copy.meta.update(val=node.meta["val"], origin=origin)
        return copy

    def as_read_by(self, reader: fx.Node, buffer: fx.Node) -> fx.Node:
        """A copy of a buffer that forward makes just before `reader`."""
        with self.graph.inserting_before(reader), mode_of(buffer.meta["val"]):
            clone = self.graph.call_function(graphs.aten.clone.default, (buffer,))
            clone.meta.update(val=buffer.meta["val"].clone(), origin=origin_of(reader))
        return clone

    def record_randomness(self, node: fx.Node) -> None:
        graph, copy = self.graph, self.copies[node]
        device: Any = next(iter(n.meta["val"] for n in (node, *node.users) if isinstance(n.meta["val"], torch.Tensor)))
        with mode_of(device):
            state_type = torch.empty(torch.get_rng_state().numel() if device.is_cpu else 16, dtype=torch.uint8)
        with graph.inserting_before(node):
            both = graph.call_function(run_and_save_rng_state, (node.target, *node.args), node.kwargs)  # type: ignore[arg-type]
            state, result = (graph.call_function(operator.getitem, (both, index)) for index in (0, 1))
        for new, fake in ((both, (state_type, node.meta["val"])), (state, state_type), (result, node.meta["val"])):
            new.meta.update(val=fake, origin=origin_of(node))
        node.replace_all_uses_with(result)
        graph.erase_node(node)
        with graph.inserting_before(copy):
            replay = graph.call_function(run_with_rng_state, (state, copy.target, *copy.args), copy.kwargs)  # type: ignore[arg-type]
        replay.meta.update(copy.meta)
        copy.replace_all_uses_with(replay)
        graph.erase_node(copy)
