"""`autopar passes`: list the passes in the order in which they run, and the installed plugins."""

from __future__ import annotations

import argparse
import inspect
import json

from ..errors import PassError
from ..passes.registry import BUILT_IN, Pass, find, pass_order, plugin_names
from .arguments import add_strategy_arguments, strategy_from


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "passes",
        help="list the passes in order, and the installed plugins",
        description="List the passes that a strategy runs, in order, and the installed plugins that it does not name.",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_strategy_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    strategy = strategy_from(args)
    running = {step.name: _summary(step) for step in pass_order(strategy.passes)}
    idle, broken = {}, {}
    for name in (name for name in plugin_names() if name not in running):
        try:
            idle[name] = _summary(find(name))
        except PassError as error:
            broken[name] = str(error)
    if args.json:
        passes = [{"name": name, "built_in": name in BUILT_IN, "summary": text} for name, text in running.items()]
        print(json.dumps({"passes": passes, "available": idle, "broken": broken}))
        return 0
    width = max(map(len, [*running, *idle, *broken]))
    for number, (name, text) in enumerate(running.items(), 1):
        print(f"{number:2}  {name:{width}}  {'' if name in BUILT_IN else '(plugin) '}{text}".rstrip())
    for title, plugins in (("Installed, and run if named in --passes:", idle), ("Installed, but broken:", broken)):
        if plugins:
            print("", title, *(f"    {name:{width}}  {text}".rstrip() for name, text in plugins.items()), sep="\n")
    return 0


def _summary(step: Pass) -> str:
    return (inspect.getdoc(step.rewrite) or "").partition("\n")[0]
