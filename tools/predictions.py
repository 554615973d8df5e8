"""Hold the cost model and the automatic strategy to real runs on two CPU ranks.

For each model and link, a hand-picked grid of strategies and the automatic choices under a loose and a tight memory
limit all live in the same two processes, and take turns. The shaped link needs root.
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmark import BenchmarkError
from benchmark.launch import Rank, Ranks, preload
from benchmark.links import LINKS, connect
from benchmark.workloads import Workload

_LLAMA = dict(num_hidden_layers=4, hidden_size=256, intermediate_size=704, num_attention_heads=4, vocab_size=2048)
_GPT2 = dict(n_layer=3, n_embd=320, n_head=5, vocab_size=2048, n_positions=128, bos_token_id=0, eos_token_id=0)
_NO_DROPOUT = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
MODELS = {
    "llama": Workload("llama", "llama", _LLAMA, 4, 128, rank_gib=1),
    "gpt2": Workload("gpt2", "gpt2", _GPT2 | _NO_DROPOUT, 2, 128, rank_gib=1),
}
GRID = (
    {"zero": 0},
    {"zero": 1},
    {"zero": 2},
    {"zero": 3},
    {"zero": 2, "recompute": "selective"},
    {"zero": 2, "recompute": "full"},
    {"zero": 3, "recompute": "full"},
)
#: The tight limit lies this far from the grid's least measured peak to its default strategy's.
TIGHTNESS = 0.5
TARGETS = {"choice": 0.05, "time": 0.15, "wire": 0.02, "peak": 0.10}


@dataclass
class Result:
    """Each figure is the worse rank's. A pair is the measured figure, then the predicted one."""

    name: str
    strategy: dict
    limit: int | None
    seconds: tuple[float, float]
    wire: tuple[int, int]
    peak: tuple[int, int]


class Contenders:
    """Lives in each rank."""

    def __init__(self, rank: Rank, workload: Workload) -> None:
        self.workload, self.batch = workload, workload.batch(0, rank.index)
        self.trainings: dict = {}

    def add(self, name: str, fields: dict) -> tuple[int, int]:
        from benchmark.footprint import Training

        import autopar

        example = self.batch if fields.get("auto") else None
        training = Training(lambda: autopar.compile(self.workload.model(), fields, example=example), self.batch)
        self.trainings[name] = training
        return training.footprint()

    def time(self, name: str, steps: int) -> list[float]:
        """The first step has no refresh of weights to wait for, so it does not count."""
        training, moments = self.trainings[name], []
        for _ in range(steps + 1):
            training.step()
            moments.append(time.perf_counter())
        training.settle()
        return [later - earlier for earlier, later in itertools.pairwise(moments)]

    def predict(self, name: str) -> dict:
        """An automatic choice has its own calibration. The grid is given the first of them."""
        import autopar

        own, first = (autopar.explain(self.trainings[n].model) for n in (name, "auto, loose"))
        report = own if own.choice else autopar.explain(self.trainings[name].model, first.prediction.hardware)
        return report.to_dict() | {"calibrated": asdict(report.prediction.hardware)}


def race(model: str, link: str, rounds: int, steps: int) -> tuple[list[Result], dict]:
    with connect(LINKS[link]) as endpoints, Ranks(endpoints, "predictions:Contenders", MODELS[model]) as ranks:
        footprints = {}

        def add(name: str, fields: dict) -> None:
            footprints[name] = tuple(map(max, zip(*ranks.call("add", name, fields))))

        for fields in GRID:
            add(" ".join(f"{key}={value}" for key, value in fields.items()), fields)
        least = min(peak for _, peak in footprints.values())
        limits = {"auto, loose": 2**32, "auto, tight": int(least + TIGHTNESS * (footprints["zero=1"][1] - least))}
        for name, limit in limits.items():
            add(name, {"auto": True, "memory_limit": limit})
        times: dict[str, list[float]] = {name: [] for name in footprints}
        for turn in range(rounds):
            for name in list(times)[:: -1 if turn % 2 else 1]:
                times[name] += map(statistics.mean, zip(*ranks.call("time", name, steps)))
        reports = {name: ranks.call("predict", name)[0] for name in times}
    results = [
        Result(
            name,
            report["strategy"],
            limits.get(name),
            (statistics.median(times[name]), report["step_seconds"]),
            (footprints[name][0], report["wire_bytes"]),
            (footprints[name][1], report["peak_bytes"]),
        )
        for name, report in reports.items()
    ]
    return results, reports["auto, loose"]["calibrated"]


def judge(results: list[Result]) -> list[str]:
    """Print the table, and return the targets that were missed."""
    misses = []
    print(f"{'':46}{'step':>8} {'peak':>10}   predicted / measured: time   wire   peak")
    for result in results:
        pairs = {"time": result.seconds, "wire": result.wire, "peak": result.peak}
        ratios = {key: predicted / measured for key, (measured, predicted) in pairs.items()}
        figures = f"{result.seconds[0] * 1000:5.0f} ms {result.peak[0] / 2**20:6.1f} MiB"
        print(f"{result.name:46}{figures}{'':22}" + "".join(f"{ratio:7.3f}" for ratio in ratios.values()))
        misses += [f"{result.name}: predicted {key}" for key, ratio in ratios.items() if abs(ratio - 1) > TARGETS[key]]
    for result in (result for result in results if result.limit):
        best = min((r for r in results if not r.limit and r.peak[0] <= result.limit), key=lambda r: r.seconds[0])
        ratio = result.seconds[0] / best.seconds[0]
        print(f"{result.name}: {result.strategy}")
        print(f"  {ratio:.3f} of the grid's best ({best.name}); {result.peak[0] / result.limit:.1%} of the limit")
        misses += [f"{result.name}: slower than the grid"] * (ratio > 1 + TARGETS["choice"])
        misses += [f"{result.name}: over the limit"] * (result.peak[0] > result.limit)
    return misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--link", choices=LINKS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=4, help="turns for each contender")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a turn")
    parser.add_argument("--json", type=Path, metavar="OUT", help="write the figures here too")
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1:
        parser.error("--rounds and --steps must be 1 or more")
    preload(["autopar", "scipy.optimize", *(workload.module for workload in MODELS.values())])
    misses, figures = [], {}
    for model in args.model or MODELS:
        for link in args.link or LINKS:
            print(f"\n{model} over {link}", flush=True)
            try:
                results, hardware = race(model, link, args.rounds, args.steps)
            except BenchmarkError as error:
                sys.exit(str(error))
            misses += [f"{model} over {link}, {miss}" for miss in judge(results)]
            figures[f"{model} over {link}"] = {"hardware": hardware, "results": list(map(asdict, results))}
    if args.json:
        args.json.write_text(json.dumps(figures, indent=1), encoding="utf-8")
    print("\n" + "\n".join(["Missed:", *misses] if misses else ["Every target was met."]))
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
