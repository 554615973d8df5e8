"""Shares a row of blocks out among stages."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, combinations_with_replacement, pairwise

#: A cut inside a layer must promise to save this share of a step, which is about what the cost model can tell.
WORTHWHILE = 0.02


def balance(seconds: Sequence[float], placement: Sequence[int], microbatches: int) -> list[int]:
    """The block that starts each stage. Each stage gets at least one."""
    row = _Row(seconds, placement, microbatches)
    return row.improved(row.most_alike())[:-1]


def balance_parts(
    seconds: Sequence[float], layers: Sequence[int], placement: Sequence[int], microbatches: int
) -> list[int]:
    """The part of a layer that starts each stage.

    `layers` are the indices of the parts that start a layer. Layers stay whole unless cutting one pays.
    """
    row = _Row(seconds, placement, microbatches)
    sums = [sum(seconds[first:last]) for first, last in pairwise([*layers, len(seconds)])]
    whole = [*(layers[index] for index in balance(sums, placement, microbatches)), len(seconds)]
    if len(layers) == len(seconds):
        return whole[:-1]
    parted = min(map(row.improved, (whole, row.most_alike())), key=row.merit)
    return (parted if row.merit(parted)[0] < (1 - WORTHWHILE) * row.merit(whole)[0] else whole)[:-1]


class _Row:
    """Scores and improves cuts of a row of blocks.

    A cut's `bounds` are the block that starts each stage, and then the number of blocks.
    """

    def __init__(self, seconds: Sequence[float], placement: Sequence[int], microbatches: int) -> None:
        self.ends, self.placement, self.microbatches = [0.0, *accumulate(seconds)], placement, microbatches

    def merit(self, bounds: Sequence[int]) -> tuple[float, float]:
        """Score a cut by its relative step time, then its unevenness; lower is better.

        The busiest rank sets the pace of every microbatch, and the slowest stage that of filling and draining.
        """
        ends, ranks = self.ends, max(self.placement) + 1
        loads, works = [0.0] * ranks, [ends[last] - ends[first] for first, last in pairwise(bounds)]
        for rank, work in zip(self.placement, works):
            loads[rank] += work
        # Rounded, so that equal layers tie; the squares then prefer the even spread.
        step = round((self.microbatches * max(loads) + (ranks - 1) * max(works)) / (ends[-1] or 1), 9)
        return step, sum(value**2 for value in (*loads, *works))

    def most_alike(self) -> list[int]:
        """The cut whose stages differ least, by dynamic programming."""
        ends, stages, blocks = self.ends, len(self.placement), len(self.ends) - 1
        best: dict[int, tuple[float, list[int]]] = {0: (0.0, [0])}
        for stage in range(1, stages + 1):
            best = {
                last: min(
                    (cost + (ends[last] - ends[first]) ** 2, [*bounds, last])
                    for first, (cost, bounds) in best.items()
                    if first < last
                )
                for last in range(stage, blocks - stages + stage + 1)
            }
        return best[blocks][1]

    def improved(self, bounds: list[int]) -> list[int]:
        """Move one block from any stage to any other, for as long as that helps."""
        while True:
            moves = [
                [bound + shift * (low <= place <= high) for place, bound in enumerate(bounds)]
                for low, high in combinations_with_replacement(range(1, len(self.placement)), 2)
                for shift in (-1, 1)
            ]
            better = min([bounds, *(move for move in moves if all(a < b for a, b in pairwise(move)))], key=self.merit)
            if better is bounds:
                return bounds
            bounds = better
