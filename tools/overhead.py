"""Measure what the timing log and the checks between ranks cost, as shares of a real training step.

  tools/overhead.py                    the reference model on 2 CPU ranks, under ZeRO-2, ZeRO-3 and a pipeline

Steps vary by more than either costs, so no two step times are compared. During real steps, the CPU time of every entry
into the logging and checking code is added up, on all threads. The checks are also charged one round trip for each
header, as if none overlapped computation. Figures are the worse rank's. A missed target is only reported.
"""

import argparse
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmark import BenchmarkError, launch
from benchmark.links import LINKS, connect
from benchmark.workloads import ADAMW, WORKLOADS, Workload

STRATEGIES = {"zero=2": {"zero": 2}, "zero=3": {"zero": 3}, "pipeline=2": {"pipeline": 2}}
LOG_LIMIT, CHECKS_LIMIT = 0.02, 0.01
ROUND_TRIPS = 200


class Costs(NamedTuple):
    """For one step."""

    seconds: float
    records: float
    log_cpu: float
    headers: float
    checks_cpu: float
    round_trip: float

    @property
    def log_share(self) -> float:
        return self.log_cpu / self.seconds

    @property
    def checks_share(self) -> float:
        return (self.checks_cpu + self.headers * self.round_trip) / self.seconds


@contextmanager
def charging(methods: dict[type, list[str]]) -> Iterator[list[float]]:
    """Yield a list that receives the CPU time of each outermost call of these methods."""
    charges: list[float] = []
    inside: set[int] = set()

    def charged(method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if (thread := threading.get_ident()) in inside:
                return method(*args, **kwargs)
            inside.add(thread)
            began = time.thread_time()
            try:
                return method(*args, **kwargs)
            finally:
                charges.append(time.thread_time() - began)
                inside.remove(thread)

        return call

    with ExitStack() as stack:
        for owner, names in methods.items():
            for name in names:
                stack.enter_context(patch.object(owner, name, charged(getattr(owner, name))))
        yield charges


class Meter:
    """Lives on a rank."""

    def __init__(self, rank: launch.Rank, workload: Workload, strategy: dict[str, int]) -> None:
        import torch

        import autopar

        self.rank, self.workload = rank.index, workload
        self.model = autopar.compile(workload.model(), strategy)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **ADAMW)
        self.step(0)

    def step(self, number: int) -> float:
        batch, began = self.workload.batch(number, self.rank), time.perf_counter()
        self.model(**batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter() - began

    def measure(self, steps: int) -> Costs:
        from autopar.distributed.control.plane import ControlPlane, PendingHeader
        from autopar.distributed.log import Logger, configure, logger
        from autopar.runtime.model import forward_of
        from autopar.runtime.recorder import Recorder

        control = forward_of(self.model).engine.control
        (thread,) = (thread for thread in threading.enumerate() if thread.name == "autopar-control")
        clock = time.pthread_getcpuclockid(thread.ident)
        configure(enabled=True)
        with (
            charging({Logger: ["wants", "record", "add"], Recorder: ["timer", "span"]}) as log,
            charging(
                {ControlPlane: ["check_equal", "all_gather_object", "wait", "check"], PendingHeader: ["result"]}
            ) as checks,
        ):
            before = time.clock_gettime(clock)
            seconds = min(self.step(1 + number) for number in range(steps))
            checks.append(time.clock_gettime(clock) - before)
        counts = {key: series.count / steps for key, series in logger.snapshot().items()}
        headers = sum(count for key, count in counts.items() if key.operation == "header")
        trips = []
        for _ in range(ROUND_TRIPS):
            began = time.perf_counter()
            control.check_equal("a round trip").result()
            trips.append(time.perf_counter() - began)
        trip = statistics.median(trips)
        return Costs(seconds, sum(counts.values()), sum(log) / steps, headers, sum(checks) / steps, trip)


def verdict(share: float, limit: float) -> str:
    return f"{share:.2%} of the step, under {limit:.0%}: {'met' if share < limit else 'MISSED'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=("reference", "gpt2", "tiny"), default="reference")
    parser.add_argument("--steps", type=int, default=3, choices=range(1, 100), metavar="N")
    args = parser.parse_args()
    workload = WORKLOADS[args.workload]
    launch.preload([workload.module, "autopar"])
    for name, strategy in STRATEGIES.items():
        with connect(LINKS["loopback"]) as endpoints, launch.Ranks(endpoints, Meter, workload, strategy) as ranks:
            costs = ranks.call("measure", args.steps)
        log, checks = max(costs, key=lambda c: c.log_share), max(costs, key=lambda c: c.checks_share)
        print(f"{name}: the fastest step takes {min(c.seconds for c in costs) * 1e3:.0f} ms")
        print(
            f"  log     {log.records:.0f} records, "
            f"{log.log_cpu * 1e3:.2f} ms of CPU: {verdict(log.log_share, LOG_LIMIT)}"
        )
        print(
            f"  checks  {checks.headers:.0f} headers of {checks.round_trip * 1e3:.2f} ms, "
            f"{checks.checks_cpu * 1e3:.2f} ms of CPU: {verdict(checks.checks_share, CHECKS_LIMIT)}",
            flush=True,
        )


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, OSError) as error:
        raise SystemExit(error) from None
