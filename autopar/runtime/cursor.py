"""Runs a graph whose opaque modules go layer by layer, and so move the executor on themselves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir import Region, Role
from ..torch_compat.interception import collectives
from ..torch_compat.tracing import outside_tracing
from .rendezvous import Rendezvous


class Stop(NamedTuple):
    """A region, and the slots of its operands."""

    region: Region
    sources: list[int]


class Cursor:
    """A position in a graph's instructions. An opaque module's own instruction is still running while it moves on."""

    strays = 2

    def __init__(
        self,
        instructions: Sequence[Callable[[], None]],
        stops: Mapping[int, Stop],
        starts: Collection[int],
        slots: list[Any],
        device: torch.device,
        rendezvous: Rendezvous | None,
    ) -> None:
        """`stops` and `starts` have the positions of the regions and of the collectives' starts."""
        self._instructions, self._stops, self._starts, self._slots = instructions, stops, starts, slots
        self._device, self._rendezvous = device, rendezvous
        self._position = 0
        self._moving = False

    def finish(self) -> None:
        """Run all the instructions that no module has run."""
        while self._position < len(self._instructions):
            self._run_next(must=True)
        if self._rendezvous:  # another rank's module may still be running
            self._rendezvous.go_on(must=True)

    def arrive(self, must: bool = False) -> bool:
        """Run the instructions before the next region. Unless it `must`, it gives up if other ranks cannot follow."""
        with self._as_the_executor():
            while self._position not in self._stops:
                if not self._run_next(must):
                    return False
        return True

    def leave(self) -> None:
        """Run the region at which the cursor has arrived."""
        with self._as_the_executor():
            self._run_next(must=True)

    def operands(self) -> list[Any]:
        """The operands of the region at which the cursor has arrived."""
        return [self._slots[slot] for slot in self._stops[self._position].sources]

    def weights(self) -> dict[str, Tensor]:
        """The weights among those, by name."""
        values = self._stops[self._position].region.operands
        return {value.name: tensor for value, tensor in zip(values, self.operands()) if value.role is Role.WEIGHT}

    def fetch(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Gather weights out of turn."""
        assert self._rendezvous
        with self._as_the_executor():
            return self._rendezvous.fetch(names)

    def watching_collectives(self) -> contextlib.AbstractContextManager[None]:
        """A block in which the model's own collectives first wait for all ranks, and serve them meanwhile."""
        return collectives(self._pause) if self._rendezvous else contextlib.nullcontext()

    def _pause(self, group: Any) -> None:
        if self._rendezvous and not self._moving and self._rendezvous.members.are_all_in(group):
            with self._as_the_executor():
                self._rendezvous.pause()

    def _run_next(self, must: bool) -> bool:
        if self._rendezvous and self._position in self._starts and not self._rendezvous.go_on(must):
            return False
        self._position += 1
        self._instructions[self._position - 1]()
        return True

    @contextlib.contextmanager
    def _as_the_executor(self) -> Iterator[None]:
        """Leave the modes that the model's code has entered."""
        autocast, self._moving = torch.autocast(self._device.type, enabled=False), True
        try:
            with outside_tracing(), torch.inference_mode(False), torch.no_grad(), autocast:
                yield
        finally:
            self._moving = False
