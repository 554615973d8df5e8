"""Works out the factors of a call, with one function for each family of ops. None means that nothing can be cut.

Unless a function says otherwise, a dimension's label is its number in the op's largest tensor.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from ..ir.values import Size, size_of
from .factors import Dims, Factor, Factors, Labels, OperandKey, Signature

Einsum = Callable[[Signature], Factors | None]

NO_REDUCTION, MEAN, SUM = range(3)  # values of a loss's `reduction`
_SELF = OperandKey("self")
#: Arguments that have no dimension for the batch.
_PARAMETERS = {"weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd", "total_weight"}


def _trailing(labels: Labels, rank: int) -> Labels:
    """Label an operand that is broadcast against these dimensions."""
    return [None] * (rank - len(labels)) + list(labels[max(0, len(labels) - rank) :])


def _leading(count: int, rank: int) -> Labels:
    """Label the first dimensions, and keep the rest whole."""
    return [dim if dim < count else None for dim in range(rank)]


def _broadcast(call: Signature, labels: Labels) -> dict[OperandKey, Labels]:
    return {key: _trailing(labels, len(shape)) for key, shape in call.shapes.items()}


# Ops on single elements


def elementwise(call: Signature) -> Factors:
    """Each element of a result depends on the operands' elements at the same place."""
    labels = range(len(call.result))
    results = [labels if shape == call.result else None for shape in call.results]
    return call.einsum(_broadcast(call, labels), results, broadcasts=True)


def loss(call: Signature) -> Factors:
    """An elementwise op, followed by its `reduction`."""
    if call.given["reduction"] == NO_REDUCTION:
        return elementwise(call)
    labels = range(max(map(len, call.shapes.values())))
    averaged = labels if call.given["reduction"] == MEAN else ()
    return call.einsum(_broadcast(call, labels), [()], broadcasts=True, summed=labels, averaged=averaged)


def loss_backward(call: Signature) -> Factors:
    averaged = range(len(call.result)) if call.given["reduction"] == MEAN else ()
    return replace(elementwise(call), averaged=frozenset(averaged))


def class_loss(call: Signature) -> Factors | None:
    """`nll_loss`: the second dimension holds the classes, and a mean is over the targets' weights."""
    if call.rank("self") < 2:
        return None
    targets = [0, *range(2, call.rank("self"))]
    scores = [0, None, *targets[1:]]
    operands: dict[OperandKey, Labels] = {_SELF: scores, OperandKey("target"): targets}
    reduction = call.given["reduction"]
    if "grad_output" in call.given:
        return call.einsum(operands | ({} if reduction else {OperandKey("grad_output"): targets}), [scores])
    if reduction == NO_REDUCTION:
        return call.einsum(operands, [targets, None])
    return call.einsum(operands, [(), ()], summed=targets, divisor=1 if reduction == MEAN else None)


# Ops along the dimensions that they name


