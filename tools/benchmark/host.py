"""Races the host's share of a step: CPU time, and on the null GPU launches, NCCL calls and memory as well.

The null GPU's kernels take no time and compute nothing. So its figures say whether a host could keep a GPU fed, and
nothing of a GPU's speed.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from .contenders import Contender
from .launch import Ranks
from .links import LINKS, connect
from .report import table
from .workloads import Workload

#: The null GPU's memory, which is only address space. It has room for DDP.
NULL_GPU_BYTES = 10**12


class HostRun(NamedTuple):
    """The means of some steps on one rank. Times are the CPU's, on all threads."""

    step_ms: float
    optimizer_ms: float
    launches: float
    nccl_calls: float
    allocated_gib: float
    reserved_gib: float
    first_step_s: float


HEADER = ("step, ms", "optimizer, ms", "launches", "NCCL calls", "allocated, GiB", "reserved, GiB", "first step, s")


@contextmanager
def null_gpu() -> Iterator[None]:
    """A block whose first launch, and so all later ones, runs on the null GPU."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from tests.null_gpu.build import build

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(build(Path(folder)), NULL_GPU_BYTES=str(NULL_GPU_BYTES))
        yield


def race(
    contenders: Sequence[Contender], workload: Workload, device: str, world_size: int, rounds: int, steps: int
) -> dict[str, HostRun]:
    """Return each contender's medians over the rounds, on its worse rank. Contenders take turns."""
    runs: dict[str, list[HostRun]] = {contender.name: [] for contender in contenders}
    with connect(LINKS["loopback"], world_size) as endpoints, ExitStack() as stack:
        alive = {}
        for contender in contenders:
            session = ("benchmark.host_session:HostSession", contender, workload)
            alive[contender.name] = stack.enter_context(Ranks(endpoints, *session, device=device))
        for round_ in range(rounds):
            for name in reversed(alive) if round_ % 2 else alive:
                runs[name].append(HostRun(*map(max, zip(*alive[name].call("run", steps)))))
    return {name: HostRun(*map(median, zip(*found))) for name, found in runs.items()}


def as_text(results: dict[str, HostRun]) -> str:
    """A table of the figures, each with its ratio to the first contender's. What was not measured is left out."""
    first = next(iter(results.values()))
    columns = [index for index, value in enumerate(first) if value]
    rows = [
        (
            name,
            *(
                f"{run[index]:.{0 if run[index] >= 100 else 1}f} ({run[index] / first[index]:.2f}x)"
                for index in columns
            ),
        )
        for name, run in results.items()
    ]
    return table(("contender", *(HEADER[index] for index in columns)), rows)
