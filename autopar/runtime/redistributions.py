"""Carries out a `Collective` of the IR that moves an activation within a tensor or context group."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..distributed.transport.channel import Channel, FlatBuffer, Job, even_spans
from ..ir import Collective, Kind, Mesh, Owned, Placements
from ..ir.aten import evaluated
from ..ir.cuts import Cut, Segment, Split, SplitTokens, share_of
from ..ir.deals import Dealt
from ..ir.ops import COMPUTE
from ..ir.placement import Layout
from ..ir.values import Size, Sizes, evaluate
from .collectives import Transfer
from .comm_context import CommContext
from .deals import put_part, shape_held, take_part
from .recorder import TransferInfo

#: What a transfer does on its stream, and its result, which is None where the member gets none.
Work = tuple[Callable[[Channel], Job], Tensor | None]


class Redistributor:
    """Launches one redistribution. Its sizes are worked out as it starts."""

    def __init__(self, collective: Collective, comm_context: CommContext) -> None:
        assert collective.redistribution
        self._collective, self._comm_context, self.moved = collective, comm_context, collective.redistribution
        self._kind, self._ranks = collective.steps[0].kind, comm_context.group(self.moved.axis)
        self._me, self._doing = self._ranks.index(comm_context.rank), f"{collective!r} of {collective.names[0]}"
        self._symbols = sorted(
            {s for size in self.moved.shape if not isinstance(size, int) for s in size.free_symbols}, key=str
        )
        self._shape_at = functools.lru_cache(maxsize=256)(functools.partial(_shape, self.moved.shape, self._symbols))

    def start(self, operand: Tensor | None, sizes: Sizes, sends: list[Transfer]) -> Transfer:
        """Start the transfer. If this member only sends, nothing need wait for it yet, and it is added to `sends`."""
        comm_context, stream, moved = self._comm_context, self._collective.stream, self.moved
        shape = self._shape_at(tuple(sizes[symbol] for symbol in self._symbols))
        part = None if operand is None else operand.to(comm_context.device)
        if isinstance(moved.source, Split):
            work, result = self._gather_parts(part, shape, _evaluated(moved.source, sizes))
        elif dealt := [_dealt_at(each, sizes) for each in (moved.source, moved.target) if isinstance(each, Dealt)]:
            work, result = _DEALING[self._kind](self, part, shape, *dealt)
        else:
            work, result = _WAYS[self._kind](self, part, shape)
        traffic = TransferInfo(str(self._kind), math.prod(shape) * self._collective.dtype.itemsize, self._ranks)
        event = comm_context.launch(
            stream, work(comm_context.transport.channel(stream, self._ranks)), self._doing, traffic
        )
        transfer = Transfer([result], comm_context, event, self._doing, (part, work))
        if moved.on_host and result is not None and not result.is_cpu:
            return Transfer([transfer.wait()[0].cpu()])
        if stream == COMPUTE:
            transfer.wait()
        elif result is None or result is part:
            sends.append(transfer)
            while len(sends) > len(self._ranks):
                sends.pop(0).wait()
            return Transfer([result])
        return transfer

    def _empty(self, shape: Sequence[int], order: Sequence[int] | None = None) -> Tensor:
        order = tuple(range(len(shape)) if order is None else order)
        return torch.empty_permuted(shape, order, dtype=self._collective.dtype, device=self._comm_context.device)

    def _given(self, part: Tensor | None, shape: Sequence[int]) -> Tensor:
        """The operand. Eager code may give no gradient where the trace has one."""
        return self._empty(shape).zero_() if part is None else part

    def _flat(self, whole: Tensor) -> Tensor:
        """A whole tensor's elements, as they lie in a result."""
        return whole.permute(self.moved.order).contiguous().view(-1)

    def _only(self, holders: Any, flat: Tensor) -> FlatBuffer:
        """A flat tensor that is all one member's."""
        return FlatBuffer(
            flat, [slice(0, len(flat) * (member in holders.indices)) for member in range(len(self._ranks))]
        )

    def _is_mine(self, holders: Any) -> bool:
        return not isinstance(holders, Owned) or self._me in holders.indices

    def _broadcast(self, part: Tensor | None, shape: tuple[int, ...]) -> Work:
        whole = self._given(part, shape) if self._is_mine(self.moved.source) else self._empty(shape, self.moved.order)
        buffer = self._only(self.moved.source, self._flat(whole.resolve_conj()))
        return (lambda channel: channel.gather([buffer])), whole

    def _reduce(self, part: Tensor | None, shape: tuple[int, ...]) -> Work:
        term = self._given(part, shape)
        total = self._empty(shape, self.moved.order).copy_(term) if self._is_mine(self.moved.target) else None
        buffer = self._only(self.moved.target, self._flat(term if total is None else total))
        return (lambda channel: channel.reduce([buffer], [buffer.part(self._me)], 1)), total

    def _all_reduce(self, part: Tensor | None, shape: tuple[int, ...]) -> Work:
        total = self._empty(shape, self.moved.order).copy_(self._given(part, shape))
        return (lambda channel: channel.all_reduce([self._flat(total)], self.moved.divisor)), total

    def _reduce_scatter(self, part: Tensor | None, shape: tuple[int, ...]) -> Work:
        tokens = _TokenRuns(self.moved.target, shape, len(self._ranks), self._me)
        buffer = FlatBuffer(self._given(part, shape).permute(tokens.order).contiguous().view(-1), tokens.spans)
        own = self._empty(tokens.own_shape, tokens.order)
        total = own.permute(tokens.order).view(-1)
        return (lambda channel: channel.reduce([buffer], [total], 1, rows=True)), own

    def _gather_tokens(self, part: Tensor | None, shape: tuple[int, ...]) -> Work:
        tokens = _TokenRuns(self.moved.source, shape, len(self._ranks), self._me)
        gathered, own = self._empty(shape, tokens.order), self._given(part, tokens.own_shape).permute(tokens.order)
        buffer = FlatBuffer(gathered.permute(tokens.order).view(-1), tokens.spans)
        buffer.part(self._me).view(own.shape).copy_(own)
        is_laid_out = gathered.permute(self.moved.order).is_contiguous()
        whole = gathered if is_laid_out else self._empty(shape, self.moved.order)

        def work(channel: Channel) -> Job:
            yield from channel.gather([buffer], rows=True)
            if not is_laid_out:
                whole.copy_(gathered)

        return work, whole

    def _gather_parts(self, part: Tensor | None, shape: tuple[int, ...], split: Split) -> Work:
        members, me, target = range(len(self._ranks)), self._me, self.moved.target
        layout = Layout(Mesh(tensor=len(members)), Placements(tensor=split), shape)
        own = self._given(part, layout.local_shape(me))
        if isinstance(target, Owned) and not self._is_mine(target):
            message = {target.indices[0]: [own.contiguous().view(-1)]}
            return (lambda channel: channel.exchange(message, {})), None
        # Each member's row of the table has room for the largest part.
        whole, table = (
            self._empty(shape, self.moved.order),
            self._empty([len(members), math.prod(layout.local_shape(0))]),
        )
        flats = [table[member, : math.prod(layout.local_shape(member))] for member in members]
        flats[me].view(own.shape).copy_(own)

        def work(channel: Channel) -> Job:
            if isinstance(target, Owned):
                yield from channel.exchange({}, {member: [flats[member]] for member in channel.others})
            else:
                yield from channel.gather(
                    [FlatBuffer(table.view(-1), even_spans(table.numel(), len(members)))], rows=True
                )
            for member in members:
                layout.put(whole, member, flats[member].view(layout.local_shape(member)))

        return work, whole

    def _rows(self, shapes: Sequence[Sequence[int]]) -> tuple[Tensor, list[Tensor]]:
        """A table with a row for each of these parts, which has room for the largest, and the parts as views of it."""
        table = self._empty([len(shapes), max(map(math.prod, shapes))])
        return table, list(map(self._within, table, shapes))

    def _within(self, flat: Tensor, shape: Sequence[int]) -> Tensor:
        """The first elements of a flat tensor, laid out as a result is."""
        order = self.moved.order
        return flat[: math.prod(shape)].view([shape[dim] for dim in order]).movedim(tuple(range(len(order))), order)

    def _shapes_held(self, shape: Sequence[int], dealt: Dealt) -> list[list[int]]:
        return [shape_held(shape, dealt, member) for member in range(len(self._ranks))]

    def _gather_positions(self, part: Tensor | None, shape: tuple[int, ...], dealt: Dealt) -> Work:
        whole, (table, parts) = self._empty(shape, self.moved.order), self._rows(self._shapes_held(shape, dealt))
        parts[self._me].copy_(self._given(part, parts[self._me].shape))

        def work(channel: Channel) -> Job:
            yield from channel.gather([FlatBuffer(table.view(-1), even_spans(table.numel(), len(table)))], rows=True)
            for member, each in enumerate(parts):
                put_part(whole, dealt, member, each)

        return work, whole

    def _reduce_positions(self, part: Tensor | None, shape: tuple[int, ...], dealt: Dealt) -> Work:
        shapes, term = self._shapes_held(shape, dealt), self._given(part, shape)
        table, parts = self._rows(shapes)
        total = self._empty(table.shape[1:])
        for member, each in enumerate(parts):
            take_part(term, dealt, member, each)
        buffer = FlatBuffer(table.view(-1), even_spans(table.numel(), len(table)))
        return (lambda channel: channel.reduce([buffer], [total], self.moved.divisor, rows=True)), self._within(
            total, shapes[self._me]
        )

    def _trade(self, part: Tensor | None, shape: tuple[int, ...], source: Dealt, target: Dealt) -> Work:
        given = self._given(part, shape_held(shape, source, self._me))
        result = self._empty(shape_held(shape, target, self._me), self.moved.order)
        sent, leaving = self._rows(self._shapes_held(given.shape, target))
        received, arriving = self._rows(self._shapes_held(result.shape, source))
        for member, each in enumerate(leaving):
            take_part(given, target, member, arriving[member] if member == self._me else each)

        def work(channel: Channel) -> Job:
            yield from channel.exchange(
                {peer: [sent[peer, : leaving[peer].numel()]] for peer in channel.others},
                {peer: [received[peer, : arriving[peer].numel()]] for peer in channel.others},
            )
            for member, each in enumerate(arriving):
                put_part(result, source, member, each)

        return work, result


