"""The rules that a region's lowered graph owes to its functional one."""

from __future__ import annotations

from torch import fx

from ..aten import is_mutation, owner, written
from ..values import Role
from ..variants import Variant
from .graph import Broken, defined_before_use


def check_variant(variant: Variant, graph: fx.Graph) -> None:
    """Raise `Broken` if a lowered graph has other operands or results, or overwrites what is still needed."""
    defined_before_use(graph)
    region = variant.region
    assert isinstance(region.body, fx.Graph)
    if len(graph.find_nodes(op="placeholder")) != len(region.operands):
        raise Broken("placeholder", "operands agree", f"it does not take the region's {len(region.operands)} operands")
    if len(graph.output_node().args[0]) != len(region.results):  # type: ignore[arg-type]
        raise Broken(
            "output", "results are delivered", f"it does not return the region's {len(region.results)} results"
        )
    traced = {node.target for node in region.body.nodes if is_mutation(node)}  # the model's own writes to its buffers
    overwritten: dict[fx.Node, fx.Node] = {}  # memory, and the node that wrote over it
    for node in graph.nodes:
        for source in node.all_input_nodes if overwritten else ():
            if writer := overwritten.get(owner(source)):
                raise Broken(node, "no use after overwrite", f"it reads {source}, which {writer} has written over")
        if is_mutation(node) and node.target not in traced:
            for memory in map(owner, written(node)):
                if memory.op == "placeholder" and memory.meta["value"].role is not Role.PENDING:
                    raise Broken(node, "operands are not written", f"it writes over {memory.meta['value'].key}")
                overwritten[memory] = node
