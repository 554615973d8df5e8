"""Seeds, saves and restores torch's generators."""

from __future__ import annotations

import contextlib

import torch

from ..ir import Axis
from .comm_context import CommContext
from .initialise import seeded


def own_randomness(comm_context: CommContext) -> contextlib.AbstractContextManager[None]:
    """A block in which each rank that works on a batch draws from a seed of its own.

    Ranks are often seeded alike. Their stages, heads or positions would then all drop the same units.
    """
    mesh, rank = comm_context.mesh, comm_context.rank
    place = mesh.coordinate(rank, Axis.PIPELINE) * mesh.team_size + rank % mesh.team_size
    return seeded(int(torch.randint(2**31, (), device="cpu")) + place, comm_context.device)


class RandomState:
    """The state of the host's generator and of one device's."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._states = device, [torch.get_rng_state()]
        if device.type != "cpu":
            self._states.append(torch.get_device_module(device).get_rng_state(device))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for state in self._states[1:]:
            torch.get_device_module(self._device).set_rng_state(state, self._device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RandomState) and all(map(torch.equal, self._states, other._states))
