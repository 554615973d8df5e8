"""Measure what one validation costs: its time in steps of the eager path, and its peak memory against a step's.

  tools/validation_cost.py             the reference model on 2 CPU ranks, under ZeRO-1, ZeRO-3 and a pipeline

The eager step is the same model's under the same stage of ZeRO, with the root named in `opaque`. Times are medians.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmark import BenchmarkError, launch
from benchmark.links import LINKS, connect
from benchmark.workloads import ADAMW, WORKLOADS, Workload

STRATEGIES: list[dict[str, Any]] = [{"zero": 1}, {"zero": 3}, {"zero": 3, "recompute": "full"}, {"pipeline": 2}]
REPEATS = 3


class Costs(NamedTuple):
    """Of a step, and of a validation."""

    step_seconds: float
    validation_seconds: float
    step_peak: int
    validation_peak: int


class Meter:
    """Lives on a rank."""

    def __init__(self, rank: launch.Rank, workload: Workload, strategy: dict[str, Any]) -> None:
        import torch
        from benchmark.probes import Memory

        import autopar

        warnings.simplefilter("ignore", autopar.OpaqueWarning)
        self.memory, self.batch = Memory(), workload.batch(0, rank.index)
        self.model = autopar.compile(workload.model(), strategy)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **ADAMW)
        self.step()

    def step(self) -> None:
        self.model(**self.batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def during_a_validation(self, measure: Callable[[Callable[[], object]], Any]) -> Any:
        """Take a step whose capture counts as new, and return what `measure` makes of its validation."""
        from unittest.mock import patch

        from autopar.runtime.model import forward_of

        validator, found = forward_of(self.model).engine.validator, []
        validate = validator.validate
        validator._records.clear()
        with patch.object(validator, "validate", lambda *args: found.append(measure(lambda: validate(*args)))):
            self.step()
        return found[0] if found else 0

    def measure(self) -> Costs:
        steps = [seconds(self.step) for _ in range(REPEATS)]
        validations = [self.during_a_validation(seconds) for _ in range(REPEATS)]
        peaks = self.memory.peak_bytes(self.step), self.during_a_validation(self.memory.peak_bytes)
        return Costs(statistics.median(steps), statistics.median(validations), *peaks)

    def step_seconds(self) -> float:
        return statistics.median(seconds(self.step) for _ in range(REPEATS))


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=("reference", "gpt2", "tiny"), default="reference")
    workload = WORKLOADS[parser.parse_args().workload]
    launch.preload([workload.module, "autopar"])

    def on_ranks(strategy: dict[str, Any], method: str) -> list[Any]:
        with connect(LINKS["loopback"]) as endpoints, launch.Ranks(endpoints, Meter, workload, strategy) as ranks:
            return ranks.call(method)

    eager = {zero: max(on_ranks({"zero": zero, "opaque": [""]}, "step_seconds")) for zero in (1, 3)}
    for strategy in STRATEGIES:
        costs = Costs(*map(max, zip(*on_ranks(strategy, "measure"))))
        print(
            f"{strategy}: {costs.validation_seconds:.2f} s, which is "
            f"{costs.validation_seconds / eager[strategy.get('zero', 1)]:.2f} eager steps and "
            f"{costs.validation_seconds / costs.step_seconds:.2f} of its own; peak {costs.validation_peak / 2**20:.0f} "
            f"MiB against a step's {costs.step_peak / 2**20:.0f}",
            flush=True,
        )


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, OSError) as error:
        raise SystemExit(error) from None
