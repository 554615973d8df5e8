"""Rewrites the arguments of one call for a member's parts of its operands."""

from __future__ import annotations

import functools
from typing import Any

from torch import fx

from ...analysis import einsums
from ...analysis.rules import factors_of, rule_for
from ...analysis.splitting.calls import Slicing, SplitCall, slicing_of
from ...analysis.splitting.vocabulary import PICKS
from ...analysis.tokens import MEANS, SLICES, shape_of, sliced_dim
from ...ir.aten import add_node, arguments, aten
from ...ir.cuts import Split, SplitTokens
from ...ir.deals import Dealt
from ...ir.placement import Partial, Replicate
from ...ir.values import size_of
from .losses import IGNORED
from .parts import PartBuilder

#: An op, and its arguments by name.
Rewritten = tuple[Any, dict[str, Any]]
_PARTS = (Split, SplitTokens, Dealt)


def on_parts(builder: PartBuilder, call: fx.Node, found: SplitCall, given: dict[str, Any]) -> Rewritten:
    """Return what a member calls in place of a call. `given` has the arguments, with its parts as the operands."""
    parts = [held for held in (*found.results.values(), *found.operands.values()) if isinstance(held, _PARTS)]
    if not parts:
        return call.target, given
    held, first = parts[0], next(iter(given))
    if rule_for(call.target).einsum is einsums.reshaped:  # `squeeze` would drop a part of size one
        shape = builder.local_shape(shape_of(call), held)
        return aten.view.default, {"self": given[first], "size": [builder.size(size) for size in shape]}
    if isinstance(held, SplitTokens) and call.target in SLICES and sliced_dim(call) in held.dims:  # it keeps them all
        return aten.alias.default, {"self": given[first]}
    factors = factors_of(call)
    assert factors
    for name in factors.size_arguments.keys() - {"end"}:
        if name == "N":
            given[name] = builder.size(size_of(given[first].meta["val"].shape[0]))
        elif name == "bias_sizes":
            given[name] = [given["weight"].meta["val"].shape[0]]
        elif name == "groups":
            given[name] = given[name] * given["weight"].meta["val"].shape[0] // shape_of(arguments(call)["weight"])[0]
        elif isinstance(result := found.results.get(0), _PARTS):
            given[name] = [builder.size(size) for size in builder.local_shape(shape_of(call), result)]
    if isinstance(held, Split) and (slicing := slicing_of(call)) and slicing.dim == held.dim:
        return _slicing(builder, call, found, slicing, given)
    if found.results.get(0) == Partial() and factors.addend:
        given[factors.addend.argument] = builder.term(given[factors.addend.argument])
    if found.results.get(0) == Partial() and call.target in MEANS and isinstance(held, Split):
        return _mean(builder, call, held, given)
    return call.target, given


def _mean(builder: PartBuilder, call: fx.Node, split: Split, given: dict[str, Any]) -> Rewritten:
    """A member's mean counts by its share of the elements."""
    options = {"dtype": given.pop("dtype")} if "dtype" in given else {}
    own = builder.add(call.target, list(given.values()), call.meta["val"], Partial(), options)
    share = builder.at_example(split.cut.local_size(builder.member)) / builder.at_example(split.cut.size)
    return aten.mul.Tensor, {"self": own, "other": share}


def _slicing(
    builder: PartBuilder, call: fx.Node, found: SplitCall, slicing: Slicing, given: dict[str, Any]
) -> Rewritten:
    whole: Any = (found.operands | found.results)[slicing.whole]
    runs = list(whole.cut.runs(builder.member))

    def local(index: int) -> int:
        return sum(len(range(run.start, min(run.stop, index))) for run in runs)

    bounds = [(local(indices.start), local(indices.stop)) for indices in slicing.parts.values()]
    if call.target in SLICES:
        if arguments(call)["step"] == 1:  # a slice with steps reaches both ends of a part too
            given["start"], given["end"] = bounds[0]
        else:
            (indices,) = slicing.parts.values()
            given["start"], given["end"] = indices.start, whole.cut.local_size(builder.member)
        return call.target, given
    if call.target is aten.cat.default:
        return call.target, given
    sizes = [end - start for start, end in bounds]
    return aten.split_with_sizes.default, {"self": given["self"], "split_sizes": sizes, "dim": slicing.dim}


def looks_up(call: fx.Node, found: SplitCall) -> bool:
    """Whether a call indexes a dimension that is split."""
    held = (*found.operands.values(), *found.results.values())
    if call.target is aten.embedding.default:
        return Partial() in held
    if call.target is aten.embedding_dense_backward.default:
        return not found.operands and isinstance(found.results[0], Split)
    return call.target in PICKS and any(isinstance(each, Split) and each.dim == 1 for each in held)


def lookup(builder: PartBuilder, call: fx.Node, found: SplitCall, given: dict[str, Any]) -> Rewritten:
    """Like `on_parts`, for a call that `looks_up`. An index that lies outside the whole stays outside each part."""
    split: Any = next(iter(found.operands.values()), found.results[0])
    (run,), name = split.cut.runs(builder.member), "indices" if "indices" in given else "target"
    indices, declared = given[name], arguments(call)

    def add(target: Any, *args: Any) -> fx.Node:
        node = add_node(builder.graph, target, *args, like=indices)
        node.meta["origin"] = builder.origin
        return builder.mark(node, Replicate())

    def within(start: int, stop: int) -> fx.Node:
        return add(aten.logical_and.default, add(aten.ge.Scalar, indices, start), add(aten.lt.Scalar, indices, stop))

    foreign = add(aten.logical_or.default, within(0, run.start), within(run.stop, split.cut.size))
    shifted = functools.partial(add, aten.masked_fill.Scalar, add(aten.sub.Tensor, indices, run.start))
    if call.target is aten.embedding.default:
        rows = builder.add(call.target, (given["weight"], shifted(foreign, 0)), call.meta["val"], Partial())
        return aten.masked_fill.Scalar, {"self": rows, "mask": add(aten.unsqueeze.default, foreign, -1), "value": 0}
    skipped = declared["padding_idx" if name == "indices" else "ignore_index"]
    foreign = add(aten.logical_or.default, foreign, add(aten.eq.Scalar, indices, skipped))
    if name == "target":
        return call.target, given | {name: shifted(foreign, IGNORED), "ignore_index": IGNORED}
    # What other members hold goes to one more row, which is the padding's.
    fake = builder.fake(call.meta["val"], (len(run) + 1, shape_of(call)[1]))
    operands = given["grad_output"], shifted(foreign, len(run)), len(run) + 1, len(run), declared["scale_grad_by_freq"]
    return aten.slice.Tensor, {"self": builder.add(call.target, operands, fake, split), "dim": 0, "start": 0, "end": -1}
