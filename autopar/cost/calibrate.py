"""Measures this machine: the rates of its kernels, and the latency and bandwidth of its links."""

from __future__ import annotations

import dataclasses
import os
import secrets
import socket
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ..distributed.control.plane import ControlPlane
from ..ir.aten import aten
from .hardware import Hardware, Link, default_hardware

__all__ = ["calibrate"]

_DOING = "calibration"
_SECONDS = 0.08  # for each kernel in each round
_ROUNDS = 5
_KERNEL_SECONDS = 4  # no round starts after this, however slow or crowded the machine
_USABLE = 0.9  # of the free memory; the rest is for the allocator's waste and the libraries' workspaces
_MESSAGE_BYTES = 2**20
_MOST_MESSAGES = 32


def calibrate(device: torch.device, control: ControlPlane) -> Hardware:
    """Measure the hardware. Collective: all ranks measure at once, as they will train, and get the same result.

    A link that no two ranks share, such as the network when all run on one machine, keeps its preset.
    """
    preset = default_hardware(device)
    hosts = control.all_gather_object(_DOING, socket.gethostname())
    nodes = [[rank for rank, host in enumerate(hosts) if host == name] for name in dict.fromkeys(hosts)]
    neighbours = hosts.count(socket.gethostname())
    memory = _free_memory(device, neighbours)
    with torch.inference_mode(), torch.autocast(device.type, enabled=False):
        # glibc maps fresh pages for a large block until it has seen a larger one freed, as it soon does in training.
        torch.empty(30 * 2**20, dtype=torch.uint8)
        deadline, rounds = time.perf_counter() + _KERNEL_SECONDS, [_rates(device)]
        while len(rounds) < _ROUNDS and time.perf_counter() < deadline:
            rounds.append(_rates(device))
    on_host = 0 if device.type == "cpu" else _free_memory(torch.device("cpu"), neighbours)
    memories, on_hosts, measured = zip(*control.all_gather_object(_DOING, [memory, on_host, rounds]))
    rates = _pace(list(measured))

    # Where the ranks' threads leave no core free, what the network stack does is taken from computation.
    crowded = device.type == "cpu" and neighbours * (torch.get_num_threads() + 1) > _cores()
    pairs = {
        "intra": [pair for node in nodes for pair in zip(node[::2], node[1::2])],
        "inter": [pair for one, other in zip(nodes[::2], nodes[1::2]) for pair in zip(one, other)],
    }
    links = {"intra": preset.intra, "inter": preset.inter}
    if len(hosts) > 1:
        members, token = control.members, control.all_gather_object(_DOING, secrets.token_hex(8), [0])[0]
        group = members.new_group(range(len(hosts)), token, dist.get_default_backend_for_device(device))
        dist.all_reduce(torch.zeros(1, device=device), group=group)  # NCCL's first call on a group needs all ranks
        for name in filter(pairs.get, pairs):
            partners = dict(pairs[name]) | {b: a for a, b in pairs[name]}
            partner = members.global_ranks()[partners[members.rank]] if members.rank in partners else None
            links[name] = _link(device, group, partner, crowded, control)
        dist.destroy_process_group(group)
    name = "this machine" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    name = control.all_gather_object(_DOING, name, [0])[0]
    least = int(_USABLE * min(memories))
    figures: dict[str, Any] = {**rates, **links, "host_memory": int(_USABLE * min(on_hosts))}
    return Hardware(f"{name} (calibrated)", device.type, least, node_size=max(map(len, nodes)), **figures)


def _pace(ranks: list[list[dict[str, float]]]) -> dict[str, float]:
    """Merge the ranks' rates: take the median over the ranks in each round, and then over the rounds.

    Ranks wait for each other in every step, so each round is judged alone.
    """

    def slower_middle(name: str, together: tuple[dict[str, float], ...]) -> float:
        return (statistics.median_high if "seconds" in name else statistics.median_low)(r[name] for r in together)

    return {name: statistics.median(slower_middle(name, each) for each in zip(*ranks)) for name in ranks[0][0]}


def _cores() -> int:
    """How many cores this process may use. On macOS that is all of them."""
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _free_memory(device: torch.device, neighbours: int) -> int:
    """The bytes that a rank's tensors could take."""
    if device.type != "cpu":
        api = torch.get_device_module(device)
        return int(api.mem_get_info(device)[0] + api.memory_reserved(device))
    total = int(psutil.virtual_memory().total)
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdigit():
        total = min(total, int(text))
    return total // neighbours


def _seconds(device: torch.device, work: Callable[[], object], budget: float = _SECONDS) -> float:
    """The mean time of some work, after a first run."""
    times, deadline = list[float](), time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < deadline:
        started = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.mean(times[1:])


