"""Brings a freshly traced graph into the form that `ir.Trace` promises."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor, fx

from ...ir import aten as graphs
from ...ir.aten import aten, origin_of
from ...ir.values import Key, Role, Sizes, describe
from ...torch_compat.tracing import is_fake
from ..aliases import StorageView
from ..untraceable import Untraceable
from .fakes import Fakes
from .functional import NotFunctional, functionalise, sibling_arguments, written_memory
from .sizes import compute_from_symbols, equate_gathered, exact_rounding, first_uncomputable
from .subject import Subject, within


class Normalised(NamedTuple):
    """A normalised graph, with the constants that it takes and the memory that it writes."""

    graph: fx.Graph
    constants: dict[str, Tensor]  # the graph takes them by name
    #: The buffers and constants that the graph writes, and for each the module that does so.
    writers: dict[Key, str]


def normalise(
    module: fx.GraphModule, keys: list[Key], fakes: Fakes, subject: Subject, opaque: Collection[str]
) -> Normalised:
    """Turn tangents and constants into placeholders, and remove in-place ops and dead nodes.

    Raises `Untraceable` if more modules must be opaque.
    """
    graph = module.graph
    graph.output_node().args = (dict(zip(keys, graph.output_node().args[0])),)  # type: ignore[arg-type]
    constants = _lift(module, fakes, subject)
    for node in list(graph.nodes):
        if node.target is aten.detach.default:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.target is graphs.OPAQUE:
            node.update_arg(1, [])  # these operands only gave the results their types
        elif graphs.is_random(node) and origin_of(node).backward:
            # A checkpoint that we do not know puts the generator back first, which leaves no node.
            raise _blame(node, "draws random numbers in backward", subject)
    writers = _writers(graph, subject, opaque)
    example = {symbol: dimension.example for symbol, dimension in fakes.symbols.items()}
    siblings = sibling_arguments(graph)
    for (written, other), node in siblings.items():
        if written.overlaps(other, example):
            raise _blame(node, f"gives {node.target} a tensor to write that overlaps another argument", subject)
    if siblings and fakes.symbols:
        fakes.assumptions.append(functools.partial(_overlapping, list(siblings)))
    with fakes.active():
        fakes.equate_factors()
        equate_gathered(graph)
        if fakes.symbols and (uncomputable := first_uncomputable(graph)):
            raise _blame(uncomputable, "computes a size in a way that has no formula", subject)
        try:
            functionalise(graph, example)
        except NotFunctional as error:
            raise _blame(
                error.node, f"has an in-place op that no graph can hold ({error.node.target})", subject
            ) from error
        if fakes.symbols:
            compute_from_symbols(graph)
            fakes.assumptions += exact_rounding(graph)
    graphs.remove_dead(graph)
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta["value"]
        if not node.users and value.role in (Role.STATE, Role.CONSTANT):
            graph.erase_node(node)
        else:  # tracing may have found two symbols equal
            node.meta["value"] = describe(value.role, value.name, node.meta["val"])
    graph.owning_module = None
    graph.set_codegen(fx.graph.CodeGen())
    return Normalised(graph, constants, writers)


def _overlapping(pairs: list[tuple[StorageView, StorageView]], sizes: Sizes) -> str | None:
    return "a custom op's arguments overlap" if any(one.overlaps(other, sizes) for one, other in pairs) else None


def _blame(node: fx.Node, why: str, subject: Subject) -> Untraceable:
    path = origin_of(node).path if node.op == "call_function" else ""
    return Untraceable(subject.alike(path), why, subject.first_line(path))


def _lift(module: fx.GraphModule, fakes: Fakes, subject: Subject) -> dict[str, Tensor]:
    """Turn tangents and constants into placeholders. A constant that is read twice gets one."""
    graph, constants, lifted = module.graph, dict[str, Tensor](), dict[Tensor, fx.Node]()
    first = next(node for node in graph.nodes if node.op != "placeholder")
    anchor = first.prev
    for node in list(graph.nodes):
        constant = getattr(module, node.target) if node.op == "get_attr" else None
        if node.op == "get_attr":
            if not isinstance(constant, Tensor) or constant.requires_grad or is_fake(constant):
                why = "uses a tensor or generator that is none of its parameters, buffers or arguments"
                raise Untraceable([""], why, subject.first_line(""))
            if constant in lifted:
                node.replace_all_uses_with(lifted[constant])
                graph.erase_node(node)
                continue
            name = str(len(constants))
            constants[name] = constant
            node.meta.update(val=fakes.mode.from_tensor(constant), value=describe(Role.CONSTANT, name, constant))
        if node.op != "placeholder" and "value" in node.meta:
            with graph.inserting_after(anchor):
                anchor = graph.placeholder(f"{node.meta['value'].role}_{node.meta['value'].name}")
            anchor.meta.update(val=node.meta["val"], value=node.meta["value"])
            node.replace_all_uses_with(anchor)
            graph.erase_node(node)
            if constant is not None:
                lifted[constant] = anchor
    return constants


def _writers(graph: fx.Graph, subject: Subject, opaque: Collection[str]) -> dict[Key, str]:
    """For each buffer or constant that is written, the module that first does so.

    Raises `Untraceable` if a weight or an input is written.
    """
    first = {root: nodes[0] for root, nodes in written_memory(graph).items()}
    for node in filter(graphs.updates_statistics, graph.nodes):
        first |= {graphs.owner(target): node for target in graphs.written(node)}
    writers = {}
    for root, node in first.items():
        value = root.meta["value"] if root.op == "placeholder" else None
        if value is None or value.role is Role.TANGENT:
            continue
        if value.role is Role.WEIGHT:
            raise subject.blame_write(value.name, origin_of(node).path)
        if value.role is Role.INPUT:
            raise Untraceable([""], "changes its arguments", subject.first_line(""))
        # A write lands at the end of forward, and eager code reads the buffer itself.
        if value.role is Role.STATE and any(
            within(name, top) for name in subject.names_of(value.name) for top in opaque
        ):
            raise _blame(node, f"writes {value.name}, which a module that runs eagerly holds", subject)
        writers[value.key] = origin_of(node).path
    return writers
