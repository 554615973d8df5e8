"""Puts loops in place of one product's wide ops, in forward and in backward.

If all gradient reaches those ops through one scalar, forward's loop computes their gradients too, for a scalar of one,
and backward only scales these. Otherwise backward has a loop of its own, which computes the wide tensors again.

A wide tensor that the model returns may get a gradient from the script. The ops for that case stay whole, behind a
`shortcut` that drops them in any other.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ....analysis.tokens import TokenAnalysis, Unchunkable, nodes_between, tensors_of
from ....ir import Role
from ....ir.aten import (
    OPAQUE,
    Origin,
    Trace,
    add_node,
    ancestors,
    aten,
    carrying_gradient,
    completed_output,
    has_effect,
    origin_of,
    owner,
    viewed,
    written,
)
from ....ir.loops import SCALE, in_chunks, shortcut
from ....ir.outline import weights_shown
from ....torch_compat.graphs import call_node
from ....torch_compat.tracing import faking, mode_of
from ..reductions import simplify_reductions
from ..snapshots import exposed_memory
from ..sums import cast
from .body import Draft, LoopBuilder
from .copies import Copier, scalar_sources, with_results
from .scaling import factor_for, require_linear, require_no_dropping


class Rewriter:
    """Rewrites one trace. After an `Unchunkable` its graph is still right."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.builder, self.flowing = trace, LoopBuilder(trace.graph), carrying_gradient(trace.graph)

    def chunk(self, analysis: TokenAnalysis, step: int) -> None:
        simplify_reductions(analysis)
        analysis = TokenAnalysis(analysis.product)
        sources = {source for call in analysis.cuts for source in call.all_input_nodes}  # some are new
        self.flowing.update([source for source in sources if not self.flowing.isdisjoint(source.all_input_nodes)])
        _Product(self, analysis, step).rewrite()


