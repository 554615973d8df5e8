"""Makes symbols of the integer arguments that change from call to call, where the model's code can take them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from .call import Call
from .guarded import Capture
from .integers import differing_integers, integers, symbol_sign

#: More changing integers than this are data, which belongs in a tensor.
MAX_INTEGERS = 16
#: If code cannot take symbols for all of them, up to this many are tried one by one. Each costs a trace.
MAX_TRIALS = 4


def changing_integers(call: Call, earlier: Iterable[Capture]) -> tuple[int, ...]:
    """The positions of the integers that had other values in calls like this one, and that a symbol can stand for."""
    changing: set[int] = set()
    for found in earlier:
        if (differing := differing_integers(found.structure, call.structure)) is not None:
            changing |= differing | set(found.lifted)
    values = integers(call.structure)
    return tuple(position for position in sorted(changing) if symbol_sign(values[position]))


def lift(plain: Capture, changing: tuple[int, ...], trace: Callable[[tuple[int, ...]], Capture]) -> Capture:
    """A capture that does what `plain` does, with symbols for as many of these integers as can have one.

    `trace(positions)` captures the same call with symbols at those positions.
    """

    def attempt(positions: tuple[int, ...]) -> Capture | None:
        made = trace(positions)
        alike = made.opaque.keys() == plain.opaque.keys() and made.transcript == plain.transcript
        return made if alike and not made.shapes.fixes_an_integer else None

    if plain.output is None or not 0 < len(changing) <= MAX_INTEGERS:
        return plain
    best = attempt(changing)
    for position in changing if best is None and 1 < len(changing) <= MAX_TRIALS else ():
        if (positions := (*(best or plain).lifted, position)) != changing:
            best = attempt(positions) or best
    return best or plain
