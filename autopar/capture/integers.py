"""The integers among a call's arguments, by their positions, and which of them may be symbols.

A size is a symbol from 2 on, and torch's rules for shapes count on that. So an integer is a symbol or its negative,
and -1, 0 and 1 stay what they are.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

from .structure import Constant, Container, Structure, leaves


def integers(structure: Structure) -> list[int]:
    """The values whose class is exactly `int`, in order."""
    return [leaf.value for leaf in leaves(structure) if isinstance(leaf, Constant) and type(leaf.value) is int]


def with_integers(structure: Structure, replacements: Mapping[int, Structure]) -> Structure:
    """A structure with other things in place of the integers at these positions."""
    return _replaced(structure, replacements, itertools.count()) if replacements else structure


def _replaced(structure: Structure, replacements: Mapping[int, Structure], count: itertools.count[int]) -> Structure:
    if isinstance(structure, Container):
        return replace(structure, children=tuple(_replaced(child, replacements, count) for child in structure.children))
    if isinstance(structure, Constant) and type(structure.value) is int:
        return replacements.get(next(count), structure)
    return structure


def differing_integers(first: Structure, second: Structure) -> set[int] | None:
    """The positions at which two structures have other integers. None if they differ in anything else."""
    ours, theirs = integers(first), integers(second)
    if with_integers(first, dict(enumerate(map(Constant, theirs)))) != second:
        return None
    return {position for position, value in enumerate(ours) if value != theirs[position]}


def symbol_sign(value: int) -> int:
    """The sign with which a symbol stands for this value, or 0 if none can."""
    return (value > 0) - (value < 0) if 2 <= abs(value) < 2**62 else 0
