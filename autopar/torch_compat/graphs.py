"""Adds nodes to FX graphs. `Graph`'s own methods are slower, as they search all arguments for raw symbols."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx


def call_node(graph: fx.Graph, target: Any, args: tuple[Any, ...], kwargs: Any = None) -> fx.Node:
    """Add a call at the graph's insertion point."""
    node = graph.create_node("call_function", target)
    node._update_args_kwargs(args, kwargs or {})
    return node


def copy_node(graph: fx.Graph, node: fx.Node, arguments: Any, copy_of: Callable[[fx.Node], Any]) -> fx.Node:
    """Add a node like this one, without its meta, on the copies of `arguments`: a pair of `args` and `kwargs`."""
    copy = graph.create_node(node.op, node.target, name=node.name)
    copy._update_args_kwargs(*fx.map_arg(arguments, copy_of))
    return copy
