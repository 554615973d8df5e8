"""The timing log follows nccl-tests, makes nothing wait, and names a slow rank."""

import time

import pytest
import torch

from autopar import comm
from autopar.comm.summary import Timings, summarize
from autopar.distributed import log
from autopar.distributed.log import Logger, LogKey
from tests.ranks import run


def record(operation, ranks, seconds, nbytes=10**9):
    return {LogKey(operation, operation, nbytes, ranks): Timings(len(seconds), sum(seconds), seconds)}


@pytest.mark.parametrize(
    "operation, busbw",
    [("all_reduce", 6), ("all_gather", 3), ("reduce_scatter", 3), ("all_to_all", 3), ("broadcast", 4), ("reduce", 4)],
)
def test_bandwidth_uses_the_groups_own_size_and_a_trimmed_mean(operation, busbw):
    logs = [record(operation, (0, 1, 2, 3), [50.0, *[2.0] * 8, 0.0])] * 4 + [{}] * 4
    (row,) = summarize(logs, False).rows
    assert (row.group_size, row.count, row.total_ms, row.mean_ms) == (4, 10, 66_000, 2000)
    assert (row.algbw_gbps, row.busbw_gbps) == (4, busbw)


def test_the_shortest_latency_of_each_call_is_communication_and_the_rest_is_waiting():
    summary = summarize([record("all_reduce", (0, 1), [5.0, 1.0]), record("all_reduce", (0, 1), [1.0, 2.0])], True)
    assert (summary.rows[0].communication_ms, summary.rows[0].waiting_ms) == pytest.approx((2000, 2500))
    assert (summary.waited_ms, summary.late_ms, summary.straggler) == ((4000, 1000), (1000, 4000), 1)


def test_a_straggler_is_found_through_ranks_with_different_records():
    # Rank 3 holds up rank 2, which then holds up 0 and 1 for longer in all; rank 0 has a record of its own.
    logs = [
        record("all_gather", (0, 1, 2), [5.0] * 3) | record("broadcast", (0, 3), [9.0]),
        record("all_gather", (0, 1, 2), [5.0] * 4),
        record("all_gather", (0, 1, 2), [1.0] * 4) | record("recv", (2, 3), [4.0] * 3),
        record("send", (2, 3), [1.0] * 3),
    ]
    summary = summarize(logs, True)
    assert summary.straggler == 3 and "Straggler: rank 3" in str(summary)
    assert [row.waiting_ms for row in summary.rows if row.name == "broadcast"] == [None]


def test_equal_ranks_have_no_straggler():
    assert summarize([record("all_reduce", (0, 1), [1.0])] * 2, True).straggler is None


def test_a_deferred_time_is_read_only_once_it_is_old(monkeypatch):
    monkeypatch.setattr(log, "KEPT_CALLS", 3)
    logger, read = Logger(), []
    logger.enabled = True
    for index in range(5):
        logger.record("all_gather", 8, [0, 1], lambda index=index: read.append(index) or 1.5)
    (series,) = logger.snapshot().values()
    assert (read, series.count, series.earlier_seconds, len(series.recent)) == ([0, 1], 5, 3.0, 3)


def slow_rank_one(rank, world_size):
    comm.configure(enabled=True)
    for step in range(6):
        time.sleep(0.1 if rank == 1 else 0)
        if handle := comm.all_reduce(torch.ones(256), async_op=step % 2 == 0):
            handle.wait()
    return comm.log_summary(show_straggler=True)


def test_a_rank_that_is_slowed_on_purpose_is_named():
    first, *others = run(3, slow_rank_one)
    assert others == [first, first]
    assert (first.straggler, first.rows[0].count, first.rows[0].nbytes) == (1, 6, 1024)


def overlap(rank, world_size):
    comm.configure(enabled=True)
    side, value = comm.new_group(), torch.ones(1)
    if rank == 0:  # rank 1 joins only after the barrier, so a log that waited here would deadlock
        handle = comm.all_reduce(value, async_op=True)
    comm.barrier(side)
    if rank == 1:
        handle = comm.all_reduce(value, async_op=True)
    handle.wait()
    return value.item()


def test_a_timed_asynchronous_call_returns_before_it_completes():
    assert run(2, overlap, timeout=30) == [2, 2]


def choose_calls(rank, world_size):
    value = torch.ones(1)
    comm.all_reduce(value, prof=True)
    assert comm.log_summary().rows == ()
    comm.configure(enabled=True, prof_all=False, prof_ops=["broadcast"], verbose=True)
    comm.all_reduce(value)
    comm.broadcast(value, 0)
    comm.all_reduce(value, prof=True, log_name="loss")
    log.logger.record("all_gather", 4, [0], 1.0)
    comm.configure(debug=True)
    comm.broadcast(value, 0)
    return [row.name for row in comm.log_summary(reset=True).rows], comm.log_summary().rows


def test_options_choose_and_name_the_records():
    assert run(1, choose_calls) == [(["broadcast", "broadcast in choose_calls", "loss"], ())]
