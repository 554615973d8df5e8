"""Runs of traced nodes that can be added to the graph again, on other operands."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torch import Tensor, fx

from ....ir.aten import is_number
from ....ir.values import size_of
from ....torch_compat.graphs import copy_node
from ....torch_compat.tracing import is_plain_fake, recorded_node

#: For each node of a template, the one that stands for it in another layer.
Copies = dict[fx.Node, fx.Node]


class Unequal(BaseException):
    """Raised if a layer must be traced in full after all. It is no `Exception`, so the model's handlers let it pass."""


class Stamp:
    """Some nodes as they are now. Numbers are left out: those of a template serve all layers."""

    def __init__(self, nodes: Sequence[fx.Node]) -> None:
        self.nodes = [node for node in nodes if not is_number(node)]
        self._arguments = [(node.args, node.kwargs) for node in self.nodes]

    def press(self, graph: fx.Graph, copies: Copies) -> None:
        """Add copies of the nodes to the graph, and to `copies`."""

        def copy_of(node: fx.Node) -> fx.Node:
            return copies.get(node, node)

        for node, arguments in zip(self.nodes, self._arguments):
            copy = copies[node] = copy_node(graph, node, arguments, copy_of)
            copy.meta["val"] = node.meta.get("val")

    def move(self, copies: Copies) -> None:
        """Make the nodes themselves read other operands. Later presses are not affected."""
        for node, arguments in zip(self.nodes, self._arguments):
            node.args, node.kwargs = fx.map_arg(arguments, lambda source: copies.get(source, source))


def node_of(tensor: Tensor) -> fx.Node:
    if (node := recorded_node(tensor)) is None:
        raise Unequal("a tensor is not traced")
    return node


def traced_type(tensor: Tensor) -> Hashable:
    """All that decides how an op on this tensor is traced."""
    if not is_plain_fake(tensor):
        raise Unequal("a tensor is real, or of a special kind")
    sizes = map(size_of, (*tensor.shape, *tensor.stride(), tensor.storage_offset()))
    return tensor.dtype, tensor.device, tensor.requires_grad, *sizes
