"""`autopar calibrate`: measure this machine, and save the result as a hardware file."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from ..comm.discovery import discover
from ..comm.launch import init_distributed, local_device
from ..cost.calibrate import calibrate
from ..cost.hardware import Hardware, Link
from ..distributed.control.plane import ControlPlane
from ..errors import LaunchError, UsageError
from .arguments import count

_TIMEOUT = 120
_MOST_LOCAL_RANKS = 64


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "calibrate",
        help="measure this machine, and write a hardware file",
        description="Measure compute rates and links, for `autopar plan --hardware FILE`. To measure the network too, "
        "start it on several machines, as you would a training script: torchrun ... -m autopar calibrate.",
    )
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE.json", help="default: hardware.json")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE.json", help="the same as FILE.json")
    parser.add_argument(
        "--world-size", "--ranks", type=count, metavar="N", help="ranks to start here (default: one for each GPU, or 2)"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    path = args.output or args.file or Path("hardware.json")
    if path.suffix.lower() != ".json" or not path.parent.is_dir() or path.is_dir():
        raise UsageError(f"Cannot write {str(path)!r}: give a name that ends in .json, in a folder that exists.")
    ranks, most = args.world_size or torch.cuda.device_count() or 2, torch.cuda.device_count() or _MOST_LOCAL_RANKS
    if discover(os.environ):
        if args.world_size:
            raise UsageError("--world-size has no effect under a launcher, which starts the ranks. Leave it out.")
        init_distributed(timeout=_TIMEOUT)
        _measure(path, args.json)
    elif ranks > most:
        raise UsageError(f"--world-size {ranks} is more than the {most} ranks that can be started on this machine.")
    else:
        with tempfile.TemporaryDirectory() as folder:
            try:
                torch.multiprocessing.spawn(_local_rank, (ranks, folder, path, args.json), ranks)
            except (
                torch.multiprocessing.ProcessRaisedException,
                torch.multiprocessing.ProcessExitedException,
            ) as error:
                raise LaunchError(f"Calibration failed: {str(error).strip().splitlines()[-1]}") from None
    return 0


def _local_rank(rank: int, ranks: int, folder: str, path: Path, as_json: bool) -> None:
    os.environ["LOCAL_RANK"] = str(rank)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as torchrun does
    init_distributed(timeout=_TIMEOUT, rank=rank, world_size=ranks, store=dist.FileStore(f"{folder}/store", ranks))
    _measure(path, as_json)


def _measure(path: Path, as_json: bool) -> None:
    control = ControlPlane(_TIMEOUT)
    hardware = calibrate(local_device(), control)
    if dist.get_rank() == 0:
        hardware.save(path)
        summary = f"{_summary(hardware, dist.get_world_size())}\nWrote {path}."
        print(json.dumps(dataclasses.asdict(hardware)) if as_json else summary, flush=True)
    control.check_equal("the end of calibration").result()
    control.close()
    dist.destroy_process_group()


def _summary(hardware: Hardware, ranks: int) -> str:
    def link(figures: Link, measured: bool) -> str:
        text = f"{figures.bandwidth / 1e9:,.2f} GB/s, latency {figures.latency * 1e6:,.0f} us"
        return text if measured else f"{text} (a preset: no two ranks shared this link)"

    rows = {
        "float32": f"{hardware.float32_flops / 1e9:,.0f} GFLOP/s",
        "bfloat16": f"{hardware.half_flops / 1e9:,.0f} GFLOP/s",
        "memory": f"{hardware.memory / 2**30:.1f} GiB at {hardware.memory_bandwidth / 1e9:,.0f} GB/s",
        "within a node": link(hardware.intra, hardware.node_size > 1),
        "between nodes": link(hardware.inter, ranks > hardware.node_size),
    }
    return "\n".join(f"{name:<15}{text}" for name, text in rows.items())