class _Product:
    def __init__(self, rewriter: Rewriter, analysis: TokenAnalysis, step: int) -> None:
        self.trace, self.builder, self.flowing = rewriter.trace, rewriter.builder, rewriter.flowing
        self.analysis, self.step, self.graph = analysis, step, rewriter.trace.graph
        self.origin = origin_of(analysis.product)
        phases = [[call for call in analysis.cuts if origin_of(call).backward == each] for each in (False, True)]
        self.forward, self.backward = (with_results(analysis.closed(calls)) if calls else [] for calls in phases)
        _require_movable(self.forward)
        _require_movable(self.backward)
        own = set(self.backward)
        entries = {source: None for node in own for source in node.all_input_nodes if source in self.flowing}
        self.gradients = _exits(self.backward, own)
        #: The tangents of the wide tensors that the model returns, and all other gradient that flows in.
        self.wide_tangents = sorted(node for node in entries if self.is_wide_tangent(node))
        self.entries = [node for node in entries if node not in own and node not in self.wide_tangents]

    def is_wide_tangent(self, node: fx.Node) -> bool:
        if node.op != "placeholder" or node.meta["value"].role is not Role.TANGENT:
            return False
        return self.analysis.is_wide(self.trace.output(int(node.meta["value"].name)))

    def rewrite(self) -> None:
        if not self.backward:
            self.insert(self.draft_forward([], []), self.origin, "rows")
            return
        self.refuse_other_gradients()
        end = self.backward[-1].next
        for scalar, leading in reversed(list(scalar_sources(self.entries, self.flowing))):
            with contextlib.suppress(Unchunkable):
                return self.with_gradients_in_forward(scalar, leading, end)
        self.with_loop_in_backward(end)

    def refuse_other_gradients(self) -> None:
        outputs = {int(node.meta["value"].name) for node in self.wide_tangents}
        if outputs and self.trace.wide_tangents:
            raise Unchunkable("the script gives its result a gradient")
        if not outputs.issuperset(index for node in self.backward if (index := completed_output(node)) is not None):
            raise Unchunkable("a narrow output's gradient is completed among its ops")
        if outputs:
            self.require_recomputable()
        if self.trace.custom_backward:
            require_linear([node for node in self.backward if node.target is aten.add.Tensor], self.flowing)
        # A loop's results are None all together or not at all, and a gradient of zeros is not None.
        fed: dict[fx.Node, frozenset[fx.Node]] = {node: frozenset([owner(node)]) for node in self.entries}
        for node in self.backward:
            fed[node] = frozenset().union(*(fed.get(source, ()) for source in node.all_input_nodes))
        if len({fed[node] for node in self.gradients}) != 1 or not fed[self.gradients[0]]:
            raise Unchunkable("its gradients come from different outputs")

    def require_recomputable(self) -> None:
        """Refuse to compute a wide tensor twice if it is compared with one made of it, as in the backward of `amax`.

        Another kernel may round otherwise, and then no element would equal the maximum that forward has kept.
        """
        for call in self.analysis.cuts:
            if getattr(call.meta["val"], "dtype", None) is torch.bool:
                floats = [node for node in call.all_input_nodes if _holds_floats(node)]
                if sum(self.analysis.product in ancestors([node]) for node in floats) > 1:
                    raise Unchunkable(f"{call.target} needs the very bits that forward computed")

    def draft_forward(self, others: Sequence[fx.Node], gradients: Sequence[fx.Node]) -> Draft:
        """Draft forward's loop, with other calls in it, and their results after its own."""
        calls = self.analysis.closed([*(node for node in self.forward if node in self.analysis.cuts), *others])
        inside = set(with_results(calls))
        wide = [node for node in self.forward if self.analysis.is_wide(node)]
        narrow = [node for node in self.forward if node not in wide]
        results = {*_exits(wide, inside.union(self.backward)), *_exits(narrow, inside)}
        return self.builder.draft(self.analysis, calls, [*sorted(results), *gradients], self.step)

    def with_gradients_in_forward(self, scalar: fx.Node, leading: Sequence[fx.Node], end: fx.Node) -> None:
        nodes = [*leading, *self.backward]
        if any(origin_of(node).block in self.trace.custom_blocks for node in nodes):
            raise Unchunkable("a custom backward must run when backward does, and need not be linear")
        if any(getattr(node.meta["val"], "dtype", None) is torch.float16 for node in nodes):
            raise Unchunkable("float16 would lose small gradients without the loss's scale")
        if self.trace.custom_backward:
            require_linear(nodes, self.flowing)
        require_no_dropping(self.backward, self.entries, self.flowing)
        with self.copier(self.forward[-1].next, self.origin) as early, self.general_gradients(end) as general:
            fake = scalar.meta["val"]
            with self.graph.inserting_before(early.end), faking(mode_of(fake)):
                options = {"dtype": fake.dtype, "device": fake.device, "like": self.analysis.product}
                early.copies[scalar] = add_node(self.graph, aten.ones.default, list(fake.shape), **options)
            early.added.append(early.copies[scalar])
            early.add_without(nodes, self.wide_tangents, self.flowing)
            draft = self.draft_forward(early.calls(), [early.copies[node] for node in self.gradients])
        units = self.insert(draft, self.origin, "units")[-len(self.gradients) :]
        factor, scaled = factor_for(scalar, self.backward, self.entries, end), []
        with self.graph.inserting_before(end):
            for unit, node in zip(units, self.gradients):
                scaled.append(self.typed(SCALE, (unit, factor, node.meta["val"].dtype), node.meta["val"]))
        self.deliver(general, scaled, end)

    def with_loop_in_backward(self, end: fx.Node) -> None:
        self.require_recomputable()
        with self.copier(end, replace(self.origin, backward=True)) as late, self.general_gradients(end) as general:
            late.add_wide_sources(self.backward, exposed_memory(self.trace))
            late.add_without(self.backward, self.wide_tangents, self.flowing)
            results = [late.copies[node] for node in self.gradients]
            backward = self.builder.draft(self.analysis, late.calls(), results, self.step)
            forward = self.draft_forward([], [])  # only now is it known what the copies read of forward
        made = self.insert(backward, late.origin, "gradients")
        with self.graph.inserting_before(end):
            quick = [cast(node, old.meta["val"].dtype) for node, old in zip(made, self.gradients)]
        self.insert(forward, self.origin, "rows")
        self.deliver(general, quick, end)

    @contextlib.contextmanager
    def copier(self, end: fx.Node, origin: Origin) -> Iterator[Copier]:
        copier = Copier(self.analysis, end, origin)
        try:
            yield copier
        except Unchunkable:
            copier.undo()
            raise

    @contextlib.contextmanager
    def general_gradients(self, end: fx.Node) -> Iterator[list[fx.Node]]:
        """Add the backward for any tangents, if it is needed. It computes the wide tensors again, whole."""
        if not self.wide_tangents:
            yield []
            return
        with self.copier(end, replace(self.origin, backward=True, checkpoint=None)) as copier:
            copier.add_wide_sources(self.backward, exposed_memory(self.trace))
            for node in self.backward:
                copier.add(node, replace(copier.origin, completes=completed_output(node)))
            yield [copier.copies[node] for node in self.gradients]

    def typed(self, target: Any, args: tuple[Any, ...], fake: Any) -> fx.Node:
        """Add an op of backward, whose type is known."""
        node = call_node(self.graph, target, args)
        node.meta.update(val=fake, origin=replace(self.origin, backward=True))
        return node

    def deliver(self, general: list[fx.Node], quick: list[fx.Node], end: fx.Node) -> None:
        """Make the rest of backward read the new gradients."""
        if general:
            fakes = [node.meta["val"] for node in general]
            with self.graph.inserting_before(end):
                call = self.typed(shortcut, (general, quick, self.wide_tangents), fakes)
                quick = [self.typed(operator.getitem, (call, position), fake) for position, fake in enumerate(fakes)]
            self.trace.shortcuts |= {int(node.meta["value"].name) for node in self.wide_tangents}
        self.flowing.update(quick)
        _substitute(dict(zip(self.gradients, quick)), end)

    def insert(self, draft: Draft, origin: Origin, kind: str) -> list[fx.Node]:
        """Add a loop after the last of its calls, in place of those. Returns its results, of which sums are unrounded.

        Their names are the same in each trace of one forward, whatever its backward.
        """
        end = with_results(draft.calls)[-1].next
        olds = [node.meta["val"] for node in draft.results]
        with faking(mode_of(olds[0])):
            fakes = [old if each.tokens else old.to(each.dtype) for old, each in zip(olds, draft.loop.results)]
        results, replaced = [], {}
        with self.graph.inserting_before(end):
            call = call_node(self.graph, in_chunks, (draft.loop, *draft.operands))
            call.meta.update(val=fakes, origin=origin)
            for position, (old, fake) in enumerate(zip(draft.results, fakes)):
                name = f"{self.analysis.product.name}_{kind}_{position}"
                results.append(self.graph.create_node("call_function", operator.getitem, (call, position), name=name))
                results[-1].meta.update(val=fake, origin=origin)
                if old in self.forward:
                    replaced[old] = cast(results[-1], old.meta["val"].dtype)
        _substitute(replaced, end)
        self.trace.reread |= {name for node in draft.operands for name in weights_shown(node) if self.backward}
        return results


