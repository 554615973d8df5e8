"""On real processes, every fault ends in an error that names the rank, and nothing else does."""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.distributed.control.plane import ControlPlane, abort_group
from tests.comm.processes import outcomes, started, variables
from tests.ranks import free_port


def exchange(rank):
    control, other = ControlPlane(30), ControlPlane(30)
    early = control.check_equal("forward", {"mode": "train", "shapes": {"w": [2, 3]}}, flags=1 << 300 * rank)
    assert other.all_gather_object("other", rank) == [0, 1, 2, 3, 4]
    assert control.check_equal("backward").result() == 0
    assert early.result() == sum(1 << 300 * peer for peer in range(5))
    group = [4, 2, 0] if rank % 2 == 0 else [1, 3]
    assert control.all_gather_object("shapes", {"text": f"{rank}\n"}, group) == [
        {"text": f"{peer}\n"} for peer in group
    ]
    assert control.all_gather_object("large", str(rank) * 3_000_000) == [str(peer) * 3_000_000 for peer in range(5)]
    time.sleep(0.5 * (rank == 2))  # slow, which is no fault
    last = control.check_equal("last", flags=1 << rank)
    return last.result() if rank == 3 else None  # the others exit at once, yet must pass the call on


def test_slow_ranks_and_ranks_that_finish_first_are_no_fault():
    assert outcomes(5, exchange) == [None, None, None, 31, None]


def make_and_drop(rank):
    def resources():
        return threading.active_count(), len(os.listdir("/dev/fd"))

    kept = ControlPlane(30)
    before = resources()
    for index in range(20):
        control = ControlPlane(30)
        control.on_fault(control.check)  # a cycle through the callback, as an owner makes
        control.check_equal("forward").result()
        if index % 2:
            control.close()
    del control
    gc.collect()
    deadline = time.monotonic() + 5
    while resources() != before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert resources() == before
    return kept.check_equal("end", flags=1 << rank).result()


def test_closing_or_dropping_a_watch_frees_its_thread_and_sockets():
    assert outcomes(2, make_and_drop) == [3, 3]


def test_one_process_needs_no_thread():
    threads, control, future = threading.active_count(), ControlPlane(1), Future()
    future.set_result(4)
    assert (
        control.check_equal("forward", {"a": 1}, 6).result(),
        control.all_gather_object("x", (1,)),
        control.wait(future, "x"),
    ) == (
        6,
        [[1]],
        4,
    )
    assert threading.active_count() == threads


def differ(rank):
    names, messages = [f"layers.{index}.weight" for index in range(9)], []
    for usual, odd in [
        (("forward", {"mode": "train"}), ("forward", {"mode": "eval"})),
        (("forward", {}), ("save", {})),
        (("compile", {"names": names}), ("compile", {"names": names[:-1]})),
        (("compile", {"shapes": {"a": [2], "b": [3, 4]}}), ("compile", {"shapes": {"a": [2], "b": [3, 5]}})),
    ]:
        control = ControlPlane(30)
        time.sleep(0.2 * (rank == 2))  # the rank that shows which side is odd comes late
        pending = control.check_equal(*(odd if rank == 1 else usual))
        with pytest.raises(autopar.RankError) as caught:
            pending.result() if rank else control.wait(Future(), "gather")
        with pytest.raises(autopar.RankError):
            control.check()
        messages.append(str(caught.value))
    return messages


def test_a_mismatch_names_the_odd_rank_and_the_fact():
    for mode, call, names, shapes in outcomes(3, differ):
        assert "mode is 'eval' on rank 1, but 'train' on ranks 0, 2" in mode
        assert "save on rank 1, but forward on ranks 0, 2" in call
        assert "names[8] is absent on rank 1, but 'layers.8.weight' on ranks 0, 2" in names
        assert "shapes['b'] is [3, 5] on rank 1, but [3, 4] on ranks 0, 2" in shapes


def train(rank, culprit, fault, timeout=60):
    """Steps as the runtime takes them, with transfers on another thread. `fault` strikes in the middle of one."""
    control, group = ControlPlane(timeout), dist.new_group()
    control.on_fault(lambda: abort_group(group))
    with ThreadPoolExecutor(1) as pool:  # its exit would hang if the abort did not free the transfer
        for step in range(3):
            control.check_equal("forward").result()
            if (rank, step) == (culprit, 1):
                fault(control)
            control.wait(pool.submit(dist.all_reduce, torch.ones(4), group=group), "reduction")


