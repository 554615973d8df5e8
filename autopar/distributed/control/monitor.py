"""The thread that runs one rank's side of the protocol, and the blocking that goes with it."""

import contextlib
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from queue import Empty, SimpleQueue

import torch
import torch.distributed as dist

from ...errors import RankError, UsageError
from .links import Links, connect
from .protocol import GOSSIP_SECONDS, INQUIRY_SECONDS, Exchange, Protocol, neighbours
from .verdict import Cause

_TRACE_CHARACTERS = 8000
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")


def _locate() -> str:
    """Say where the main thread is: the innermost line outside torch and autopar."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    callee = ""
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        if frame.f_code.co_name != "wrapper":  # a decorator's name says nothing
            callee = f", inside {frame.f_code.co_name}"
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}{callee}" if frame else ""


class Monitor:
    """Runs the protocol on a thread. It is apart from `ControlPlane`, so that the thread does not keep that alive."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        peers = neighbours(rank, size)
        linked = connect(store, rank, size, peers, timeout)
        self._links = Links({peer: link for peer, link in linked.items() if not isinstance(link, str)})
        self._protocol = Protocol(rank, size, self._links.send, _locate)
        for peer in peers:
            if isinstance(reason := linked.get(peer, ""), str):
                self._protocol.lose(peer, Cause.ABSENT, reason)
        self.fault: str | None = None
        self._timeout = timeout
        self._lock = threading.RLock()  # garbage collection may call `leave` on a thread that holds it
        self._sleepers: dict[SimpleQueue[None], Callable[[], bool]] = {}
        self._callbacks: list[Callable[[], object]] = []
        self._leave_by: float | None = None
        self._earlier_error = getattr(sys, "last_value", None)
        # Unlike atexit, this runs in multiprocessing's children too.
        self._exit_hook = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
        # A data loader's worker that kept the sockets open would hide this rank's death.
        multiprocessing.util.register_after_fork(self._links, Links.close)
        self._thread = threading.Thread(target=self._run, name="autopar-control", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self.fault is not None:
            raise RankError(self.fault)

    def start(self, call: Exchange) -> None:
        self.check()
        if self._leave_by is not None:
            raise UsageError(f"{call.doing} needs the other ranks, but this rank has closed its links to them.")
        with self._lock:
            self._protocol.start(call)
            if self._protocol.alarmed:
                self._links.wake()

    def block(self, done: Callable[[], bool], doing: str, bell: "SimpleQueue[None]") -> None:
        """Return once `done()`, which is tested whenever `bell` rings or a message arrives; or raise the fault."""
        deadline = time.monotonic() + self._timeout
        with self._lock:
            self._sleepers[bell] = done
            self._protocol.waiting.append(doing)
        try:
            while not done():
                self.check()
                try:
                    bell.get(timeout=min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
                except Empty:
                    if not done():
                        self.inquire(Cause.TIMEOUT, doing, f"timed out after {self._timeout:g} s.")
        finally:
            with self._lock:
                del self._sleepers[bell]
                self._protocol.waiting.remove(doing)

    def inquire(self, cause: Cause, doing: str, detail: str) -> None:
        """Ask all ranks what they are doing, and raise the verdict."""
        bell: SimpleQueue[None] = SimpleQueue()
        with self._lock:
            self._sleepers[bell] = bool
            self._protocol.waiting.append(doing)
            self._protocol.report(cause, detail)
        self._links.wake()
        if self.fault is None and self._thread.is_alive():
            with contextlib.suppress(Empty):  # the thread may be ending just now
                bell.get(timeout=3 * INQUIRY_SECONDS)
        raise RankError(self.fault or f"{doing} {detail}")

    def fail(self, error: BaseException) -> None:
        if self.fault is None:
            with self._lock:
                self._protocol.report(Cause.FAILED, "".join(traceback.format_exception(error))[-_TRACE_CHARACTERS:])
                self._protocol.tick(time.monotonic())  # the process may be gone before the thread next runs
            self._links.wake()

    def on_fault(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if self.fault is None and self._protocol.verdict is None:
                self._callbacks.append(callback)
                return
        callback()

    def leave(self) -> None:
        """Let the thread announce the departure and end, once it has passed on the calls that this rank began."""
        if self._leave_by is None:
            self._leave_by = time.monotonic() + self._timeout + INQUIRY_SECONDS
            self._links.wake()

    def close(self) -> None:
        self.leave()
        if not self._protocol.unfinished and threading.current_thread() is not self._thread:
            self._thread.join()

    def _at_exit(self) -> None:
        error = sys.exception() or getattr(sys, "last_value", None)
        if error not in (None, self._earlier_error) and not isinstance(error, SystemExit) and self._leave_by is None:
            self.fail(error)
        self.leave()
        self._thread.join()

    def _run(self) -> None:
        protocol, links = self._protocol, self._links
        next_tick, left = 0.0, False
        try:
            while True:
                ready = links.select(GOSSIP_SECONDS if protocol.busy or left else None)
                with self._lock:
                    links.serve(ready, protocol.receive, protocol.lose)
                    for bell, done in self._sleepers.items():
                        if done():
                            bell.put(None)
                    if self._leave_by is not None and not left:
                        left, next_tick = True, 0.0
                        protocol.report(Cause.LEFT)
                    if protocol.busy and (now := time.monotonic()) >= next_tick:
                        protocol.tick(now)
                        next_tick = now + GOSSIP_SECONDS
                if protocol.verdict is not None and self.fault is None:
                    self._announce(protocol.verdict)
                if left and self._may_end():
                    return
        finally:
            with self._lock:
                links.close()
            if protocol.verdict is None:
                self._callbacks.clear()
            if self._sleepers and self.fault is None:
                self._announce("this rank closed its links to the others while it was waiting for them.")
            self._exit_hook.cancel()

    def _may_end(self) -> bool:
        if self.fault is not None:
            return not self._protocol.busy
        owing = self._protocol.unfinished or self._protocol.busy or self._links.unsent
        return not owing or time.monotonic() > (self._leave_by or 0)

    def _announce(self, fault: str) -> None:
        # Callbacks come first: whoever sees the error may exit, and no thread may be inside a transfer then.
        while self._callbacks:
            try:
                self._callbacks.pop(0)()
            except Exception:
                traceback.print_exc()
        with self._lock:
            self.fault = fault
            for bell in self._sleepers:
                bell.put(None)
