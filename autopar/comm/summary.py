"""Join all ranks' timing logs: latency and bandwidth for each operation and size, and who waits for whom."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import torch.distributed as dist

from ..distributed.log import LogKey, logger, resolve


class Timings(NamedTuple):
    """One rank's calls of one key."""

    calls: int
    total: float
    recent: list[float]


@dataclass(frozen=True)
class SummaryRow:
    """The calls of one name, size and group size. Times are one rank's, averaged over those that took part."""

    name: str
    nbytes: int
    group_size: int
    count: int
    total_ms: float
    mean_ms: float
    algbw_gbps: float
    busbw_gbps: float
    communication_ms: float | None = None  # these two are totals, and None where no two ranks' records match
    waiting_ms: float | None = None


@dataclass(frozen=True)
class Summary:
    """What `log_summary` prints. With straggler figures, `waited_ms` and `late_ms` have an entry for each rank."""

    rows: tuple[SummaryRow, ...]
    waited_ms: tuple[float, ...] = ()
    late_ms: tuple[float, ...] = ()
    #: For each rank and each layer, the pairs of a token and an expert that the rank has computed.
    expert_loads: tuple[tuple[int, ...], ...] = ()

    @property
    def straggler(self) -> int | None:
        """The rank that others waited for most, less what it lost by waiting itself."""
        net = [late - waited for late, waited in zip(self.late_ms, self.waited_ms)]
        return net.index(max(net)) if net and max(net) > 0 else None

    def __str__(self) -> str:
        if not self.rows:
            return "No communication was logged. Turn the log on with comm.configure(enabled=True)."
        table = [["operation", "bytes", "ranks", "count", "total ms", "mean ms", "algbw Gbit/s", "busbw Gbit/s"]]
        if self.late_ms:
            table[0] += ["comm. ms", "mean", "waiting ms", "mean"]
        for row in self.rows:
            figures: list[float | None] = [row.total_ms, row.mean_ms, row.algbw_gbps, row.busbw_gbps]
            for total in (row.communication_ms, row.waiting_ms) if self.late_ms else ():
                figures += [total, None if total is None else total / row.count]
            cells = ["-" if figure is None else f"{figure:.3f}" for figure in figures]
            table.append([row.name, f"{row.nbytes:,}", str(row.group_size), str(row.count), *cells])
        first, *widths = (max(map(len, column)) for column in zip(*table))
        lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table]
        if (rank := self.straggler) is not None:
            lines.append(
                f"Straggler: rank {rank} arrived {self.late_ms[rank]:.1f} ms late in all, and waited "
                f"{self.waited_ms[rank]:.1f} ms itself. The longest that a rank waited is {max(self.waited_ms):.1f} ms."
            )
        return "\n".join([*lines, *self._load_lines()])

    def _load_lines(self) -> Iterator[str]:
        totals = list(map(sum, self.expert_loads))
        for rank, loads in enumerate(self.expert_loads) if any(totals) else ():
            yield (
                f"Load on the experts of rank {rank}: {sum(loads):,} tokens, {sum(loads) / fmean(totals):.2f} times "
                f"the mean. Layer {loads.index(max(loads))} has most, {max(loads):,}."
            )


def log_summary(show_straggler: bool = False, *, reset: bool = False) -> Summary:
    """Print all ranks' timings on rank 0, and return them on every rank. Collective. `reset` then empties the log."""
    mine = {}
    for key, series in logger.snapshot().items():
        recent = [resolve(seconds) for seconds in series.recent]
        mine[key] = Timings(series.count, series.earlier_seconds + sum(recent), recent)
    loads = dict(logger.loads)
    if reset:
        logger.reset()
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    logs: list[Any] = [(mine, loads)] * size
    if size > 1:
        dist.gather_object((mine, loads), logs if rank == 0 else None, dst=0)
    box: list[Any] = [None]
    if rank == 0:
        timings, counters = zip(*logs)
        box = [replace(summarize(timings, show_straggler), expert_loads=_by_layer(counters))]
    if size > 1:
        dist.broadcast_object_list(box, src=0)
    if rank == 0:
        print(box[0], flush=True)
    return box[0]


