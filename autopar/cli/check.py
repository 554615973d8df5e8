"""`autopar check`: train a step on local CPU ranks, and hold it against one plain process."""

from __future__ import annotations

import argparse
import dataclasses
import json

import torch

from ..checking import check
from ..errors import CheckError
from .arguments import add_model_arguments, add_strategy_arguments, example_for, model_factory, strategy_from


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "check",
        help="train a step on local CPU ranks against one plain process",
        description="Train a step on local CPU ranks and in one plain process. If the two differ, name the parameter "
        "and the pass at fault, and exit with status 1.",
    )
    add_model_arguments(parser)
    add_strategy_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    strategy = strategy_from(args)
    torch.manual_seed(0)
    model = model_factory(args)()
    try:
        result = check(model, strategy, example_for(args, model), args.world_size)
    except CheckError as error:
        if args.json:
            facts = {"parameter": error.parameter, "pass": error.pass_name, "message": str(error)}
            print(json.dumps({"equal": False} | facts))
        raise
    print(json.dumps({"equal": True} | dataclasses.asdict(result)) if args.json else result)
    return 0
