"""Start ranks whose deaths and exit codes are the subject of a test."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import autopar
from autopar import comm
from tests.ranks import context, free_port

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(autopar.__file__).parents[1])}


def variables(rank, size, port):
    return {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def _main(rank, environment, pipe, function, args):
    os.environ.update(LOOPBACK | environment)
    comm.init_distributed(device="cpu", timeout=60)
    start = time.monotonic()
    try:
        result = function(rank, *args)
    except autopar.RankError as error:
        result = str(error)
    pipe.send((result, time.monotonic() - start))


def outcomes(size, function, *args, without=(), limit=10):
    """Return what each rank returned, or its RankError's text. All but `without` must exit cleanly in `limit` s."""
    port, pipes = free_port(), [context.Pipe() for _ in range(size)]
    processes = [
        context.Process(target=_main, args=(rank, variables(rank, size, port), pipes[rank][1], function, args))
        for rank in range(size)
    ]
    try:
        for process, (_, theirs) in zip(processes, pipes):
            process.start()
            theirs.close()
        results = []
        for rank in sorted(set(range(size)) - set(without)):
            assert pipes[rank][0].poll(60), f"rank {rank} hangs"
            result, seconds = pipes[rank][0].recv()
            processes[rank].join(20)
            assert (processes[rank].exitcode, seconds < limit) == (0, True), (rank, seconds, result)
            results.append(result)
        return results
    finally:
        for process in processes:
            if process.pid:
                process.kill()
                process.join()


@contextlib.contextmanager
def started(*command, **environment):
    """Run a command in a session of its own, and leave nothing of that session behind."""
    process = subprocess.Popen(
        [sys.executable if word == "python" else str(word) for word in command],
        env=os.environ | LOOPBACK | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # a launcher then ends its workers
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        process.stdout.close()
