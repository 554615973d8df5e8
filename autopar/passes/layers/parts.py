"""Adds the ops with which a member takes its part of a tensor, or puts its part into a tensor of zeros."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...analysis.tokens import shape_of
from ...ir import Axis, Role
from ...ir.aten import Origin, aten
from ...ir.cuts import Cut, Segment, Split, SplitTokens, share_of
from ...ir.deals import Dealt
from ...ir.outline import weights_shown
from ...ir.placement import Partial, Placement, Replicate
from ...ir.redistribution import Redistribution, placement_of, redistribute
from ...ir.region import compute_size, size_node
from ...ir.values import Size, Sizes, evaluate, size_of
from ...torch_compat.graphs import call_node
from ...torch_compat.operators import schema_of
from ...torch_compat.tracing import faking, mode_of

Shape = tuple[Size, ...]


class PartBuilder:
    """Adds typed ops to the graph of one member. New nodes get the `origin` that it has at the time.

    Their types are worked out from placements, which is quicker than running fake kernels and adds no guard.
    """

    axis = Axis.TENSOR

    def __init__(self, graph: fx.Graph, examples: Sizes, members: int, member: int) -> None:
        self.graph, self.members, self.member = graph, members, member
        self.origin = Origin("", 0, "inputs")
        self._examples = {symbol: max(size, 2) for symbol, size in examples.items()}
        self._sizes: dict[Size, fx.Node] = {}
        self._fakes: dict[object, Tensor] = {}

    @functools.cached_property
    def _symbols(self) -> dict[str, Any]:
        values = ((node.meta["value"], node.meta["val"]) for node in self.graph.find_nodes(op="placeholder"))
        return {value.name: number for value, number in values if value.role is Role.SIZE}

    def number(self, size: Size) -> Any:
        """A size as a fake tensor takes it."""
        if isinstance(size, int):
            return size
        return compute_size(size, lambda symbol: self._symbols[symbol.name], lambda function, *args: function(*args))

    def size(self, size: Size) -> Any:
        """A size as an op takes it."""
        if isinstance(size, int):
            return size
        if size not in self._sizes:
            like = fx.Graph().placeholder("like")
            like.meta["origin"] = self.origin
            self._sizes[size] = size_node(self.graph, self.number(size), like)
        return self._sizes[size]

    def at(self, following: fx.Node) -> contextlib.AbstractContextManager[Any]:
        """A block in which ops are added before a node, and not at the graph's end."""
        self._sizes.clear()
        return self.graph.inserting_before(following)

    def at_example(self, size: Size) -> int:
        return evaluate(size, self._examples)

    def order_of(self, fake: Tensor) -> tuple[int, ...]:
        """A tensor's dimensions as they lie in memory, outermost first."""
        strides = [self.at_example(size_of(stride)) for stride in fake.stride()]
        if fake.is_contiguous() or not all(strides):
            return tuple(range(fake.dim()))
        return tuple(sorted(range(fake.dim()), key=lambda dim: -strides[dim]))

    def share(self, tokens: Size) -> tuple[Size, Size]:
        """Where this member's run of so many tokens starts and ends."""
        start, end = share_of(self.number(tokens), self.members, self.member)
        return size_of(start), size_of(end)

    def local_shape(self, shape: Shape, placement: Placement) -> Shape:
        if isinstance(placement, Split):
            return placement.local_shape(shape, self.member)
        if not isinstance(placement, SplitTokens):
            return shape
        start, end = self.share(math.prod(shape[dim] for dim in placement.dims))
        sizes = dict.fromkeys(placement.dims, 1) | {placement.dims[-1]: end - start}
        return tuple(sizes.get(dim, size) for dim, size in enumerate(shape))

    def fake(self, like: Tensor, shape: Shape, order: Sequence[int] | None = None) -> Tensor:
        """A dense fake tensor, with its dimensions in this order or else in their own."""
        order = tuple(range(len(shape)) if order is None else order)
        if (key := (like.dtype, like.device, shape, order)) not in self._fakes:
            strides = [math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape))]
            with faking(mode_of(like)):
                sizes = ([self.number(size) for size in each] for each in (shape, strides))
                self._fakes[key] = torch.empty_strided(*sizes, dtype=like.dtype, device=like.device)
        return self._fakes[key]

    def local_fake(self, fake: Any, placement: Placement) -> Any:
        """The type of this member's part of a traced result."""
        if not isinstance(fake, Tensor) or not isinstance(placement, Split | SplitTokens | Dealt):
            return fake
        return self.fake(fake, self.local_shape(tuple(map(size_of, fake.shape)), placement), self.order_of(fake))

    def add(self, target: Any, args: Sequence[Any], fake: Any, placement: Placement, kwargs: Any = None) -> fx.Node:
        node = call_node(self.graph, target, tuple(args), kwargs)
        node.meta.update(val=fake, origin=self.origin)
        return self.mark(node, placement)

    def mark(self, node: fx.Node, placement: Placement) -> fx.Node:
        """Note how a node is held, and how its operands are. The verifier holds later passes to both."""
        operands: list[fx.Node] = []
        fx.map_arg((node.args, node.kwargs), operands.append)
        node.meta.update(placement=placement, reads=tuple(map(placement_of, operands)))
        return node

    def call(self, target: Any, given: dict[str, Any], fake: Any, placement: Placement) -> fx.Node:
        """Add a call, with each argument in its place in the op's schema."""
        declared = [argument for argument in schema_of(target).arguments if argument.name in given]
        names = [argument.name for argument in schema_of(target).arguments]
        count = next((i for i, each in enumerate(declared) if each.kwarg_only or each.name != names[i]), len(declared))
        kwargs = {argument.name: given[argument.name] for argument in declared[count:]}
        return self.add(target, [given[name] for name in names[:count]], fake, placement, kwargs)

    def transfer(self, part: fx.Node, source: Placement, target: Placement, whole: Tensor, divisor: int = 1) -> fx.Node:
        """Add a transfer of a tensor that has the type `whole`."""
        if weights_shown(part):  # a weight enters only regions
            part = self.clone(part, source)
        shape, order = (
            tuple(map(size_of, whole.shape)),
            None if isinstance(target, SplitTokens) else self.order_of(whole),
        )
        fake = self.fake(whole, self.local_shape(shape, target), order)
        order = self.order_of(whole if isinstance(target, Dealt) else fake)
        moved = Redistribution(source, target, shape, order, divisor, on_host=fake.is_cpu, axis=self.axis)
        return self.add(redistribute, (moved, part), fake, target)

    def _shaped(self, target: Any, tensor: fx.Node, shape: Shape, placement: Placement, *args: Any) -> fx.Node:
        return self.add(target, (tensor, *args), self.fake(tensor.meta["val"], shape), placement)

    def view(self, tensor: fx.Node, shape: Shape, placement: Placement) -> fx.Node:
        return self._shaped(aten.view.default, tensor, shape, placement, [self.size(size) for size in shape])

    def slice(self, tensor: fx.Node, dim: int, start: Size, end: Size, placement: Placement) -> fx.Node:
        shape = resized(shape_of(tensor), dim, end - start)
        return self._shaped(aten.slice.Tensor, tensor, shape, placement, dim, self.size(start), self.size(end))

    def cat(self, tensors: Sequence[fx.Node], dim: int, placement: Placement) -> fx.Node:
        if len(tensors) == 1:
            return tensors[0]
        shape = resized(shape_of(tensors[0]), dim, sum(shape_of(tensor)[dim] for tensor in tensors))
        return self.add(aten.cat.default, (list(tensors), dim), self.fake(tensors[0].meta["val"], shape), placement)

    def clone(self, tensor: fx.Node, placement: Placement) -> fx.Node:
        fake = self.fake(tensor.meta["val"], shape_of(tensor))
        return self.add(aten.clone.default, (tensor,), fake, placement, {"memory_format": torch.contiguous_format})

    def _permute(self, tensor: fx.Node, dims: Sequence[int], placement: Placement) -> fx.Node:
        if list(dims) == sorted(dims):
            return tensor
        return self._shaped(aten.permute.default, tensor, tuple(shape_of(tensor)[dim] for dim in dims), placement, dims)

    def take(self, whole: fx.Node, placement: Split | SplitTokens) -> fx.Node:
        """This member's part of a whole tensor."""
        if isinstance(placement, SplitTokens):
            return self._take_tokens(whole, placement)
        dim, shape, first, pieces = placement.dim, shape_of(whole), 0, []
        for segment in placement.cut.segments:
            start, end = self._span(placement.cut, segment)
            if segment.outer == 1:
                pieces.append(self.slice(whole, dim, first + start, first + end, placement))
            else:
                run = self.slice(whole, dim, first, first + segment.size, Replicate())
                rows = self.view(run, resized(shape, dim, segment.outer, segment.units * segment.inner), Replicate())
                own = self.slice(rows, dim + 1, start, end, placement)
                pieces.append(self.view(own, resized(shape, dim, segment.outer * (end - start)), placement))
            first += segment.size
        return self.cat(pieces, dim, placement)

    def _span(self, cut: Cut, segment: Segment) -> tuple[Size, Size]:
        units = cut.units_of(self.member, segment.units)
        return units.start * segment.inner, units.stop * segment.inner

    def _take_tokens(self, whole: fx.Node, placement: SplitTokens) -> fx.Node:
        shape, dims = shape_of(whole), placement.dims
        others = [dim for dim in range(len(shape)) if dim not in dims]
        order, tokens = [*dims, *others], math.prod(shape[dim] for dim in dims)
        rows = self.view(
            self._permute(whole, order, Replicate()), (tokens, *(shape[dim] for dim in others)), Replicate()
        )
        own, local = self.slice(rows, 0, *self.share(tokens), placement), self.local_shape(shape, placement)
        own = self.view(own, tuple(local[dim] for dim in order), placement)
        return self._permute(own, [order.index(dim) for dim in range(len(shape))], placement)

    def pad(self, part: fx.Node, split: Split) -> fx.Node:
        """This member's term of a split tensor: its part, with zeros for the others'."""
        dim, shape, first, pieces = split.dim, shape_of(part), 0, []
        for segment in split.cut.segments:
            start, end = self._span(split.cut, segment)
            run = self.slice(part, dim, first, first + segment.outer * (end - start), split)
            rows = self.view(run, resized(shape, dim, segment.outer, end - start), split)
            padded = resized(shape, dim, segment.outer, segment.units * segment.inner)
            bounds = [self.size(size) for size in padded], dim + 1, self.size(start), self.size(end), 1
            term = self._shaped(aten.slice_backward.default, rows, padded, Partial(), *bounds)
            pieces.append(self.view(term, resized(shape, dim, segment.size), Partial()))
            first += segment.outer * (end - start)
        return self.cat(pieces, dim, Partial())

    def term(self, whole: fx.Node) -> fx.Node:
        """This member's term of a tensor that the first member supplies alone."""
        target = aten.zeros_like.default if self.member else aten.alias.default
        return self.add(target, (whole,), whole.meta["val"], Partial())


def resized(shape: Shape, dim: int, *sizes: Size) -> Shape:
    """A shape with these sizes in the place of one dimension."""
    return *shape[:dim], *sizes, *shape[dim + 1 :]
