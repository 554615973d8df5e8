"""Race autopar's checkpoints under ZeRO-3 against torch.distributed.checkpoint under FSDP2.

  tools/bench_checkpoint.py                  the reference model, with AdamW's state, on 2 ranks
  tools/bench_checkpoint.py --scaling        autopar alone, at one size and at ten times that

Both sync what they write. Loads read from the page cache, into a fresh optimizer, and are checked afterwards.
A missed target is only reported.
"""

import argparse
import dataclasses
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from benchmark import BenchmarkError, launch
from benchmark.links import LINKS, connect
from benchmark.workloads import ADAMW, WORKLOADS, Workload, blocks

MIB = 1 << 20


class Contender:
    """Lives on a rank. Each timed method returns its seconds."""

    def __init__(self, rank: launch.Rank, workload: Workload, path: Path) -> None:
        self.rank, self.path = rank, path
        self.model = self.distribute(workload.model(rank.device))
        self.optimizer = self.fresh_optimizer()
        self.model(**dataclasses.replace(workload, rows=1, length=8).batch(0, rank.index, rank.device)).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def fresh_optimizer(self):
        import torch

        return torch.optim.AdamW(self.model.parameters(), **ADAMW)

    def timed(self, work: Callable[[], object]) -> float:
        import torch

        torch.distributed.barrier()
        start = time.perf_counter()
        self.result = work()
        if self.rank.device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def sums(self) -> list[float]:
        state = self.optimizer.state
        tensors = [t for p in self.model.parameters() for t in (p, state[p]["exp_avg"], state[p]["exp_avg_sq"])]
        return [self.local(tensor).sum().item() for tensor in tensors]

    def save(self) -> float:
        return self.timed(self.write)

    def stall(self) -> float:
        seconds = self.timed(lambda: self.write(wait=False))
        self.result.result()
        return seconds

    def load(self) -> float:
        expected = self.sums()
        for parameter in self.model.parameters():
            self.local(parameter).zero_()
        self.optimizer = self.fresh_optimizer()
        seconds = self.timed(self.read)
        if self.sums() != expected:
            raise BenchmarkError("The load did not restore what was saved.")
        return seconds

    def save_memory(self) -> int:
        import gc

        from benchmark.probes import Memory

        gc.collect()
        return Memory(self.rank.device).peak_bytes(self.write)


class Autopar(Contender):
    def distribute(self, model):
        import autopar

        return autopar.compile(model, autopar.Strategy(zero=3))

    def local(self, tensor):
        return getattr(tensor, "local", tensor).detach()

    def write(self, wait=True):
        import autopar

        return autopar.save(self.path, self.model, self.optimizer, wait=wait)

    def read(self):
        import autopar

        autopar.load(self.path, self.model, self.optimizer)


class Torch(Contender):
    def distribute(self, model):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.rank.device.partition(":")[0], (self.rank.world_size,))
        for module in [*blocks(model), model]:
            fully_shard(module, mesh=mesh)
        return model

    def local(self, tensor):
        return tensor.detach().to_local()

    def state(self):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer)))

    def write(self):
        import torch.distributed.checkpoint as dcp

        dcp.save(self.state(), storage_writer=dcp.FileSystemWriter(self.path, sync_files=True))

    def read(self):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import set_state_dict

        dcp.load(state := self.state(), checkpoint_id=self.path)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


@dataclasses.dataclass(frozen=True)
class Figures:
    size: int
    memory: int
    seconds: dict[str, list[float]]

    def median(self, what: str) -> float:
        return statistics.median(self.seconds[what])


def measure(entries: dict[str, tuple[type, Workload]], folder: Path, args: argparse.Namespace) -> dict[str, Figures]:
    """Entries take turns. Each save goes to an empty directory, and a time is the slowest rank's."""
    with ExitStack() as stack:
        endpoints = stack.enter_context(connect(LINKS["loopback"], args.ranks))
        paths = {name: folder / str(index) for index, name in enumerate(entries)}
        groups = {
            name: stack.enter_context(launch.Ranks(endpoints, kind, workload, paths[name], device=args.device))
            for name, (kind, workload) in entries.items()
        }

        def call(name: str, what: str) -> float:
            if what != "load":
                shutil.rmtree(paths[name], ignore_errors=True)
            return max(groups[name].call(what))

        seconds: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in entries}
        for turn in range(1 + args.rounds):
            for name in list(entries)[:: 1 if turn % 2 else -1]:
                for what in ("save", "load", "stall") if entries[name][0] is Autopar else ("save", "load"):
                    figure = call(name, what)
                    if turn:  # the first warms up
                        seconds[name][what].append(figure)
        memory = {name: int(call(name, "save_memory")) for name in entries}
        sizes = {name: sum(f.stat().st_size for f in paths[name].rglob("*") if f.is_file()) for name in entries}
        return {name: Figures(sizes[name], memory[name], seconds[name]) for name in entries}


def target(label: str, value: float, limit: float) -> None:
    print(f"{label:44} {value:6.2f}   at most {limit:<5.3g} {'met' if value <= limit else 'MISSED'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scaling", action="store_true", help="compare two sizes, instead of two contenders")
    parser.add_argument("--ranks", type=int, default=2, choices=range(1, 65), metavar="N")
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 100), metavar="N")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--folder", type=Path, help="a directory on the disk to measure; default: the temporary one")
    args = parser.parse_args()
    reference = WORKLOADS["reference"]
    launch.preload([reference.module, "autopar", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"])
    if args.scaling:
        sizes = {f"autopar {n}x": dict(num_hidden_layers=2 * n, vocab_size=2048 * n) for n in (1, 10)}
        entries = {n: (Autopar, dataclasses.replace(reference, config=reference.config | s)) for n, s in sizes.items()}
    else:
        entries = {"autopar": (Autopar, reference), "torch": (Torch, reference)}
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        results = measure(entries, Path(folder), args)
    for name, figures in results.items():
        print(f"{name}: {figures.size / MIB:.0f} MiB on disk, a save takes {figures.memory / MIB:.1f} MiB more memory")
        for what, times in figures.seconds.items():
            print(f"  {what:6} {figures.median(what):.3f} s  ({min(times):.3f} to {max(times):.3f})")
    first, second = results.values()
    for what in ("save", "load"):
        if args.scaling:
            target(f"{what}, large / small", second.median(what) / first.median(what), second.size / first.size)
        else:
            target(f"{what}, autopar / torch", first.median(what) / second.median(what), 1.1)
    ours = second if args.scaling else first
    target("stall of a background save / blocking save", ours.median("stall") / ours.median("save"), 0.25)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, OSError) as error:
        raise SystemExit(error) from None
