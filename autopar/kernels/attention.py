"""The operators for attention on one member's queries. They run tile by tile, and hold no mask for more than one."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from ..ir.deals import pieces_of
from .fused import Attention, as_bias, with_equal_heads
from .recipes import MaskRecipe
from .tiles import Shown, Tile, find_spans, limits_on, part_by_owner, tiles_of


class Keys(StrEnum):
    """The keys that a call is given, and those that it attends to."""

    ALL = "all"
    OWN = "own"  # the member's own
    OTHERS = "others"  # it is given all, and attends to those that a call on the member's own leaves out
    DEALT = "dealt"  # it is given the member's own, and is to attend to all. A pass replaces such a call


Index = tuple[slice, slice, slice]


@dataclass
class _Call:
    """The arguments that forward and backward have in common, in the order of `_SHARED`."""

    mask: Sequence[Tensor]
    spans: Tensor | None  # the result of `mask_spans`, if it is known
    seed: Tensor | None
    query_length: int  # of the whole sequences
    key_length: int
    members: int
    member: int
    keys: str
    recipe: str
    is_causal: bool
    dropout: float
    scale: float | None

    def tiles(self, query: Tensor, key: Tensor, value: Tensor, size: int) -> Iterator[tuple[Attention, Index, Index]]:
        """Yield each kernel's call, with the places of its queries and keys. `size` is that of a head without padding.

        Until the next, the generator is in a state that is the tile's own.
        """
        mask, scale = (
            MaskRecipe(self.mask, self.recipe, self.is_causal),
            size**-0.5 if self.scale is None else self.scale,
        )
        pieces, own = (pieces_of(length, self.members, self.member) for length in (self.query_length, self.key_length))
        for number, tile in enumerate(self._cover(mask, pieces, own, query.device) if query.numel() else ()):
            asking = _place(tile.rows, tile.queries, pieces)
            asked = _place(tile.rows, tile.keys, own if self.keys == Keys.OWN else [range(self.key_length)])
            bias = as_bias(mask.tile(*tile[:3], query.device), query) if tile.shown is Shown.MASKED else None
            operands = query[asking], key[asked], value[asked]
            with self._seeded(number, query.device):
                yield Attention(*operands, bias, self.dropout, tile.shown is Shown.CAUSAL, scale), asking, asked

    def _cover(
        self, mask: MaskRecipe, pieces: Sequence[range], own: Sequence[range], device: torch.device
    ) -> list[Tile]:
        spans = find_spans(mask, pieces, self.key_length, device) if self.spans is None else self.spans
        by_piece = zip(spans.split(list(map(len, pieces)), dim=1), pieces)
        tiles = [tile for each, piece in by_piece for tile in tiles_of(each, piece, mask.copies, limits_on(device))]
        if self.keys == Keys.ALL:
            return tiles
        wants_own = {Keys.OWN: True, Keys.OTHERS: False}[Keys(self.keys)]
        return [part for tile in tiles for part, is_own in part_by_owner(tile, own) if is_own == wants_own]

    @contextlib.contextmanager
    def _seeded(self, tile: int, device: torch.device) -> Iterator[None]:
        if self.seed is None:
            yield
            return
        with torch.random.fork_rng([device], device_type=device.type):
            seed = hash((int(self.seed), self.keys == Keys.OWN, tile)) % 2**63
            torch.cuda.default_generators[device.index].manual_seed(seed)
            yield


def _place(rows: slice, positions: range, held: Sequence[range]) -> Index:
    """The index of a run of positions, in a tensor that holds these pieces."""
    start = sum(len(range(piece.start, min(piece.stop, positions.start))) for piece in held)
    return rows, slice(None), slice(start, start + len(positions))


def _zeros(like: Tensor, size: int) -> Tensor:
    """Room for sums. Its heads lie next to each other, as in the kernels' own results."""
    rows, heads, length, _ = like.shape
    dtype = torch.promote_types(like.dtype, torch.float32)
    return like.new_zeros(rows, length, heads, size, dtype=dtype).transpose(1, 2)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, earlier: Tensor | None, earlier_logsumexp: Tensor | None, *shared: Any
) -> tuple[Tensor, Tensor]:
    """Return attention's result and its logsumexp. They take in the keys that an `earlier` call has attended to."""
    size = value.shape[-1]
    total = _zeros(query, size)
    logsumexp = total.new_full(total.shape[:-1], -math.inf)
    if earlier is not None and earlier_logsumexp is not None:
        total.copy_(earlier)
        logsumexp.copy_(earlier_logsumexp)
    padded_query, key, value = with_equal_heads(query, key, value)
    for attention, asking, _ in _Call(*shared).tiles(padded_query, key, value, query.shape[-1]):
        result, own, _ = attention.forward()
        if attention.bias is not None:
            total[asking], logsumexp[asking] = result[..., :size], own
            continue
        share = torch.sigmoid(own - logsumexp[asking])
        total[asking].lerp_(result[..., :size].to(total.dtype), share[..., None])
        logsumexp[asking] = torch.logaddexp(logsumexp[asking], own)
    return total.to(query.dtype), logsumexp


def _attention_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, result: Tensor, logsumexp: Tensor, *shared: Any
) -> tuple[Tensor, ...]:
    """Return the terms that these keys add to the three gradients. `result` and `logsumexp` are over all keys."""
    totals = [_zeros(tensor, tensor.shape[-1]) for tensor in (query, key, value)]
    gradient, result, padded_query, key, value = with_equal_heads(gradient, result, query, key, value)
    for attention, asking, asked in _Call(*shared).tiles(padded_query, key, value, query.shape[-1]):
        terms = attention.backward(gradient[asking], result[asking], logsumexp[asking])
        for total, place, term in zip(totals, (asking, asked, asked), terms):
            total[place].add_(term[..., : total.shape[-1]])
    return tuple(total.to(query.dtype) for total in totals)


def _mask_spans(
    mask: Sequence[Tensor], query_length: int, key_length: int, members: int, member: int, recipe: str, is_causal: bool
) -> Tensor:
    """Return what a member's queries see, once for all the layers that have this mask."""
    device = max(mask, key=Tensor.dim).device
    return find_spans(MaskRecipe(mask, recipe, is_causal), pieces_of(query_length, members, member), key_length, device)


_WHERE = "SymInt query_length, SymInt key_length, int members, SymInt member"
_SHARED = (
    f"Tensor[] mask, Tensor? spans, Tensor? seed, {_WHERE}, str keys, str recipe, bool is_causal, float dropout, "
    f"float? scale"
)
_LIBRARY = torch.library.Library("autopar", "FRAGMENT")
_LIBRARY.define(f"mask_spans(Tensor[] mask, {_WHERE}, str recipe, bool is_causal) -> Tensor")
_LIBRARY.define(
    f"attention(Tensor query, Tensor key, Tensor value, Tensor? earlier, Tensor? earlier_logsumexp, {_SHARED}) "
    f"-> (Tensor, Tensor)"
)
_LIBRARY.define(
    f"attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor result, Tensor logsumexp, "
    f"{_SHARED}) -> (Tensor, Tensor, Tensor)"
)
for _kernel in (_mask_spans, _attention, _attention_backward):
    _LIBRARY.impl(_kernel.__name__.removeprefix("_"), _kernel, "CompositeExplicitAutograd")
MASK_SPANS = torch.ops.autopar.mask_spans.default
ATTENTION, ATTENTION_BACKWARD = torch.ops.autopar.attention.default, torch.ops.autopar.attention_backward.default
