"""Redistributions: the transfers that change how the ranks that share a layer hold an activation."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import sympy
from torch import fx

from .cuts import Split, SplitTokens
from .deals import Dealt
from .placement import Axis, Owned, Partial, Placement, Replicate
from .routing import Routed
from .values import Size

#: In a trace: held by the member whose batch it is. Of a shared batch, that is the first.
OWNER = Owned((0,))
#: Stands among the names of tangents for those of the tensors that eager code has kept for the script.
ESCAPES = "escapes"


@dataclass(frozen=True, repr=False)
class Redistribution:
    """What one transfer does to one tensor. `shape` is the whole tensor's."""

    source: Placement
    target: Placement
    shape: tuple[Size, ...]
    order: tuple[int, ...]  # a whole result's dimensions as they lie in memory, outermost first
    divisor: int = 1  # of a sum
    on_host: bool = False  # the model keeps this tensor on the CPU
    #: For a gradient, the tangents that feed it. If all of them are None, nothing travels.
    tangents: frozenset[str] | None = None
    batch: int | None = None  # the member whose own batch it belongs to
    axis: Axis = Axis.TENSOR

    def __repr__(self) -> str:
        return f"{placement_text(self.source)} to {placement_text(self.target)}"


@dataclass(frozen=True, repr=False, kw_only=True)
class Delivery(Redistribution):
    """A transfer between tokens and experts. Its rows go by counts, which are its second operand."""

    layer: int  # counts the layers of experts
    backward: bool  # it carries a gradient, and is not one of forward's that backward repeats
    work: str  # a digest of what the experts compute, which must be the same on every rank


def redistribute(redistribution: Redistribution, tensor: Any, counts: Any = None) -> Any:
    """Yield a tensor as the members are to hold it. It is a node target, which becomes a `start` and a `wait`."""


def redistribution_of(node: fx.Node) -> Redistribution | None:
    found: Any = node.args[0] if node.target is redistribute else None
    return found


def delivery_of(node: fx.Node) -> Delivery | None:
    return found if isinstance(found := redistribution_of(node), Delivery) else None


def placement_of(node: fx.Node) -> Placement | None:
    """How the members hold a node of a trace. None if its layers are not split, or if a later pass has added it."""
    placement: Placement | None = node.meta.get("placement")
    return placement


def placement_text(placement: Placement) -> str:
    match placement:
        case Split(dim, _):
            return f"split[{dim}]"
        case SplitTokens(dims):
            return f"tokens{list(dims)}"
        case Dealt(dim, _):
            return f"dealt[{dim}]"
        case Owned(indices):
            return f"owned{list(indices)}"
        case Routed(at_experts, _):
            return "experts" if at_experts else "tokens"
        case Partial():
            return "partial"
    return "whole" if placement == Replicate() else repr(placement)


def of_batch(name: str, member: int) -> str:
    """The name that a value or a symbol of another member's batch has in this member's plan."""
    return f"{name}@{member}"


@functools.lru_cache(maxsize=4096)
def symbol_of_batch(symbol: sympy.Symbol, member: int) -> sympy.Symbol:
    return sympy.Symbol(of_batch(symbol.name, member), **symbol.assumptions0)
