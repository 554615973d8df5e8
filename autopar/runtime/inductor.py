"""Compiles the fused stretches of regions with Inductor, for the operands that arrive."""

from __future__ import annotations

import importlib.util
import itertools
import os
import shutil
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ..errors import StrategyError
from ..ir.values import size_of
from ..ir.variants import Symbolic, fused
from ..torch_compat.inductor import compile_with_inductor, has_cpp_compiler
from ..torch_compat.symbols import Symbols
from ..torch_compat.tracing import FakeMode

_REMEMBERED_SHAPES = 4096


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
    raise StrategyError(f'Inductor on {device.type} needs {missing}; or use backend="eager" and no torch.compile.')


class Fuser:
    """Holds the kernels of fused stretches.

    Equal stretches share one kernel, so compilation does not grow with the model's depth.
    """

    def __init__(self) -> None:
        self._kernels: dict[tuple[str, Symbolic], _Kernel] = {}

    @property
    def compilations(self) -> int:
        return sum(len(kernel.compiled) for kernel in self._kernels.values())

    def bind(self, graph: fx.Graph, name: str) -> None:
        """Make a graph's `fused` nodes call their kernels."""
        for node in graph.find_nodes(op="call_function", target=fused):
            stretch, *operands = node.args
            kernel = _Kernel(stretch.body, stretch.symbolic, name)
            node.target = self._kernels.setdefault((str(stretch.body), stretch.symbolic), kernel).run
            node.args = tuple(operands)


class _Kernel:
    """One fused stretch. It is compiled for the operands that arrive, whose strides need not be the traced ones."""

    def __init__(self, body: fx.Graph, symbolic: Symbolic, name: str) -> None:
        self._body, self._symbolic, self._name = body, symbolic, name
        self.compiled: list[_Compilation] = []
        self._chosen: dict[tuple[Any, ...], _Compilation] = {}

    def run(self, *operands: Any) -> Sequence[Any]:
        types = tuple([(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in operands])
        if (compilation := self._chosen.get(types)) is None:
            if len(self._chosen) > _REMEMBERED_SHAPES:
                self._chosen.clear()
            compilation = next((v for v in self.compiled if v.accepts(operands)), None) or self._compile(operands)
            self._chosen[types] = compilation
        return compilation.run(operands)

    def _compile(self, operands: Sequence[Any]) -> _Compilation:
        try:
            self.compiled.append(_Compilation(self._body, operands, self._symbolic))
        except Exception as error:
            raise StrategyError(f'Inductor cannot compile {self._name}: {error}\nUse backend="eager".') from error
        return self.compiled[-1]


class _Compilation:
    """One compilation, and the conditions on its operands under which it holds."""

    def __init__(self, body: fx.Graph, operands: Sequence[Any], symbolic: Symbolic) -> None:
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
