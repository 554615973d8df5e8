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
from ..errors import UsageError
from ..report.planning import explain
from ..report.rough import estimate_choice
from ..search.batches import MAX_GLOBAL_BATCH
from ..search.choice import Choice
from ..strategy.options import AutoStrategy, Strategy, from_fields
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
    parser.add_argument("--optimizer", choices=OPTIMIZERS, help="default: adamw, the fused one")
    parser.add_argument(
        "--auto", action="store_true", help="search the fields not given, and print the result as a strategy file"
    )
    parser.add_argument(
        "--global-batch",
        type=_tokens,
        metavar="TOKENS",
        help="the tokens of one step on all ranks; --auto then chooses the rows of a call, and the calls in a step",
    )
    parser.add_argument(
        "--quick", action="store_true", help="with --auto, print the search's estimate and do not plan it in full"
    )
    arguments.add_strategy_arguments(parser)
    parser.set_defaults(run=run)


def _tokens(text: str) -> int:
    if not (digits := text.replace(",", "").replace("_", "")).isdecimal() or not 0 < int(digits) <= MAX_GLOBAL_BATCH:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_GLOBAL_BATCH:,}")
    return int(digits)


def _strategy(args: argparse.Namespace) -> Strategy:
    fields = arguments.fields_from(args) | ({"auto": True} if args.auto else {})
    if args.optimizer and (fields.get("auto") or fields.get("memory_limit")):  # they depend on it
        if str(getattr(args, "assumed_optimizer", args.optimizer)).lower() != args.optimizer.lower():
            raise UsageError("--optimizer and --assumed-optimizer name two optimizers. Leave one out.")
        fields["assumed_optimizer"] = args.optimizer
    strategy = from_fields(fields)
    for flag in ("global_batch", "quick"):
        if getattr(args, flag) and not isinstance(strategy, AutoStrategy):
            raise UsageError(f"--{flag.replace('_', '-')} has no effect without --auto.")
    if args.global_batch and args.batch:
        raise UsageError("--global-batch chooses a rank's rows. Leave --batch out, or pin --assumed-accumulation.")
    return strategy


def _commented(choice: Choice, text: str) -> str:
    return "\n".join([choice.toml(), "", *(f"# {line}".rstrip() for line in text.splitlines())])


@collecting_rarely()
def run(args: argparse.Namespace) -> int:
    atexit.register(gc.freeze)  # or the exit would spend seconds on collecting the plan
    strategy, hardware = _strategy(args), as_hardware(args.hardware)
    with torch.device("meta"):
        model = arguments.model_factory(args)()
    request = model, strategy, arguments.example_for(args, model), args.world_size
    if args.quick:
        rough = estimate_choice(*request, hardware, args.global_batch)
        print(json.dumps(rough.to_dict(), allow_nan=False) if args.json else _commented(rough.choice, str(rough)))
        return 0
    report = explain(api.plan(*request, hardware=hardware, global_batch=args.global_batch), optimizer=args.optimizer)
    if args.json:
        print(json.dumps(report.to_dict(), allow_nan=False))
    elif report.choice:
        print(_commented(report.choice, str(report)))
    else:
        print(report)
    return 0
