"""Measure what one validation costs: its time in steps of the eager path, and its peak memory against a step's.

  tools/validation_cost.py             the reference model on 2 CPU ranks, under ZeRO-1, ZeRO-3 and a pipeline

The eager step is the same model's under the same stage of ZeRO, with the root named in `opaque`. The two take
turns, and a figure is the median of their ratios.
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
REPEATS = 5


class Costs(NamedTuple):
    """A validation's time in two kinds of step, and its peak beside a step's."""

    eager_steps: float
    own_steps: float
    step_peak: int
    validation_peak: int


class Meter:
    """Lives on a rank."""

    def __init__(self, rank: launch.Rank, workload: Workload, strategy: dict[str, Any]) -> None:
        from benchmark.probes import Memory

        self.workload, self.zero = workload, strategy.get("zero", 1)
        self.memory, self.batch = Memory(), workload.batch(0, rank.index)
        self.model, self.step = self.warmed_up(strategy)

    def warmed_up(self, strategy: dict[str, Any]) -> tuple[Any, Callable[[], None]]:
        """A compiled model, and a function that trains it for one more step."""
        import torch

        import autopar

        warnings.simplefilter("ignore", autopar.OpaqueWarning)
        model = autopar.compile(self.workload.model(), strategy)
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)

        def step() -> None:
            model(**self.batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        return model, step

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
        peaks = self.memory.peak_bytes(self.step), self.during_a_validation(self.memory.peak_bytes)
        _, eager_step = self.warmed_up({"zero": self.zero, "opaque": [""]})
        rounds = [(seconds(eager_step), self.during_a_validation(seconds), seconds(self.step)) for _ in range(REPEATS)]
        eager_steps = statistics.median(validation / eager for eager, validation, _ in rounds)
        return Costs(eager_steps, statistics.median(validation / own for _, validation, own in rounds), *peaks)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=("reference", "gpt2", "tiny"), default="reference")
    workload = WORKLOADS[parser.parse_args().workload]
    launch.preload([workload.module, "autopar"])
    for strategy in STRATEGIES:
        with connect(LINKS["loopback"]) as endpoints, launch.Ranks(endpoints, Meter, workload, strategy) as ranks:
            costs = Costs(*map(max, zip(*ranks.call("measure"))))
        print(
            f"{strategy}: {costs.eager_steps:.2f} eager steps and {costs.own_steps:.2f} of its own; "
            f"peak {costs.validation_peak / 2**20:.0f} MiB against a step's {costs.step_peak / 2**20:.0f}",
            flush=True,
        )


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, OSError) as error:
        raise SystemExit(error) from None
