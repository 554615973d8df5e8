"""Runs ranks on null GPUs, one each.

The library must be there when a process starts. So one process starts with it, imports what is slow, and forks ranks.
"""

import gc
import importlib
import multiprocessing
import os
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from unittest import mock

import torch

import autopar
from tests.null_gpu import checks, log
from tests.null_gpu.build import build
from tests.ranks import free_port

_TIMEOUT = 600


class NullGpus:
    def __init__(self, folder):
        variables = build(folder) | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        variables |= {"TRITON_CACHE_DIR": str(folder / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
        self._parent = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, variables):
            for name in ("CUDA_VISIBLE_DEVICES", "NCCL_LAUNCH_ORDER_IMPLICIT"):
                os.environ.pop(name, None)
            self._parent.submit(_preload).result()

    def run(self, world_size, case, *args):
        """Return each rank's `case(rank, *args)`. Fail if one raises, dies or hangs, or if their logs fail a check."""
        running = self._parent.submit(_fork_ranks, world_size, case, args)
        if error := running.exception():
            raise AssertionError(str(error)) from None
        results, logs = zip(*running.result())
        checks.check_job(logs)
        return list(results)

    def close(self):
        self._parent.shutdown()


def _preload():
    importlib.import_module("tests.preload")
    torch.backends.cudnn.enabled = False  # it brings a CUDA runtime of its own, which finds no driver
    torch.backends.cuda.enable_cudnn_sdp(False)
    # A first trace fills torch's and sympy's caches. It has no backward, whose threads would forbid forking.
    autopar.plan(torch.nn.Linear(2, 2).requires_grad_(False), {}, torch.ones(3, 2), 2, symbolic=True)
    gc.freeze()


def _fork_ranks(world_size, case, args):
    context, port = multiprocessing.get_context("fork"), free_port()
    pipes, processes, results = {}, [], {}
    try:
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=_rank, args=(rank, world_size, port, theirs, case, args)))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        deadline = time.monotonic() + _TIMEOUT
        while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {[pipes[pipe] for pipe in waiting]} hang"
            for pipe in ready:
                try:
                    failure, results[pipes[pipe]] = pipe.recv()
                except EOFError:
                    raise AssertionError(f"rank {pipes[pipe]} died") from None
                assert not failure, f"rank {pipes[pipe]} raised:\n{failure}"
        return [results[rank] for rank in range(world_size)]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _rank(rank, world_size, port, pipe, case, args):
    """Start as under torchrun: with its variables, but with no device chosen and no process group."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    try:
        pipe.send((None, (case(rank, *args), log.events())))
    except BaseException:
        pipe.send((traceback.format_exc(-12), None))
    pipe.poll(None)  # a rank that left early would turn another's hang into an error
