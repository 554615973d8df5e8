"""TCP links between a rank and its neighbours.

They are plain sockets rather than a gloo group: a death shows as an end of file, a blocked thread can be woken, and
setting up costs the store O(log n) requests for each rank, where gloo's full mesh costs O(n).
"""

import contextlib
import fcntl
import os
import secrets
import select
import selectors
import socket
import struct
import time
from collections.abc import Callable, Iterator

import torch.distributed as dist

from ..errors import LaunchError, RankError

_NUMBER = struct.Struct("!Q")
_TOKEN_BYTES = 32
_SIOCGIFADDR = 0x8915
_CONNECT_SECONDS = 5.0


def _own_address() -> str:
    """Choose as gloo does, so that a cluster that is set up for gloo needs nothing more."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        try:
            with socket.socket() as probe:
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        except OSError as error:
            raise LaunchError(f"GLOO_SOCKET_IFNAME={interface} names no interface with an IPv4 address.") from error
        return socket.inet_ntoa(reply[20:24])
    with contextlib.suppress(OSError):
        for family, _, _, _, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family) as probe:
                probe.bind(address)
                return str(address[0])
    return "127.0.0.1"


def connect(store: dist.Store, rank: int, peers: set[int], timeout: float) -> dict[int, socket.socket | None]:
    """Link up with the `peers` that arrive within `timeout`; one that came and is gone again maps to None."""
    host, token = _own_address(), secrets.token_hex(_TOKEN_BYTES // 2)
    linked: dict[int, socket.socket | None] = {}
    deadline, pause = time.monotonic() + timeout, 0.0005
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        try:
            prefix = f"autopar/links/{store.add(f'autopar/links/made/{rank}', 1)}"
            store.set(f"{prefix}/{rank}", f"{host} {listener.getsockname()[1]} {token}")
            # The store is polled, because its own wait can neither be interrupted nor accept a caller meanwhile.
            while (missing := peers - linked.keys()) and time.monotonic() < deadline:
                for peer in missing:
                    if peer < rank and store.check([f"{prefix}/{peer}"]):
                        linked[peer] = _dial(rank, *store.get(f"{prefix}/{peer}").decode().split())
                if linked.keys() != peers:
                    linked.update(_answer(listener, token, pause))
                    pause = min(pause * 1.5, 0.25)
        except dist.DistError as error:
            raise RankError("the store is gone: rank 0, or the launcher that hosts it, has died or left.") from error
    return linked


def _dial(rank: int, host: str, port: str, token: str) -> socket.socket | None:
    try:
        link = socket.create_connection((host, int(port)), _CONNECT_SECONDS)
        link.sendall(token.encode() + _NUMBER.pack(rank))
    except OSError:
        return None
    return link


def _answer(listener: socket.socket, token: str, seconds: float) -> Iterator[tuple[int, socket.socket]]:
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    if not poll.poll(seconds * 1000):
        return
    link, greeting = listener.accept()[0], b""
    link.settimeout(_CONNECT_SECONDS)
    with contextlib.suppress(OSError):
        greeting = link.recv(_TOKEN_BYTES + _NUMBER.size, socket.MSG_WAITALL)
    if secrets.compare_digest(greeting[: -_NUMBER.size], token.encode()):
        yield _NUMBER.unpack(greeting[_TOKEN_BYTES:])[0], link
    else:
        link.close()


class Links:
    """Framed messages that never block the sender. The caller serialises all but `select` and `wake`."""

    def __init__(self, sockets: dict[int, socket.socket]) -> None:
        self._sockets = sockets
        self._incoming = {peer: bytearray() for peer in sockets}
        self.unsent: dict[int, bytearray] = {}
        self._selector = selectors.PollSelector()
        self._bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)
        for peer, link in sockets.items():
            link.setblocking(False)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(link, selectors.EVENT_READ, peer)

    def send(self, peer: int, message: bytes) -> None:
        if peer not in self._sockets:
            return
        frame = _NUMBER.pack(len(message)) + message
        if peer in self.unsent:
            self.unsent[peer] += frame
        elif (sent := self._write(peer, frame)) < len(frame):
            self.unsent[peer] = bytearray(frame[sent:])
            self.wake()

    def wake(self) -> None:
        """End the current or next `select`."""
        with contextlib.suppress(OSError):
            self._button.send(b"!")

    def select(self, seconds: float | None) -> list[int | None]:
        return [key.data for key, _ in self._selector.select(seconds)]

    def serve(self, ready: list[int | None], receive: Callable[[bytes], None], lose: Callable[[int], None]) -> None:
        """Read what `select` found, and write what did not fit before. For the thread that calls `select`."""
        for peer in ready:
            if peer is None:
                self._bell.recv(4096)
            elif not self._read(peer, receive):
                self._selector.unregister(self._sockets[peer])
                self._sockets.pop(peer).close()
                self.unsent.pop(peer, None)
                lose(peer)
        for peer, backlog in list(self.unsent.items()):
            del backlog[: self._write(peer, backlog)]
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if backlog else 0)
            self._selector.modify(self._sockets[peer], events, peer)
            if not backlog:
                del self.unsent[peer]

    def close(self) -> None:
        for link in (*self._sockets.values(), self._bell, self._button):
            link.close()
        self._sockets.clear()

    def _write(self, peer: int, data: bytes | bytearray) -> int:
        try:
            return self._sockets[peer].send(data)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)  # the reader reports the loss, after the peer's last words

    def _read(self, peer: int, receive: Callable[[bytes], None]) -> bool:
        try:
            data = self._sockets[peer].recv(1 << 16)
        except BlockingIOError:
            return True
        except OSError:
            return False
        buffer = self._incoming[peer]
        buffer += data
        while len(buffer) >= _NUMBER.size and len(buffer) >= (end := _NUMBER.size + _NUMBER.unpack_from(buffer)[0]):
            message = bytes(buffer[_NUMBER.size : end])
            del buffer[:end]
            receive(message)
        return bool(data)
