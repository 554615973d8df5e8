"""The address at which the other ranks can reach this one."""

import contextlib
import ipaddress
import os
import socket
import time

import psutil
import torch.distributed as dist

from ...errors import LaunchError

INTERFACE = "GLOO_SOCKET_IFNAME"
_LOOPBACK = "127.0.0.1"
_ARRIVED, _STORE_ADDRESS = "autopar/address/arrived", "autopar/address/store"


def own_address() -> str:
    """This rank's address, chosen as gloo does, so that a cluster that is set up for gloo needs nothing more."""
    if interface := os.environ.get(INTERFACE, "").split(",")[0]:
        if addresses := _interfaces().get(interface):
            return addresses[0]
        known = ", ".join(name for name, addresses in _interfaces().items() if addresses)
        raise LaunchError(f"{INTERFACE}={interface} names no interface with an address. This machine has {known}.")
    with contextlib.suppress(OSError):
        for family, _, _, _, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family) as probe:
                probe.bind(address)
                return str(address[0])
    return _LOOPBACK


def loopback_interface() -> str:
    """The name of the interface that never leaves this machine."""
    return next(name for name, addresses in _interfaces().items() if any(map(is_loopback, addresses)))


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def leave_loopback(store: dist.Store, size: int, deadline: float) -> None:
    """Collective: where this machine's name resolves to loopback, point gloo at the interface that reaches the store.

    On the store's own machine its name may be loopback too, so there the ranks ask how the others reached it.
    """
    host = store
    while isinstance(host, dist.PrefixStore):
        host = host.underlying_store
    if not isinstance(host, dist.TCPStore):
        return
    route = _route(host.host, host.port)
    if route and not is_loopback(route[1]):
        store.compare_set(_STORE_ADDRESS, "", route[1])
    if store.add(_ARRIVED, 1) == size:
        store.compare_set(_STORE_ADDRESS, "", _LOOPBACK)  # unless a rank said otherwise, all share the store's machine
    if os.environ.get(INTERFACE) or not is_loopback(own_address()):
        return
    if route is None or is_loopback(route[1]):
        pause = 0.001
        while not store.check([_STORE_ADDRESS]) and time.monotonic() < deadline:
            time.sleep(pause := min(pause * 1.5, 0.1))
        route = _route(store.compare_set(_STORE_ADDRESS, "", _LOOPBACK).decode(), host.port)
    if route and not is_loopback(route[0]):
        os.environ[INTERFACE] = next((name for name, addresses in _interfaces().items() if route[0] in addresses), "")


def _route(host: str, port: int) -> tuple[str, str] | None:
    """The local and the remote address of a connection to a host. Connecting a datagram socket sends nothing."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                if _is_routable(remote := probe.getpeername()[0]):
                    return probe.getsockname()[0], remote
    return None


def _is_routable(address: str) -> bool:
    """Whether an address is of use to others. IPv6's link-local ones mean nothing without a local interface's name."""
    parsed = ipaddress.ip_address(address)
    return parsed.version == 4 or not parsed.is_link_local


def _interfaces() -> dict[str, list[str]]:
    """Each interface's addresses, IPv4 first."""
    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and _is_routable(entry.address)
        ]
        for name, entries in psutil.net_if_addrs().items()
    }