def _holds_floats(node: fx.Node) -> bool:
    return isinstance(node.meta["val"], torch.Tensor) and node.meta["val"].is_floating_point()


def _exits(nodes: Sequence[fx.Node], inside: Collection[fx.Node]) -> list[fx.Node]:
    """The tensors among `nodes` whose memory some node that is not `inside` reads."""
    among = set(nodes)
    read = {owner(node) for node in nodes if not all(user in inside for user in node.users)}
    return [node for node in nodes if node in read & among and not viewed(node) and node in tensors_of(node)]


def _require_movable(nodes: Sequence[fx.Node]) -> None:
    """Refuse nodes whose readers cannot all wait until the last of them has run."""
    later = set(nodes)
    for node in nodes_between(nodes[0], nodes[-1]) if nodes else ():
        follows = not later.isdisjoint(node.all_input_nodes)
        if written(node) or node.target is OPAQUE or (follows and has_effect(node)):
            raise Unchunkable(f"{node.target} must keep its place among its ops")
        later.update([node] * follows)


def _substitute(replaced: Mapping[fx.Node, fx.Node], end: fx.Node) -> None:
    """Replace nodes by new ones that stand before `end`, and move behind those what came to read them too soon."""
    if not replaced:
        return
    for old, new in replaced.items():
        old.replace_all_uses_with(new)
    later, last = set(replaced.values()), max(replaced.values())
    for node in nodes_between(min(replaced), last):
        if node not in later and not later.isdisjoint(node.all_input_nodes):
            later.add(node)
            end.prepend(node)
