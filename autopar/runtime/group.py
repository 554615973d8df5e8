"""What a team's members tell each other outside their graphs: their tangents, and what batch they have."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import torch

from ..capture.checksums import checksums
from ..distributed.transport.channel import FlatBuffer, even_spans
from ..errors import UsageError
from ..ir import Axis, Mesh
from ..ir.ops import COMPUTE
from ..ir.redistribution import of_batch
from .comm_context import CommContext
from .meeting import Batch
from .recorder import TransferInfo

_DOING = "the comparison of a shared batch"


def _cause(mesh: Mesh) -> tuple[str, str]:
    """The setting that makes ranks share a batch, and its field."""
    return (f"context={mesh.context}", "context") if mesh.context > 1 else ("shared_batch=True", "shared_batch")


def unshared(mesh: Mesh, first: int, other: int, how: str) -> UsageError:
    setting, field = _cause(mesh)
    return UsageError(
        f"Ranks {first} and {other} must feed the same batch under {setting}, but {how}. Pick batches by "
        f"autopar.data_parallel(model), as in DistributedSampler(data, rank=index, num_replicas=count), and seed "
        f"random augmentation by that index. Or leave {field} out."
    )


class Team:
    """The ranks that compute each layer together with this one. Making it is collective."""

    def __init__(self, comm_context: CommContext, shares_batch: bool) -> None:
        self._comm_context, self._shares_batch = comm_context, shares_batch
        self._ranks, self._has_compared = comm_context.mesh.team(comm_context.rank), False
        self._axes = [axis for axis in (Axis.TENSOR, Axis.CONTEXT) if comm_context.mesh.size(axis) > 1]
        #: Whether the first member's draws decide for this one which weights an eager module has used.
        self.follows = shares_batch and comm_context.rank != self._ranks[0]
        if shares_batch:
            comm_context.connect((COMPUTE, axis, None) for axis in self._axes)

    def compare_batches(self, batch: Batch) -> None:
        """Collective: raise if members that share a batch have other values in it, or in the state read beside it.

        The host waits for a device only the first time. After that, a call soon after the one at fault raises.
        """
        if not self._shares_batch:
            return
        state = {name: slot.get() for name, slot in batch.capture.state.items()}
        if not (tensors := [*batch.call.tensors, *state.values()]):
            return
        comm_context, names = self._comm_context, [None] * len(batch.call.tensors) + list(state)
        own = torch.cat([checksums([tensor]).to(comm_context.device, non_blocking=True) for tensor in tensors])
        for ranks in map(comm_context.group, self._axes):
            table, refuse = (
                self._gathered(own, ranks),
                functools.partial(_refuse_differences, comm_context.mesh, ranks, names),
            )
            if self._has_compared:
                comm_context.streams.read_later(table, refuse)
            else:
                refuse(table.tolist())
        self._has_compared = True

    def _gathered(self, own: torch.Tensor, ranks: Sequence[int]) -> torch.Tensor:
        comm_context = self._comm_context
        with torch.inference_mode(False):
            table = own.repeat(len(ranks))
        buffer = FlatBuffer(table, even_spans(len(table), len(ranks)))
        job = comm_context.transport.channel(COMPUTE, ranks).gather([buffer], rows=True)
        traffic = TransferInfo("all_gather", table.nbytes, ranks)
        comm_context.wait(comm_context.launch(COMPUTE, job, _DOING, traffic), _DOING)
        return table.view(len(ranks), -1)

    def agree_on_tangents(
        self, call: int, given: Collection[str], fed: int, refusal: str | None
    ) -> tuple[set[str], int]:
        """Collective: return the tangents that the members have for a call's backward, as its transfers name them.

        Also returns the layers of experts that any rank has `fed`, as bits. If any has a `refusal`, all raise it.
        """
        control = self._comm_context.control
        letters = dict.fromkeys(self._ranks, sorted(given))
        flags = fed << 1 | bool(refusal)
        header = control.check_equal("the start of backward", {"the call that it is for": call}, flags, letters)
        fed, refuses = divmod(header.result(), 2)
        if refuses:
            reports = control.all_gather_object("the start of backward", refusal)
            raise UsageError(next(f"On rank {rank}, {report}" for rank, report in enumerate(reports) if report))
        theirs = [header.letters()[rank] for rank in self._ranks]
        if self._shares_batch:  # a member without one of them counts with zeros
            return {name for names in theirs for name in names}, fed
        return {of_batch(name, member) for member, names in enumerate(theirs) for name in names}, fed


def _refuse_differences(
    mesh: Mesh, ranks: Sequence[int], names: Sequence[str | None], rows: Sequence[Sequence[int]]
) -> None:
    """Raise if the members' checksums differ. A tensor has a name if the model holds it."""
    setting, field = _cause(mesh)
    for rank, row in zip(ranks, rows):
        for position, (first, other) in enumerate(zip(rows[0], row)):
            if first != other and names[position]:
                raise UsageError(
                    f"Ranks {ranks[0]} and {rank} compute one batch together under {setting}, but the model's "
                    f"tensor {names[position]} differs between them. Give it the same values on both, for example by "
                    f"seeding with the index from autopar.data_parallel(model). Or leave {field} out."
                )
            if first != other:
                raise unshared(mesh, ranks[0], rank, f"the values in tensor {position} of their calls differ")
