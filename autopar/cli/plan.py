"""`autopar plan`: what a strategy would cost, with no cluster and no weights."""

from __future__ import annotations

import argparse
import atexit
import gc
import json

import torch

from .. import api
from ..capture.collector import collecting_rarely
from ..cost.hardware import PRESETS, as_hardware
from ..cost.memory import OPTIMIZERS
from ..report.planning import explain
from ..strategy.options import from_fields
from . import arguments


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "plan",
        help="predict a strategy's memory, time and traffic",
        description="Predict one rank's memory, step time and traffic. The model is built without weights.",
    )
    arguments.add_model_arguments(parser)
    parser.add_argument(
        "--hardware",
        default="h100",
        metavar="NAME|FILE",
        help=f"{', '.join(PRESETS)}, or a file from `autopar calibrate` (default: h100)",
    )
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw", help="default: adamw, the fused one")
    parser.add_argument(
        "--auto", action="store_true", help="search the fields not given, and print the result as a strategy file"
    )
    arguments.add_strategy_arguments(parser)
    parser.set_defaults(run=run)


@collecting_rarely()
def run(args: argparse.Namespace) -> int:
    atexit.register(gc.freeze)  # or the exit would spend seconds on collecting the plan
    strategy = from_fields(arguments.fields_from(args) | ({"auto": True} if args.auto else {}))
    hardware = as_hardware(args.hardware)
    with torch.device("meta"):
        model = arguments.model_factory(args)()
    plan = api.plan(model, strategy, arguments.example_for(args, model), args.world_size, hardware=hardware)
    report = explain(plan, optimizer=args.optimizer)
    if args.json:
        print(json.dumps(report.to_dict(), allow_nan=False))
    elif report.choice:
        print(report.choice.toml(), "", *(f"# {line}".rstrip() for line in str(report).splitlines()), sep="\n")
    else:
        print(report)
    return 0
