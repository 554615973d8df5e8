"""The rules that a region's lowered graph owes to its functional one."""

from __future__ import annotations

from typing import Any

from torch import fx

from ..aten import is_mutation, owner, written
from ..values import Role, Value
from ..variants import Variant
from .graph import Broken, defined_before_use


def check_variant(variant: Variant, graph: fx.Graph) -> None:
    """Raise `Broken` if a lowered graph has other operands or results, or overwrites what is still needed."""
    defined_before_use(graph)
    region = variant.region
    assert isinstance(region.body, fx.Graph)
    if _operands(graph) != _operands(region.body):
        raise Broken("placeholder", "operands agree", "it does not take the region's operands")
    results: Any = graph.output_node().args[0]
    if len(results) != len(region.results):
        raise Broken("output", "results are delivered", f"it has {len(results)} results, not {len(region.results)}")
    for node, value in zip(results, region.results):
        if node is not None and getattr(node.meta.get("val"), "dtype", value.dtype) != value.dtype:
            raise Broken(node, "dtypes agree", f"it is returned as {value.key}, which is {value.dtype}")
    overwritten: dict[fx.Node, fx.Node] = {}  # memory, and the node that wrote over it
    for node in graph.nodes:
        for source in node.all_input_nodes if overwritten else ():
            if writer := overwritten.get(owner(source)):
                raise Broken(node, "no use after overwrite", f"it reads {source}, which {writer} has written over")
        if is_mutation(node) and not node.meta.get("writes_buffer"):
            for memory in map(owner, written(node)):
                if memory.op == "placeholder" and memory.meta["value"].role is not Role.PENDING:
                    raise Broken(node, "operands are not written", f"it writes over {memory.meta['value'].key}")
                overwritten[memory] = node


def _operands(graph: fx.Graph) -> list[Value]:
    return [node.meta["value"] for node in graph.find_nodes(op="placeholder")]
