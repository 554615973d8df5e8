"""Ranks that start in a moment, forked from a preloaded server, and wait between calls."""

import ctypes
import datetime
import gc
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

from . import BenchmarkError
from .links import Endpoint

PR_SET_PDEATHSIG = 1
TIMEOUT_SECONDS = 900


class RankError(BenchmarkError):
    """A rank raised, died or hung."""


@dataclass(frozen=True)
class Rank:
    index: int
    world_size: int
    device: str
    endpoint: Endpoint


def preload(modules: Iterable[str] = ()) -> None:
    """Have the fork server import torch and `modules`. Call it once, before the first launch."""
    tools = Path(__file__).resolve().parents[1]
    # The server does not inherit sys.path. The checkout comes first, as that is the autopar being measured.
    path = [str(tools.parent), str(tools), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(PYTHONPATH=os.pathsep.join(path), OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    # autopar sets these for itself. They spare any contender page faults, so all get them.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(32 * 2**20), MALLOC_TRIM_THRESHOLD_=str(512 * 2**20))
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # it tidies up after killed ranks, loudly
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", *modules])


class Ranks:
    """A process group in which each rank holds `factory(rank, *args)`, whose methods `call` runs.

    `factory` is picklable, or "module:name" to keep the module's imports out of this process.
    """

    def __init__(self, endpoints: Sequence[Endpoint], factory: Callable | str, *args: Any, device: str = "cpu") -> None:
        context = multiprocessing.get_context("forkserver")
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        try:
            for index in range(len(endpoints)):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs, index, endpoints, device, factory, args))
                process.start()
                theirs.close()
                self._pipes.append(ours)
                self._processes.append(process)
            port = self._replies()[0]
            self._ask(port)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *args: Any) -> list[Any]:
        """Run the method on all ranks at once, and return each rank's result."""
        return self._ask((method, args))

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes):
            process.join()
            pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, message: object) -> list[Any]:
        try:
            for pipe in self._pipes:
                pipe.send(message)
        except ConnectionError:
            raise RankError("a rank died while it waited, perhaps for lack of memory") from None
        return self._replies()

    def _replies(self) -> list[Any]:
        waiting = {pipe: index for index, pipe in enumerate(self._pipes)}
        replies, deadline = {}, time.monotonic() + TIMEOUT_SECONDS
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            if not ready:
                raise RankError(f"ranks {list(waiting.values())} gave no answer in {TIMEOUT_SECONDS} s")
            for pipe in ready:
                index = waiting.pop(pipe)
                try:
                    succeeded, replies[index] = pipe.recv()
                except (EOFError, ConnectionError):
                    raise RankError(f"rank {index} died, perhaps for lack of memory") from None
                if not succeeded:
                    raise RankError(f"rank {index} raised:\n{replies[index]}")
        return [replies[index] for index in sorted(replies)]


def _serve(
    pipe: Connection, index: int, endpoints: Sequence[Endpoint], device: str, factory: Callable | str, args: tuple
) -> None:
    gc.freeze()  # or each collection walks, and so copies, everything that the server imported
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the directing process ends us
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries' chatter stays out of the tables
    try:
        rank = _join(pipe, index, endpoints, device)
        held = (pkgutil.resolve_name(factory) if isinstance(factory, str) else factory)(rank, *args)
        pipe.send((True, None))
        while True:
            method, args = pipe.recv()
            pipe.send((True, getattr(held, method)(*args)))
    except (EOFError, BrokenPipeError):
        os._exit(1)
    except Exception:
        pipe.send((False, traceback.format_exc()))
        pipe.poll(None)  # leaving now would make the other ranks fail first, with a less useful error
        os._exit(1)


def _join(pipe: Connection, index: int, endpoints: Sequence[Endpoint], device: str) -> Rank:
    import torch
    import torch.distributed as dist

    endpoints[index].enter()
    torch.set_num_threads(1)
    world_size, local_rank, master = len(endpoints), index, endpoints[0].address
    if device == "cuda":
        gpus = torch.cuda.device_count()
        # Unless NCCL takes the ranks for separate machines, it refuses two on one GPU and goes round a shaped link.
        if world_size > gpus or endpoints[index].interface != "lo":
            os.environ.update(
                NCCL_HOSTID=f"rank-{index}", NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1"
            )
        local_rank = index % gpus
        device = f"cuda:{local_rank}"
        torch.cuda.set_device(device)
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    store = dist.TCPStore(master, 0, world_size, True, timeout, wait_for_workers=False) if index == 0 else None
    pipe.send((True, store.port if index == 0 else None))
    port = pipe.recv()
    if index > 0:
        store = dist.TCPStore(master, port, world_size, False, timeout)
    os.environ.update(RANK=str(index), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(world_size))
    os.environ.update(MASTER_ADDR=master, MASTER_PORT=str(port))
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, store=store, rank=index, world_size=world_size, timeout=timeout)
    return Rank(index, world_size, device, endpoints[index])
