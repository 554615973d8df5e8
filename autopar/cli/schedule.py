"""`autopar schedule`: draw, check and export a pipeline schedule."""

from __future__ import annotations

import argparse
import json
import shutil
from pathlib import Path

from .. import schedules
from ..cost.schedule import time_schedule
from ..errors import ScheduleError
from ..report.chrome import write_trace
from ..report.schedule import grid, spans, svg


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "schedule",
        help="draw, check and export a pipeline schedule",
        description="Draw a pipeline schedule with its bubble and peak activations. Costs are units: a forward, an "
        "input gradient and a weight gradient take 1, a whole backward 2, and communication nothing.",
    )
    parser.add_argument("schedule", metavar="NAME|FILE.csv", help=f"{', '.join(schedules.NAMES)}, or a CSV file")
    parser.add_argument("--ranks", type=int, metavar="P", help="ranks in the pipeline")
    parser.add_argument("--microbatches", type=int, metavar="M", help="microbatches in a step")
    parser.add_argument("--stages-per-rank", type=int, metavar="V", help="for the looped schedules (default: 2)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON instead of the grid")
    parser.add_argument("--csv", type=Path, metavar="OUT", help="write torch's compute_only format")
    parser.add_argument("--comms-csv", type=Path, metavar="OUT", help="write torch's compute_comms format")
    parser.add_argument("--trace", type=Path, metavar="OUT", help="write a Chrome trace, at 1 ms a unit")
    parser.add_argument("--svg", type=Path, metavar="OUT", help="write a picture")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    schedule = _load(args)
    compute = schedule.compute_only()
    timing = time_schedule(compute)
    if args.csv:
        schedules.write(compute, args.csv)
    if args.comms_csv:
        schedules.write(schedules.lower(schedule), args.comms_csv)
    if args.trace:
        write_trace(spans(compute, timing, scale=1e-3), args.trace)
    if args.svg:
        args.svg.write_text(svg(compute), encoding="utf-8")
    if args.json:
        figures = {
            "schedule": schedule.name,
            "ranks": schedule.ranks,
            "stages": schedule.stages,
            "microbatches": schedule.microbatches,
            "makespan": timing.makespan,
            "bubble": timing.bubble,
            "peak_activations": timing.peak_activations,
        }
        print(json.dumps(figures))
    else:
        print(grid(compute, shutil.get_terminal_size((120, 24)).columns))
    return 0


def _load(args: argparse.Namespace) -> schedules.Schedule:
    path = Path(args.schedule)
    if not path.suffix and path.name == args.schedule:
        name = schedules.canonical_name(args.schedule)
        if args.ranks is None or args.microbatches is None:
            raise ScheduleError(f"{name} needs its size.\nAdd, for example, --ranks 4 --microbatches 8.")
        return schedules.generate(name, args.ranks, args.microbatches, args.stages_per_rank)
    schedule = schedules.read(path)
    for option, asked, found in (
        ("--ranks", args.ranks, {schedule.ranks}),
        ("--microbatches", args.microbatches, {schedule.microbatches}),
        ("--stages-per-rank", args.stages_per_rank, {len(schedule.stages_of(r)) for r in range(schedule.ranks)}),
    ):
        if asked is not None and found != {asked}:
            has = " or ".join(map(str, sorted(found)))
            raise ScheduleError(f"{option} is {asked}, but {path} has {has}.\nLeave {option} out: the file decides.")
    return schedule
