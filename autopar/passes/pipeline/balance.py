"""Shares a row of blocks out among stages."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, combinations_with_replacement, pairwise


def balance(seconds: Sequence[float], placement: Sequence[int], microbatches: int) -> list[int]:
    """The block that starts each stage. Each stage gets at least one.

    The busiest rank sets the pace of every microbatch, and the slowest stage that of filling and draining.
    """
    stages, ranks, ends = len(placement), max(placement) + 1, [0.0, *accumulate(seconds)]

    def merit(bounds: Sequence[int]) -> tuple[float, float]:
        loads, works = [0.0] * ranks, [ends[last] - ends[first] for first, last in pairwise(bounds)]
        for rank, work in zip(placement, works):
            loads[rank] += work
        # Rounded, so that equal layers tie; the squares then prefer the even spread.
        step = round((microbatches * max(loads) + (ranks - 1) * max(works)) / (ends[-1] or 1), 9)
        return step, sum(value**2 for value in (*loads, *works))

    # Start from the cut whose stages are most alike, by dynamic programming.
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [0])}
    for stage in range(1, stages + 1):
        best = {
            last: min(
                (cost + (ends[last] - ends[first]) ** 2, [*bounds, last])
                for first, (cost, bounds) in best.items()
                if first < last
            )
            for last in range(stage, len(seconds) - stages + stage + 1)
        }
    bounds = best[len(seconds)][1]
    # Then move one block from any stage to any other, for as long as that helps.
    while True:
        moves = [
            [bound + shift * (low <= place <= high) for place, bound in enumerate(bounds)]
            for low, high in combinations_with_replacement(range(1, stages), 2)
            for shift in (-1, 1)
        ]
        better = min([bounds, *(move for move in moves if all(a < b for a, b in pairwise(move)))], key=merit)
        if better is bounds:
            return bounds[:-1]
        bounds = better
