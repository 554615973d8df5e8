"""The rows that a rank is fed in each call, and how many calls make a step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..capture import Call
from ..capture.structure import unflatten
from ..errors import UsageError
from ..strategy.options import MAX_ACCUMULATION, Strategy, sharers_of

#: The most rows that the search puts in one call.
MAX_ROWS = 4096
MAX_GLOBAL_BATCH = 2**40  # tokens


@dataclass(frozen=True)
class Batching:
    """The example's rows, and those of a step on all ranks if the search is to share them out."""

    world_size: int
    example: int
    total: int | None = None

    @staticmethod
    def of(call: Call, world_size: int, tokens: Any = None) -> Batching:
        """`tokens` is the global batch."""
        if tokens is None:
            return Batching(world_size, rows_of(call))
        if type(tokens) is not int or not 1 <= tokens <= MAX_GLOBAL_BATCH:
            raise UsageError(
                f"global_batch={tokens!r} must be a whole number of tokens from 1 to {MAX_GLOBAL_BATCH:,}."
            )
        if not (length := tokens_in_row(call)):
            raise UsageError("global_batch counts tokens, and the example has no integer tensor of [rows, length].")
        if tokens % length:
            nearest = max(1, round(tokens / length)) * length
            raise UsageError(f"global_batch={tokens} is no whole number of rows of {length:,} tokens. {nearest} is.")
        if tokens // length > world_size * MAX_ROWS * MAX_ACCUMULATION:
            raise UsageError(
                f"global_batch={tokens} would take a rank more than {MAX_ACCUMULATION:,} calls of {MAX_ROWS:,} rows."
            )
        return Batching(world_size, rows_of(call), tokens // length)

    def rows(self, strategy: Strategy) -> int:
        """The rows in a call. They are 0 if the global batch does not divide into calls of `MAX_ROWS` or fewer."""
        if self.total is None:
            return self.example
        rows, rest = divmod(self.total * sharers_of(strategy), self.world_size * strategy.assumed_accumulation)
        return 0 if rest or rows > MAX_ROWS else rows

    def accumulations(self, strategy: Strategy) -> list[int]:
        """The numbers of calls into which a step may be cut, the most first. Each has twice the rows or more."""
        if self.total is None:
            return [strategy.assumed_accumulation]
        own, rest = divmod(self.total * sharers_of(strategy), self.world_size)
        sizes: list[int] = []
        for rows in range(1, min(own, MAX_ROWS) + 1) if not rest else ():
            if own % rows == 0 and own // rows <= MAX_ACCUMULATION and (rows == own or rows >= 2 * max([0, *sizes])):
                sizes.append(rows)
        return [own // rows for rows in sizes]


def rows_of(call: Call) -> int:
    return max(1, next((shape[0] for shape in call.shapes if shape), 1))


def tokens_in_row(call: Call) -> int:
    """The ids in a row of the first input that has any, or else 0."""
    ids = (each for each in call.tensors if each.ndim > 1 and each.dtype in (torch.int32, torch.int64))
    return next((math.prod(each.shape[1:]) for each in ids), 0)


def with_rows(call: Call, rows: int) -> Call:
    """Return a call with so many rows, which repeat those of this one."""
    if rows == (before := rows_of(call)):
        return call
    places = [place % before for place in range(rows)]
    tensors = [tensor[places] if tensor.shape[:1] == (before,) else tensor for tensor in call.tensors]
    args, kwargs = unflatten(tensors, call.structure)
    return Call(args, kwargs, tensors, call.structure, call.mode, call.trainable)
