"""One layer's backward: a single autograd node, which adds the template's backward to the graph."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ....ir.aten import Origin, last_node, nodes_after, origin_of
from ....torch_compat.autograd import creation_order, nodes_behind, sequence_number
from ....torch_compat.tracing import fake_like, recorded_graph, track
from ...guards.execution import at_full_speed
from ..functional import memory_of
from ..origins import Origins
from .forward import LayerForward, Template
from .stamps import Stamp, Unequal, node_of, traced_type


class _Term(NamedTuple):
    """A term of the gradient of a tensor from outside: the result of one of the template's autograd nodes."""

    label: int
    node: Any
    position: int


class _Gradients(NamedTuple):
    """A template's backward for one set of tangents."""

    stamp: Stamp
    origins: list[Origin]
    tangents: list[fx.Node]
    terms: list[tuple[Tensor, fx.Node] | None]
    sums: dict[int, tuple[Tensor, fx.Node] | None]


class Exits:
    """The tensors that outlive a template's layer, and the way from them to those that it was given."""

    def __init__(self, template: Template, labels: Sequence[int]) -> None:
        self.template, tensors = template, template.tensors
        for label in labels:
            traced_type(tensors[label])
        memory = {memory_of(node_of(tensors[label])) for label in labels}
        if len(memory) < len(labels) or not memory <= template.own:
            raise Unequal("it returns tensors that share memory")
        differentiable = [label for label in labels if tensors[label].requires_grad]
        if any(tensors[label].grad_fn is None for label in differentiable):
            raise Unequal("it returns a new leaf")
        self.labels = sorted(differentiable, key=lambda label: creation_order(tensors[label]))
        self.results = [tensors[label] for label in self.labels]
        # The engine runs the latest node first, and adds up gradients as they come.
        nodes = sorted(nodes_behind(self.results), key=sequence_number, reverse=True)
        leaves = {id(tensors[label]): label for label in template.outside}
        edges = [(node, position, edge) for node in nodes for position, edge in enumerate(node.next_functions)]
        self.terms = [
            _Term(leaves[id(edge[0].variable)], node, position)
            for node, position, edge in edges
            if id(getattr(edge[0], "variable", None)) in leaves
        ]
        read = {edge for _, _, edge in edges}
        #: The positions of the results from which others are computed.
        self.sources = {index for index, each in enumerate(self.results) if (each.grad_fn, each.output_nr) in read}
        self.known: dict[Hashable, _Gradients] = {}

    def trace(self, tangents: Sequence[Tensor | None], marked: Sequence[int], origins: Origins) -> _Gradients:
        """Trace the template's own backward. The results at the `marked` positions get the mark of a source."""
        template, before = self.template, last_node(recorded_graph())
        terms: list[Tensor | None] = [None] * len(self.terms)
        labels = list(dict.fromkeys(term.label for term in self.terms))
        present = {index: tangent for index, tangent in enumerate(tangents) if tangent is not None}

        def note(index: int, gradients: Sequence[Tensor | None], _: Any) -> None:
            terms[index] = gradients[self.terms[index].position]

        assert template.end
        origins.switch(replace(template.end, backward=True))
        with contextlib.ExitStack() as hooks:
            for index, term in enumerate(self.terms):
                hooks.enter_context(term.node.register_hook(functools.partial(note, index)))
            for index in marked:
                hooks.enter_context(self.results[index].register_hook(functools.partial(origins.mark_complete, index)))
            sums = torch.autograd.grad(
                [self.results[index] for index in present],
                [template.tensors[label] for label in labels],
                list(present.values()),
                retain_graph=True,
                allow_unused=True,
            )
        origins.switch(origins.current)
        stamp = Stamp(nodes_after(before))
        return _Gradients(
            stamp,
            [*map(origin_of, stamp.nodes), origins.current],
            [node_of(tangent) for tangent in present.values()],
            list(map(_with_node, terms)),
            dict(zip(labels, map(_with_node, sums))),
        )


def _with_node(gradient: Tensor | None) -> tuple[Tensor, fx.Node] | None:
    if gradient is None:
        return None
    traced_type(gradient)
    return gradient, node_of(gradient)


