"""For one way to share layers out: the rows in a call, the ZeRO stage, the shard degree, offload and pipelines."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ..strategy.options import OFFLOADS, Strategy
from .fitting import fit
from .trials import WORTHWHILE, Candidate, Trials, best_of, improves

#: What to give up when a layout nearly fits, the least harmful first.
_FRUGAL: tuple[dict[str, Any], ...] = (
    {"grad_bucket_mb": 2, "param_bucket_mb": 2},
    {"grad_bucket_mb": 2, "param_bucket_mb": 2, "prefetch": 0},
    {"grad_bucket_mb": 0, "param_bucket_mb": 0, "overlap": False},
)
_OFFLOADS = (["activations"], ["optimizer"], ["activations", "optimizer"], list(OFFLOADS))
_DEEPEST = 16
_MOST_SPLITS = 8


def best_layout(trials: Trials, team: Strategy) -> Candidate | None:
    """Return the best layout for a team's strategy: the fastest that fits, or else the leanest."""
    found = []
    if trials.pipelines or trials.auto.pipeline > 1:
        for pipeline in _pipelines(trials, team):
            found.append(fit(trials, pipeline, always=trials.auto.pipeline > 1))
    if trials.auto.pipeline == 1:
        found.insert(0, _offloading(trials, _best_without_pipeline(trials, team)))
    return best_of(found)


def _best_without_pipeline(trials: Trials, team: Strategy) -> Candidate | None:
    best, layouts = None, _layouts(trials, team)
    for calls in trials.batching.accumulations(team):
        found = _sweep(trials, [trials.make(layout, assumed_accumulation=calls) for layout in layouts])
        if best and not improves(best_of(found), best):
            break
        if not (best := best_of(found)) or not best.fits:
            break
        layouts = [candidate.strategy for candidate in found if candidate.fits]
    if best is None and layouts:
        calls = next(iter(trials.batching.accumulations(team)), 1)
        best = fit(trials, trials.make(team, zero=3, assumed_accumulation=calls), always=True)
    return best


def _sweep(trials: Trials, layouts: list[Strategy | None]) -> list[Candidate]:
    """Return the best candidate of each ZeRO stage. It stops at one that leaves nothing to gain."""
    stages, settled = dict[int, Candidate](), set[int]()
    for layout in filter(None, layouts):
        # Once a smaller group has not helped, only one that stays within a node may.
        in_node = (layout.shard_degree or math.inf) * layout.tensor <= trials.hardware.node_size
        if (in_node or layout.hierarchical or layout.zero not in settled) and (candidate := fit(trials, layout)):
            if improves(candidate, stages.get(layout.zero)):
                stages[layout.zero] = candidate
            if stages[layout.zero] is not candidate or not candidate.fits:
                settled.add(layout.zero)
            has_room = candidate.strategy.recompute == "auto" and candidate.step.peak < trials.limit
            if has_room and candidate.step.exposed < WORTHWHILE * candidate.step.seconds:
                break
    return list(stages.values())


def _layouts(trials: Trials, team: Strategy) -> list[Strategy]:
    ranks = trials.world_size // team.tensor
    degrees = _degrees(ranks, max(1, trials.hardware.node_size // team.tensor))
    choices = [{"zero": zero, "shard_degree": degree} for zero in (1, 2, 3) for degree in degrees]
    if 1 < (node := trials.hardware.node_size) < trials.world_size and team.tensor * team.expert == 1:
        choices += [{"zero": zero, "hierarchical": node} for zero in (1, 2)]
    choices.insert(0 if ranks == 1 else len(choices), {"zero": 0})
    layouts = dict.fromkeys(filter(None, (trials.make(team, pipeline=1, **choice) for choice in choices)))
    return list(layouts)[: 1 if ranks == 1 else None]  # with nobody to shard among, all are alike


def _degrees(ranks: int, node: int) -> list[int | None]:
    """All ranks, then ever smaller groups that lie within a node or fill whole ones."""
    degrees, last = list[int | None]([None]), ranks
    for degree in range(ranks // 2, 1, -1):
        aligned = degree % node == 0 or node % degree == 0
        if ranks % degree == 0 and aligned and (degree == node or degree * (2 if degree < node else 4) <= last):
            degrees.append(last := degree)
    return degrees


def _pipelines(trials: Trials, team: Strategy) -> Iterator[Strategy | None]:
    """Yield a pipeline of each depth, with as many stages and microbatches as make sense."""
    groups, auto = trials.world_size // (team.tensor * team.context), trials.auto
    layers = trials.sketcher.layer_count
    calls = [trials.make(team, assumed_accumulation=each) for each in trials.batching.accumulations(team)]
    sizes = [(trials.batching.rows(each), each) for each in filter(None, calls)]
    for rows, base in ([each for each in sizes if each[0] <= _MOST_SPLITS] or sizes[:1])[-1:]:
        for depth in [auto.pipeline] if auto.pipeline > 1 else range(2, _DEEPEST + 1):
            chunks = (len(auto.cuts) + 1) // depth or (2 if layers >= 2 * depth else 1)
            splits = min(rows, _MOST_SPLITS) if trials.splits else 1
            if auto.pipeline > 1 or (groups % depth == 0 and depth <= layers):
                fields = {"pipeline": depth, "microbatches": depth * splits, "schedule": "auto"}
                # A pinned schedule has its own number of stages.
                yield trials.make(base, stages_per_rank=chunks, **fields) or trials.make(base, **fields)


def _offloading(trials: Trials, best: Candidate | None) -> Candidate | None:
    """Try offload, if memory is short."""
    if not (best and best.fits) and (overall := trials.best()) and overall.fits:
        return best
    if best is None or (best.strategy.recompute == "auto" and best.step.peak < trials.limit):
        return best
    leanest = trials.make(best.strategy, zero=3, shard_degree=None) or best.strategy
    found = [best]
    for offload in _OFFLOADS if trials.hardware.device != "cpu" else ():
        # An update on the host is slow, and changes where the script finds its parameters.
        if offload == ["activations"] or not any(each.fits for each in found):
            found += filter(None, [fit(trials, trials.make(best.strategy if best.fits else leanest, offload=offload))])
    return best_of(found)


def try_frugal_knobs(trials: Trials) -> None:
    """Try smaller buckets and less overlap on the strategies that would be the best if they fitted."""
    best = trials.best()
    misses = sorted((each for each in trials.considered() if not each.fits), key=lambda each: each.excess)
    hopeful = [each for each in misses if not (best and best.fits) or each.pace < 0.98 * best.pace]
    for miss in [each for each in hopeful if each.strategy.pipeline == 1][: 1 if trials.sketcher.gap else 4]:
        if (leanest := fit(trials, trials.make(miss.strategy, **_FRUGAL[-1]), always=True)) and leanest.fits:
            for fields in _FRUGAL[:-1]:
                fit(trials, trials.make(miss.strategy, **fields))
