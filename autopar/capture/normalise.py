"""Brings a freshly traced graph into the form that `ir.Trace` promises."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from ..errors import CaptureError
from ..ir import aten as graphs
from ..ir.aten import aten
from ..ir.region import size_node
from ..ir.values import Key, Role, describe, size_of
from ..torch_compat.operators import schema_of
from .fakes import Fakes
from .opaque import writes_weight
from .subject import Subject
from .untraceable import Untraceable


def normalise(
    module: fx.GraphModule, keys: list[Key], fakes: Fakes, subject: Subject
) -> tuple[fx.Graph, dict[str, Any]]:
    """Returns the graph, and the constants that it takes by name."""
    graph = module.graph
    constants = _lift(module, fakes, subject)
    for node in list(graph.nodes):
        if node.target is aten.detach.default:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.target is graphs.OPAQUE:
            node.update_arg(1, [like.meta["val"] for like in node.args[1]])  # their types, with no computation
    with fakes.active():
        for node in list(graph.nodes):
            if graphs.is_mutation(node):
                _make_functional(node)
        if any(map(graphs.is_mutation, graph.nodes)):
            graph = _functionalise(graph)
        _compute_sizes_from_symbols(graph)
    for node in graph.nodes:
        if node.target is graphs.OPAQUE:
            node.update_arg(1, [])
        for target in map(graphs.owner, graphs.written(node)):
            _refuse_write(target, subject)
    graph.output_node().args = (dict(zip(keys, graph.output_node().args[0])),)  # type: ignore[arg-type]
    graphs.remove_dead(graph)
    _finish_outputs_in_forward(graph)
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta["value"]
        if not node.users and value.role in (Role.STATE, Role.CONSTANT):
            graph.erase_node(node)
        else:  # tracing may have found two symbols equal
            node.meta["value"] = describe(value.role, value.name, node.meta["val"])
    graph.owning_module = None
    graph.set_codegen(fx.graph.CodeGen())
    return graph, constants


def _lift(module: fx.GraphModule, fakes: Fakes, subject: Subject) -> dict[str, Any]:
    """Turn tangents and constants into placeholders."""
    graph, constants = module.graph, dict[str, Any]()
    first = next(node for node in graph.nodes if node.op != "placeholder")
    anchor = first.prev
    for node in list(graph.nodes):
        if node.op == "get_attr":
            constant = getattr(module, node.target)
            if not isinstance(constant, Tensor) or constant.requires_grad or hasattr(constant, "fake_mode"):
                why = "uses a tensor or generator that is none of its parameters, buffers or arguments"
                raise Untraceable([""], why, subject.first_line(""))
            name = str(len(constants))
            constants[name] = constant
            node.meta.update(val=fakes.mode.from_tensor(constant), value=describe(Role.CONSTANT, name, constant))
        if node.op != "placeholder" and "value" in node.meta:
            with graph.inserting_after(anchor):
                anchor = graph.placeholder(f"{node.meta['value'].role}_{node.meta['value'].name}")
            anchor.meta.update(val=node.meta["val"], value=node.meta["value"])
            node.replace_all_uses_with(anchor)
            graph.erase_node(node)
    return constants


def _make_functional(node: fx.Node) -> None:
    """Replace an in-place op by its functional twin, if nothing else can see the memory that it writes.

    That is the usual case, and saves tracing the whole graph again.
    """
    target: Any = node.target
    if graphs.written(node) != list(node.args[:1]) or not schema_of(target).name.endswith("_"):
        return
    written: Any = node.args[0]
    if written.op == "placeholder" or graphs.viewed(written):
        return
    if any(user is not node and (user > node or graphs.viewed(user)) for user in written.users):
        return
    signature = [(argument.name, str(argument.type)) for argument in schema_of(target).arguments]
    values = graphs.arguments(node)  # the twin may lack a default
    args = [values[a.name] for a in schema_of(target).arguments if not a.kwarg_only and a.name not in node.kwargs]
    twins = getattr(aten, schema_of(target).name.removeprefix("aten::")[:-1], None)
    for twin in (getattr(twins, name) for name in twins.overloads()) if twins else ():
        if [(argument.name, str(argument.type)) for argument in schema_of(twin).arguments] == signature:
            with node.graph.inserting_before(node):
                result = graphs.add_node(node.graph, twin, *args, like=node, **node.kwargs)
            if _type(result) == _type(node) and not graphs.is_mutation(result):
                node.replace_all_uses_with(result)
                result = node
            node.graph.erase_node(result)
            return


def _type(node: fx.Node) -> tuple[Any, ...]:
    fake = node.meta["val"]
    return fake.dtype, *map(size_of, fake.shape), *map(size_of, fake.stride())


def _functionalise(graph: fx.Graph) -> fx.Graph:
    operands = graph.find_nodes(op="placeholder")

    def replay(*values: Any) -> Any:
        traced: fx.Graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        results = dict(zip(operands, values))
        for node in graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), results.__getitem__)
            if node.op == "output":
                return list(args[0])
            if node.target is graphs.OPAQUE:
                args = (args[0], [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in args[1]], args[2])
            if node.op == "call_function":
                results[node] = node.target(*args, **kwargs)
                for new in reversed(traced.nodes):
                    if "origin" in new.meta or new.op == "placeholder":
                        break
                    new.meta["origin"] = node.meta["origin"]

    with torch.no_grad():
        fakes = [node.meta["val"] for node in operands]
        result: fx.Graph = make_fx(torch.func.functionalize(replay))(*fakes).graph
    for new, old in zip(result.find_nodes(op="placeholder"), operands):
        new.meta["value"] = old.meta["value"]
    # What is left over writes buffers back, and brings returned views up to date. It joins the phase of its sources.
    forward = [node for node in result.nodes if "origin" in node.meta and not node.meta["origin"].backward]
    last = {False: forward[-1], True: [node for node in result.nodes if "origin" in node.meta][-1]}
    for node in [node for node in result.nodes if node.op == "call_function" and "origin" not in node.meta]:
        backward = any("origin" in source.meta and source.meta["origin"].backward for source in node.all_input_nodes)
        node.meta["origin"] = replace(last[backward].meta["origin"], checkpoint=None)
        last[backward].append(node)
        last[backward] = node
    return result


def _finish_outputs_in_forward(graph: fx.Graph) -> None:
    """Functionalising brings a view up to date where it is next read, which for an output may be in backward."""
    needed = graphs.ancestors(node for key, node in graphs.results_of(graph).items() if key.role is Role.OUTPUT)
    last = None
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        if not node.meta["origin"].backward:
            last = node
        elif node in needed and last:
            node.meta["origin"] = last.meta["origin"]
            last.append(node)
            last = node


def _compute_sizes_from_symbols(graph: fx.Graph) -> None:
    """Then no region needs a tensor only to read its shape."""
    for node in list(graph.nodes):
        if graphs.is_number(node) and not all(map(graphs.is_number, node.all_input_nodes)):
            with graph.inserting_before(node):
                size = size_node(graph, node.meta["val"], like=node)
            for user in list(node.users):
                user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda n: size if n is node else n)  # noqa: B023
            graph.erase_node(node)


def _refuse_write(target: fx.Node, subject: Subject) -> None:
    value = target.meta["value"] if target.op == "placeholder" else None
    if value and value.role is Role.WEIGHT:
        raise CaptureError(writes_weight(value.name))
    if value and value.role is Role.INPUT:
        raise Untraceable([""], "changes its arguments", subject.first_line(""))
