"""Replaces the stretches of a region that gain from fusion by kernels that Inductor compiles.

A kernel returns only tensors with memory of their own. Views of them, writes to buffers and replayed random ops stay
in the region's graph, so memory is shared exactly as the plan says.
"""

from __future__ import annotations

import importlib.util
import itertools
import operator
import os
import shutil
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ..errors import StrategyError
from ..ir.aten import addresses_storage, aten, has_effect, is_mutation, is_number, viewed
from ..ir.values import Role, size_of
from ..torch_compat.inductor import compile_with_inductor, has_cpp_compiler
from ..torch_compat.operators import run_and_save_rng_state, run_with_rng_state
from ..torch_compat.symbols import Symbols
from ..torch_compat.tracing import FakeMode

#: Inductor would call the same library kernels for these, so alone they are not worth a compilation.
_LIBRARY = (aten.mm.default, aten.addmm.default, aten.bmm.default, operator.getitem)
_REMEMBERED_SHAPES = 4096

#: For each operand, which of its dimensions vary. A number has one.
_Symbolic = tuple[tuple[bool, ...], ...]


def require_compiler(device: torch.device) -> None:
    """Raise if the compiler that Inductor needs is missing, rather than fail in the middle of the first step."""
    if device.type == "cpu" and not has_cpp_compiler():
        missing = "a C++ compiler. Install g++, or name one in the variable CXX"
    elif device.type != "cpu" and not importlib.util.find_spec("triton"):
        missing = "Triton. Install the release that belongs to this torch"
    elif device.type != "cpu" and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        missing = "a C compiler. Install gcc, or name one in the variable CC"
    else:
        return
    raise StrategyError(f'backend="inductor" on {device.type} needs {missing}; or use backend="eager".')


class Fuser:
    """Replaces stretches of a graph by compiled kernels.

    Equal stretches share one kernel, so compilation does not grow with the model's depth.
    """

    def __init__(self) -> None:
        self._kernels: dict[tuple[str, _Symbolic], _Kernel] = {}

    @property
    def compilations(self) -> int:
        return sum(len(kernel.variants) for kernel in self._kernels.values())

    def fuse(self, graph: fx.Graph, name: str) -> None:
        fakes = [node.meta.get("val") for node in graph.nodes]
        if any(isinstance(fake, Tensor) and fake.is_complex() for fake in fakes):
            return  # Inductor has no code for them, and would overlook that an operand is a conjugate view
        for node in list(graph.nodes):
            if node.target is operator.getitem:  # a tuple cannot leave a kernel
                node.all_input_nodes[0].append(node)
        stretches = [list(nodes) for eager, nodes in itertools.groupby(graph.nodes, _stays_eager) if not eager]
        for nodes in stretches:
            if not all(_is_free(node) or node.target in _LIBRARY or _accumulates(node) for node in nodes):
                self._replace(graph, nodes, name)

    def _replace(self, graph: fx.Graph, nodes: list[fx.Node], name: str) -> None:
        fused, results = set(nodes), list[fx.Node]()
        for node in reversed(nodes):
            if fused.issuperset(node.users):
                continue
            if _is_free(node):
                fused.remove(node)
            else:
                results.insert(0, node)
        body, operands = _extract(nodes, results)
        symbolic = tuple(_symbolic_dimensions(operand.meta["val"]) for operand in operands)
        kernel = self._kernels.setdefault((str(body), symbolic), _Kernel(body, symbolic, name))
        with graph.inserting_before(nodes[0]):
            call = graph.call_function(kernel.run, tuple(operands))
            for position, result in enumerate(results):
                taken = graph.call_function(operator.getitem, (call, position))
                result.replace_all_uses_with(taken, propagate_meta=True)
        for node in reversed(nodes):
            if node in fused:
                graph.erase_node(node)


