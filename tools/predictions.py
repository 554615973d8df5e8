"""Hold the cost model and the automatic strategy to real runs on two CPU ranks.

For each model and link, a hand-picked grid of strategies and the automatic choices under a loose and a tight memory
limit all live in the same two processes, and take turns. Heats find the grid's fastest that fit each limit. They then
meet the automatic choices in a final with fresh timings, since the least of many noisy times is too low. The final goes
on until the interval of each ratio is narrower than the question, or its rounds are used up.
The shaped link needs root.
"""

import argparse
import itertools
import json
import math
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import NormalDist, fmean, median

from benchmark import BenchmarkError
from benchmark.launch import Rank, Ranks, preload
from benchmark.links import LINKS, connect
from benchmark.workloads import Workload

_LLAMA = dict(num_hidden_layers=4, hidden_size=256, intermediate_size=704, num_attention_heads=4, vocab_size=2048)
_GPT2 = dict(n_layer=3, n_embd=320, n_head=5, vocab_size=2048, n_positions=128, bos_token_id=0, eos_token_id=0)
_NO_DROPOUT = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
_LONG = _LLAMA | dict(num_hidden_layers=2, hidden_size=128, intermediate_size=352, vocab_size=512)
_MIXTRAL = _LLAMA | dict(num_hidden_layers=2, intermediate_size=352, num_key_value_heads=2, num_local_experts=8)
MODELS = {
    "llama": Workload("llama", "llama", _LLAMA, 4, 128, rank_gib=1),
    "gpt2": Workload("gpt2", "gpt2", _GPT2 | _NO_DROPOUT, 2, 128, rank_gib=1),
    "long": Workload("long", "llama", _LONG, 1, 2048, rank_gib=1),
    "mixtral": Workload("mixtral", "mixtral", _MIXTRAL, 4, 128, rank_gib=1),
}
SETTINGS = (("llama", "1gbit"), ("gpt2", "loopback"), ("long", "loopback"), ("mixtral", "1gbit"))
AUTO = {"auto": True, "tensor": "auto", "expert": "auto"}
LOOSE = 2**32
GRID = (
    {"zero": 0},
    {"zero": 1},
    {"zero": 1, "recompute": "none", "grad_bucket_mb": 2, "param_bucket_mb": 2},
    {"zero": 2},
    {"zero": 3},
    {"zero": 3, "memory_limit": LOOSE},  # keeps its weights gathered for backward
    {"zero": 2, "recompute": "selective"},
    {"zero": 2, "recompute": "full"},
    {"zero": 3, "recompute": "full"},
    {"tensor": 2},
    {"tensor": 2, "recompute": "full"},
)
OF_MIXTURES = ({"expert": 2}, {"expert": 2, "recompute": "selective"}, {"expert": 2, "recompute": "full"})
#: The tight limit lies this far from the grid's least measured peak to its default strategy's.
TIGHTNESS = 0.5
FINALISTS = 2  # of the grid, for each limit
BLOCK = 20  # rounds between two looks at the intervals
CONFIDENCE = 0.95
TARGETS = {"choice": 0.05, "time": 0.15, "wire": 0.02, "peak": 0.10, "calibration": 10}


@dataclass
class Result:
    """Bytes are the worse rank's. Times are seconds for a step: one for each round, or for each calibration."""

    name: str
    limit: int | None  # of an automatic choice
    wire: int
    peak: int
    heats: list[float] = field(default_factory=list)
    final: list[float] = field(default_factory=list)
    predicted_seconds: list[float] = field(default_factory=list)
    report: dict = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return median(self.final or self.heats)

    def errors(self) -> dict[str, float]:
        """Predicted over measured."""
        return {
            "time": median(self.predicted_seconds) / self.seconds,
            "wire": self.report["wire_bytes"] / self.wire,
            "peak": self.report["peak_bytes"] / self.peak,
        }


def paired(choice: Result, rival: Result) -> tuple[float, float, float]:
    """The median over the final's rounds of one's time over the other's, between the ends of its interval.

    The ends are the order statistics that a sign test gives, so a few slow rounds do not move them.
    """
    ratios = sorted(ours / theirs for ours, theirs in zip(choice.final, rival.final))
    spread = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * math.sqrt(len(ratios)) / 2
    outside = max(0, math.floor(len(ratios) / 2 - spread))
    return ratios[outside], median(ratios), ratios[-1 - outside]


def strongest_rival(choice: Result, results: list[Result]) -> Result:
    rivals = [each for each in results if each.final and not each.limit and each.peak <= choice.limit]
    return max(rivals, key=lambda rival: paired(choice, rival)[1])


def is_settled(choice: Result, results: list[Result]) -> bool:
    low, _, high = paired(choice, strongest_rival(choice, results))
    return high - low < TARGETS["choice"]


@dataclass
class Race:
    name: str
    results: list[Result]
    calibrations: list[dict]


class Contenders:
    """Lives in each rank."""

    def __init__(self, rank: Rank, workload: Workload) -> None:
        self.workload, self.batch = workload, workload.batch(0, rank.index)
        self.trainings: dict = {}
        self.machines: list = []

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

    def calibrate(self) -> dict:
        import torch

        from autopar.cost.calibrate import calibrate

        control, started = next(iter(self.trainings.values())).model.forward.engine.control, time.perf_counter()
        self.machines.append(calibrate(torch.device("cpu"), control))
        return {"seconds": time.perf_counter() - started, **asdict(self.machines[-1])}

    def predict(self, name: str) -> list[dict]:
        import autopar

        return [autopar.explain(self.trainings[name].model, machine).to_dict() for machine in self.machines]


