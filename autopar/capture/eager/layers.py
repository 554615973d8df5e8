"""Moves the executor through an opaque module's layers, as its eager code reads weights and completes gradients.

The plan has the layers in the order of their modules. Code that strays from that order is still right: it fetches the
weights that it lacks, and its late gradients are reduced when backward ends.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from .frame import Position


class Layer(NamedTuple):
    """A module whose weights no other module holds. `places` are theirs among the opaque call's operands."""

    path: str
    places: tuple[int, ...]
    names: tuple[str, ...]
    fused: bool = False  # the script has given it, or a module around it, to `torch.compile`


@dataclass
class Habits:
    """What a module's earlier calls on this rank say about the order in which it reads its layers."""

    seen: set[int] = field(default_factory=set)
    strays: Collection[int] = ()  # the layers that the latest call read out of turn

    def learn(self, order: Sequence[int]) -> None:
        self.seen.update(order)
        self.strays = set(order) - set(_longest_rise(order))


def _longest_rise(order: Sequence[int]) -> list[int]:
    """The longest increasing subsequence, backwards."""
    ends: list[int] = []
    before: dict[int, int | None] = {}
    for item in order:
        length = bisect.bisect_left(ends, item)
        before[item] = ends[length - 1] if length else None
        ends[length : length + 1] = [item]
    rise = ends[-1:]
    while rise and (earlier := before[rise[-1]]) is not None:
        rise.append(earlier)
    return rise


class Sweep:
    """One pass over a module's layers, forward or backward. It holds the weights of the current layer and the strays.

    Subclasses say when the executor may move on.
    """

    def __init__(self, layers: Sequence[Layer], turns: Sequence[int], cursor: Position) -> None:
        """`turns` are the layers' indices, in the order of their regions. A cursor that moves is at the first."""
        self.layers, self._cursor = layers, cursor
        self._turns, self._turn_of = turns, {layer: turn for turn, layer in enumerate(turns)}
        self._turn, self._arrived = 0, cursor.arrive()
        self._held: dict[int, dict[str, Tensor]] = {}  # the most recently used last

    def weights(self, layer: int) -> Mapping[str, Tensor]:
        """Return a layer's whole weights by name."""
        if layer not in self._held:
            if self._may_move_to(layer):
                self._move_to(layer)
            if self._arrived and self._turns[self._turn] == layer:
                found = self._cursor.weights()
            else:
                strays = [other for other in self._held if not (self._arrived and other == self._turns[self._turn])]
                for other in strays[: len(strays) + 1 - self._cursor.strays]:
                    self._drop(other)
                found = self._cursor.fetch(self.layers[layer].names)
            self._held[layer] = {name: found[name] for name in self.layers[layer].names}
            self._taken(layer, self._held[layer])
        self._held[layer] = self._held.pop(layer)
        return self._held[layer]

    def close(self) -> None:
        for layer in list(self._held):
            self._drop(layer)

    def has_left(self, layer: int) -> bool:
        """Whether a layer's region has run."""
        return self._turn_of[layer] < self._turn

    def _between(self, layer: int) -> Sequence[int]:
        """The layers whose regions would run before the executor stands at this one's."""
        return self._turns[self._turn : self._turn_of[layer]]

    def _move_to(self, layer: int) -> None:
        while not self.has_left(layer) and (self._arrived or self._cursor.arrive()):
            self._arrived, current = True, self._turns[self._turn]
            if current == layer:
                return
            self._leaving(current)
            if current in self._held:
                self._drop(current)
            self._cursor.leave()
            self._turn, self._arrived = self._turn + 1, False

    def _drop(self, layer: int) -> None:
        self._dropping(layer, self._held.pop(layer))

    def _may_move_to(self, layer: int) -> bool:
        raise NotImplementedError

    def _taken(self, layer: int, weights: Mapping[str, Tensor]) -> None:
        """Called when a layer's weights have come."""

    def _dropping(self, layer: int, weights: Mapping[str, Tensor]) -> None:
        """Called before they go."""

    def _leaving(self, layer: int) -> None:
        """Called before a layer's region runs."""


class ForwardSweep(Sweep):
    """The sweep of a forward. It tells `watch` of each layer's weights, and calls the result when they go."""

    def __init__(
        self,
        layers: Sequence[Layer],
        cursor: Position,
        habits: Habits,
        watch: Callable[[int, Mapping[str, Tensor]], Callable[[], None]],
    ) -> None:
        super().__init__(layers, range(len(layers)), cursor)
        self._habits, self._watch = habits, watch
        self._unwatch: dict[int, Callable[[], None]] = {}

    def _may_move_to(self, layer: int) -> bool:
        """A far layer that has never been read may be one that comes first, though its module comes last."""
        return layer not in self._habits.strays and (layer in self._habits.seen or len(self._between(layer)) <= 2)

    def _taken(self, layer: int, weights: Mapping[str, Tensor]) -> None:
        self._unwatch[layer] = self._watch(layer, weights)

    def _dropping(self, layer: int, weights: Mapping[str, Tensor]) -> None:
        self._unwatch.pop(layer)()


class BackwardSweep(Sweep):
    """The sweep of a backward. It calls `hand_over` for a layer's gradients before that layer's region runs."""

    def __init__(
        self,
        layers: Sequence[Layer],
        cursor: Position,
        order: Sequence[int],
        awaited: Mapping[int, int],
        hand_over: Callable[[int], None],
    ) -> None:
        """`order` has the layers as forward first read them; `awaited`, how many gradients each can get."""
        super().__init__(layers, range(len(layers))[::-1], cursor)
        self._in_turn = set(_longest_rise(order))
        self._awaited, self._hand_over = dict(awaited), hand_over

    def completed(self, layer: int) -> None:
        """Note a gradient. Autograd goes backwards, so it is done with the layers that forward first read later."""
        self._awaited[layer] -= 1
        if layer in self._in_turn:
            self._move_to(layer)

    def _may_move_to(self, layer: int) -> bool:
        """A checkpoint of several layers reads the first of them again before the last has its gradients."""
        unfinished = (other for other in self._between(layer) if other in self._in_turn and self._awaited[other] > 0)
        return layer in self._in_turn and next(unfinished, None) is None

    def _leaving(self, layer: int) -> None:
        self._hand_over(layer)
