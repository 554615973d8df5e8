"""Variants: the forms in which a region runs, once the lowering passes have rewritten it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from .region import Region


class Variant(NamedTuple):
    """A region as one run finds it."""

    region: Region
    absent: tuple[int, ...] = ()  # the positions of the tangents that are None
    observed: bool = False  # the script's hooks wait for the gradient of an output, which is completed in here

    def __str__(self) -> str:
        absent = ", ".join(str(self.region.operands[position].key) for position in self.absent)
        return f"{self.region!r}{f' without {absent}' if absent else ''}{', observed' if self.observed else ''}"


#: For each operand, which of its dimensions vary. A number has one.
Symbolic = tuple[tuple[bool, ...], ...]


@dataclass(frozen=True, eq=False, repr=False)
class Stretch:
    """ATen ops that are compiled into one kernel. Its results have memory of their own."""

    body: fx.Graph
    symbolic: Symbolic

    def __repr__(self) -> str:
        ops = (getattr(node.target, "__name__", "") for node in self.body.nodes if node.op == "call_function")
        return f"[{' '.join(name.partition('.')[0] for name in ops)}]"


def fused(stretch: Stretch, *operands: Any) -> Any:
    """Run a stretch as one kernel. It is a node target, which the runtime replaces."""