def race(model: str, link: str, heats: int, rounds: int, steps: int) -> Race:
    with connect(LINKS[link]) as endpoints, Ranks(endpoints, "predictions:Contenders", MODELS[model]) as ranks:
        started = time.perf_counter()

        def note(doing: str) -> None:
            print(f"{model}, {link}, {time.perf_counter() - started:3.0f} s: {doing}", file=sys.stderr)

        def add(name: str, fields: dict, limit: int | None = None) -> Result:
            note(f"compiling {name}")
            return Result(name, limit, *map(max, zip(*ranks.call("add", name, fields))))

        def take_turns(results: list[Result], turn: int, stage: str) -> None:
            if turn % BLOCK == 0:
                note(f"{stage}, round {turn + 1}")
            for result in results[:: -1 if turn % 2 else 1]:
                getattr(result, stage).append(median(map(fmean, zip(*ranks.call("time", result.name, steps)))))

        grid = [add(_brief(fields), fields) for fields in GRID + OF_MIXTURES * (model == "mixtral")]
        least, default = min(result.peak for result in grid), grid[GRID.index({"zero": 1})].peak
        limits = {"loose": LOOSE, "tight": int(least + TIGHTNESS * (default - least))}
        chosen = [add(name, AUTO | {"memory_limit": limit}, limit) for name, limit in limits.items()]
        for turn in range(heats):
            take_turns(grid, turn, "heats")
        ranked = sorted(grid, key=lambda result: result.seconds)
        finalists, calibrations = [], [ranks.call("calibrate")[0]]
        for choice in chosen:
            rivals = [result for result in ranked if result.peak <= choice.limit][:FINALISTS]
            finalists += [result for result in (rivals[0], choice, *rivals[1:]) if result not in finalists]
        for turn in range(rounds):
            take_turns(finalists, turn, "final")
            if (turn + 1) % BLOCK == 0 and all(is_settled(choice, finalists) for choice in chosen):
                break
        calibrations.append(ranks.call("calibrate")[0])
        for result in grid + chosen:
            reports = ranks.call("predict", result.name)[0]
            result.report, result.predicted_seconds = reports[0], [report["step_seconds"] for report in reports]
    return Race(f"{model}, {link}", grid + chosen, calibrations)


def _brief(fields: dict) -> str:
    return " ".join(f"{key}={f'({len(v)})' if isinstance(v, list) else v}" for key, v in fields.items())


def show(race: Race) -> None:
    print(f"\n{race.name:60}{'step':>8} {'peak':>10}   predicted / measured: time   wire   peak")
    for result in race.results:
        name = f"auto, {result.name}" if result.limit else result.name
        figures = f"{result.seconds * 1000:5.0f} ms {result.peak / 2**20:6.1f} MiB {'final' * bool(result.final):>7}"
        print(f"{name:60}{figures}{'':14}" + "".join(f"{ratio:7.3f}" for ratio in result.errors().values()), flush=True)


def judge(races: list[Race]) -> list[str]:
    """Print a row for each setting, and return the targets that were missed."""
    print("\n| Setting | Chosen | Grid's best that fits | Step, against it | Rounds | Peak, of the limit | Predicted |")
    print("|---" * 7 + "|")
    misses = []
    for race in races:
        for result in race.results:
            # The heats are too short, and too long before the calibrations, to hold a predicted time to.
            errors = {key: ratio for key, ratio in result.errors().items() if key != "time" or result.final}
            setting = f"{race.name}, {result.name}"
            misses += [f"{setting}: predicted {key}" for key, ratio in errors.items() if abs(ratio - 1) > TARGETS[key]]
            if not result.limit:
                continue
            rival = strongest_rival(result, race.results)
            low, ratio, high = paired(result, rival)
            fields = {"zero": 1} | result.report["strategy"]
            del fields["memory_limit"]
            print(
                f"| {setting} | `{_brief(fields)}` | `{rival.name}` | {ratio:.2f} ({low:.2f} to {high:.2f}) "
                f"| {len(result.final)} | {result.peak / result.limit:.0%} | {errors['time']:.2f} |"
            )
            misses += [f"{setting}: the interval is too wide"] * (not is_settled(result, race.results))
            misses += [f"{setting}: slower than the grid"] * (ratio > 1 + TARGETS["choice"])
            misses += [f"{setting}: over the limit"] * (result.peak > result.limit)
    seconds = [calibration["seconds"] for race in races for calibration in race.calibrations]
    print(f"\nCalibration took {min(seconds):.1f} to {max(seconds):.1f} s.")
    return misses + ["calibration: too slow"] * (max(seconds) > TARGETS["calibration"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: each, on one link")
    parser.add_argument("--link", choices=LINKS, action="append", help="default: all")
    parser.add_argument("--heats", type=int, default=5, help="turns for each strategy of the grid")
    parser.add_argument("--rounds", type=int, default=120, help="the most turns for each finalist")
    parser.add_argument("--steps", type=int, default=1, help="timed steps in a turn")
    parser.add_argument("--json", type=Path, metavar="OUT", help="write the figures here too")
    args = parser.parse_args()
    if min(args.heats, args.rounds, args.steps) < 1:
        parser.error("--heats, --rounds and --steps must be 1 or more")
    preload(["autopar", "networkx", *(workload.module for workload in MODELS.values())])
    races = []
    named = itertools.product(args.model or MODELS, args.link or LINKS)
    for model, link in named if args.model or args.link else SETTINGS:
        try:
            races.append(race(model, link, args.heats, args.rounds, args.steps))
        except BenchmarkError as error:
            sys.exit(str(error))
        show(races[-1])
        if args.json:
            args.json.write_text(json.dumps(list(map(asdict, races)), indent=1), encoding="utf-8")
    misses = judge(races)
    print("\n".join(["Missed:", *misses] if misses else ["Every target was met."]))
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
