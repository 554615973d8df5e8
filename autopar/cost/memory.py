"""The one model of memory: what a rank keeps for its parameters, and its live tensor bytes through a step.

Whatever estimates memory before a plan is finished takes `resting` and `gradient_bytes` from here.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ..errors import UsageError
from ..ir import Owned, Parameter, Plan, Role
from ..strategy.options import offloads_state, suggest
from .collectives import local_elements
from .simulator import Timeline


class Memory(NamedTuple):
    """Bytes by use. `buffers` are gathered weights, the scratch memory of collectives, and the model's own buffers."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    buffers: int = 0


class Use(IntEnum):
    """The positions of `Memory`'s fields, and then whatever is offloaded to the host."""

    WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, BUFFERS, HOST = range(len(Memory._fields) + 1)


class Optimizer(NamedTuple):
    """An optimizer's memory and memory traffic, in multiples of the size of the parameters that a rank updates."""

    state: int
    scratch: int  # during its step
    moved: int  # read and written by its step


OPTIMIZERS = {
    "adamw": Optimizer(2, 0, 7),  # fused
    "adamw-foreach": Optimizer(2, 1, 20),
    "sgd": Optimizer(0, 0, 3),
    "sgd-momentum": Optimizer(1, 0, 8),
}


def optimizer_named(name: str) -> Optimizer:
    if not isinstance(name, str) or name.lower() not in OPTIMIZERS:
        raise UsageError(f"optimizer={name!r} must be one of {', '.join(OPTIMIZERS)}.{suggest(name, OPTIMIZERS)}")
    return OPTIMIZERS[name.lower()]


def updated_bytes(parameter: Parameter, plan: Plan, member: int) -> int:
    """The bytes of a parameter that the rank at index `member` of the shard axis updates."""
    value = parameter.value(Role.WEIGHT, parameter.dtype, parameter.state)
    return local_elements(value, plan.mesh, member) * parameter.dtype.itemsize


def fullest_member(parameters: Iterable[Parameter]) -> int:
    """The index of the shard axis's rank that owns most bytes. Where rows are shared out, that is the first."""
    owned = Counter({0: 0})
    for parameter in parameters:
        if isinstance(parameter.state.shard, Owned):
            owned[parameter.state.shard.indices[0]] += parameter.nbytes
    return max(owned, key=owned.__getitem__)


def resting(plan: Plan, parameters: Collection[Parameter], optimizer: Optimizer) -> Memory:
    """The memory that the fullest rank with these parameters keeps between steps."""
    member, weights, updated = fullest_member(parameters), 0, 0
    for parameter in parameters:
        if parameter.state_on_host:
            elements = local_elements(parameter.resting(), plan.mesh, member)
            weights += elements * parameter.compute_dtype.itemsize * parameter.mirrored
            continue
        part = updated_bytes(parameter, plan, member)
        within_copy = parameter.mirrored and parameter.dtype == parameter.compute_dtype and not plan.mesh.divides_model
        within_copy = within_copy and not parameter.layout(plan.mesh).dim
        weights += parameter.nbytes * parameter.mirrored + part * (not within_copy)
        updated += part * parameter.trainable
    buffers = sum(int(value.nbytes) for value in plan.buffers.values())
    return Memory(weights, optimizer=updated * optimizer.state, buffers=buffers)


def resting_on_host(plan: Plan, parameters: Collection[Parameter], optimizer: Optimizer) -> int:
    """The bytes of weights and optimizer state that the same rank keeps in host memory."""
    member = fullest_member(parameters)
    offloaded = (parameter for parameter in parameters if parameter.state_on_host)
    return sum(updated_bytes(each, plan, member) * (1 + optimizer.state * each.trainable) for each in offloaded)


def gradient_bytes(plan: Plan, parameters: Collection[Parameter], reduced: bool) -> int:
    """The bytes of the fullest rank's gradients: whole, as it adds them up, or once they are reduced."""
    member, total = fullest_member(parameters), 0
    for parameter in (parameter for parameter in parameters if parameter.trainable):
        if reduced and parameter.state_on_host:
            continue
        in_place = parameter.gradient != parameter.state and parameter.dtype == parameter.compute_dtype
        whole = math.prod(parameter.member_shape) * parameter.dtype.itemsize
        total += whole if not reduced or in_place else updated_bytes(parameter, plan, member)
    return total


