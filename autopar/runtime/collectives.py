"""Carries out a `Collective` of the IR on this rank's tensors."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..distributed.transport.channel import Channel, FlatBuffer, HierarchicalChannel, Job
from ..ir import Collective, Kind, Mesh, Placements, Step, Value
from ..ir.ops import COMPUTE
from ..ir.placement import Layout, Placement
from .comm_context import CommContext
from .recorder import TransferInfo


@dataclass
class Transfer:
    """A collective in flight. It keeps its operands alive, since its stream may still be reading them."""

    results: Sequence[Any]
    comm_context: CommContext | None = None
    event: Any = None
    doing: str = ""
    held: Any = None

    def wait(self) -> Sequence[Any]:
        if self.comm_context is not None:
            self.comm_context.wait(self.event, self.doing)
            self.comm_context = self.event = self.held = None
        return self.results


@functools.lru_cache(maxsize=4096)
def _spans(placement: Placement, shape: tuple[int, ...], members: int) -> tuple[slice, ...]:
    layout = Layout(Mesh(shard=members), Placements(shard=placement), shape)
    return tuple(layout.elements(member) for member in range(members))


class Bucket:
    """Launches one collective. All that does not change between steps is worked out once."""

    def __init__(self, collective: Collective, comm_context: CommContext) -> None:
        self.collective, self._comm_context = collective, comm_context
        self._groups = [comm_context.group(step.axis, step.members) for step in collective.steps]
        self._traffic = TransferInfo(str(collective.steps[0].kind), collective.nbytes, self._groups[0])
        spread = collective.results if collective.reduces else collective.operands
        self._layouts = [Layout(comm_context.mesh, value.placements or Placements(), _shape(value)) for value in spread]
        self._mine = [layout.elements(comm_context.rank) for layout in self._layouts]
        self._local_shapes = [layout.local_shape(comm_context.rank) for layout in self._layouts]
        #: The tensors that are cut along a later dimension than the first, and so are copied to be packed.
        self._packed = {index: layout for index, layout in enumerate(self._layouts) if layout.dim}
        self.doing = f"{collective!r} of {collective.names[0]}"

    def gather(self, parts: Sequence[Tensor], into: Sequence[Tensor] | None) -> Transfer:
        device, dtype = self._comm_context.device, self.collective.dtype
        results = into or [torch.empty(_shape(v), dtype=v.dtype, device=device) for v in self.collective.results]

        def job(channels: list[Channel | HierarchicalChannel]) -> Job:
            flats = [result.view(-1) for result in results]
            wire = [
                flat if flat.dtype == dtype and index not in self._packed else torch.empty_like(flat, dtype=dtype)
                for index, flat in enumerate(flats)
            ]
            for layout, flat, part, mine in zip(self._layouts, wire, parts, self._mine):
                if layout.dim:
                    layout.unpacked(flat[mine], part.shape).copy_(part)
                elif flat[mine].data_ptr() != part.data_ptr():
                    flat[mine] = part.view(-1)
            for step, channel, ranks in zip(self.collective.steps, channels, self._groups):
                yield from channel.gather(self._spread(wire, step, len(ranks)), rows=step.kind is Kind.ALL_GATHER)
            for index, layout in self._packed.items():
                flats[index], wire[index] = results[index], layout.unpacked(wire[index], layout.shape)
            _copy_back(flats, wire)

        return self._launch(job, results, parts)

    def reduce(self, gradients: Sequence[Tensor | None]) -> Transfer:
        collective, device = self.collective, self._comm_context.device
        wholes = [
            torch.zeros(_shape(value), dtype=value.dtype, device=device).view(-1) if g is None else layout.packed(g)
            for g, value, layout in zip(gradients, collective.operands, self._layouts)
        ]
        results = [
            whole[mine] if collective.in_place else whole.new_empty(mine.stop - mine.start, dtype=value.dtype)
            for whole, mine, value in zip(wholes, self._mine, collective.results)
        ]
        parts = [
            result.new_empty(shape) if index in self._packed else result.view(shape)
            for index, (result, shape) in enumerate(zip(results, self._local_shapes))
        ]

        def job(channels: list[Channel | HierarchicalChannel]) -> Job:
            current = wholes
            for step, channel, ranks in zip(collective.steps, channels, self._groups):
                wire = [tensor.to(collective.dtype) for tensor in current]
                divisor = step.divisor or len(ranks)
                if step.kind is Kind.ALL_REDUCE:
                    yield from channel.all_reduce(wire, divisor)
                    _copy_back(results, wire)
                else:
                    spread = self._spread(wire, step, len(ranks))
                    yield from channel.reduce(spread, results, divisor, rows=step.kind is Kind.REDUCE_SCATTER)
                current = results
            for index, layout in self._packed.items():
                parts[index].copy_(layout.unpacked(results[index], parts[index].shape))

        return self._launch(job, parts, (wholes, results))

    def _spread(self, flats: Sequence[Tensor], step: Step, members: int) -> list[FlatBuffer]:
        return [
            FlatBuffer(flat, _spans(layout.placements.on(step.axis), layout.shape, members))
            for flat, layout in zip(flats, self._layouts)
        ]

    def _launch(self, job: Any, results: Sequence[Tensor], held: Any) -> Transfer:
        comm_context, collective = self._comm_context, self.collective
        channels: list[Channel | HierarchicalChannel] = []
        for step, ranks in zip(collective.steps, self._groups):
            channel = comm_context.transport.channel(collective.stream, ranks)
            channels.append(HierarchicalChannel(channel, step.node_size) if step.node_size else channel)
        event = comm_context.launch(collective.stream, job(channels), self.doing, self._traffic)
        transfer = Transfer(results, comm_context, event, self.doing, held)
        if collective.stream == COMPUTE:
            transfer.wait()
        return transfer


def only(collective: Collective, names: Collection[str]) -> Collective:
    """The same collective, for those of its tensors that have these names."""
    places = [place for place, name in enumerate(collective.names) if name in names]
    operands, results = (tuple(each[place] for place in places) for each in (collective.operands, collective.results))
    return replace(collective, operands=operands, results=results)


def _shape(value: Value) -> tuple[int, ...]:
    return tuple(map(int, value.shape))


def _copy_back(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        if target.data_ptr() != source.data_ptr():
            target.copy_(source)
