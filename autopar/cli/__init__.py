"""The `autopar` command.

Each subcommand is a module whose `register(subparsers)` adds its parser and sets `run`, a function from the parsed
arguments to the exit status. Slow imports belong inside `run`, so that no subcommand pays for another's.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from ..errors import Error
from . import calibrate, check, checkpoint, passes, plan, schedule

__all__ = ["main"]

_COMMANDS = (plan, calibrate, check, passes, schedule, checkpoint)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status: 1 for a refused input, 2 for a wrong command line."""
    parser = argparse.ArgumentParser(prog="autopar", description="Plan and inspect parallel PyTorch training.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(subparsers)
    try:
        args = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        status = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough; keep Python's last flush quiet too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        print(f"autopar: {message}", file=sys.stderr)
        return 1
    return status
