"""Gives the calls of a tensor group's members one identity, under which their common plans are kept."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from ..capture import Capture
from ..ir import Plan

#: The least recently used combination of captures beyond these is dropped.
MAX_JOINTS = 64


class JointCaptures:
    """For each combination of the members' captures, a copy of this member's that stands for all of them."""

    def __init__(self, member: int) -> None:
        self._members: WeakKeyDictionary[Capture, tuple[Capture, ...]] = WeakKeyDictionary()
        self._joint = functools.lru_cache(MAX_JOINTS)(lambda captures: replace(captures[member]))
        #: Each one's plan, as far as its regions.
        self.plans: WeakKeyDictionary[Capture, Plan] = WeakKeyDictionary()

    def of(self, captures: Sequence[Capture]) -> Capture:
        joint: Capture = self._joint(tuple(captures))
        self._members[joint] = tuple(captures)
        return joint

    def members(self, capture: Capture, count: int) -> tuple[Capture, ...]:
        """The captures that one stands for. An ordinary capture stands for `count` calls like its own."""
        return self._members.get(capture, (capture,) * count)
