"""Ranks check that they agree, and none waits for one that has failed."""

import contextlib
import datetime
import json
import re
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..log import LogKey, logger
from ..members import Members
from .monitor import Monitor
from .protocol import Exchange
from .verdict import Cause

T = TypeVar("T")

_ABORT_TAG = 0x7FFFFFFF
# gloo raises plain RuntimeErrors, so only their text tells a lost peer from a mistake of this rank's.
_TRANSPORT_ERROR = re.compile(
    r"gloo.transport|connection (closed|reset|refused)|broken pipe|timed out|pair closure", re.I
)
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class PendingHeader:
    """An exchange of headers that may still be under way."""

    __slots__ = ("_call", "_control")

    def __init__(self, control: "ControlPlane", call: Exchange) -> None:
        self._control, self._call = control, call

    def result(self) -> int:
        """Wait until every rank has made this call, and return the OR of their flags."""
        call, control, began = self._call, self._control, time.perf_counter()
        if control._monitor and not call.done:
            with control.waiting(call.doing):
                control._monitor.block(lambda: call.done, call.doing, SimpleQueue())
        # Ranks meet here before they transfer anything, so this is where a straggler shows.
        if control._monitor and logger.wants("header"):
            logger.add(LogKey(f"header of {call.doing}", "header", 0, control._ranks), time.perf_counter() - began)
        return call.flags

    def letters(self) -> dict[int, Any]:
        """The letters for this rank, by their senders. Call `result` first."""
        rank, size = self._control._rank, len(self._control._ranks)
        return {(rank - far) % size: json.loads(text) for far, text in self._call.letters.items()}


class ControlPlane:
    """Checks that all ranks make the same sequence of calls. Making it is collective.

    After a fault, every call raises a `RankError` that names the rank at fault and what each rank was doing.
    """

    def __init__(
        self, timeout: float, place: tuple[dist.Store, int, int] | None = None, members: Members | None = None
    ) -> None:
        """Connect to the other `members`: by default, all processes.

        `place` is a store, a rank and a size, for use before the default group exists.
        """
        self.members = members or Members()
        if place is None and dist.group.WORLD is not None:
            place = self.members.store, self.members.rank, self.members.size
        self._rank, self._size = place[1:] if place else (0, 1)
        self._ranks = tuple(range(self._size))
        #: Entered around each wait for a header, with what the call is doing.
        self.waiting: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self._monitor: Monitor | None = None
        self._callbacks: list[Callable[[], object]] = []
        if place and self._size > 1:
            self._monitor = Monitor(*place, timeout)
            weakref.finalize(self, self._monitor.leave).atexit = False  # the monitor has its own exit hook
            self.check_equal("start").result()  # from here on, no rank needs the store or its host

    def check_equal(
        self, doing: str, same: Mapping[str, object] = {}, flags: int = 0, letters: Mapping[int, object] = {}
    ) -> PendingHeader:
        """Begin to check that every rank is `doing` this with the `same` facts, and to OR their `flags`.

        `letters` are JSON payloads by the rank that they are for. Only the few ranks on their way handle them.
        """
        facts = _encode(dict(same)) if same and self._monitor else "{}"
        sent = {(rank - self._rank) % self._size: _encode(payload).encode() for rank, payload in letters.items()}
        return self._start(Exchange(doing, facts, flags, letters=sent))

    def all_gather_object(self, doing: str, payload: object, ranks: Sequence[int] | None = None) -> list[Any]:
        """Return the JSON payloads of `ranks` (by default, of all). Every rank calls this, whatever its group."""
        parts = [json.dumps(payload).encode()]
        self._start(Exchange(doing, '{"sharing":true}', parts=parts)).result()
        wanted = range(self._size) if ranks is None else ranks
        return [json.loads(parts[(self._rank - rank) % self._size]) for rank in wanted]

    def wait(self, future: Future[T], doing: str) -> T:
        """Return the result of work that needs other ranks. An error of its own is raised here, and told to them."""
        monitor = self._monitor
        if monitor is None:
            return future.result()
        monitor.check()
        if not future.done():
            bell: SimpleQueue[None] = SimpleQueue()
            future.add_done_callback(lambda _: bell.put(None))
            monitor.block(future.done, doing, bell)
        try:
            return future.result()
        except Exception as error:
            monitor.check()
            if isinstance(error, dist.DistError | ConnectionError) or (
                isinstance(error, RuntimeError) and _TRANSPORT_ERROR.search(str(error))
            ):
                monitor.inquire(Cause.TRANSPORT, doing, f"lost a connection ({str(error).splitlines()[0][:300]}).")
            monitor.fail(error)
            raise

    def check(self) -> None:
        """Raise if a fault is known."""
        if self._monitor:
            self._monitor.check()

    def fail(self, error: BaseException) -> None:
        """Tell the others that this rank failed inside a collective call. The control plane is unusable afterwards."""
        if self._monitor:
            self._monitor.fail(error)

    def on_fault(self, callback: Callable[[], None]) -> None:
        """Call `callback` once on a fault, before any call raises it. It must not wait for another rank."""
        if self._monitor:
            # A callback may refer to this control plane's owner, which the thread would then keep alive for ever.
            self._callbacks.append(forward := lambda: callback())
            reference = weakref.ref(forward)
            self._monitor.on_fault(lambda: (alive := reference()) and alive())

    def close(self) -> None:
        """End the thread and the sockets. That is no fault, unless another rank makes more calls than this one did."""
        if self._monitor:
            self._monitor.close()

    def _start(self, call: Exchange) -> PendingHeader:
        if self._monitor:
            self._monitor.start(call)
        return PendingHeader(self, call)


def abort_group(group: Any) -> None:
    """Make every thread that is blocked on this group's work return with an error."""
    group.abort()
    # gloo ignores that, but closes all its connections when a wait times out. A connection that is closed
    # already raises at once and leaves the others open, so each is tried.
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _ABORT_TAG).wait(datetime.timedelta(milliseconds=1))
