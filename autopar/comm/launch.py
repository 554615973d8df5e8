"""Start the default process group, under whichever launcher started this process."""

import datetime
import os
import time
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from ..distributed.control.plane import ControlPlane
from ..errors import LaunchError, RankError
from .discovery import DEFAULT_PORT, Launch, discover

_DEFAULT_TIMEOUT = datetime.timedelta(minutes=30)  # longer than a strategy's, whose error says more


def get_local_rank() -> int:
    """Return this process's number on its machine."""
    if os.environ.get("LOCAL_RANK", "").isdigit():
        return int(os.environ["LOCAL_RANK"])
    launch = discover(os.environ)
    if launch and launch.local_rank is not None:
        return launch.local_rank
    if (launch and launch.world_size > 1) or (dist.is_initialized() and dist.get_world_size() > 1):
        raise LaunchError("the launcher does not say which process this is on its machine. Set LOCAL_RANK.")
    return 0


def rank_and_size() -> tuple[int, int]:
    """Return this process's rank and the number of ranks, even before the process group exists."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    launch = discover(os.environ)
    return (launch.rank, launch.world_size) if launch else (0, 1)


def local_device() -> torch.device:
    """Return the device on which this rank should compute: its GPU, or the CPU if there is none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if (count := torch.cuda.device_count()) == 1:
        return torch.device("cuda", 0)  # the scheduler gave each task a GPU of its own
    if torch.cuda.is_initialized() and torch.cuda.current_device() != 0:
        return torch.device("cuda", torch.cuda.current_device())  # the script has chosen
    if (local_rank := get_local_rank()) >= count:
        raise LaunchError(
            f"local rank {local_rank} has no GPU: this process sees {count}. "
            f"Start at most {count} processes on each machine, or let each see exactly one GPU."
        )
    return torch.device("cuda", local_rank)


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = False,
    timeout: datetime.timedelta | float | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
    *,
    backend: str | None = None,
    store: dist.Store | None = None,
    device: torch.device | str | None = None,
    **torch_options: Any,
) -> None:
    """Adopt the default process group, or start one from the launcher's variables, or else run as one process.

    `device` is where the model lives, by default `local_device()`: a CPU gets gloo, and a GPU NCCL and gloo.
    `timeout` is a timedelta or seconds. Other keywords go to `torch.distributed.init_process_group`.
    """
    if config is not None:
        raise LaunchError("init_distributed reads no DeepSpeed config. Set up the timing log with comm.configure().")
    if dist.is_initialized():
        if device is not None and torch.device(device).type == "cuda" and torch.device(device).index is not None:
            torch.cuda.set_device(device)  # or tracing and calibration would put every rank's context on GPU 0
        return
    if dist_init_required is False:
        raise LaunchError("dist_init_required=False, but no process group exists. Start one, or drop the argument.")
    if not isinstance(timeout, datetime.timedelta):
        timeout = _DEFAULT_TIMEOUT if timeout is None else datetime.timedelta(seconds=timeout)
    given = {name: str(value) for name, value in (("RANK", rank), ("WORLD_SIZE", world_size)) if value >= 0}
    env = {**os.environ, **given}
    launch = discover(env, schedulers=auto_mpi_discovery)
    rank, world_size = (launch.rank, launch.world_size) if launch else (0, 1)
    if store is None and init_method in (None, "env://"):
        init_method = None
        store = _meet(launch, distributed_port, timeout) if launch and world_size > 1 else dist.HashStore()
    if launch:
        _export({"RANK": rank, "WORLD_SIZE": world_size, "LOCAL_RANK": launch.local_rank}, unless=given)
        if launch.launcher == "AzureML":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "^docker0,lo")
    backend = backend or dist_backend
    device = device or torch_options.get("device_id") or ("cpu" if backend == "gloo" else local_device())
    device = torch.device(device)
    if device.type == "cuda":
        torch.cuda.set_device(local_device() if device.index is None else device)
    backend = backend or ("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    if world_size > 1 and "gloo" in backend.lower():
        if store is None:
            assert init_method is not None
            store, init_method = next(dist.rendezvous(init_method, rank, world_size, timeout=timeout))[0], None
        _reach_each_other(store, rank, world_size, timeout)
    dist.init_process_group(backend, init_method, timeout, world_size, rank, store, **torch_options)
    if verbose:
        print(f"rank {rank} of {world_size} ({launch.launcher if launch else 'no launcher'}): {backend} on {device}")


def _export(variables: Mapping[str, object], unless: Mapping[str, str] = {}) -> None:
    """Write what was discovered where other libraries look for it."""
    for name, value in variables.items():
        if value is not None and name not in unless and not os.environ.get(name):
            os.environ[name] = str(value)


def _meet(launch: Launch, port: int | None, timeout: datetime.timedelta) -> dist.Store:
    if launch.address is None:
        raise LaunchError(
            f"{launch.launcher} started {launch.world_size} ranks, but MASTER_ADDR is missing. Set it on every rank to "
            "the name of rank 0's machine (with Open MPI: mpirun -x MASTER_ADDR=...)."
        )
    if os.environ.get("MASTER_PORT") or port is None:
        port = launch.port or DEFAULT_PORT
    agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    hosting = launch.rank == 0 and not agent_hosts
    try:
        store = dist.TCPStore(launch.address, port, launch.world_size, hosting, timeout, multi_tenant=True)
        attempt = _fresh_attempt(store, launch, timeout) if agent_hosts else 0
    except (dist.DistError, TimeoutError) as error:
        raise LaunchError(
            f"rank {launch.rank} of {launch.world_size} ({launch.launcher}) could not meet the others at "
            f"{launch.address}:{port}: {error}\nCheck MASTER_ADDR, that MASTER_PORT is free and that all ranks run."
        ) from error
    _export({"MASTER_ADDR": launch.address, "MASTER_PORT": port})
    return dist.PrefixStore(f"autopar/attempt/{attempt}", store)


def _reach_each_other(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> None:
    """Settle this rank's address, and try it. With a wrong one, gloo would wait out its timeout and name none."""
    try:
        ControlPlane(timeout.total_seconds(), (dist.PrefixStore("autopar/trial", store), rank, size)).close()
    except RankError as error:
        raise LaunchError(f"rank {rank} of {size} could not connect to the others: {error}") from None


def _fresh_attempt(store: dist.Store, launch: Launch, timeout: datetime.timedelta) -> int:
    """Agree on an unused prefix in torchrun's store, which outlives a restart and still holds dead ranks' addresses.

    torchrun's restart count will not do, since each node counts only its own failures. So every rank draws a ticket,
    under which no key can exist yet, and rank 0 answers tickets until all have joined.
    """
    if launch.rank:
        attempt = int(store.get(f"autopar/answer/{store.add('autopar/tickets', 1)}"))
        store.add(f"autopar/joined/{attempt}", 1)
        return attempt
    attempt, answered = store.add("autopar/attempts", 1), 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (joined := 1 + store.add(f"autopar/joined/{attempt}", 0)) < launch.world_size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {joined} arrived")
        for ticket in range(answered + 1, store.add("autopar/tickets", 0) + 1):
            store.set(f"autopar/answer/{ticket}", str(attempt))
            answered = ticket
        time.sleep(0.005)
    return attempt
