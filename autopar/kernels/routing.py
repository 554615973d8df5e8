"""The operators that work out where tokens go, and add up what comes back. None makes the host wait for the device.

Ranks have runs of the experts, and the first have one more if they do not divide. An expert's *slot* is its place among
its rank's. The number after the last expert's stands for none: such rows follow the last rank's.

*Counts* are `[rank, chunk, 1 + slots]`: the tokens for a rank, and then the pairs for each of its slots. After their
exchange they lie on the host, with one more dimension in front, for what this rank sends and what it receives.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

SENT, RECEIVED = 0, 1


def counts_shape(experts: int, members: int, chunks: int) -> tuple[int, int, int]:
    return members, chunks, 2 + -(-experts // members)


def _destinations(picked: Tensor, experts: int, members: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each pair's rank and slot, and for each token and rank whether it goes there."""
    each, fuller = divmod(experts, members)
    picked = picked.long()
    ranks = torch.maximum(picked // (each + 1), (picked - fuller) // each).clamp(max=members - 1)
    goes = picked.new_zeros(len(picked), members, dtype=torch.bool).scatter_(1, ranks, True)
    return ranks, picked - ranks * each - ranks.clamp(max=fuller), goes


def _chunk_of(picked: Tensor, chunks: int, chunk: int) -> slice:
    return slice(len(picked) * chunk // chunks, len(picked) * (chunk + 1) // chunks)


def _count_routes(picked: Tensor, experts: int, members: int, chunks: int) -> Tensor:
    counts = picked.new_zeros(counts_shape(experts, members, chunks), dtype=torch.int64)
    for chunk in range(chunks):
        ranks, slots, goes = _destinations(picked[_chunk_of(picked, chunks, chunk)], experts, members)
        places = ((ranks * chunks + chunk) * counts.shape[2] + 1 + slots).flatten()
        counts.view(-1).scatter_add_(0, places, torch.ones_like(places))
        counts[:, chunk, 0] = goes.sum(0)
    return counts


def _starts(belongs: Tensor) -> Tensor:
    """Where each row's entries start, if those of all rows are listed in turn."""
    lengths = belongs.sum(1)
    return lengths.cumsum(0) - lengths


def _outgoing(picked: Tensor, counts: Tensor, experts: int, chunk: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the tokens to send, by rank; their slots there, or -1; and how `sum_rows` adds up what comes back."""
    _, members, chunks, _ = counts.shape
    tokens = _chunk_of(picked, chunks, chunk)
    ranks, slots, goes = _destinations(picked[tokens], experts, members)
    rank, token = torch.nonzero_static(goes.T, size=int(counts[SENT, :, chunk, 0].sum())).unbind(1)
    own_slots = slots[token].masked_fill_(ranks[token] != rank[:, None], -1).int()
    return token + tokens.start, own_slots, token.argsort(stable=True), _starts(goes)


def _incoming(slots: Tensor, counts: Tensor | None, experts: int, chunk: int) -> tuple[Tensor, ...]:
    """Sort the pairs that have come to a rank with so many experts. Without `counts`, all of `slots` are for it.

    Return each pair's place in `slots`, its row there and its slot; the experts' ends, on the device and for the host;
    and how `sum_rows` adds up each row's pairs.
    """
    by_slot = None if counts is None else counts[RECEIVED, :, chunk, 1:].sum(0)
    count = slots.numel() if by_slot is None else int(by_slot.sum())
    ordered, places = slots.masked_fill(slots < 0, experts + 1).flatten().sort(stable=True)
    ordered, places = ordered[:count].long(), places[:count]
    ends = torch.searchsorted(ordered, torch.arange(experts, device=slots.device), right=True, out_int32=True)
    for_host = ends.clone() if by_slot is None else by_slot[:experts].cumsum(0, dtype=torch.int32)
    return places, places // slots.shape[1], ordered, ends, for_host, places.argsort(), _starts(slots >= 0)


def _sum_rows(rows: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    """Return, for each start, the sum of the rows that `order` lists from there to the next. It adds in one order."""
    shape = len(starts), *rows.shape[1:]
    if not rows.numel():
        return rows.new_zeros(shape)
    if rows.is_floating_point():
        return embedding_bag(order, rows.reshape(len(rows), -1), starts, mode="sum").view(shape)
    owners = torch.searchsorted(starts, torch.arange(len(order), device=order.device), right=True) - 1
    return rows.new_zeros(shape).index_add_(0, owners, rows[order])


def _spread_rows(rows: Tensor, places: Tensor, starts: Tensor, picks: int) -> Tensor:
    """Return a row for each start and each pick: these in their places, and zeros in the others."""
    spread = rows.new_zeros(len(starts) * picks, *rows.shape[1:]).index_copy_(0, places, rows)
    return spread.view(len(starts), picks, *rows.shape[1:])


_LIBRARY = torch.library.Library("autopar", "FRAGMENT")
_LIBRARY.define("count_routes(Tensor picked, int experts, int members, int chunks) -> Tensor")
_LIBRARY.define("outgoing(Tensor picked, Tensor counts, int experts, int chunk) -> (Tensor, Tensor, Tensor, Tensor)")
_LIBRARY.define(f"incoming(Tensor slots, Tensor? counts, int experts, int chunk) -> ({', '.join(['Tensor'] * 7)})")
_LIBRARY.define("sum_rows(Tensor rows, Tensor order, Tensor starts) -> Tensor")
_LIBRARY.define("spread_rows(Tensor rows, Tensor places, Tensor starts, int picks) -> Tensor")
for _kernel in (_count_routes, _outgoing, _incoming, _sum_rows, _spread_rows):
    _LIBRARY.impl(_kernel.__name__.removeprefix("_"), _kernel, "CompositeExplicitAutograd")
COUNT_ROUTES, SUM_ROWS = torch.ops.autopar.count_routes.default, torch.ops.autopar.sum_rows.default
OUTGOING, INCOMING = torch.ops.autopar.outgoing.default, torch.ops.autopar.incoming.default
SPREAD_ROWS = torch.ops.autopar.spread_rows.default