_DEALING: dict[Kind, Callable[..., Work]] = {
    Kind.ALL_GATHER: Redistributor._gather_positions,
    Kind.REDUCE_SCATTER: Redistributor._reduce_positions,
    Kind.ALL_TO_ALL: Redistributor._trade,
}
_WAYS: dict[Kind, Callable[[Redistributor, Tensor | None, tuple[int, ...]], Work]] = {
    Kind.BROADCAST: Redistributor._broadcast,
    Kind.REDUCE: Redistributor._reduce,
    Kind.ALL_REDUCE: Redistributor._all_reduce,
    Kind.REDUCE_SCATTER: Redistributor._reduce_scatter,
    Kind.ALL_GATHER: Redistributor._gather_tokens,
}


class _TokenRuns:
    """Where the members' tokens lie in a tensor that is flattened with its tokens first."""

    def __init__(self, placement: Any, shape: tuple[int, ...], members: int, me: int) -> None:
        assert isinstance(placement, SplitTokens)
        dims = placement.dims
        others = [dim for dim in range(len(shape)) if dim not in dims]
        tokens, width = (math.prod(shape[dim] for dim in each) for each in (dims, others))
        shares = [share_of(tokens, members, member) for member in range(members)]
        sizes = dict.fromkeys(dims, 1) | {dims[-1]: len(range(*shares[me]))}
        self.order, self.own_shape = [*dims, *others], [sizes.get(dim, size) for dim, size in enumerate(shape)]
        self.spans = [slice(start * width, end * width) for start, end in shares]


def _shape(shape: Sequence[Size], symbols: Sequence[Any], values: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(evaluate(size, dict(zip(symbols, values))) for size in shape)


def _dealt_at(dealt: Dealt, sizes: Sizes) -> Dealt:
    return Dealt(dealt.dim, evaluated(dealt.cut, sizes))


def _evaluated(split: Split, sizes: Sizes) -> Split:
    segments = (
        Segment(evaluate(outer, sizes), units, evaluate(inner, sizes)) for outer, units, inner in split.cut.segments
    )
    return Split(split.dim, Cut(tuple(segments), split.cut.members))
