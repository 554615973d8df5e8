"""Copies ops of forward into backward, and makes backward read the copies."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import fx

from ....analysis.rules import is_foreign
from ....ir import aten as graphs
from ....ir.aten import Origin, origin_of
from ....ir.outline import weights_shown
from ....ir.redistribution import placement_of
from ....torch_compat.graphs import call_node
from ....torch_compat.operators import run_and_save_rng_state, run_with_rng_state
from ....torch_compat.tracing import mode_of
from ..snapshots import snapshot


class Policy(Protocol):
    """Says which ops backward runs again, and on what."""

    def group(self, origin: Origin) -> Hashable: ...

    def drops(self, node: fx.Node, group: Hashable) -> bool: ...

    def copies(self, reader: fx.Node, source: fx.Node) -> bool: ...


class Repeater:
    """Puts each op that a policy drops before its first reader in backward."""

    def __init__(self, graph: fx.Graph, policy: Policy) -> None:
        self.graph, self.policy = graph, policy
        self.copies: dict[fx.Node, fx.Node] = {}

    def run(self) -> set[str]:
        """Rewrite the graph. Returns the weights that backward now computes from, outside the model's checkpoints."""
        policy, nodes = self.policy, [node for node in self.graph.nodes if node.op == "call_function"]
        position = {node: index for index, node in enumerate(nodes)}
        for reader in nodes:
            if not origin_of(reader).backward or reader.target is graphs.OPAQUE:
                continue
            if (group := policy.group(origin_of(reader))) is None:
                continue
            missing, todo = set(), list(reader.all_input_nodes)
            while todo:
                node = todo.pop()
                if node not in missing and node not in self.copies and policy.drops(node, group):
                    missing.add(node)
                    todo += (source for source in node.all_input_nodes if not policy.copies(node, source))
            with self.graph.inserting_before(reader):
                for node in sorted(missing, key=position.__getitem__):
                    self.copies[node] = self.copy(node, group, origin_of(reader))
            for source in reader.all_input_nodes:
                if source in self.copies and policy.drops(source, group):
                    reader.replace_input_with(source, self.copies[source])
        computed = [
            copy for node, copy in self.copies.items() if not (origin_of(node).checkpoint or weights_shown(node))
        ]
        reread = {name for copy in computed for source in copy.all_input_nodes for name in weights_shown(source)}
        for node in nodes:
            if node in self.copies and (
                graphs.is_random(node) or is_foreign(node.target)
            ):  # it may draw, and not say so
                self.record_randomness(node)
        graphs.remove_dead(self.graph)
        return reread

    def copy(self, node: fx.Node, group: Hashable, origin: Origin) -> fx.Node:
        def operand(source: fx.Node) -> fx.Node:
            if self.policy.copies(node, source):
                return snapshot(node, source)
            return self.copies[source] if source in self.copies and self.policy.drops(source, group) else source

        args = (*node.args[:3], None, None, *node.args[5:]) if graphs.updates_statistics(node) else node.args
        copy = call_node(self.graph, node.target, *fx.map_arg((args, node.kwargs), operand))
        copy.meta.update(node.meta, origin=replace(origin, routed=origin_of(node).routed))
        return copy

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
        result.meta["placement"] = placement_of(node)
        node.replace_all_uses_with(result)
        graph.erase_node(node)
        with graph.inserting_before(copy):
            replay = graph.call_function(run_with_rng_state, (state, copy.target, *copy.args), copy.kwargs)  # type: ignore[arg-type]
        replay.meta.update(copy.meta, reads=())
        copy.replace_all_uses_with(replay)
        graph.erase_node(copy)
