import os
import sys
from pathlib import Path

import pytest
import torch

import autopar
from tests.ranks import on_ranks


def socket_threads():
    tasks = Path("/proc/self/task").iterdir()
    return {int(task.name) for task in tasks if (task / "comm").read_text().strip() == "gloo_tcp_loop"}


@pytest.mark.skipif(sys.platform != "linux", reason="SCHED_BATCH is Linux's")
@on_ranks(2)
def test_only_the_model_s_own_sockets_wait_for_their_turn(rank):
    others = [0, *socket_threads()]
    before = list(map(os.sched_getscheduler, others))
    model = autopar.compile(torch.nn.Linear(4, 4), {"zero": 3})
    model(torch.ones(2, 4)).sum().backward()
    assert set(map(os.sched_getscheduler, socket_threads() - set(others))) == {os.SCHED_BATCH}
    assert list(map(os.sched_getscheduler, others)) == before