def _by_layer(loads: Sequence[dict[int, int]]) -> tuple[tuple[int, ...], ...]:
    layers = range(max(max(own, default=-1) for own in loads) + 1)
    return tuple(tuple(own.get(layer, 0) for layer in layers) for own in loads) if layers else ()


def summarize(logs: Sequence[dict[LogKey, Timings]], show_straggler: bool) -> Summary:
    """Make the summary of the ranks' `logs`, which need not hold the same keys or counts."""
    waited, late = [0.0] * len(logs), [0.0] * len(logs)
    waiting_share: dict[tuple[int, LogKey], float] = {}
    for members in _matches(logs) if show_straggler else ():
        series = [logs[rank][key] for rank, key in members]
        if len({timings.calls for timings in series}) == 1:
            calls = list(zip(*(timings.recent for timings in series)))
        else:  # calls cannot be paired, so each rank's mean stands for them
            shortest = min(len(timings.recent) for timings in series)
            calls = [tuple(fmean(timings.recent) for timings in series)] * shortest
        # All finish together, so the last to arrive has the shortest latency, and the first the longest.
        least, most = sum(map(min, calls)), sum(map(max, calls))
        for (rank, key), own in zip(members, map(sum, zip(*calls))):
            waited[rank] += (own - least) * 1e3
            late[rank] += (most - own) * 1e3
            waiting_share[rank, key] = 1 - least / own if own else 0.0
    kinds = defaultdict(list)
    for rank, log in enumerate(logs):
        for key, timings in log.items():
            kinds[key.name, key.nbytes, len(key.ranks), key.operation].append(
                (rank, timings, waiting_share.get((rank, key)))
            )
    rows = tuple(_row(*kind, kinds[kind]) for kind in sorted(kinds))
    return Summary(rows, tuple(waited), tuple(late)) if show_straggler else Summary(rows)


def _matches(logs: Sequence[dict[LogKey, Timings]]) -> Iterator[list[tuple[int, LogKey]]]:
    """Yield the records that different ranks made of the same transfers."""
    matches: dict[object, list[tuple[int, LogKey]]] = defaultdict(list)
    for rank, log in enumerate(logs):
        for key in log:
            if key.operation not in ("send", "recv"):
                matches[key].append((rank, key))
            elif len(key.ranks) == 2:  # in a larger group, the record does not say who the peer was
                upwards = (rank == min(key.ranks)) == (key.operation == "send")
                matches[key.nbytes, frozenset(key.ranks), upwards].append((rank, key))
    for members in matches.values():
        if len({rank for rank, _ in members}) == len(members) > 1:
            yield members


def _row(
    name: str, nbytes: int, size: int, operation: str, records: list[tuple[int, Timings, float | None]]
) -> SummaryRow:
    ranks = len({rank for rank, _, _ in records})
    latencies = sorted(seconds for _, timings, _ in records for seconds in timings.recent)
    trim = len(latencies) // 10
    mean = fmean(latencies[trim : len(latencies) - trim])
    algbw = nbytes * 8 / mean / 1e9 if mean else 0.0
    total = sum(timings.total for _, timings, _ in records) * 1e3 / ranks
    waits = [timings.total * share for _, timings, share in records if share is not None]
    waiting = sum(waits) * 1e3 / ranks if waits else None
    count = round(sum(timings.calls for _, timings, _ in records) / ranks)
    busbw = algbw * _bus_factor(operation, size)
    return SummaryRow(
        name,
        nbytes,
        size,
        count,
        total,
        mean * 1e3,
        algbw,
        busbw,
        None if waiting is None else total - waiting,
        waiting,
    )


def _bus_factor(operation: str, size: int) -> float:
    """The factor from algorithm bandwidth to bus bandwidth, as in nccl-tests.

    With it a figure can be compared with a link's speed, whatever the group's size.
    """
    if operation == "all_reduce":
        return 2 * (size - 1) / size
    if operation in ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"):
        return (size - 1) / size
    return 1.0