def _stays_eager(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _stays_eager(node.all_input_nodes[0])
    if addresses_storage(node) and ((source := node.all_input_nodes[0]).op == "placeholder" or viewed(source)):
        return True  # a kernel counts from its operand's first element
    replayed = node.target in (run_and_save_rng_state, run_with_rng_state)
    return node.op != "call_function" or replayed or is_mutation(node)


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


class _Kernel:
    """One fused stretch. It is compiled for the operands that arrive, whose strides need not be the traced ones."""

    def __init__(self, body: fx.Graph, symbolic: _Symbolic, name: str) -> None:
        self._body, self._symbolic, self._name = body, symbolic, name
        self.variants: list[_Variant] = []
        self._chosen: dict[tuple[Any, ...], _Variant] = {}

    def run(self, *operands: Any) -> Sequence[Any]:
        types = tuple([(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in operands])
        if (variant := self._chosen.get(types)) is None:
            if len(self._chosen) > _REMEMBERED_SHAPES:
                self._chosen.clear()
            variant = next((v for v in self.variants if v.accepts(operands)), None) or self._compile(operands)
            self._chosen[types] = variant
        return variant.run(operands)

    def _compile(self, operands: Sequence[Any]) -> _Variant:
        try:
            self.variants.append(_Variant(self._body, operands, self._symbolic))
        except Exception as error:
            raise StrategyError(f'Inductor cannot compile {self._name}: {error}\nUse backend="eager".') from error
        return self.variants[-1]


class _Variant:
    """One compilation, and the conditions on its operands under which it holds."""

    def __init__(self, body: fx.Graph, operands: Sequence[Any], symbolic: _Symbolic) -> None:
        self._shapes, self._kinds = Symbols(), list(map(_kind, operands))
        mode = FakeMode(self._shapes)
        fakes = [self._fake(mode, *each) for each in zip(itertools.count(), operands, symbolic)]
        self._lifted, graph = _symbols_in(fakes), fx.Graph()
        for position in range(len(self._lifted)):
            graph.placeholder(f"size_{position}")
        graph.output(graph.graph_copy(body, {}))
        # On a CPU, torch's own random kernels are the faster ones.
        options = {"fallback_random": all(x.is_cpu for x in operands if isinstance(x, Tensor))}
        self._function = compile_with_inductor(fx.GraphModule({}, graph), self._arguments(fakes), mode, options)
        self._guards = self._shapes.produce_guards_expression(list(filter(_is_sized, fakes)), ignore_static=False)
        #: The results that Inductor's simplifications have made share memory. The first run shows them.
        self._shared: list[int] | None = None

    def _fake(self, mode: Any, position: int, operand: Any, symbolic: Sequence[bool]) -> Any:
        """Make a fake operand to compile for.

        Sizes that are equal now get one symbol, so that the kernel may loop over them together.
        """
        name = f"operand_{position}"
        if not isinstance(operand, Tensor):
            return self._shapes.number(name, operand) if any(symbolic) else operand
        shape: Any = operand.shape
        strides: Any = operand.stride()
        if any(symbolic):
            shape, strides = self._shapes.layout(name, _stand_in(operand), symbolic)
        with mode:
            return torch.empty_strided(shape, strides, dtype=operand.dtype, device=operand.device)

    def _arguments(self, operands: Sequence[Any]) -> list[Any]:
        """The compiled function's arguments: each symbol's value, then the operands.

        Symbols go in as numbers too, because Inductor's cache on disk keeps the guards of those alone.
        """
        return [*(read(operands[position], dim) for position, read, dim in self._lifted), *operands]

    def accepts(self, operands: Sequence[Any]) -> bool:
        if list(map(_kind, operands)) != self._kinds:
            return False
        sized = [_stand_in(x) if isinstance(x, Tensor) else x for x in filter(_is_sized, operands)]
        return not self._guards or self._shapes.evaluate_guards_expression(self._guards, sized)

    def run(self, operands: Sequence[Any]) -> Sequence[Any]:
        results = list(self._function(*self._arguments(operands)))
        if self._shared is None:
            self._shared = _sharing(operands, results)
        for position in self._shared:
            results[position] = results[position].clone()
        return results


def _symbols_in(fakes: Sequence[Any]) -> list[tuple[int, Any, int]]:
    """For each symbol in the tensors' sizes and strides, a place where it can be read."""
    places = {}
    for position, fake in enumerate(fakes):
        for read in (Tensor.size, Tensor.stride) if isinstance(fake, Tensor) else ():
            for dim, size in enumerate(read(fake)):
                if isinstance(expression := size_of(size), sympy.Symbol) and expression not in places:
                    places[expression] = position, read, dim
    return list(places.values())


def _is_sized(operand: Any) -> bool:
    return isinstance(operand, Tensor | torch.SymInt) or type(operand) is int


def _kind(operand: Any) -> Any:
    """The properties of an operand that the guards on sizes leave out."""
    if isinstance(operand, Tensor):
        return operand.dtype, operand.device, operand.dim()
    return int if _is_sized(operand) else operand


def _stand_in(tensor: Tensor) -> Tensor:
    """A meta tensor with the same shape and strides, and no offset.

    Kernels count from a tensor's first element, so its offset in its storage is no reason to compile again.
    """
    return torch.empty_strided(tensor.shape, tensor.stride(), device="meta")


def _sharing(operands: Sequence[Any], results: Sequence[Any]) -> list[int]:
    seen, shared = {x.untyped_storage().data_ptr() for x in operands if isinstance(x, Tensor)}, []
    for position, result in enumerate(results):
        if isinstance(result, Tensor):
            address = result.untyped_storage().data_ptr()
            if address in seen:
                shared.append(position)
            seen.add(address)
    return shared
