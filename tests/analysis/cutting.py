"""Holds an op's factors against the op itself: cut the operands, run each part, and put the results together."""

import math

import torch
from torch import fx
from torch.utils import _pytree as pytree

from autopar.analysis.factors import OperandKey
from autopar.analysis.rules import factors_of
from autopar.ir.aten import arguments


def node_for(op, args, kwargs, result):
    graph = fx.Graph()

    def placeholder(tensor):
        node = graph.placeholder("operand")
        node.meta["val"] = tensor
        return node

    node = graph.call_function(op, *pytree.tree_map_only(torch.Tensor, placeholder, (args, kwargs)))
    node.meta["val"] = result
    return node


def _shape(factors, dims, cut, span):
    return [math.prod(len(span) if factor == cut else int(factors.sizes[factor]) for factor in dim) for dim in dims]


def _part(tensor, factors, dims, cut, span):
    for place, dim in enumerate(dims):
        if cut in dim:
            split = tensor.unflatten(place, [int(factors.sizes[factor]) for factor in dim])
            narrow = split.narrow(place + dim.index(cut), span.start, len(span))
            tensor = narrow.flatten(place, place + len(dim) - 1).contiguous()
    return tensor


def _run_part(node, factors, cut, span):
    def operand(key, value):
        if not isinstance(value, fx.Node):
            return value
        tensor = _part(value.meta["val"], factors, factors.operands[key], cut, span)
        repeats = key == factors.addend and cut in factors.summed and span.start
        return torch.zeros_like(tensor) if repeats else tensor

    passed = {*list(arguments(node))[: len(node.args)], *node.kwargs}
    given = {}
    for name, value in arguments(node).items():
        if any(cut in dim for dim in factors.size_arguments.get(name, ())):
            sizes = _shape(factors, factors.size_arguments[name], cut, span)
            given[name] = sizes if isinstance(value, list) else sizes[0]
        elif name in passed and isinstance(value, list):
            given[name] = [operand(OperandKey(name, index), item) for index, item in enumerate(value)]
        elif name in passed:
            given[name] = operand(OperandKey(name), value)
    # A view needs the strides that it was made for, which a cut does not keep.
    op = torch.ops.aten.reshape.default if "size" in given and "view" in node.target.__name__ else node.target
    args = [given.pop(name) for name in list(given)[: len(node.args)]]
    results = op(*args, **given)
    return list(results) if isinstance(results, list | tuple) else [results]


def check_cuts(node):
    """Try each factor that may be cut, and return how many there were."""
    factors = factors_of(node)
    if factors is None:
        return 0
    for key, dims in factors.operands.items():
        value = arguments(node)[key.argument]
        shape = (value[key.item] if isinstance(value, list) else value).meta["val"].shape
        assert len(dims) == len(shape)
        if not factors.whole.intersection(factor for dim in dims for factor in dim):
            assert _shape(factors, dims, None, ()) == list(shape)
    cuts = [factor for factor, size in factors.sizes.items() if size > 1 and factor not in factors.whole]
    for cut in cuts:
        _check_cut(node, factors, cut)
    return len(cuts)


def _check_cut(node, factors, cut):
    size, wholes = int(factors.sizes[cut]), node.meta["val"]
    spans = [range(max(1, size // 3)), range(max(1, size // 3), size)]
    parts = [_run_part(node, factors, cut, span) for span in spans]
    wholes = list(wholes) if isinstance(wholes, list | tuple) else [wholes]
    arbitrary = "empty" in node.target.__name__ or torch.Tag.nondeterministic_seeded in node.target.tags
    arbitrary = arbitrary and arguments(node).get("dropout_p", True)
    for index, (dims, whole) in enumerate(zip(factors.results, wholes, strict=True)):
        if dims is None:
            continue
        results = [part[index] for part in parts]
        if cut in factors.averaged:
            results = [result * len(span) / size for result, span in zip(results, spans)]
        if factors.divisor is not None and index == 0:
            shares = [part[factors.divisor] / wholes[factors.divisor] for part in parts]
            results = [result * share if share else 0 * share for result, share in zip(results, shares)]
        if factors.dim_in(index, cut) is not None:
            pairs = [(result, _part(whole, factors, dims, cut, span)) for result, span in zip(results, spans)]
        else:
            assert cut in factors.summed, f"factor {cut} is neither whole, summed nor in result {index}"
            pairs = [(results[0] + results[1], whole)]
        for found, expected in pairs:
            if node.target.overloadpacket is torch.ops.aten.squeeze:  # a part may have a size of one
                found, expected = found.squeeze(), expected.squeeze()
            assert found.shape == expected.shape
            if not arbitrary:
                torch.testing.assert_close(found, expected, equal_nan=True)