def reduces_every_call(plan: Plan) -> bool:
    """Whether gradients are reduced under `no_sync` too."""
    return plan.strategy.zero >= 2 or offloads_state(plan.strategy)


def held_gradients(plan: Plan) -> int:
    """The most bytes of gradients that a rank holds from one backward to the next."""
    views = (plan.at(pp_rank) for pp_rank in range(plan.mesh.pipeline))
    return max(gradient_bytes(view, view.parameters.values(), reduces_every_call(plan)) for view in views)


def assumed_optimizer(plan: Plan) -> Optimizer:
    return OPTIMIZERS[plan.strategy.assumed_optimizer]


@dataclass(eq=False)
class Allocation:
    """A block of memory. It lives while values refer to it."""

    use: int
    nbytes: int
    holders: int = 0


class _Change(NamedTuple):
    task: Hashable  # the change comes at its end
    use: int
    nbytes: int
    #: For the end of a transfer's scratch memory: `task` is its wait, and this the transfer itself.
    sooner: Hashable | None = None


class MemoryTracker:
    """One rank's allocations, in program order. Set `now` to the task that has just ended."""

    def __init__(self, base: Memory, now: Hashable) -> None:
        self.base, self.now = base, now
        self._changes: list[_Change] = []
        self._live = self.bound = sum(base)  # the peak if every transfer lasts until its wait, however slow the links
        self._recent = 0
        self.largest = 0  # the bytes of the largest block
        self._on_host = self.most_on_host = 0

    def change(self, use: int, nbytes: int, sooner: Hashable | None = None) -> None:
        """Record that `use` grows by `nbytes` now, or at the end of the task `sooner` if that comes first."""
        if use == Use.HOST:
            self._on_host += nbytes
            self.most_on_host = max(self.most_on_host, self._on_host)
        elif nbytes:
            self._changes.append(_Change(self.now, use, nbytes, sooner))
            self._live += nbytes
            if self._live > self._recent:
                self._recent = self._live
                self.bound = max(self.bound, self._live)

    def note(self, use: int, nbytes: int) -> None:
        """Record a change in memory without adding it to `bound`, because it is counted elsewhere."""
        if nbytes:
            self._changes.append(_Change(self.now, use, nbytes))

    def allow(self, nbytes: int) -> None:
        """Leave room in the bound for memory that may be needed at this point."""
        self._recent = max(self._recent, self._live + nbytes)
        self.bound = max(self.bound, self._recent)

    def mark(self) -> tuple[int, int]:
        """Return the live bytes, and the bound since the last mark."""
        most, self._recent = max(self._recent, self._live), 0
        return self._live, most

    @property
    def changes(self) -> int:
        return len(self._changes)

    def added_since(self, changes: int) -> tuple[list[int], list[int]]:
        """The bytes that have been added after so many changes, by use: when they were most, and now."""
        live, peak = [0] * len(self.base), [0] * len(self.base)
        for change in self._changes[changes:]:
            live[change.use] += change.nbytes
            peak = list(live) if sum(live) > sum(peak) else peak
        return peak, live

    def hold(self, block: Allocation) -> Allocation:
        if not block.holders:
            self.change(block.use, block.nbytes)
            self.largest = max(self.largest, block.nbytes * (block.use != Use.HOST))
        block.holders += 1
        return block

    def release(self, block: Allocation | None) -> None:
        if block:
            block.holders -= 1
            if not block.holders:
                self.change(block.use, -block.nbytes)

    def replay(self, timeline: Timeline) -> tuple[Memory, list[tuple[float, int]]]:
        """The memory at its peak, and the total from each moment on."""

        def moment(change: _Change) -> float:
            end = timeline.end[change.task]
            return end if change.sooner is None else min(end, timeline.end[change.sooner])

        live, peak, curve = list(self.base), self.base, [(0.0, sum(self.base))]
        total = most = sum(live)
        for when, change in sorted(zip(map(moment, self._changes), self._changes), key=operator.itemgetter(0)):
            live[change.use] += change.nbytes
            total += change.nbytes
            if total > most:
                peak, most = Memory(*live), total
            # Of several changes at one moment, only the turning points are worth drawing.
            if len(curve) > 1 and curve[-1][0] == when and (curve[-1][1] - curve[-2][1]) * change.nbytes > 0:
                curve.pop()
            curve.append((when, total))
        return peak, [*curve, (timeline.makespan, sum(live))]
