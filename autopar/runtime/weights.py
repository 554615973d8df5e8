"""The model's parameters on this rank: their parts, and the whole copies that ZeRO-1 and 2 keep fresh."""

from __future__ import annotations

import gc
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..capture.eager.tampering import writes_weight
from ..errors import CaptureError, UsageError
from ..ir import Parameter, Placements, Plan, Role, Value
from ..ir.placement import Layout
from ..ir.values import Key
from ..torch_compat.tensors import storage_use_count, version_of
from .collectives import Bucket, Transfer
from .comm_context import CommContext
from .edits import Edits
from .initialise import blank
from .sharded import ShardedTensor, UnshardedCopy, convert


class Weights:
    """Holds this rank's part of each parameter, and refreshes the whole copies after writes."""

    def __init__(self, parameters: dict[str, nn.Parameter], comm_context: CommContext) -> None:
        self.parameters, self._comm_context = parameters, comm_context
        self.gradient_keys = {name: Key(Role.GRADIENT, name) for name in parameters}
        self._specs: dict[str, Parameter] = {}
        self._unsharded_copies: dict[str, UnshardedCopy] = {}
        self._copies: dict[str, Tensor] = {}  # in the compute dtype: whole, or the device's copy of an offloaded part
        self._refreshing: dict[tuple[str, ...], Transfer] = {}
        self.edits = Edits(self._unsharded_copies, comm_context)

    def place(self, plan: Plan) -> None:
        """Collective: start from rank 0's values, and keep this rank's part of each parameter, one at a time.

        Meta parameters are left blank, for the `Initialiser`.
        """
        for name, spec in plan.parameters.items():
            parameter = self.parameters[name]
            if parameter.is_meta:
                convert(parameter, blank(parameter, self._comm_context.device))
            else:
                self._comm_context.broadcast(parameter.detach())
            self.hold(spec, parameter.detach(), in_group=plan.mesh.shares_layers and plan.is_cut)

    def count_aliases(self) -> dict[str, int]:
        """For each parameter that has yet to be placed, how many tensors share its memory."""
        return {name: storage_use_count(parameter) for name, parameter in self.parameters.items()}

    def refuse_new_aliases(self, counted: Mapping[str, int]) -> None:
        """Raise if the script has kept an alias of a parameter since `count_aliases`, which placement would strand."""
        if any(storage_use_count(self.parameters[name]) > count for name, count in counted.items()):
            gc.collect()
        for name, count in counted.items():
            if storage_use_count(self.parameters[name]) > count:
                raise UsageError(
                    f"The script holds a state_dict or another alias of {name}, which would stop following that weight "
                    f"now that the first call splits the layers. Copy it, delete it or take it after this call, or "
                    f"pass example= to compile, which then splits them."
                )

    def hold(self, spec: Parameter, whole: Tensor, in_group: bool = False) -> None:
        """Make a parameter keep the part that its placements give this rank. Every rank passes the same `whole`.

        In a team, even one that stays whole becomes a sharded tensor: no rank has a gradient of its own for it.
        """
        name, comm_context = spec.name, self._comm_context
        self._specs[name] = spec
        if spec.state == Placements() and not (spec.state_on_host or in_group):
            return
        layout = spec.layout(comm_context.mesh)
        whole, unsharded_copy = whole.contiguous(), UnshardedCopy()
        local = layout.part(whole.view(-1).view(spec.shape or (1,)), comm_context.rank)  # with the usual strides
        if spec.mirrored and spec.sharded:  # the device keeps the part, and the host updates it
            self._copies[name] = local.to(spec.compute_dtype, memory_format=torch.contiguous_format, copy=True)
        elif spec.mirrored and Layout(comm_context.mesh, spec.weight, spec.shape).holds(comm_context.rank):
            held = (
                Layout(comm_context.mesh, spec.weight, spec.shape).part(whole, comm_context.rank)
                if layout.split
                else whole
            )
            self._copies[name] = held.to(
                spec.compute_dtype, memory_format=torch.contiguous_format, copy=bool(layout.split)
            )
        # An unsharded copy spares a collective, so either all ranks have one or none has.
        if self._copies.get(name) is whole and not comm_context.mesh.divides_model and not spec.state_on_host:
            unsharded_copy.whole = whole
        if spec.state_on_host:
            local = comm_context.pinned(local.shape, local.dtype).copy_(local)
        elif unsharded_copy.whole is None or layout.dim:
            local = local.clone(memory_format=torch.contiguous_format)
        self._unsharded_copies[name] = unsharded_copy
        comm_context.ledger.register(layout)
        convert(self.parameters[name], ShardedTensor(local, layout, comm_context, unsharded_copy))

    def tensor(self, value: Value) -> Tensor:
        """What a graph reads for a weight: the rank's whole copy, or the parameter's own memory."""
        parameter, spec = self.parameters[value.name], self._specs[value.name]
        if not isinstance(parameter, ShardedTensor):
            return parameter.detach()
        if spec.mirrored and (value.placements != spec.state or value.on_host != spec.state_on_host):
            if spec.sharded:
                self.settle([value.name])
            return self._copies[value.name]
        return parameter.local if parameter.local.shape != (1,) or spec.shape else parameter.local.view(())

    def whole(self, name: str) -> Tensor:
        """Return a whole weight, to read only. Collective, unless every rank has a copy."""
        parameter = self.parameters[name]
        if not isinstance(parameter, ShardedTensor):
            return parameter.detach()
        if name in self._copies and not self._comm_context.mesh.divides_model and not self._specs[name].sharded:
            self.settle([name])
            return self._copies[name]
        return parameter.whole()

    def are_whole_everywhere(self) -> bool:
        """Whether every rank keeps all weights whole, in their own dtypes."""
        return all(unsharded_copy.whole is not None for unsharded_copy in self._unsharded_copies.values())

    def versions(self, names: Sequence[str]) -> list[int]:
        """Numbers that change when these weights are written."""
        return [
            self._unsharded_copies[n].writes if n in self._unsharded_copies else version_of(self.parameters[n])
            for n in names
        ]

    def stale(self) -> list[str]:
        """The weights that were written since their whole copies were refreshed."""
        return [
            name
            for name, unsharded_copy in self._unsharded_copies.items()
            if unsharded_copy.stale and self._specs[name].mirrored
        ]

    def refuse_own_edits(self) -> None:
        """Raise if a weight with no unsharded copy was edited. Call while `.grad` holds this rank's own gradients.

        An edit made from those may differ between ranks, and only an unsharded copy could take it.
        """
        for name in self.stale():
            if self._unsharded_copies[name].whole is None:
                raise UsageError(
                    f"{name} was edited after a backward under no_sync, when each rank may edit it in its own way, as "
                    f"SAM does. With compute_dtype a rank holds only its part of that weight. Use zero=0, or "
                    f"torch.autocast instead of compute_dtype."
                )

    def refresh(self, bucket: Bucket, parts: Sequence[Tensor]) -> Transfer:
        """Start filling a bucket's whole copies, unless they are fresh. Whatever touches them first will wait."""
        names = bucket.collective.names
        unsharded_copies, copies = (
            [self._unsharded_copies[name] for name in names],
            [self._copies[name] for name in names],
        )
        if not any(unsharded_copy.stale for unsharded_copy in unsharded_copies):
            return Transfer(copies)
        transfer = self._refreshing[names] = bucket.gather(parts, copies)

        def settle() -> None:
            transfer.wait()
            for unsharded_copy in unsharded_copies:
                unsharded_copy.settle = None

        for unsharded_copy in unsharded_copies:
            unsharded_copy.stale, unsharded_copy.settle = False, settle
        return transfer

    def mark_refreshed(self) -> None:
        """Mark every weight fresh after a refresh, including those that other pipeline ranks hold."""
        for unsharded_copy in self._unsharded_copies.values():
            unsharded_copy.stale = False

    def refreshed(self, names: tuple[str, ...]) -> Transfer:
        """The refresh that forward waits for. If it ran in other buckets than forward expects, it is finished here."""
        if names in self._refreshing:
            return self._refreshing.pop(names)
        self.settle(names)
        return Transfer([self._copies[name] for name in names])

    def settle(self, names: Sequence[str] | None = None) -> None:
        """Wait for the refreshes in flight."""
        for name in self._unsharded_copies if names is None else names:
            if settle := self._unsharded_copies[name].settle:
                settle()

    def keep_write(self, traced: Collection[str], name: str, whole: Tensor, read_in_backward: bool) -> None:
        """Keep what an eager forward has written to a whole weight. `traced` are the weights that its graph reads."""
        parameter, spec = self.parameters[name], self._specs[name]
        if spec.compute_dtype != spec.dtype:
            raise CaptureError(writes_weight(name, "under compute_dtype it sees only a rounded copy"))
        if name in traced:
            raise CaptureError(writes_weight(name, 'traced code reads it too, as it would not with opaque=[""]'))
        if not isinstance(parameter, ShardedTensor):
            if read_in_backward:  # so that an earlier call's backward raises
                torch.autograd.graph.increment_version(parameter)
            return
        self._comm_context.ledger.witness(parameter, whole)
        parameter.local.copy_(parameter.part_of(whole).clone())  # `whole` may be the unsharded copy
        self._unsharded_copies[name].writes += read_in_backward

    def lend(self, name: str) -> Tensor:
        """Collective: return a whole weight, which has the parameter's values until `restore`."""
        parameter = self.parameters[name]
        assert isinstance(parameter, ShardedTensor)
        whole = self._unsharded_copies[name].lent = parameter.whole()
        return whole

    def restore(self, name: str, whole: Tensor) -> None:
        """Keep this rank's part of a whole weight that the script may have edited."""
        parameter = self.parameters[name]
        if isinstance(parameter, ShardedTensor):
            self._unsharded_copies[name].lent = None
            self._comm_context.ledger.witness(parameter, whole)
            with torch.no_grad():
                parameter.local.copy_(parameter.part_of(whole).clone())  # `whole` may be the unsharded copy itself
            self._unsharded_copies[name].record()
