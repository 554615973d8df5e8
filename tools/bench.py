"""Race autopar against its peers: step time, memory, bytes sent and loss.

  tools/bench.py                           the sharding suite, on both links (the shaped one needs root)
  tools/bench.py --suite pipeline --link loopback
  tools/bench.py --suite tensor
  tools/bench.py --suite context --workload long --link 1gbit
  tools/bench.py --suite expert --workload mixtral --link 1gbit
  tools/bench.py --suite auto --link 1gbit
  tools/bench.py --suite memory --workload vocabulary --link loopback
  tools/bench.py --only fsdp2 autopar:zero=3 autopar:zero=3,grad_bucket_mb=8
  tools/bench.py --device cuda
  tools/bench.py --device null             the host's time for a GPU's step; needs a CUDA build of torch, and no GPU
  tools/bench.py --host --workload narrow  CPU time, where layers are so small that overhead shows

It fails if a contender fails, strays from the others' losses or goes round the link. A missed target is only reported.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import signal
import sys
from pathlib import Path

from benchmark import BenchmarkError, host, launch, report, rounds, targets
from benchmark.contenders import PEERS, SUITES, Contender
from benchmark.links import LINKS, connect
from benchmark.results import Setting
from benchmark.workloads import WORKLOADS, Workload


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def output(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError("must name a file in a folder that exists")
    return Path(text)


def parse_arguments() -> argparse.Namespace:
    peers = (f"  {kind}:{','.join(f'{key}={value}' for key, value in PEERS[kind].items())}" for kind in PEERS)
    epilog = "\n".join(["contenders, with their defaults:", "  autopar:<any fields of Strategy>", *peers])
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    who = parser.add_mutually_exclusive_group()
    who.add_argument("--suite", nargs="+", choices=SUITES, help="default: sharding, gpu on CUDA, or the host's")
    who.add_argument("--only", nargs="+", metavar="CONTENDER", help="these contenders instead of a suite")
    parser.add_argument("--workload", choices=WORKLOADS, help="default: reference, or one for the device")
    parser.add_argument("--length", type=positive, help="tokens in a row; the default is the workload's")
    parser.add_argument("--link", nargs="+", choices=LINKS, help="default: both, or loopback on CUDA")
    parser.add_argument("--device", choices=("cpu", "cuda", "null"), default="cpu")
    parser.add_argument("--host", action="store_true", help="race the host's CPU time, as --device null always does")
    parser.add_argument("--ranks", nargs="+", type=positive, help="default: 2; on CUDA 1, then every GPU or 2 on one")
    parser.add_argument("--rounds", type=positive, help="turns for each contender; the default is the workload's")
    parser.add_argument("--steps", type=positive, help="timed steps in a turn; the default is the workload's")
    parser.add_argument("--json", type=output, metavar="FILE")
    parser.add_argument("--plot", type=output, metavar="FILE.svg")
    arguments = parser.parse_args()
    arguments.host |= arguments.device == "null"
    if arguments.host and (arguments.link or arguments.plot or arguments.device == "cuda"):
        parser.error("the race of host time takes no --link, --plot or --device cuda")
    if arguments.plot and arguments.plot.suffix.lower() not in (".svg", ".png", ".pdf"):
        parser.error("--plot writes .svg, .png or .pdf")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install '.[bench]'")
    return arguments


def choose_contenders(arguments: argparse.Namespace) -> list[Contender]:
    usual = {"cpu": "small" if arguments.host else "sharding", "cuda": "gpu", "null": "host"}
    suites = arguments.suite or [usual[arguments.device]]
    names = arguments.only or [name for suite in suites for name in SUITES[suite]]
    contenders = [Contender.parse(name) for name in dict.fromkeys(names)]
    if any(contender.needs_deepspeed for contender in contenders) and not importlib.util.find_spec("deepspeed"):
        print("Skipping DeepSpeed, which is not installed: pip install '.[deepspeed]'", file=sys.stderr)
        contenders = [contender for contender in contenders if not contender.needs_deepspeed]
    if not contenders:
        raise BenchmarkError("No contender is left to run.")
    return contenders


def free_gpu_bytes() -> list[int]:
    with connect(LINKS["loopback"], 1) as endpoints, launch.Ranks(endpoints, "benchmark.session:Machine") as ranks:
        [gpus] = ranks.call("gpu_bytes")
    if not gpus:
        raise BenchmarkError("torch sees no CUDA device. Leave out --device cuda.")
    return gpus


def race_hosts(arguments: argparse.Namespace, contenders: list[Contender], workload: Workload) -> None:
    turns, steps, results = arguments.rounds or workload.rounds, arguments.steps or workload.steps, {}
    device = "cpu" if arguments.device == "cpu" else "cuda"
    with host.null_gpu() if device == "cuda" else contextlib.nullcontext():
        for world_size in arguments.ranks or [2]:
            results[world_size] = host.race(contenders, workload, device, world_size, turns, steps)
            where = "CPUs" if device == "cpu" else "the null GPU, a stand-in that says nothing of a GPU's speed"
            print(
                f"## Host time of {workload.name}, {world_size} ranks on {where}\n\n{host.as_text(results[world_size])}"
            )
    if arguments.json:
        data = {size: {name: run._asdict() for name, run in runs.items()} for size, runs in results.items()}
        arguments.json.write_text(json.dumps(data, indent=1))


def main() -> int:
    arguments = parse_arguments()
    device, contenders = arguments.device, choose_contenders(arguments)
    if not importlib.util.find_spec("transformers"):
        raise BenchmarkError("The workloads need transformers: pip install '.[bench]'")
    usual = {"cpu": "narrow" if arguments.host else "reference", "cuda": "llama-1b", "null": "llama-8b"}
    workload = WORKLOADS[arguments.workload or usual[device]]
    workload = dataclasses.replace(workload, length=arguments.length or workload.length)
    modules = [module for contender in contenders for module in contender.modules(device)]
    launch.preload(["benchmark.session", "transformers.models.auto.modeling_auto", workload.module, *modules])
    if arguments.host:
        race_hosts(arguments, contenders, workload)
        return 0
    gpus = free_gpu_bytes() if device == "cuda" else []
    settings = [
        Setting(workload, LINKS[link], world_size, device)
        for world_size in arguments.ranks or ([1, max(2, len(gpus))] if gpus else [2])
        for link in arguments.link or (["loopback"] if gpus else LINKS)
    ]
    for setting in settings:
        if setting.link.bytes_per_second:  # better to learn now that it cannot be made than after the first contest
            with connect(setting.link, setting.world_size):
                pass

    contests, problems = [], []
    for setting in settings:
        room = sum(gpus[: setting.world_size]) or rounds.available_bytes()
        turns, steps = arguments.rounds or workload.rounds, arguments.steps or workload.steps
        contests.append(rounds.compete(setting, contenders, turns, steps, room))
        print(report.as_text(contests[-1]), flush=True)
        problems += [f"FAILED ({setting}) {problem}" for problem in targets.problems(contests[-1])]
        if arguments.json:
            arguments.json.write_text(json.dumps([report.as_data(contest) for contest in contests], indent=1))
    if arguments.plot:
        report.plot(contests, arguments.plot)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except BenchmarkError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