def _rates(device: torch.device) -> dict[str, float]:
    """Measure the device's rates once.

    Kernels run over several layers' tensors and keep their results, so caches help as little as in training.
    """
    on_host = device.type == "cpu"
    layers = 8 if on_host else 2  # a GPU's tensors are each larger than its cache, and eight would take 10 GB
    rows, width = (256, 512) if on_host else (4096, 4096)
    generator = torch.Generator(device)

    def tensors(*shape: int, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
        return [torch.randn(shape, generator=generator, device=device).to(dtype) for _ in range(layers)]

    def each(work: Callable[..., object], *operands: list[torch.Tensor], budget: float = _SECONDS) -> float:
        return _seconds(device, lambda: list(map(work, *operands)), budget) / len(operands[0])

    def trivial(x: torch.Tensor) -> object:
        flat = aten.reshape.default(aten.t.default(aten.mul.Tensor(x, 2)), [-1])
        return aten.add.Tensor(aten.unsqueeze.default(flat, 0), flat)

    op = each(trivial, tensors(4, 4) * 8, budget=_SECONDS / 3) / 5
    a, b = tensors(rows, 2 * width), tensors(rows, 2 * width)
    size = a[0].nbytes
    bandwidth = 5 * size / each(lambda x, y: ((x * y), (x * 2)), a, b)
    exp = each(lambda x, y: (aten.silu(x), aten.gelu_backward(x, y), aten._log_softmax(x, 1, False)), a, b)
    exp = max(0, exp - 7 * size / bandwidth) / (3 * a[0].numel())

    state: Any = [a, b, tensors(rows, 2 * width), [x.abs() for x in b]]
    steps = [torch.ones((), dtype=torch.float32, device=device) for _ in a]
    options: Any = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    update = _seconds(device, lambda: aten._fused_adamw_(*state, [], steps, **options, amsgrad=False, maximize=False))

    def flops(dtype: torch.dtype, count: int) -> float:
        """Measure the FLOP/s of a linear layer's three products."""
        shapes = ((rows, width), (2 * width, width), (rows, 2 * width))
        operands = [tensors(*shape, dtype=dtype)[:count] for shape in shapes]
        seconds = each(lambda x, w, dy: (x @ w.t(), dy @ w, dy.t() @ x), *operands, budget=2 * _SECONDS)
        moving = 3 * sum(tensor[0].nbytes for tensor in operands) / bandwidth
        return 3 * 2 * rows * width * 2 * width / max(seconds - moving, seconds / 2)

    float32 = flops(torch.float32, layers)
    # A CPU without bfloat16 instructions is many times slower in it, so a small product decides whether to go on.
    small = tensors(128, 128, dtype=torch.bfloat16)[:2]
    half = 2 * 128**3 / each(torch.mm, small, small, budget=0)
    half = flops(torch.bfloat16, 2) if not on_host or half > float32 / 8 else half
    return {
        "float32_flops": float32,
        "half_flops": half,
        "attention_share": _attention_flops(device, generator, bandwidth) / (float32 if on_host else half),
        "memory_bandwidth": bandwidth,
        "update_bandwidth": 7 * layers * size / update,
        "op_seconds": op,
        "exp_seconds": exp,
    }


def _attention_flops(device: torch.device, generator: torch.Generator, bandwidth: float) -> float:
    shape, dtype = ((2, 8, 128, 64), torch.float32) if device.type == "cpu" else ((2, 16, 4096, 128), torch.bfloat16)
    with torch.inference_mode(False), torch.enable_grad():
        q, k, v = (torch.randn(shape, generator=generator, device=device, dtype=dtype).requires_grad_() for _ in "qkv")
        attend = torch.nn.functional.scaled_dot_product_attention
        seconds = _seconds(device, lambda: torch.autograd.grad(attend(q, k, v), (q, k, v), q))
    return 7 * 2 * q.numel() * shape[2] / max(seconds - 12 * q.nbytes / bandwidth, seconds / 2)


def _link(device: torch.device, group: Any, partner: int | None, crowded: bool, control: ControlPlane) -> Link:
    """Measure a link. Pairs of ranks exchange one small message, many small ones, and many large ones."""

    def exchange(count: int, nbytes: int, repeats: int) -> tuple[float, float]:
        """The slowest rank's seconds for one exchange, and its cores' seconds."""
        times, busy = [0.0], 0.0
        if partner is not None:
            incoming, outgoing = torch.zeros(2, count, nbytes, dtype=torch.uint8, device=device)
            messages = [dist.P2POp(dist.irecv, tensor, partner, group) for tensor in incoming]
            messages += [dist.P2POp(dist.isend, tensor, partner, group) for tensor in outgoing]
            times = []
            for repeat in range(repeats + 1):
                if repeat == 1:
                    busy = time.process_time()
                started = time.perf_counter()
                for work in dist.batch_isend_irecv(messages):
                    work.wait()
                if device.type != "cpu":
                    torch.accelerator.synchronize(device)
                times.append(time.perf_counter() - started)
            times, busy = times[1:], (time.process_time() - busy) / repeats
        wall, cores = map(max, zip(*control.all_gather_object(_DOING, [statistics.median(times), busy])))
        return wall, cores

    latency, _ = exchange(1, 64, 20)
    message = exchange(16, 64, 5)[0] / 16
    size = _MESSAGE_BYTES * (1 if device.type == "cpu" else 8)
    count = max(1, min(_MOST_MESSAGES, round(0.15 / exchange(1, size, 1)[0])))
    wall, cores = exchange(count, size, 5 if count == _MOST_MESSAGES else 2)
    per_byte = max(0, min(cores, wall) - count * message) / (count * size) if crowded else 0
    link = Link(count * size / wall, latency, message, per_byte)
    return Link(*control.all_gather_object(_DOING, dataclasses.astuple(link), [0])[0])
