"""The networks that ranks talk over, each in network namespaces of its own."""

import ctypes
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from . import BenchmarkError

CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Link:
    name: str
    bytes_per_second: float | None = None  # in each direction; None is unshaped


LINKS = {link.name: link for link in (Link("loopback"), Link("1gbit", 1e9 / 8))}


@dataclass(frozen=True)
class Endpoint:
    """Where one rank is plugged in."""

    interface: str
    address: str
    namespace: str | None  # a path to open; None is the machine's own
    sharers: int = 1  # ranks that send through this interface

    def enter(self) -> None:
        """Move the calling process here. It must not have started threads or opened sockets yet."""
        if self.namespace is not None:
            with open(self.namespace) as handle:
                if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), f"cannot enter {self.namespace}")
        os.environ.update(GLOO_SOCKET_IFNAME=self.interface, NCCL_SOCKET_IFNAME=self.interface)

    def bytes_sent(self) -> float:
        """The interface's counter, for each rank that shares it. Call it from a process that has entered."""
        counters = dict(line.strip().split(":") for line in Path("/proc/self/net/dev").read_text().splitlines()[2:])
        return int(counters[self.interface].split()[8]) / self.sharers


@contextmanager
def connect(link: Link, world_size: int = 2) -> Iterator[list[Endpoint]]:
    """Make the link, and yield an endpoint for each rank."""
    with ExitStack() as handles:
        yield _loopback(world_size, handles) if link.bytes_per_second is None else _shaped(link, world_size, handles)


def _loopback(world_size: int, handles: ExitStack) -> list[Endpoint]:
    try:
        with _namespace(handles) as (_, path):
            return [Endpoint("lo", "127.0.0.1", path, world_size)] * world_size
    except BenchmarkError as error:
        print(f"Using the machine's own loopback, where other programs' bytes count too ({error}).", file=sys.stderr)
        return [Endpoint("lo", "127.0.0.1", None, world_size)] * world_size


def _shaped(link: Link, world_size: int, handles: ExitStack) -> list[Endpoint]:
    if world_size != 2:
        raise BenchmarkError(f"The {link.name} link joins 2 ranks, not {world_size}. Use --link loopback.")
    try:
        with _namespace(handles) as left, _namespace(handles) as right:
            _run(f"ip -n {left[0]} link add name wire type veth peer name wire netns {right[0]}")
            endpoints = []
            for host, (name, path) in enumerate((left, right), start=1):
                endpoints.append(Endpoint("wire", f"10.77.0.{host}", path))
                _run(f"ip -n {name} address add {endpoints[-1].address}/24 dev wire")
                _run(f"ip -n {name} link set dev wire up")
                # The queue is longer than TCP lets a socket fill, so that nothing is dropped and sent twice.
                shape = f"rate {link.bytes_per_second:.0f}bps burst 256kb latency 100ms"
                _run(f"tc -n {name} qdisc add dev wire root tbf {shape}")
            return endpoints
    except BenchmarkError as error:
        raise BenchmarkError(
            f"The {link.name} link needs root, and iproute2's ip and tc ({error}). Run as root, or use --link loopback."
        ) from None


@contextmanager
def _namespace(handles: ExitStack) -> Iterator[tuple[str, str]]:
    """Yield a new namespace's name and path. The name lasts for the block, and the path as long as `handles`.

    With no name left, the kernel removes the namespace with our last process, however that ends.
    """
    name = f"autopar-{uuid.uuid4().hex[:8]}"
    _run(f"ip netns add {name}")
    try:
        handle = handles.enter_context(open(f"/var/run/netns/{name}"))  # noqa: SIM115
        _run(f"ip -n {name} link set dev lo up")
        yield name, f"/proc/{os.getpid()}/fd/{handle.fileno()}"
    finally:
        _run(f"ip netns delete {name}")


def _run(command: str) -> None:
    try:
        subprocess.run(command.split(), check=True, capture_output=True, text=True)
    except subprocess.CalledProcessError as error:
        raise BenchmarkError(f"{command}: {error.stderr.strip()}") from None
    except OSError as error:
        raise BenchmarkError(str(error)) from None
