"""Adds nodes to FX graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx


def copy_node(graph: fx.Graph, node: fx.Node, arguments: Any, copy_of: Callable[[fx.Node], Any]) -> fx.Node:
    """Add a node like this one, without its meta, on the copies of `arguments`: a pair of `args` and `kwargs`.

    `Graph.node_copy` takes three times as long, most of it to check arguments that have been in a graph before.
    """
    copy = graph.create_node(node.op, node.target, name=node.name)
    copy._update_args_kwargs(*fx.map_arg(arguments, copy_of))
    return copy
