"""Run a function on real processes that share a gloo group."""

import contextlib
import datetime
import importlib
import inspect
import multiprocessing
import os
import pickle
import secrets
import socket
import time
import traceback
import warnings
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

import autopar

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.preload"])


def free_port():
    """One below the range from which connections take theirs, since any of those could take it before it is used."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", 10_000 + secrets.randbelow(19_000)))
            return probe.getsockname()[1]


def _main(rank, world_size, port, pipe, function, args, kwargs):
    torch.set_num_threads(1)
    warnings.simplefilter("error", autopar.ValidationWarning)  # falling back to eager code would hide a miscompile
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    try:
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
        pipe.send_bytes(pickle.dumps((True, function(rank, world_size, *args, **kwargs))))
    except BaseException:
        pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))
    pipe.poll(None)  # a rank that left early would turn another's hang into an error


def _call_case(rank, world_size, module, name, arguments):
    getattr(importlib.import_module(module), name).case(rank, **arguments)


def on_ranks(world_size):
    """Turn `case(rank, ...)` into a test that runs it on real ranks. pytest supplies the other arguments."""

    def decorate(case):
        def test(**arguments):
            run(world_size, _call_case, case.__module__, case.__name__, arguments)

        test.case, test.__name__, test.__doc__ = case, case.__name__, case.__doc__
        test.__signature__ = inspect.Signature(list(inspect.signature(case).parameters.values())[1:])
        return test

    return decorate


def run(world_size, function, *args, timeout=180, **kwargs):
    """Return each rank's `function(rank, world_size, *args, **kwargs)`. Fail if one raises, dies or hangs."""
    port, pipes, processes, results = free_port(), {}, [], {}
    try:
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            processes.append(
                context.Process(target=_main, args=(rank, world_size, port, theirs, function, args, kwargs))
            )
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        deadline = time.monotonic() + timeout
        while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {[pipes[pipe] for pipe in waiting]} hang"
            for pipe in ready:
                try:
                    succeeded, results[pipes[pipe]] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    raise AssertionError(f"rank {pipes[pipe]} died") from None
                assert succeeded, f"rank {pipes[pipe]} raised:\n{results[pipes[pipe]]}"
        return [results[rank] for rank in range(world_size)]
    finally:
        for process in processes:
            process.kill()
            process.join()
