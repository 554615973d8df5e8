"""Works out how the tensors that a model returns are related, which the script can tell through autograd."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ...ir.values import Size, size_of
from ...torch_compat.autograd import creation_order, is_custom
from ...torch_compat.tensors import base_of
from ..eager.opaque import OpaqueCall
from ..structure import first_positions
from .marks import opaque_result
from .origins import Origins
from .templates import inner_source

Edge = tuple[Any, int]  # an autograd node, and which of its results


@dataclass(frozen=True)
class View:
    """Where an output lies in another one, its parent."""

    parent: int
    parent_strides: tuple[Size, ...]
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size  # from the parent's first element


@dataclass(frozen=True)
class Kinship:
    """Which outputs repeat others, are views of others, or are sources of others.

    Outputs are known by their indices.
    """

    repeats: dict[int, int] = field(default_factory=dict)  # the same object as an earlier one
    views: dict[int, View] = field(default_factory=dict)  # made outside the graph; parents come first
    sources: tuple[int, ...] = ()  # those from which others may be computed, earliest first
    #: The sources that an opaque module returns beside other tensors: its call, and their place among its results.
    eager: dict[int, tuple[OpaqueCall, int]] = field(default_factory=dict)
    retained: tuple[int, ...] = ()  # those on which forward has called `retain_grad`
    #: All outputs that an opaque module returns, as in `eager`.
    passed_on: dict[int, tuple[OpaqueCall, int]] = field(default_factory=dict)

    def is_derived(self, index: int) -> bool:
        """Whether an output is made from another after the graph has run, and so has no tangent of its own."""
        return index in self.repeats or index in self.views

    def as_run(self, results: Mapping[OpaqueCall, Sequence[Tensor]]) -> Kinship:
        """A copy in which the sources from each opaque call are in the order in which it made them.

        Only running the module shows that order, and which of its results retain their gradients.
        """
        sources = list(self.sources)
        for call, tensors in results.items():
            own = {index: creation_order(tensors[place]) for index, (by, place) in self.eager.items() if by is call}
            ordered = iter(sorted(own, key=own.__getitem__))
            sources = [next(ordered) if index in own else index for index in sources]
        retained = (index for index, (call, place) in self.passed_on.items() if results[call][place].retains_grad)
        return replace(self, sources=tuple(sources), retained=(*self.retained, *retained))

    def with_escapes(self, count: int, escaped: Sequence[Tensor]) -> Kinship:
        """A copy that also covers `escaped`: tensors that eager code has just made, which follow the `count` outputs.

        Any of those may be a source.
        """
        repeats = {count + index: count + first for index, first in repeats_among(escaped).items()}
        ordered = sorted(range(len(escaped)), key=lambda index: creation_order(escaped[index]))
        sources = [count + index for index in ordered if count + index not in repeats]
        retained = *self.retained, *(count + index for index in retained_among(escaped))
        return replace(self, repeats=self.repeats | repeats, sources=(*sources, *self.sources), retained=retained)


def repeats_among(tensors: Sequence[Tensor]) -> dict[int, int]:
    return {index: first for index, first in enumerate(first_positions(tensors)) if first != index}


def opaque_among(tensors: Sequence[Tensor]) -> dict[int, tuple[OpaqueCall, int]]:
    return {index: found for index, tensor in enumerate(tensors) if (found := opaque_result(tensor))}


def retained_among(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(index for index, tensor in enumerate(tensors) if tensor.retains_grad)


def relate(outputs: list[Tensor]) -> Kinship:
    """Work out the kinship of a traced call's outputs.

    Adds to `outputs` the base of several views, if the model does not return it.
    """
    repeats, count = repeats_among(outputs), len(outputs)
    live = {index: t for index, t in enumerate(outputs) if t.requires_grad and index not in repeats}
    if len(live) < 2:
        return Kinship(repeats)
    edges = {index: _edge(tensor) for index, tensor in live.items()}
    family = Counter(id(base_of(tensor)) for tensor in live.values())
    viewing = [index for index, t in live.items() if _can_rebuild(t) and family[id(base_of(t))] > 1]
    read = _upstream(edge for index, edge in edges.items() if index not in viewing)
    # A view that the model reads again has gradients of its own inside the graph, so it stays an output of the graph.
    viewing = [index for index in viewing if edges[index] not in read]
    known = {edge: index for index, edge in edges.items()}
    views = {}
    for index in sorted(viewing, key=lambda index: creation_order(outputs[index])):
        view, edge = outputs[index], edges[index]
        base = _edge(base_of(view))
        while (edge := edge[0].next_functions[0]) not in known and edge != base:
            pass
        if edge not in known:
            known[edge] = len(outputs)
            outputs.append(base_of(view))
        views[index] = _locate(view, outputs[known[edge]], known[edge])
    read |= _upstream(edge for edge, index in known.items() if index >= count)
    eager = {
        i: by for i, by in opaque_among(outputs).items() if i in live and i not in views and len(by[0].result_types) > 1
    }
    read |= {edges[index] for index, tensor in live.items() if inner_source(tensor)}
    sources = [index for index in live if index not in views and (edges[index] in read or index in eager)]
    return Kinship(repeats, views, tuple(sorted(sources, key=lambda index: creation_order(outputs[index]))), eager)


def _edge(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _can_rebuild(tensor: Tensor) -> bool:
    """Whether a tensor is a view that can be made again from its base, outside the graph.

    A view of a weight, an input or a tensor without gradient has no base in the graph that could be returned.
    """
    base = base_of(tensor)
    plain = tensor.dtype == base.dtype and not tensor.is_conj() and not tensor.is_neg()
    if base is tensor or not plain or base.grad_fn is None or tensor.grad_fn is None:
        return False
    edge, end = _edge(tensor), _edge(base)
    while edge != end:  # a custom function may return a view, and give it any gradient
        if edge[0] is None or is_custom(edge[0]) or len(edge[0].next_functions) != 1:
            return False
        edge = edge[0].next_functions[0]
    return True


def _upstream(edges: Iterable[Edge]) -> set[Edge]:
    """All the autograd edges that these are computed from."""
    found: set[Edge] = set()
    todo = [node for node, _ in edges]
    seen = set(todo)
    while todo:
        for edge in todo.pop().next_functions:
            found.add(edge)
            if edge[0] is not None and edge[0] not in seen:
                seen.add(edge[0])
                todo.append(edge[0])
    return found


def _locate(view: Tensor, parent: Tensor, index: int) -> View:
    def sizes(numbers: Iterable[Any]) -> tuple[Size, ...]:
        return tuple(map(size_of, numbers))

    offset = size_of(view.storage_offset()) - size_of(parent.storage_offset())
    return View(index, sizes(parent.stride()), sizes(view.shape), sizes(view.stride()), offset)


def mark_sources(outputs: Sequence[Tensor], kinship: Kinship, origins: Origins) -> None:
    """Make backward pass each source's complete gradient through an `alias` whose origin names that output."""
    for index in set(kinship.sources) - kinship.eager.keys():
        if layer := inner_source(outputs[index]):
            layer.marks[outputs[index].output_nr] = index
        else:
            outputs[index].register_hook(functools.partial(origins.mark_complete, index))
