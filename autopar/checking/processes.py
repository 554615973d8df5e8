"""Runs a closure on local CPU ranks.

They are forked, as a DataLoader's workers are, so the closure may hold what no other process could import: classes
and passes from a notebook, from a function's body, or from a script that has no `__main__` guard.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..distributed.control.address import INTERFACE, loopback_interface
from ..errors import Error, RankError, UsageError
from ..torch_compat.distributed import process_groups

T = TypeVar("T")


def on_ranks(world_size: int, work: Callable[[int], T]) -> list[T]:
    """Fork the ranks, run `work(rank)` on each, and return the results.

    If one fails, its error is raised here. No process outlives the call.
    """
    if "fork" not in multiprocessing.get_all_start_methods():
        raise UsageError("autopar.check forks its ranks, which this platform cannot do. Run it on Linux, or in WSL.")
    context = multiprocessing.get_context("fork")
    processes, waiting, results, echoes = [], dict[Any, int](), dict[int, T](), list[Error]()
    with tempfile.TemporaryDirectory(prefix="autopar-check-") as folder, contextlib.ExitStack() as pipes:
        try:
            for rank in range(world_size):
                ours, theirs = context.Pipe()
                waiting[pipes.enter_context(ours)] = rank
                with theirs:
                    process = context.Process(target=_rank, args=(rank, world_size, folder, theirs, [*waiting], work))
                    process.start()
                processes.append(process)
            while waiting:
                for pipe in wait(waiting):
                    rank = waiting.pop(pipe)
                    try:
                        error, results[rank] = pickle.loads(pipe.recv_bytes())  # type: ignore[union-attr]
                    except EOFError:
                        raise RankError(f"Rank {rank} of the check died. Try a smaller model or fewer ranks.") from None
                    if isinstance(error, RankError):  # it may only report another rank's error, which says more
                        echoes.append(error)
                    elif error:
                        raise error
        finally:
            for process in processes:
                process.kill()
                process.join()
                process.close()
    if echoes:
        raise echoes[0]
    return [results[rank] for rank in range(world_size)]


def forks_can_differentiate() -> bool:
    """Whether a fork of this process can use autograd. It cannot once autograd has started a thread for a device.

    A CUDA build starts one even with no GPU, if it has made fake tensors before.
    """

    def differentiate() -> None:
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device="cpu", requires_grad=True).backward()

    if torch.version.cuda is None or not hasattr(os, "fork"):
        return True
    differentiate()
    if (child := os.fork()) == 0:
        try:
            differentiate()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _rank(
    rank: int, world_size: int, folder: str, pipe: Connection, inherited: list[Connection], work: Callable[[int], Any]
) -> None:
    # What the parent made has lost its threads, so it must be neither used nor destroyed here.
    gc.freeze()
    torch.set_num_threads(1)
    parents_groups = process_groups()
    for other in inherited:
        other.close()
    os.environ[INTERFACE] = loopback_interface()
    os.environ.pop("AUTOPAR_DUMP", None)
    try:
        if parents_groups:
            dist.destroy_process_group()
        store = dist.FileStore(os.path.join(folder, "store"), world_size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
        pipe.send_bytes(pickle.dumps((None, work(rank))))
    except Error as error:
        pipe.send_bytes(pickle.dumps((error, None)))
    except BaseException:
        pipe.send_bytes(pickle.dumps((Error(f"Rank {rank} of the check failed:\n{traceback.format_exc()}"), None)))
    with contextlib.suppress(OSError):
        pipe.poll(None)  # until the parent is done or gone: the others may still need this rank's sockets
    os._exit(0)


_SERVE = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from autopar.checking.processes import serve
serve(sys.argv[1])
"""


def without_gpus(work: Callable[[], T]) -> T:
    """Run a closure in a new interpreter that sees no GPU. Once autograd has seen one, a fork cannot use autograd."""
    try:
        import cloudpickle
    except ImportError:
        raise UsageError(
            "On a machine with a GPU, autopar.check needs cloudpickle to send the model to its CPU ranks. "
            "Run `pip install cloudpickle`, or hide the GPUs with CUDA_VISIBLE_DEVICES=''."
        ) from None
    try:
        request = pickle.dumps(sys.path) + cloudpickle.dumps(work)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"autopar.check cannot send the model and its passes to another process: {error}. "
            f"Hide the GPUs with CUDA_VISIBLE_DEVICES='', so that it need not."
        ) from error
    with tempfile.TemporaryDirectory(prefix="autopar-check-") as folder:
        reply = Path(folder, "reply")
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([sys.executable, "-P", "-c", _SERVE, reply], input=request, env=environment, check=False)
        if not reply.exists():
            raise Error("The check's process failed, with the error that it printed above.")
        failure, result = pickle.loads(reply.read_bytes())
    if failure:
        raise failure
    return result


def serve(reply: str) -> None:
    outcome: tuple[Error | None, object]
    try:
        outcome = None, pickle.load(sys.stdin.buffer)()
    except Error as error:
        outcome = error, None
    Path(reply).write_bytes(pickle.dumps(outcome))
