"""Search for wrong numbers. Prints each fault, then how all cases ended. Exits with 1 if there is a fault.

`operators` and `modules` run the samples of torch's own tests against eager PyTorch. `programs` trains generated models
on two ranks against DDP.
"""

import argparse
import itertools
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist
from differential.verdicts import Result, Verdict


def _results(arguments: argparse.Namespace) -> Iterator[Result]:
    if arguments.kind == "programs":
        from differential.training import run_program

        return map(run_program, map(int, arguments.names) if arguments.names else range(arguments.count or 200))
    from differential import samples  # takes seconds

    known, run = (samples.MODULES, samples.run_module)
    if arguments.kind == "operators":
        known, run = (samples.OPERATORS, samples.run_operator)
    return itertools.chain.from_iterable(run(name, arguments.count or 2) for name in arguments.names or known)


def _rank(rank: int, size: int, store: str, arguments: argparse.Namespace) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    counts, faults = Counter[Verdict](), 0
    for result in _results(arguments):
        counts[result.verdict] += 1
        faults += result.is_fault
        if rank == 0 and (result.is_fault or arguments.verbose):
            print(f"{result.case}: {result.verdict}. {result.detail}", flush=True)
    if rank == 0:
        print(
            f"{counts.total()} cases: " + "; ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict), flush=True
        )
    dist.barrier()
    sys.exit(bool(faults))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["operators", "modules", "programs"])
    parser.add_argument("names", nargs="*", help="names of operators or modules, or seeds of programs; by default all")
    parser.add_argument("--count", type=int, help="samples for each name and form (2), or programs (200)")
    parser.add_argument("--verbose", action="store_true", help="print every case")
    arguments = parser.parse_args()
    size = 2 if arguments.kind == "programs" else 1
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_rank, (size, f"{folder}/store", arguments), size)
        except torch.multiprocessing.ProcessExitedException as error:
            sys.exit(error.exit_code if error.exit_code == 1 else str(error))


if __name__ == "__main__":
    main()
