"""Finds the stretches of a region that gain from being compiled into one kernel.

A kernel returns only tensors with memory of their own. Views of them, writes to buffers and replayed random ops stay
in the region's graph, so memory is shared exactly as the plan says.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...ir import Plan, Role
from ...ir.aten import addresses_storage, aten, has_effect, is_fused, is_mutation, is_number, viewed
from ...ir.loops import in_chunks
from ...ir.values import size_of
from ...ir.variants import Stretch, fused
from ...torch_compat.operators import run_and_save_rng_state, run_with_rng_state
from ..registry import register_pass

#: Inductor would call the same library kernels for these, so alone they are not worth a compilation.
_LIBRARY = (aten.mm.default, aten.addmm.default, aten.bmm.default, operator.getitem)


@register_pass("fuse_kernels")
def fuse_kernels(plan: Plan) -> None:
    """Replace stretches of ops by `fused` nodes, which Inductor compiles as they first run.

    With backend="inductor" it does so in all regions, and otherwise in those with code that went to `torch.compile`.

    Needs: specialized variants.
    Leaves: graphs that are still functional.
    """
    for variant, graph in plan.variants.items():
        wanted = plan.strategy.backend == "inductor" or any(map(is_fused, graph.nodes))
        if wanted and not variant.observed:
            fuse(graph)


def fuse(graph: fx.Graph) -> None:
    fakes = [node.meta.get("val") for node in graph.nodes]
    if any(isinstance(fake, Tensor) and fake.is_complex() for fake in fakes):
        return  # Inductor has no code for them, and would overlook that an operand is a conjugate view
    for node in list(graph.nodes):
        if node.target is operator.getitem:  # a tuple cannot leave a kernel
            node.all_input_nodes[0].append(node)
    stretches = [list(nodes) for eager, nodes in itertools.groupby(graph.nodes, _stays_eager) if not eager]
    for nodes in stretches:
        if not all(_is_free(node) or node.target in _LIBRARY or _accumulates(node) for node in nodes):
            _replace(graph, nodes)


def _replace(graph: fx.Graph, nodes: list[fx.Node]) -> None:
    inside, results = set(nodes), list[fx.Node]()
    for node in reversed(nodes):
        if inside.issuperset(node.users):
            continue
        if _is_free(node):
            inside.remove(node)
        else:
            results.insert(0, node)
    body, operands = _extract(nodes, results)
    symbolic = tuple(_symbolic_dimensions(operand.meta["val"]) for operand in operands)
    with graph.inserting_before(nodes[0]):
        call = graph.call_function(fused, (Stretch(body, symbolic), *operands))  # type: ignore[arg-type]
        for position, result in enumerate(results):
            taken = graph.call_function(operator.getitem, (call, position))
            result.replace_all_uses_with(taken, propagate_meta=True)
    for node in reversed(nodes):
        if node in inside:
            graph.erase_node(node)


def _stays_eager(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _stays_eager(node.all_input_nodes[0])
    if addresses_storage(node) and ((source := node.all_input_nodes[0]).op == "placeholder" or viewed(source)):
        return True  # a kernel counts from its operand's first element
    if getattr(node.target, "namespace", None) == "autopar":
        return True  # its tensors have attributes and strides that Inductor does not expect
    wrapped = node.target in (run_and_save_rng_state, run_with_rng_state, in_chunks)
    return node.op != "call_function" or wrapped or is_mutation(node)


def _is_free(node: fx.Node) -> bool:
    return viewed(node) is not None or is_number(node)


def _accumulates(node: fx.Node) -> bool:
    """Whether this adds to a pending gradient, which a matrix product can do in place."""
    first = node.all_input_nodes[0].meta.get("value") if node.target is aten.add.Tensor else None
    return first is not None and first.role is Role.PENDING


def _extract(nodes: Sequence[fx.Node], results: Sequence[fx.Node]) -> tuple[fx.Graph, list[fx.Node]]:
    """A graph of these nodes, whose text depends on nothing around them, and what it reads."""
    needed = set(results)
    for node in reversed(nodes):
        if node in needed or has_effect(node):
            needed.update((node, *node.all_input_nodes))
    kept = {node: None for node in nodes if node in needed}
    operands = list({source: None for node in kept for source in node.all_input_nodes if source not in kept})
    body = fx.Graph()
    copies = {operand: body.placeholder(f"operand_{position}") for position, operand in enumerate(operands)}
    for node in kept:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = body.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
    body.output(tuple(copies[result] for result in results))
    return body, operands


def _symbolic_dimensions(fake: Any) -> tuple[bool, ...]:
    sizes = fake.shape if isinstance(fake, Tensor) else [fake]
    return tuple(isinstance(size, torch.SymInt) and not isinstance(size_of(size), int) for size in sizes)
