"""Sums up what a rank computes for the others' tokens, so that they can check that it is what they would."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...analysis.experts.indices import is_reshape
from ...analysis.tokens import shape_of
from ...ir.aten import is_number, origin_of, passed_arguments
from .parts import SHAPES


def digest_of_work(graph: fx.Graph, layers: Sequence[Sequence[fx.Node]]) -> str:
    """Return a digest of all routed ops, with their constants and weights. `layers` have their ops of routing.

    It leaves out what ranks may differ in: reshapes, devices, and the numbers of rows and of experts.
    """
    found = {node: node.meta["value"].name for node in graph.find_nodes(op="placeholder")}
    found |= {call: f"{number} {origin_of(call).backward}" for number, calls in enumerate(layers) for call in calls}
    routed = set()
    for node in graph.nodes:
        if node.op != "call_function" or node in found or is_number(node):
            continue
        if node.target is operator.getitem and node.args[0] in found:
            found[node] = f"{found[node.args[0]]} {node.args[1]}"
        elif origin_of(node).routed and is_reshape(node):
            found[node] = found[node.args[0]]
        elif origin_of(node).routed:
            given = {name: value for name, value in passed_arguments(node).items() if name not in SHAPES}
            given = {name: value for name, value in given.items() if not isinstance(value, torch.device)}
            found[node] = _hashed(node.target, fx.map_arg(given, found.get), _widths(node))
            routed.add(found[node])
    return _hashed(sorted(routed))


def _widths(node: fx.Node) -> list[int]:
    """The sizes of a row, if a node has rows."""
    shape = shape_of(node) if isinstance(node.meta["val"], Tensor) else ()
    fixed = [size for size in shape if isinstance(size, int)]
    return [size for size in fixed if size != 1] if len(fixed) < len(shape) else []


def _hashed(*values: Any) -> str:
    return hashlib.sha256(" ".join(map(str, values)).encode()).hexdigest()[:16]
