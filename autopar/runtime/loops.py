"""Runs a `Loop` of the IR: its region, on one chunk of tokens after another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir.loops import Loop, Tokens, Window
from ..ir.values import evaluate


class _Geometry(NamedTuple):
    """A loop's sizes in one call."""

    tokens: int
    window: Window | None  # its start counts from the first index
    shapes: list[tuple[int, ...]]  # of the results


class LoopRunner:
    """Calls `body`, the function of a loop's region."""

    def __init__(self, loop: Loop, body: Callable[..., Sequence[Any]]) -> None:
        self._loop, self._body = loop, body
        self._geometry = functools.lru_cache(maxsize=256)(functools.partial(_geometry, loop))

    def run(self, *given: Any) -> list[Tensor]:
        loop, operands = self._loop, given[len(self._loop.symbols) :]
        count, window, shapes = self._geometry(given[: len(loop.symbols)])
        device = next(operand.device for operand, tokens in zip(operands, loop.operands) if tokens)
        rows = [_by_token(operand, tokens) if tokens else operand for operand, tokens in zip(operands, loop.operands)]
        outside, sources = _locate(window, count, device) if window else (None, None)
        results = [
            torch.empty(count, *_others(shape, result.tokens), dtype=result.dtype, device=device)
            if result.tokens
            else torch.zeros(shape, dtype=result.dtype, device=device)
            for result, shape in zip(loop.results, shapes)
        ]
        sums = [total for total, result in zip(results, loop.results) if not result.tokens]
        for first in range(0, count, loop.step):
            chunk = slice(first, min(first + loop.step, count))
            flags = [] if outside is None else [outside[chunk]]
            parts = [
                _chunk(each, tokens, chunk, sources) if tokens else each for each, tokens in zip(rows, loop.operands)
            ]
            made = self._body(chunk.stop - first, *flags, *parts, *sums)
            for whole, part, result in zip(results, made, loop.results):
                if result.tokens:
                    whole[chunk] = _by_token(part, result.tokens)
            del made, part  # a wide chunk must not outlive its turn
        return [
            _finished(whole, result.tokens, shape, window) if result.tokens else whole
            for whole, result, shape in zip(results, loop.results, shapes)
        ]


def _geometry(loop: Loop, values: tuple[int, ...]) -> _Geometry:
    sizes, window = dict(zip(loop.symbols, values)), None
    if loop.window:
        window = Window(*(evaluate(size, sizes) for size in loop.window))
        window = window._replace(start=slice(window.start, None).indices(window.length)[0])
    shapes = [tuple(evaluate(size, sizes) for size in result.shape) for result in loop.results]
    return _Geometry(evaluate(loop.count, sizes), window, shapes)


def _others(shape: Sequence[int], tokens: Tokens) -> list[int]:
    return [size for dim, size in enumerate(shape) if dim not in tokens.dims]


def _by_token(tensor: Tensor, tokens: Tokens) -> Tensor:
    """The tensor with all its tokens in one first dimension."""
    return tensor.movedim(tokens.dims, tuple(range(len(tokens.dims)))).flatten(0, len(tokens.dims) - 1)


def _shaped(rows: Tensor, tokens: Tokens, sizes: Sequence[int]) -> Tensor:
    """Undo `_by_token`, with these sizes for the tokens' dimensions."""
    return rows.unflatten(0, sizes).movedim(tuple(range(len(sizes))), tokens.dims)


def _locate(window: Window, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each token: whether it lies outside the window, and the position there of it or of the nearest that is."""
    positions = torch.arange(count, device=device)
    outer, index = positions // (window.length * window.inner), positions // window.inner % window.length - window.start
    nearest = index.clamp(0, window.kept - 1)
    return (nearest != index) | (nearest < 0), (outer * window.kept + nearest) * window.inner + positions % window.inner


def _chunk(rows: Tensor, tokens: Tokens, chunk: slice, sources: Any) -> Tensor:
    count = chunk.stop - chunk.start
    if not len(rows):  # an empty window
        part = rows.new_zeros(count, *rows.shape[1:])
    else:
        part = rows.index_select(0, sources[chunk]) if tokens.window else rows[chunk]
    return _shaped(part, tokens, [*[1] * (len(tokens.dims) - 1), count])


def _finished(rows: Tensor, tokens: Tokens, shape: Sequence[int], window: Any) -> Tensor:
    """A result in its traced shape. It has memory of its own, of just its size."""
    if tokens.window:
        kept = rows.unflatten(
            0, (len(rows) // max(window.length * window.inner, 1), window.length, window.inner)
        ).narrow(1, window.start, window.kept)
        rows = kept.clone(memory_format=torch.contiguous_format).flatten(0, 2)
    return _shaped(rows, tokens, [shape[dim] for dim in tokens.dims]).contiguous()
