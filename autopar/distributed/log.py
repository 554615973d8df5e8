"""The timing log: how long each transfer took on this rank."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

KEPT_CALLS = 10_000  # for each key; older ones still count in the totals

Seconds = float | Callable[[], float]


class LogKey(NamedTuple):
    """The key under which comparable calls are logged. `name` is the operation, unless the caller chose another."""

    name: str
    operation: str
    nbytes: int
    ranks: tuple[int, ...]


@dataclass
class Series:
    """The calls of one key."""

    count: int = 0
    earlier_seconds: float = 0.0
    recent: deque[Seconds] = field(default_factory=deque)


def resolve(seconds: Seconds) -> float:
    return seconds() if callable(seconds) else seconds


class Logger:
    """One rank's timing log: its records, and the options that `configure` describes."""

    def __init__(self) -> None:
        self.enabled = False
        self.prof_all = True
        self.prof_ops: frozenset[str] = frozenset()
        self.verbose = False
        self.debug = False
        self._lock = threading.Lock()
        self._series: dict[LogKey, Series] = {}
        #: By layer of experts, the pairs of a token and an expert that this rank has computed.
        self.loads: Counter[int] = Counter()

    def wants(self, name: str) -> bool:
        return self.enabled and (self.prof_all or name in self.prof_ops)

    def record(self, operation: str, nbytes: int, ranks: Sequence[int], seconds: Seconds) -> None:
        """Note one transfer among the world `ranks`, from any thread.

        `nbytes` is the whole buffer, as nccl-tests counts it. A callable is resolved when the summary is made, or
        when `KEPT_CALLS` later calls have pushed it out, so reading a CUDA event never stalls a step.
        """
        if self.wants(operation):
            self.add(LogKey(operation, operation, nbytes, tuple(ranks)), seconds)

    def add(self, key: LogKey, seconds: Seconds) -> None:
        with self._lock:
            if (series := self._series.get(key)) is None:
                series = self._series[key] = Series()
            series.count += 1
            series.recent.append(seconds)
            if len(series.recent) > KEPT_CALLS:
                series.earlier_seconds += resolve(series.recent.popleft())
        if self.verbose:
            took = "not timed yet" if callable(seconds) else f"{seconds * 1e3:.3f} ms"
            print(f"{key.name}: {key.nbytes} bytes, {len(key.ranks)} ranks, {took}")

    def add_load(self, layer: int, pairs: int) -> None:
        self.loads[layer] += pairs

    def snapshot(self) -> dict[LogKey, Series]:
        with self._lock:
            return {key: Series(old.count, old.earlier_seconds, old.recent.copy()) for key, old in self._series.items()}

    def reset(self) -> None:
        with self._lock:
            self._series.clear()
            self.loads.clear()


logger = Logger()


def configure(
    *,
    enabled: bool | None = None,
    prof_all: bool | None = None,
    prof_ops: Iterable[str] | None = None,
    verbose: bool | None = None,
    debug: bool | None = None,
) -> None:
    """Set up this rank's timing log. An option that is left out stays as it is.

    `enabled` turns the log on. It then times everything or, with `prof_all=False`, only the names in `prof_ops` and
    calls that pass `prof=True`. `verbose` prints a line for each call, and `debug` adds the caller's name to records.
    """
    for name, value in ("enabled", enabled), ("prof_all", prof_all), ("verbose", verbose), ("debug", debug):
        if value is not None:
            setattr(logger, name, value)
    if prof_ops is not None:
        logger.prof_ops = frozenset([prof_ops] if isinstance(prof_ops, str) else prof_ops)