def _named_dims(call: Signature, rank: int) -> set[int] | None:
    dims = call.given.get("dim", call.given.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims
    return {dim % rank for dim in dims} if dims and rank else None


def _around(call: Signature, rank: int, dims: Collection[int]) -> tuple[dict[OperandKey, Labels], list[Labels | None]]:
    """Label all but these dimensions, in tensors that have them and in tensors that have lost them."""
    by_rank: dict[int, Labels] = {
        rank - len(dims): [dim for dim in range(rank) if dim not in dims],
        rank: [None if dim in dims else dim for dim in range(rank)],
    }
    # `cat` skips an operand of shape [0], whatever the others' rank.
    operands = {key: by_rank[len(s)] for key, s in call.shapes.items() if len(s) in by_rank and s != (0,)}
    return operands, [None if shape is None else by_rank.get(len(shape)) for shape in call.results]


def along(call: Signature) -> Factors | None:
    """The op works along the dimensions that it names, and alike at each place of the others."""
    rank = max(len(shape) for shape in (*call.shapes.values(), *call.results) if shape is not None)
    dims = _named_dims(call, rank)
    return None if dims is None else call.einsum(*_around(call, rank, dims))


def total(call: Signature) -> Factors:
    """A sum along the dimensions that the op names, or along all."""
    rank = call.rank("self")
    dims = _named_dims(call, rank) or set(range(rank))
    return call.einsum({_SELF: range(rank)}, _around(call, rank, dims)[1], summed=dims)


def mean(call: Signature) -> Factors:
    factors = total(call)
    return replace(factors, averaged=factors.summed)


def sliced(call: Signature) -> Factors | None:
    """`slice` and its backward. A slice of everything lets its own dimension through too."""
    shape = call.shapes[call.first]
    if call.given["start"] or call.given["step"] != 1 or shape != call.result:
        return along(call)
    factors = call.einsum({call.first: range(len(shape))}, [range(len(shape))])
    dim, end = call.given["dim"] % len(shape), call.given["end"]
    if isinstance(end, fx.Node) and size_of(end.meta["val"]) == shape[dim]:
        return replace(factors, size_arguments={**factors.size_arguments, "end": ((dim,),)})
    return factors


def windows(call: Signature) -> Factors | None:
    """`unfold` and its backward. The windows' elements are in an extra, last dimension."""
    shapes = call.shapes[call.first], call.result
    if not (rank := min(map(len, shapes))):
        return None
    unfolded = call.given["dim" if "dim" in call.given else "dimension"] % rank
    operand, result = ([None if dim in (unfolded, rank) else dim for dim in range(len(shape))] for shape in shapes)
    factors = call.einsum({call.first: operand}, [result])
    # Here `size` is the length of a window.
    return replace(factors, size_arguments={k: dims for k, dims in factors.size_arguments.items() if k != "size"})


def padded(call: Signature) -> Factors:
    rank, pad = call.rank("self"), list(call.given["pad"])
    labels = [None if any(pad[2 * (rank - 1 - dim) : 2 * (rank - dim)]) else dim for dim in range(rank)]
    return call.einsum({_SELF: labels}, [labels])


def inner(count: int) -> Einsum:
    """The op works on the last `count` dimensions of its operand."""

    def einsum(call: Signature) -> Factors:
        rank = call.rank("self")
        return call.einsum({_SELF: _leading(rank - count, rank)}, [_leading(rank - count, len(call.result))])

    return einsum


# Ops that move elements


def permuted(call: Signature) -> Factors:
    """`permute`, `transpose` and `t`."""
    rank = call.rank("self")
    order = list(range(rank))
    if rank and "dims" in call.given:
        order = [dim % rank for dim in call.given["dims"]]
    elif rank:
        one, other = call.given.get("dim0", 0), call.given.get("dim1", -1)
        order[one], order[other] = order[other], order[one]
    return call.einsum({_SELF: range(rank)}, [order])


def repeated(call: Signature) -> Factors:
    labels = [dim if times == 1 else None for dim, times in enumerate(call.given["repeats"])]
    return call.einsum(_broadcast(call, labels), [labels])


def reshaped(call: Signature) -> Factors | None:
    """The elements keep their order. Dimensions share a factor where one shape's cut is a cut of the other too."""
    shapes = call.shapes[_SELF], call.result
    if 0 in shapes[0] or call.given.get("dtype"):
        return None
    sizes: dict[Factor, Size] = {}
    whole: set[Factor] = set()
    dims: list[list[list[Factor]]] = [[[] for _ in shape] for shape in shapes]
    for runs in _equal_runs(*shapes):
        # On each side, the dimensions of the run that are not used up yet, and what is left of them.
        left = [{dim: shape[dim] for dim in run if shape[dim] != 1} for shape, run in zip(shapes, runs)]
        while all(left):
            heads = [next(iter(side)) for side in left]
            remainders = sympy.fraction(ratio(left[0][heads[0]], left[1][heads[1]]))
            if (common := ratio(left[0][heads[0]], remainders[0])) == 1:
                break
            factor = len(sizes)
            sizes[factor] = common
            for side, head in enumerate(heads):
                dims[side][head].append(factor)
                left[side][head] = remainders[side]
                if remainders[side] == 1:
                    del left[side][head]
        for side in range(2):
            for dim, size in left[side].items():
                whole.add(factor := len(sizes))
                sizes[factor] = size
                dims[side][dim].append(factor)
    old, new = (tuple(map(tuple, side)) for side in dims)
    spelled = dict.fromkeys(call.given.keys() & {"size", "shape"}, new)
    return Factors(sizes, {_SELF: old}, (new,), frozenset(whole), size_arguments=spelled)


def ratio(numerator: Size, denominator: Size) -> Any:
    """Divide sizes exactly, and cancel what they have in common."""
    quotient = sympy.sympify(numerator) / denominator
    return sympy.cancel(quotient) if quotient.has(sympy.Add) else quotient


def _equal_runs(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[range, range]]:
    """Cut two shapes into the shortest runs of dimensions that have as many elements as each other."""
    new_ends = {sympy.expand(math.prod(new[:end])): end for end in range(1, len(new))}
    ends = [(end, new_ends.get(sympy.expand(math.prod(old[:end])))) for end in range(1, len(old))]
    cuts = [(0, 0), *((one, other) for one, other in ends if other is not None), (len(old), len(new))]
    return [(range(start[0], end[0]), range(start[1], end[1])) for start, end in itertools.pairwise(cuts)]


# Lookups, and the writes that are their derivatives


def embedding(call: Signature) -> Factors | None:
    """`embedding` and its backward. Gradients that are scaled by frequency depend on all indices at once."""
    if call.given["scale_grad_by_freq"]:
        return None
    indices = range(call.rank("indices"))
    table, rows = [None, "feature"], [*indices, "feature"]
    if "grad_output" in call.given:
        return call.einsum({OperandKey("grad_output"): rows, OperandKey("indices"): indices}, [table], summed=indices)
    return call.einsum({OperandKey("weight"): table, OperandKey("indices"): indices}, [rows])


def _by_index(call: Signature, adds: bool) -> Factors | None:
    """Ops with a `dim` and an `index`. An index has one dimension, or as many as the tensor that it indexes."""
    rank = call.rank("self")
    if not rank or call.rank("index") not in (1, rank):
        return None
    dim = call.given["dim"] % rank
    table: Labels = [None if each == dim else each for each in range(rank)]
    picked: Labels = ["index" if each == dim else each for each in range(rank)]
    operands = {key: picked for key, shape in call.shapes.items() if len(shape) == rank}
    operands |= {_SELF: table, OperandKey("index"): picked if call.rank("index") == rank else ["index"]}
    if not call.given.keys() & {"src", "source", "value"}:
        return call.einsum(operands, [picked])
    if adds:
        return call.einsum(operands, [table], summed=["index"], addend=_SELF)
    return call.einsum(operands, [table], whole=["index"])


def indexed(call: Signature) -> Factors | None:
    """`gather`, `index_select`, and the ops that write at an index."""
    return _by_index(call, adds=False)


def index_sum(call: Signature) -> Factors | None:
    """`scatter_add` and `index_add`."""
    return _by_index(call, adds=True)


def advanced_index(call: Signature) -> Factors | None:
    """`index` and `index_put`, with tensors of integers. The size of what a mask picks depends on its values."""
    indices = [key for key in call.shapes if key.argument == "indices"]
    if not indices or any(call.operands[key].meta["val"].dtype in (torch.bool, torch.uint8) for key in indices):
        return None
    places = [key.item for key in indices]
    looked_up = [("index", dim) for dim in range(max(len(call.shapes[key]) for key in indices))]
    table = [None if dim in places else dim for dim in range(call.rank("self"))]
    kept = [dim for dim in table if dim is not None]
    # The indices' dimensions replace those that they index if these are neighbours, and else come first.
    start = places[0] if places[-1] - places[0] < len(places) else 0
    picked: Labels = [*kept[:start], *looked_up, *kept[start:]]
    operands: dict[OperandKey, Labels] = {key: _trailing(looked_up, len(call.shapes[key])) for key in indices}
    operands[_SELF] = table
    if "values" not in call.given:
        return call.einsum(operands, [picked], broadcasts=True)
    operands[OperandKey("values")] = _trailing(picked, call.rank("values"))
    if call.given["accumulate"]:
        return call.einsum(operands, [table], broadcasts=True, summed=looked_up, addend=_SELF)
    return call.einsum(operands, [table], broadcasts=True, whole=looked_up)


# Products and layers


def product(equation: str) -> Einsum:
    """A product of the last two operands, in einsum's notation. An operand before them is added to it."""
    terms, result = equation.split("->")

    def einsum(call: Signature) -> Factors:
        *addends, left, right = call.shapes
        operands: dict[OperandKey, Labels] = dict(zip((left, right), terms.split(",")))
        operands |= {key: _trailing(result, len(call.shapes[key])) for key in addends}
        summed = set(terms) - {",", *result}
        return call.einsum(operands, [result], broadcasts=True, summed=summed, addend=next(iter(addends), None))

    return einsum


def grouped_product(call: Signature) -> Factors | None:
    """Each run of rows meets a matrix of its own, as in a layer of experts. The runs' ends keep the rows whole."""
    rows, matrices, *_ = call.shapes
    if [len(call.shapes[key]) for key in (rows, matrices)] != [2, 3]:
        return None
    operands: dict[OperandKey, Labels] = {rows: [None, "k"], matrices: [None, "k", "j"]}
    if "grad_output" in call.given:
        gradients = [operands[rows], operands[matrices]]
        return call.einsum(operands | {OperandKey("grad_output"): [None, "j"]}, gradients, summed=["j"])
    return call.einsum(operands, [[None, "j"]], summed=["k"])


def _per_sample(call: Signature, count: int, weight_gradients: bool) -> Factors:
    """The first `count` dimensions are a batch. With `weight_gradients`, later results are sums over it."""
    operands = {
        key: _leading(count, len(shape)) for key, shape in call.shapes.items() if key.argument not in _PARAMETERS
    }
    results = [
        None if shape is None else _leading(0 if index and weight_gradients else count, len(shape))
        for index, shape in enumerate(call.results)
    ]
    factors = call.einsum(operands, results, summed=range(count) if weight_gradients else ())
    return replace(factors, size_arguments={"N": ((0,),)}) if "N" in call.given else factors


def batched(call: Signature) -> Factors:
    """The op treats each entry of the first dimension by itself."""
    return _per_sample(call, 1, weight_gradients=False)


def batched_backward(call: Signature) -> Factors:
    """As `batched`, for the gradients of a layer's input, weight and bias."""
    return _per_sample(call, 1, weight_gradients=True)


def convolution(call: Signature) -> Factors:
    """A convolution or its backward is alike for each sample, and for each group of channels."""
    is_backward, groups = "grad_output" in call.given, call.given["groups"]
    factors = _per_sample(call, 1, weight_gradients=is_backward)
    if not isinstance(groups, int) or groups == 1 or call.given["transposed"]:
        return factors
    outputs, inputs = call.shapes[OperandKey("weight")][:2]
    read, made = ("group", "input"), ("group", "output")
    channels = {"input": (1, read), "grad_output": (1, made), "weight": (0, made), "bias": (0, made)}

    def grouped(name: str, dims: Dims) -> Dims:
        dim, held = channels[name]
        return (*dims[:dim], held, *dims[dim + 1 :])

    likes = ("input", "weight", "bias") if is_backward else ("grad_output",)
    spelled: dict[str, Dims] = {"bias_sizes": (made,)} if call.given.get("bias_sizes") not in (None, [0]) else {}
    return replace(
        factors,
        sizes={**factors.sizes, "group": groups, "input": inputs, "output": outputs // groups},
        operands={key: grouped(key.argument, dims) for key, dims in factors.operands.items()},
        results=tuple(dims and grouped(name, dims) for name, dims in zip(likes, factors.results)),
        whole=factors.whole | {"input", "output"},
        size_arguments={"groups": (("group",),), **spelled},
    )


def batch_norm(call: Signature) -> Factors | None:
    """With running statistics a batch norm is `batched`. With the batch's own, it mixes the batch."""
    if call.given.get("training") or call.given.get("train"):
        return None
    if "grad_out" in call.given:
        return batched_backward(call)
    labels = _leading(1, call.rank("input"))
    return call.einsum({OperandKey("input"): labels}, [labels, *[None] * (len(call.results) - 1)])


def layer_norm(call: Signature) -> Factors:
    count = call.rank("input") - len(call.given["normalized_shape"])
    return _per_sample(call, count, weight_gradients="grad_out" in call.given)


def attention(call: Signature) -> Factors | None:
    """Attention is alike for each sample and head. Its small operands and results are a kernel's bookkeeping."""
    if call.rank("query") != 4:
        return None
    operands = {key: _leading(2, len(shape)) for key, shape in call.shapes.items() if len(shape) > 2}
    for key in call.shapes.keys() & {OperandKey("attn_mask"), OperandKey("attn_bias")}:
        operands[key] = _trailing(_leading(2, 4), len(call.shapes[key]))
    results = [_leading(2, len(shape)) if shape and len(shape) > 2 else None for shape in call.results]
    factors = call.einsum(operands, results, broadcasts=True)
    heads, key_heads = (call.shapes[OperandKey(name)][1] for name in ("query", "key"))
    if not isinstance(heads, int) or not isinstance(key_heads, int) or heads <= key_heads or heads % key_heads:
        return factors
    return _with_grouped_heads(call, factors, heads, key_heads)


def _with_grouped_heads(call: Signature, factors: Factors, heads: int, key_heads: int) -> Factors:
    """Each key head serves a run of query heads, so its gradient is a sum over that run."""
    head = (1,)  # as `attention` has labelled that dimension
    by_size = {heads: ("key head", "in group"), key_heads: ("key head",)}
    tensors = [*zip(factors.operands.values(), call.shapes.values()), *zip(factors.results, call.results)]
    if any(
        held == head and size not in by_size for dims, shape in tensors for held, size in zip(dims or (), shape or ())
    ):
        return factors

    def regrouped(dims: Dims, shape: Sequence[Size]) -> Dims:
        return tuple(by_size[size] if held == head else held for held, size in zip(dims, shape))

    sizes = {factor: size for factor, size in factors.sizes.items() if (factor,) != head}
    return Factors(
        sizes | {"key head": key_heads, "in group": heads // key_heads},
        {key: regrouped(dims, call.shapes[key]) for key, dims in factors.operands.items()},
        tuple(dims and regrouped(dims, shape or ()) for dims, shape in zip(factors.results, call.results)),
        factors.whole.difference(head),
        summed=frozenset({"in group"}),
    )


def block_attention(call: Signature) -> Factors:
    """Attention by the blocks of a mask is alike for each head. The blocks name rows of the batch."""
    by_head: Labels = [None, "head", None, None]
    operands = {key: by_head for key, shape in call.shapes.items() if len(shape) == 4 and key.argument != "mask"}
    return call.einsum(operands, [by_head if shape and len(shape) == 4 else None for shape in call.results])
