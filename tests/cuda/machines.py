"""Where a case runs: on GPUs under NCCL, or on the CPU's imitation of them."""

import contextlib
import importlib
import multiprocessing
import os
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch

from tests import ranks
from tests.runtime.fake_device import FakeDevice, fake_device


@dataclass
class Place:
    """What a case knows of its rank."""

    rank: int
    world_size: int
    device: torch.device
    fake: FakeDevice | None = None

    def model(self, make):
        return lambda: make().to(self.device)

    def batches(self, batches):
        return lambda step, rank: {name: tensor.to(self.device) for name, tensor in batches(step, rank).items()}

    @contextlib.contextmanager
    def forbidding_synchronisation(self):
        if self.fake:
            self.fake.host_reads.clear()
            yield
            if self.fake.host_reads:
                raise RuntimeError(f"called a synchronizing operation: {self.fake.host_reads}")
            return
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def _on_gpu(rank, world_size, module, name):
    gpus = torch.cuda.device_count()
    if world_size > gpus:  # NCCL refuses two ranks on one GPU, unless it takes them for two machines
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank % gpus)
    getattr(importlib.import_module(module), name).case(Place(rank, world_size, torch.device("cuda", rank % gpus)))
    torch.cuda.synchronize()


def _on_cpu(rank, world_size, module, name):
    case = getattr(importlib.import_module(module), name).case
    with fake_device() if case.imitated else contextlib.nullcontext() as fake:
        case(Place(rank, world_size, torch.device("cpu"), fake))


def on_devices(*world_sizes, imitated=True):
    """Turn `case(place)` into a test on GPUs for each world size, and one on the CPU for the first.

    Two ranks share a GPU if they must; more need one each. Compiled kernels bypass the imitation: leave it out there.
    """
    gpus = torch.cuda.device_count()

    def on_gpus(size):
        needed = size if size > 2 else 1
        marks = [pytest.mark.cuda, pytest.mark.skipif(gpus < needed, reason=f"needs {needed} GPU(s)")]
        return pytest.param(_on_gpu, size, marks=marks, id=f"cuda-{size}")

    def decorate(case):
        @pytest.mark.parametrize(
            ("start", "size"), [pytest.param(_on_cpu, world_sizes[0], id="cpu"), *map(on_gpus, world_sizes)]
        )
        def test(start, size):
            # CUDA does not survive a fork, and a library that the fork server imports may have started it.
            context = ranks.context if start is _on_cpu else multiprocessing.get_context("spawn")
            with patch.object(ranks, "context", context):
                ranks.run(size, start, case.__module__, case.__name__)

        test.case, test.__doc__, case.imitated = case, case.__doc__, imitated
        return test

    return decorate
