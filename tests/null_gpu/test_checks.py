"""Each check passes a sound job, and catches the fault that it is for, in plain torch."""

import pytest
import torch
import torch.distributed as dist

from tests.null_gpu import log

pytestmark = pytest.mark.null_gpu


def communicate(rank, fault):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    groups, wrong = [dist.new_group(), dist.new_group()], fault if rank else None
    values = torch.ones(8, device="cuda")
    for group in groups:
        dist.all_reduce(values, group=group)
    for group in groups[::-1] if wrong == "order" else groups:
        dist.all_reduce(values, group=group)
    dist.all_reduce(values[:4] if wrong == "count" else values, group=groups[0])
    dist.all_reduce(values, dist.ReduceOp.MAX if wrong == "reduction" else dist.ReduceOp.SUM, groups[0])
    if wrong != "missing":
        dist.broadcast(values, 0, groups[0])
    message = dist.P2POp(
        dist.irecv if rank else dist.isend, values[:4] if wrong == "size" else values, 1 - rank, groups[1]
    )
    dist.batch_isend_irecv([message])
    if wrong == "device":
        torch.ones(1, device="cuda:0")
    return len(log.of_kind("nccl", log.events()))


def test_a_sound_job_passes(gpus):
    assert gpus.run(2, communicate, None) == [8, 8]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("count", "differ in their collective"),
        ("reduction", "differ in their collective"),
        ("missing", "differ in their collective"),
        ("size", r"sent \(8, 'float32'\), received \(4, 'float32'\)"),
        ("order", "wait for each other"),
        ("device", "rank 1 touches device 0"),
    ],
)
def test_a_fault_is_caught(gpus, fault, message):
    with pytest.raises(AssertionError, match=message):
        gpus.run(2, communicate, fault)


def wait_for_the_device(rank):
    values, pinned = torch.ones(8, device="cuda", requires_grad=True), torch.ones(8).pin_memory()

    def in_backward():
        loss = values.sum()
        loss.register_hook(lambda gradient: gradient * gradient.item())
        loss.backward()

    with log.without_host_syncs():
        values.square().sum().backward()
        pinned.copy_(pinned.to("cuda", non_blocking=True), non_blocking=True)
    for waiting in (
        values.sum().item,
        values.nonzero,
        torch.ones(8).cuda,
        lambda: torch.ones(8).copy_(values.detach(), non_blocking=True),
        torch.cuda.synchronize,
        torch.cuda.current_stream().synchronize,
        torch.cuda.current_stream().record_event().synchronize,
        in_backward,
    ):
        with pytest.raises(AssertionError, match="the host waits"), log.without_host_syncs():
            waiting()


def test_every_way_to_wait_for_the_device_is_caught(gpus):
    gpus.run(1, wait_for_the_device)
