"""Carries out a `Collective` of the IR on this rank's tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..distributed.transport.channel import Channel, FlatBuffer, HierarchicalChannel, Job
from ..ir import Collective, Kind, Mesh, Placements, Shard, Value
from ..ir.ops import COMPUTE, TO_DEVICE, TO_HOST
from ..ir.packing import small_tensors
from ..ir.placement import Layout, Placement
from ..torch_compat.operators import foreach_copy_
from .comm_context import CommContext
from .packing import Table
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
    """Launches one collective. All that does not change between steps is worked out once.

    What travels is a list of flat tensors: the bucket's own, but for the small ones, and then a `Table` of those.
    """

    def __init__(self, collective: Collective, comm_context: CommContext) -> None:
        self.collective, self._comm_context = collective, comm_context
        mesh, rank = comm_context.mesh, comm_context.rank
        self._groups = [comm_context.group(step.axis, step.members) for step in collective.steps]
        self._traffic = [
            TransferInfo(str(s.kind), collective.nbytes, g) for s, g in zip(collective.steps[:1], self._groups)
        ]
        self.doing = f"{collective!r} of {collective.names[0]}"
        spread = collective.results if collective.reduces else collective.operands
        layouts = [Layout(mesh, value.placements or Placements(), _shape(value)).of_member(rank) for value in spread]
        self._shapes = [layout.shape for layout in layouts]
        self._whole_layouts = layouts
        self._local_shapes = [layout.local_shape(rank) for layout in layouts]
        self._rows = [slice(rows.start, rows.stop) for rows in (layout.indices(rank) for layout in layouts)]
        small = small_tensors(collective, mesh)
        self._alone = sorted(set(range(len(layouts))).difference(small))
        self._layouts = [layouts[place] for place in self._alone]
        self._table = None
        if small:
            placements = layouts[small[0]].placements
            self._table = Table(small, self._shapes, mesh.shard if isinstance(placements.shard, Shard) else 1)
            self._layouts.append(Layout(mesh, placements, (math.prod(self._table.shape),)))
        self._mine = [layout.elements(rank) for layout in self._layouts]
        self._spans = [
            [_spans(layout.placements.on(step.axis), layout.shape, len(ranks)) for layout in self._layouts]
            for step, ranks in zip(collective.steps, self._groups)
        ]

    def gather(self, parts: Sequence[Tensor], into: Sequence[Tensor] | None) -> Transfer:
        device, dtype, table = self._comm_context.device, self.collective.dtype, self._table
        results = into or [
            torch.empty(shape, dtype=value.dtype, device=device)
            for shape, value in zip(self._shapes, self.collective.results)
        ]

        event = None
        if self.collective.direction == TO_DEVICE:  # into their places in the results, from where they are sent
            places = [
                result.view(shape)
                if result.numel() == math.prod(shape)
                else layout.part(result, self._comm_context.rank)
                for result, shape, layout in zip(results, self._local_shapes, self._whole_layouts)
            ]
            event, parts = self._copy(places, parts, None), places

        def job(channels: list[Channel | HierarchicalChannel]) -> Job:
            wire, before, after = list[Tensor](), _Copies(), _Copies()
            for place, layout, mine in zip(self._alone, self._layouts, self._mine):
                result, part = results[place], parts[place]
                if result.dtype == dtype and not layout.dim:
                    flat = result.view(-1)
                else:
                    flat = result.new_empty(result.numel(), dtype=dtype)
                    after.add(result, layout.unpacked(flat, layout.shape))
                wire.append(flat)
                if mine.stop > mine.start:
                    before.add(layout.unpacked(flat[mine], part.shape), part)
            before.run()
            if table:
                wire.append(results[0].new_empty(math.prod(table.shape), dtype=dtype))
                table.fill_row(wire[-1][self._mine[-1]], parts)
            for step, channel, spans in zip(self.collective.steps, channels, self._spans):
                yield from channel.gather(list(map(FlatBuffer, wire, spans)), rows=step.kind is Kind.ALL_GATHER)
            after.run()
            if table:
                table.to_wholes(wire[-1], results)

        return self._transfer(self._launch(job, event), results, parts)

    def reduce(self, gradients: Sequence[Tensor | None]) -> Transfer:
        collective, device, table = self.collective, self._comm_context.device, self._table
        wholes = [
            torch.zeros(shape, dtype=value.dtype, device=device) if gradient is None else gradient.contiguous()
            for gradient, shape, value in zip(gradients, self._shapes, collective.operands)
        ]
        parts = self._parts_for(wholes) if collective.steps else wholes

        def job(channels: list[Channel | HierarchicalChannel]) -> Job:
            current, sums, after = list[Tensor](), list[Tensor](), _Copies()
            for place, layout in zip(self._alone, self._layouts):
                part = parts[place]
                current.append(layout.packed(wholes[place]))
                sums.append(part.new_empty(part.numel()) if layout.dim else part.view(-1))
                if layout.dim:
                    after.add(part, layout.unpacked(sums[-1], part.shape))
            if table:
                current.append(table.of_wholes(wholes, collective.dtype))
                row, dtype = current[-1][self._mine[-1]], parts[table.places[0]].dtype
                sums.append(row if row.dtype == dtype else torch.empty_like(row, dtype=dtype))
            for step, channel, ranks, spans in zip(collective.steps, channels, self._groups, self._spans):
                wire = [flat if flat.dtype == collective.dtype else flat.to(collective.dtype) for flat in current]
                divisor = step.divisor or len(ranks)
                if step.kind is Kind.ALL_REDUCE:
                    yield from channel.all_reduce(wire, divisor)
                    _Copies(zip(sums, wire)).run()
                else:
                    spread = list(map(FlatBuffer, wire, spans))
                    yield from channel.reduce(spread, sums, divisor, rows=step.kind is Kind.REDUCE_SCATTER)
                current = sums
            after.run()
            if table:
                table.empty_row(sums[-1], parts)

        event = self._launch(job, None)
        if collective.direction != TO_HOST:
            return self._transfer(event, parts, wholes)
        results: Any = collective.results
        on_host = [self._comm_context.pinned(part.shape, value.dtype) for part, value in zip(parts, results)]
        return self._transfer(self._copy(on_host, parts, event), on_host, (wholes, parts))

    def _parts_for(self, wholes: Sequence[Tensor]) -> list[Tensor]:
        """The tensors that a reduction leaves this rank's parts in."""
        if not self.collective.in_place:
            results = zip(wholes, self._local_shapes, self.collective.results)
            return [whole.new_empty(shape, dtype=value.dtype) for whole, shape, value in results]
        return [
            whole if whole.shape == shape else whole[rows] if whole.dim() else whole.view(1)[rows]
            for whole, shape, rows in zip(wholes, self._local_shapes, self._rows)
        ]

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor], after: Any) -> Any:
        """Start copying parts between the host and the device."""
        comm_context, stream = self._comm_context, self.collective.stream
        direction: Any = self.collective.direction
        pairs = [(target, source.view(target.shape)) for target, source in zip(targets, sources) if target.numel()]
        event = comm_context.launch_copies(stream, direction, pairs, self.doing, after)
        comm_context.note_copy(COMPUTE if stream == COMPUTE else direction, event)
        return event

    def _launch(self, job: Any, after: Any) -> Any:
        """Start the steps, if there are any, and return the latest event."""
        comm_context, collective = self._comm_context, self.collective
        if not collective.steps:
            return after
        channels: list[Channel | HierarchicalChannel] = []
        for step, ranks in zip(collective.steps, self._groups):
            channel = comm_context.transport.channel(collective.stream, ranks)
            channels.append(HierarchicalChannel(channel, step.node_size) if step.node_size else channel)
        return comm_context.launch(collective.stream, job(channels), self.doing, self._traffic[0], after)

    def _transfer(self, event: Any, results: Sequence[Tensor], held: Any) -> Transfer:
        transfer = Transfer(results, self._comm_context, event, self.doing, held)
        if self.collective.stream == COMPUTE:
            transfer.wait()
        return transfer


def only(collective: Collective, names: Collection[str]) -> Collective:
    """The same collective, for those of its tensors that have these names."""
    places = [place for place, name in enumerate(collective.names) if name in names]
    operands, results = (tuple(each[place] for place in places) for each in (collective.operands, collective.results))
    return replace(collective, operands=operands, results=results)


def _shape(value: Value) -> tuple[int, ...]:
    return tuple(map(int, value.shape))


class _Copies:
    """Copies that one list kernel makes. Those whose target is their source are left out."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        self._targets, self._sources = list[Tensor](), list[Tensor]()
        for target, source in pairs:
            self.add(target, source)

    def add(self, target: Tensor, source: Tensor) -> None:
        if target.data_ptr() != source.data_ptr():
            self._targets.append(target)
            self._sources.append(source)

    def run(self) -> None:
        if self._targets:
            foreach_copy_(self._targets, self._sources)