class LayerBackward:
    """Joins a layer's stand-ins to the model's autograd graph.

    `readers` says, once backward starts, how many nodes and roots send a gradient along each edge of that graph.
    """

    def __init__(self, forward: LayerForward, exits: Exits, origins: Origins, readers: Counter[Any]) -> None:
        self.exits, self._origins, self._readers = exits, origins, readers
        self._copies, self._own_origins = forward.copies, forward.origins
        self._operands = [forward.outside[term.label] for term in exits.terms]
        #: For the positions of some `exits.sources`, the model's output whose complete gradient is to be marked.
        self.marks: dict[int, int] = {}

    def connect(self, stand_ins: dict[int, Tensor]) -> None:
        if self.exits.labels:
            with torch.enable_grad():
                _Layer.apply(self, [stand_ins[label] for label in self.exits.labels], *self._operands)

    def run(self, edges: Sequence[Any], tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Add the layer's backward to the graph, and return a gradient for each term."""
        if not self._readers:
            raise Unequal("forward differentiates through a layer")
        nodes = [node_of(tangent) for tangent in tangents if tangent is not None]
        kinds = tuple(None if tangent is None else traced_type(tangent) for tangent in tangents)
        marked, graph = sorted(self.marks), recorded_graph()
        key = kinds, tuple(map(nodes.index, nodes)), tuple(marked)
        self._origins.switch(self._origins.current)
        if not all(origin_of(node).backward for node in nodes):  # its node might stand for an operand too
            raise Unequal("a tensor of forward comes back as its tangent")
        if (found := self.exits.known.get(key)) is None:
            try:
                found = self.exits.known[key] = self.exits.trace(tangents, marked, self._origins)
            except Exception as error:
                raise Unequal("its backward raises") from error
            found.stamp.move(self._copies)
        else:
            self._copies |= zip(found.tangents, nodes)
            at_full_speed(found.stamp.press, graph, self._copies)
        *own, last = map(functools.cache(self._origin_for), found.origins)
        for node, origin in zip(found.stamp.nodes, own):
            self._copies.get(node, node).meta["origin"] = origin
        self._origins.switch(last)
        return self._gradients(found, edges)

    def _origin_for(self, templates: Origin) -> Origin:
        own = self._own_origins.get(replace(templates, backward=False, completes=None))
        if own is None:
            raise Unequal("its backward has a node of unknown origin")
        return replace(
            own, backward=True, completes=None if templates.completes is None else self.marks[templates.completes]
        )

    def _gradients(self, found: _Gradients, edges: Sequence[Any]) -> list[Tensor | None]:
        """Return a gradient's sum if only this layer adds to it, and else its terms, so that it rounds as it would."""
        own, sums, gradients = Counter(edges), dict(found.sums), list[Tensor | None]()
        for term, edge, gradient, operand in zip(self.exits.terms, edges, found.terms, self._operands):
            if found.sums[term.label] is None and not operand.is_leaf:
                # The engine would not have reached that node at all. Now a custom function would be given zeros.
                raise Unequal("a tensor that it reads gets no gradient")
            chosen = sums.pop(term.label, None) if own[edge] == self._readers[edge] else gradient
            gradients.append(chosen and track(fake_like(chosen[0]), self._copies.get(chosen[1], chosen[1])))
        return gradients


class _Layer(torch.autograd.Function):
    """Takes a tensor from outside once for each term of its gradient, and returns the stand-ins that it is handed."""

    @staticmethod
    def forward(ctx: Any, layer: LayerBackward, stand_ins: list[Tensor], *operands: Tensor) -> Any:
        ctx.layer, ctx.is_autopars = layer, True
        ctx.set_materialize_grads(False)
        return tuple(stand_ins)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        return None, None, *ctx.layer.run(ctx.next_functions, tangents)


def inner_source(tensor: Tensor) -> LayerBackward | None:
    """The layer that has returned this tensor, if it has also computed another of its results from it."""
    layer = getattr(tensor.grad_fn, "layer", None)
    return layer if isinstance(layer, LayerBackward) and tensor.output_nr in layer.exits.sources else None
