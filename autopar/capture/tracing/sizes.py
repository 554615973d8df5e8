"""Makes a symbolic trace compute its sizes from the input's, and guards the arithmetic that sympy may get wrong."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ...ir import aten as graphs
from ...ir.aten import aten
from ...ir.region import is_computable, size_node
from ...ir.values import Sizes, evaluate, size_of
from ...torch_compat.symbols import example_of
from ...torch_compat.tensors import pytree
from .fakes import Assumption


def equate_gathered(graph: fx.Graph) -> None:
    """Assume that an index which is as large as its table in the example always is, outside the indexed dimension.

    `gather` and `scatter` allow a smaller one, and would so hide that labels have the tokens of their logits.
    """
    ops: tuple[Any, ...] = (aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
    ops += (aten.scatter_.src, aten.scatter_.value, aten.scatter_add_.default)
    for node in (node for op in ops for node in graph.find_nodes(op="call_function", target=op)):
        table, index = (node.args[position].meta["val"].shape for position in (0, 2))
        for dim, sizes in enumerate(zip(table, index)):
            both = all(isinstance(size_of(size), sympy.Symbol) for size in sizes)
            if both and dim != node.args[1] % len(table) and len(set(map(example_of, sizes))) == 1:
                bool(sizes[0] == sizes[1])  # it leaves a guard


def first_uncomputable(graph: fx.Graph) -> fx.Node | None:
    """The first node with a size for which a region could not be given a formula."""
    checked: set[Any] = set()
    for node in graph.nodes:
        for fake in pytree.tree_leaves(node.meta.get("val")):
            for size in fake.shape if isinstance(fake, Tensor) else [fake] if _is_read_from_a_tensor(node) else []:
                if not isinstance(size, int) and (expression := size_of(size)) not in checked:
                    if not isinstance(size, torch.SymInt) or not is_computable(expression):
                        return node
                    checked.add(expression)
    return None


def symbols_in_shapes(graph: fx.Graph) -> set[sympy.Symbol]:
    """The symbols on which the size of some tensor depends."""
    fakes = (fake for node in graph.nodes for fake in pytree.tree_leaves(node.meta.get("val")))
    sizes = {size_of(size) for fake in fakes if isinstance(fake, Tensor) for size in fake.shape}
    return {symbol for size in sizes if not isinstance(size, int) for symbol in size.free_symbols}


def _is_read_from_a_tensor(node: fx.Node) -> bool:
    return graphs.is_number(node) and not all(map(graphs.is_number, node.all_input_nodes))


def compute_from_symbols(graph: fx.Graph) -> None:
    """Replace each size that is read from a tensor by a formula. Then no region needs a tensor only for its shape."""
    for node in filter(_is_read_from_a_tensor, list(graph.nodes)):
        with graph.inserting_before(node):
            size = size_node(graph, node.meta["val"], like=node)
        for user in list(node.users):
            user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda n: size if n is node else n)  # noqa: B023
        graph.erase_node(node)


def exact_rounding(graph: fx.Graph) -> list[Assumption]:
    """The assumption, if any is needed, that each size rounded from a float equals the one in the graph's types.

    The graph computes `int(n * 0.1 * 3)` as Python does. Its types come from sympy, which folds the constants.
    """
    numbers = [node for node in graph.nodes if graphs.is_number(node)]
    rounded = [node for node in numbers if isinstance(node.meta["val"], torch.SymInt) and _reads_a_float(node)]
    if not rounded:
        return []
    program, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in sorted(graphs.ancestors(rounded)):
        copies[node] = program.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    program.output([copies[node] for node in rounded])
    compute = fx.GraphModule({}, program).forward
    names = [node.meta["value"].name for node in copies if node.op == "placeholder"]
    expected = [size_of(node.meta["val"]) for node in rounded]

    def failure(sizes: Sizes) -> str | None:
        values = {symbol.name: size for symbol, size in sizes.items() if isinstance(symbol, sympy.Symbol)}
        try:
            if compute(*(values[name] for name in names)) == [evaluate(size, sizes) for size in expected]:
                return None
        except (ArithmeticError, ValueError):  # as the model's own code will
            pass
        return "a size is rounded otherwise"

    return [failure]


def _reads_a_float(node: fx.Node) -> bool:
    return any(isinstance(source.meta["val"], torch.SymFloat | float) for source in node.all_input_nodes)
