"""TCP links between a rank and its neighbours.

They are plain sockets rather than a gloo group: a death shows as an end of file, a blocked thread can be woken, and
setting up costs the store O(log n) requests for each rank, where gloo's full mesh costs O(n).
"""

import contextlib
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Callable, Iterator

import torch.distributed as dist

from ...errors import RankError
from .address import INTERFACE, is_loopback, leave_loopback, own_address

_NUMBER = struct.Struct("!Q")
_TOKEN_BYTES = 32
_GREETING_BYTES = _TOKEN_BYTES + _NUMBER.size
_CONNECT_SECONDS = 5.0
_LEAST_SECONDS = 1.0  # left for linking up, after the wait for an absent rank's address
_MOST_STRANGERS = 64


def connect(store: dist.Store, rank: int, size: int, peers: set[int], timeout: float) -> dict[int, socket.socket | str]:
    """Link up with the `peers` that arrive within `timeout`. One that came and cannot be reached maps to the reason."""
    deadline = time.monotonic() + timeout
    try:
        leave_loopback(store, size, deadline)
        with contextlib.closing(_Door(own_address())) as door:
            return _meet(store, rank, peers, door, max(deadline, time.monotonic() + min(timeout, _LEAST_SECONDS)))
    except dist.DistError as error:
        raise RankError("the store is gone: rank 0, or the launcher that hosts it, has died or left.") from error


def _meet(store: dist.Store, rank: int, peers: set[int], door: "_Door", end: float) -> dict[int, socket.socket | str]:
    """Connect to each of `peers`.

    The higher rank of each pair dials. If it cannot, it says so in the store, lest the other wait for it.
    """
    linked: dict[int, socket.socket | str] = {}
    prefix, pause = f"autopar/links/{store.add(f'autopar/links/made/{rank}', 1)}", 0.0005
    store.set(f"{prefix}/{rank}", door.invitation)
    # The store is polled, because its own wait can neither be interrupted nor accept a caller meanwhile.
    while (missing := peers - linked.keys()) and time.monotonic() < end:
        for peer in missing:
            if peer < rank and store.check([f"{prefix}/{peer}"]):
                linked[peer] = link = _dial(rank, peer, *store.get(f"{prefix}/{peer}").decode().split())
                if isinstance(link, str):
                    with contextlib.suppress(dist.DistError):
                        store.set(f"{prefix}/{peer}/missed/{rank}", link)
            elif peer > rank and store.check([missed := f"{prefix}/{rank}/missed/{peer}"]):
                linked[peer] = store.get(missed).decode()
        if peers - linked.keys():
            linked.update(door.answer(pause))
            pause = min(pause * 1.5, 0.25)
    return linked


def _dial(rank: int, peer: int, host: str, port: str, token: str) -> socket.socket | str:
    try:
        link = socket.create_connection((host, int(port)), _CONNECT_SECONDS)
        link.sendall(token.encode() + _NUMBER.pack(rank))
    except OSError as error:
        cause = "on another machine, as that address is loopback" if is_loopback(host) else "behind a firewall"
        return (
            f"rank {rank} dialled rank {peer} at {host}, port {port}: {error.strerror or error}. That rank is gone, or "
            f"{cause}. On each machine, set {INTERFACE} to the interface that joins the ranks."
        )
    return link


class _Door:
    """A listening port that admits callers who know its token. A stranger, however silent, delays nobody."""

    def __init__(self, host: str) -> None:
        self._token = secrets.token_hex(_TOKEN_BYTES // 2)
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._greetings: dict[socket.socket, bytes] = {}
        self.invitation = f"{host} {self._listener.getsockname()[1]} {self._token}"

    def answer(self, seconds: float) -> Iterator[tuple[int, socket.socket]]:
        """Wait for a caller, and yield the ranks whose greetings are complete."""
        ready = {key.fileobj for key, _ in self._selector.select(seconds)}
        yield from self._listen([link for link in self._greetings if link in ready])
        for _ in range(_MOST_STRANGERS):
            try:
                link = self._listener.accept()[0]
            except (BlockingIOError, ConnectionError):
                return
            link.setblocking(False)
            self._selector.register(link, selectors.EVENT_READ)
            self._greetings[link] = b""
            yield from self._listen([link])
            if len(self._greetings) > _MOST_STRANGERS:
                self._forget(next(iter(self._greetings))).close()

    def _listen(self, links: list[socket.socket]) -> Iterator[tuple[int, socket.socket]]:
        for link in links:
            try:
                news = link.recv(_GREETING_BYTES - len(self._greetings[link]))
            except BlockingIOError:
                continue
            except OSError:
                news = b""
            self._greetings[link] = greeting = self._greetings[link] + news
            if news and len(greeting) < _GREETING_BYTES:
                continue
            if news and secrets.compare_digest(greeting[:_TOKEN_BYTES], self._token.encode()):
                yield _NUMBER.unpack(greeting[_TOKEN_BYTES:])[0], self._forget(link)
            else:
                self._forget(link).close()

    def close(self) -> None:
        self._selector.close()
        for link in (*self._greetings, self._listener):
            link.close()

    def _forget(self, link: socket.socket) -> socket.socket:
        self._selector.unregister(link)
        del self._greetings[link]
        return link


class Links:
    """Carries framed messages to and from the neighbours, and never blocks the sender.

    The caller serialises all but `select` and `wake`.
    """

    def __init__(self, sockets: dict[int, socket.socket]) -> None:
        self._sockets = sockets
        self._incoming = {peer: bytearray() for peer in sockets}
        self.unsent: dict[int, bytearray] = {}
        self._selector = selectors.DefaultSelector()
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
        self._selector.close()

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