def kill(control):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_beside_a_worker(control):
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(11,)).start()  # holds what it inherits
    kill(control)


def stop(control):
    os.kill(os.getpid(), signal.SIGSTOP)


def raise_in_the_loop(control):
    raise ValueError("bad batch")


def raise_in_a_transfer(control):
    future = Future()
    future.set_exception(MemoryError("no room"))
    with pytest.raises(MemoryError):
        control.wait(future, "reduction")
    time.sleep(60)


@pytest.mark.slow
@pytest.mark.parametrize(
    "culprit, fault, timeout, expected",
    [
        (0, kill, 60, ["rank 0 died"]),
        (2, kill, 60, ["rank 2 died"]),
        (1, kill_beside_a_worker, 60, ["rank 1 died"]),
        (0, stop, 2, ["rank 0 fell silent", "timed out after 2 s", "waiting in reduction"]),
        (1, raise_in_the_loop, 60, ["rank 1 raised", "in raise_in_the_loop", "ValueError: bad batch"]),
        (3, raise_in_a_transfer, 60, ["rank 3 raised", "MemoryError: no room"]),
    ],
)
def test_every_live_rank_names_the_one_at_fault(culprit, fault, timeout, expected):
    for message in outcomes(4, train, culprit, fault, timeout, without=[culprit]):
        assert message.startswith(expected[0]) and all(part in message for part in expected), message


def run_out_of_batches(rank, short):
    control = ControlPlane(60)
    for _ in range(4 if rank == short else 5):
        control.check_equal("forward").result()
    dist.destroy_process_group()


@pytest.mark.parametrize("short", [0, 1])
def test_uneven_batches_are_reported_with_the_counts(short):
    messages = outcomes(3, run_out_of_batches, short)
    assert messages.pop(short) is None
    for message in messages:
        assert f"uneven steps: rank {short} finished after 4 calls, while others began call 5" in message


def evaluate_on_rank_zero(rank):
    control = ControlPlane(2)
    if rank == 0:
        control.check_equal("forward").result()
    with contextlib.suppress(RuntimeError):  # torch's own error, once rank 0 has left
        dist.barrier()
    control.check()


def test_ranks_that_sit_in_a_barrier_are_named_as_missing():
    for message in outcomes(3, evaluate_on_rank_zero):
        assert message.startswith("missing ranks 1, 2: forward timed out after 2 s")
        assert "now at test_control_plane.py" in message and "inside barrier" in message


def skip_the_watch(rank):
    time.sleep(60) if rank == 2 else ControlPlane(1)


def test_a_rank_that_never_makes_the_watch_is_named():
    for message in outcomes(3, skip_the_watch, without=[2]):
        assert message.startswith("rank 2 never arrived")


SCRIPT = """
import sys, threading, torch, torch.distributed as dist
from concurrent.futures import Future
import autopar
from autopar.distributed.control.plane import ControlPlane, abort_group

autopar.comm.init_distributed(device="cpu")
idle, control, group, future = ControlPlane(60), ControlPlane(60), dist.new_group(), Future()
control.on_fault(lambda: abort_group(group))
if dist.get_rank() == 1:
    raise KeyError("no such column")

def transfer():
    try:
        dist.all_reduce(torch.ones(1), group=group)
    except RuntimeError as error:
        future.set_exception(error)

threading.Thread(target=transfer, daemon=True).start()
try:
    control.wait(future, "reduction")
except autopar.RankError as error:
    print(error)
    sys.exit(7)
"""


@pytest.mark.slow
def test_interpreters_exit_with_their_own_codes_after_an_uncaught_error():
    port = free_port()
    with (
        started("python", "-c", SCRIPT, **variables(0, 2, port)) as first,
        started("python", "-c", SCRIPT, **variables(1, 2, port)) as second,
    ):
        output = first.communicate(timeout=90)[0]
        assert (first.returncode, second.wait(20)) == (7, 1), output
    assert "rank 1 raised" in output and "KeyError: 'no such column'" in output
