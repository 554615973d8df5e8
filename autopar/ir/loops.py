"""Loops over chunks of tokens, and the ops that go with them in a trace."""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from .values import Size

if TYPE_CHECKING:
    from .region import Region


class Window(NamedTuple):
    """The tokens that a slice keeps, such as all but the last of each sequence.

    With all tokens viewed as `[-1, length, inner]`, it has `kept` indices of the middle dimension.
    """

    length: Size
    inner: Size
    start: Size  # counts from the end if it is negative
    kept: Size


class Tokens(NamedTuple):
    """Where a tensor has its tokens: in these dimensions, from major to minor. It has all, or those of a window."""

    dims: tuple[int, ...]
    window: Window | None = None


class LoopResult(NamedTuple):
    """The type of a loop's result. Without `tokens` it is a sum over them."""

    tokens: Tokens | None
    shape: tuple[Size, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """A region that runs on one chunk of tokens after another, however many there are.

    The region takes the chunk's size, a flag for each token that lies outside the `window` if there is one, the
    operands, and the sums to add to. A chunk has its tokens in the last of a tensor's `dims`; the others have size one.
    Outside the window, an operand's tokens repeat some of those inside.
    """

    region: Region
    chunk: sympy.Symbol  # the size of a chunk, in the region's types
    step: int  # the tokens in each chunk but the last
    count: Size  # of all tokens
    symbols: tuple[sympy.Symbol, ...]  # their values come before the operands
    window: Window | None
    operands: tuple[Tokens | None, ...]  # None for one that each chunk reads whole
    results: tuple[LoopResult, ...]

    @property
    def body(self) -> fx.Graph:
        assert isinstance(self.region.body, fx.Graph)
        return self.region.body

    def __repr__(self) -> str:
        return f"loop.{self.region.name}"


def in_chunks(loop: Loop, *operands: Any) -> Any:
    """Run a loop. It is a node target, which the runtime replaces."""


def loops_in(graph: fx.Graph) -> list[Loop]:
    return [node.args[0] for node in graph.find_nodes(op="call_function", target=in_chunks)]


def shortcut(general: list[Tensor], quick: list[Tensor], tangents: list[Tensor]) -> Any:
    """Yield the `general` gradients, which equal the `quick` ones if the tangents are None. It never runs."""


def resolve_shortcuts(graph: fx.Graph, absent: Collection[fx.Node]) -> None:
    """Make the readers of each `shortcut` read one of its alternatives."""
    for node in graph.find_nodes(op="call_function", target=shortcut):
        general, quick, tangents = node.args
        chosen = quick if all(tangent in absent for tangent in tangents) else general
        for result in list(node.users):
            assert result.target is operator.getitem
            result.replace_all_uses_with(chosen[result.args[1]])
            graph.erase_node(result)
        graph.erase_node(node)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add a matrix product to a total, without rounding it to the operands' type."""
    if left.dtype != total.dtype and total.is_cuda:
        return torch.addmm(total, left, right, total.dtype, out=total)
    return total.addmm_(left.to(total.dtype), right.to(total.dtype))


def _scale(tensor: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply by one number, and round only the result. With no dimension, the number would be rounded first."""
    result = torch.empty_like(tensor, dtype=dtype)
    return torch.mul(tensor, factor.reshape([1] * tensor.ndim), out=result)


_LIBRARY = torch.library.Library("autopar", "FRAGMENT")
_LIBRARY.define("add_product_(Tensor(a!) total, Tensor left, Tensor right) -> Tensor(a!)")
_LIBRARY.impl("add_product_", _add_product, "CompositeExplicitAutograd")
_LIBRARY.define("scale(Tensor tensor, Tensor factor, ScalarType dtype) -> Tensor")
_LIBRARY.impl("scale", _scale, "CompositeExplicitAutograd")
ADD_PRODUCT, SCALE = torch.ops.autopar.add_product_.default, torch.ops.autopar.scale.default
