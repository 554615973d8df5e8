"""Streams on which collectives run beside computation: threads on a CPU, the device's own on an accelerator."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from ..distributed.control.plane import ControlPlane
from ..distributed.transport.channel import Job, drive
from ..errors import Error
from ..ir.ops import COMPUTE

#: Given a job's duration in seconds, or a function that tells it later.
Timer = Callable[[float | Callable[[], float]], None]


class Streams(ABC):
    """Runs communication jobs on named streams.

    A job starts after all computation issued so far. The caller holds its tensors until it has waited.
    """

    @abstractmethod
    def launch(self, stream: str, job: Job, timer: Timer | None = None) -> Any:
        """Queue a job behind the stream's earlier ones. Returns its event."""

    @abstractmethod
    def wait(self, event: Any, doing: str) -> None:
        """Make later computation follow the job."""

    @abstractmethod
    def read_later(self, tensor: torch.Tensor, check: Callable[[Any], None]) -> None:
        """Call `check` with the tensor's values as soon as they exist, without waiting for a device."""


class HostStreams(Streams):
    """Streams made of threads, for CPUs.

    A job's first messages are posted at once, so that the link is never idle between buckets.
    """

    def __init__(self, control: ControlPlane) -> None:
        self._control = control
        self._streams: dict[str, _HostStream] = {}

    def launch(self, stream: str, job: Job, timer: Timer | None = None) -> Future[None]:
        if stream not in self._streams:
            self._streams[stream] = _HostStream(stream, self._control)
            weakref.finalize(self, self._streams[stream].close).atexit = False
        done: Future[None] = Future()
        started = time.perf_counter()
        if timer:
            done.add_done_callback(lambda _: timer(time.perf_counter() - started))
        try:
            self._streams[stream].put(job, next(job, ()), done)
        except RuntimeError as error:  # a lost peer, which the control plane will name
            done.set_exception(error)
        return done

    def wait(self, event: Future[None], doing: str) -> None:
        self._control.wait(event, doing)

    def read_later(self, tensor: torch.Tensor, check: Callable[[Any], None]) -> None:
        check(tensor.tolist())


class _HostStream:
    """One stream, whose jobs two threads take in order.

    One job's later round then travels while the next is summed and posted.
    """

    def __init__(self, name: str, control: ControlPlane) -> None:
        self._queue: SimpleQueue[tuple[Job, Sequence[Any], Future[None]] | None] = SimpleQueue()
        self._control = control
        self._unfinished: list[Future[None]] = []
        self._threads = [threading.Thread(target=self._work, name=f"autopar-{name}", daemon=True) for _ in range(2)]
        # Unlike atexit, this runs in multiprocessing's children too, and before the control plane says farewell.
        self._exit_hook = multiprocessing.util.Finalize(None, self._drain, exitpriority=1)
        self._running = list(self._threads)
        for thread in self._threads:
            thread.start()

    def put(self, job: Job, works: Sequence[Any], done: Future[None]) -> None:
        self._unfinished = [*(earlier for earlier in self._unfinished if not earlier.done()), done]
        self._queue.put((job, works, done))

    def close(self) -> None:
        for _ in self._threads:
            self._queue.put(None)

    def _work(self) -> None:
        while self._finish_next():
            pass
        self._running.pop()
        if not self._running:
            self._exit_hook.cancel()

    def _finish_next(self) -> bool:
        item = self._queue.get()
        if item is None:
            return False
        job, works, done = item
        try:
            drive(job, works)
        except Exception as error:
            done.set_exception(error)
        else:
            del item, works  # they hold the job's tensors, which the waiter frees as soon as it wakes
            done.set_result(None)
        return True

    def _drain(self) -> None:
        """Finish the jobs in flight, and stop the threads.

        The last step leaves a refresh in flight. Peers need it to finish, and so does the interpreter's exit.
        """
        with contextlib.suppress(Error, RuntimeError):
            for job in self._unfinished:
                self._control.wait(job, "exit")
        self.close()
        for thread in self._threads:
            thread.join(2.5)


class DeviceStreams(Streams):
    """An accelerator's streams. They are ordered by events alone; the host never waits.

    Operands and results are allocated on the compute stream, and released only after that stream has waited for the
    job. A job's scratch memory is allocated and used on its stream alone. So nothing needs `record_stream`.
    """

    def __init__(self, device: torch.device, control: ControlPlane, api: Any = None) -> None:
        """`api` is the device's module, such as `torch.cuda`."""
        self._device, self._control = device, control
        self._api = api or torch.get_device_module(device)
        self._streams: dict[str, Any] = {}
        self._latest: dict[str, Any] = {}  # each stream's last event
        self._reader = ThreadPoolExecutor(1, "autopar-read")
        multiprocessing.util.Finalize(None, _drain_device, (self._latest.values(),), exitpriority=1)

    def launch(self, stream: str, job: Job, timer: Timer | None = None, after: _Ticket | None = None) -> _Ticket:
        """Queue a job. If it comes `after` another, waiting for it stands for waiting for both."""
        device_stream = compute = self._api.current_stream(self._device.index)
        if stream != COMPUTE:
            if stream not in self._streams:
                self._streams[stream] = self._api.Stream(self._device, priority=-1)
            device_stream = self._streams[stream]
            device_stream.wait_event(compute.record_event())
        if after:
            device_stream.wait_event(after.done)
        started = device_stream.record_event(self._api.Event(enable_timing=True)) if timer else None
        try:
            self._api.set_stream(device_stream)  # the `stream` block would look the current one up twice more
            try:
                drive(job)
            finally:
                self._api.set_stream(compute)
        except BaseException as error:
            compute.wait_event(device_stream.record_event())  # a part of the job may be queued
            if isinstance(error, dist.DistError):  # a lost peer or an aborted group: the control plane knows why
                failed: Future[None] = Future()
                failed.set_exception(error)
                self._control.wait(failed, f"a transfer on {stream}")
            raise
        done = self._latest[stream] = device_stream.record_event(self._api.Event(enable_timing=timer is not None))
        if timer and started:

            def seconds() -> float:
                done.synchronize()
                return float(started.elapsed_time(done)) / 1000

            timer(seconds)
        if after:
            after.if_abandoned.detach()
        return _Ticket(done, compute)

    def wait(self, event: _Ticket, doing: str) -> None:
        self._control.check()
        self._api.current_stream(self._device.index).wait_event(event.done)
        event.if_abandoned.detach()

    def read_later(self, tensor: torch.Tensor, check: Callable[[Any], None]) -> None:
        """Call `check` with the tensor's values, on a thread, once they exist. What it raises stops all ranks."""
        copy, control, device = tensor.to("cpu", non_blocking=True), self._control, self._device
        copied = self._api.current_stream(device).record_event(self._api.Event(blocking=True))

        def read() -> None:
            try:
                if device.type != "cpu":  # a new thread starts on device 0, and would make a context there
                    torch.accelerator.set_device_index(device)
                copied.synchronize()
                check(copy.tolist())
            except Exception as error:
                control.fail(error)

        self._reader.submit(read)


def _drain_device(events: Iterable[Any]) -> None:
    """Wait for each stream's last transfer.

    The host runs ahead of the device. Exit would abort the last step's transfers, which peers still need.
    """
    with contextlib.suppress(RuntimeError):
        for event in events:
            event.synchronize()


class _Ticket:
    """A launched job's event. If it is dropped with no wait, it makes the compute stream wait for the job.

    An error, or deleting the model, can release a job's tensors that way, and their next user must still follow it.
    """

    def __init__(self, done: Any, compute: Any) -> None:
        self.done = done
        self.if_abandoned = weakref.finalize(self, compute.wait_event, done)
        self.if_abandoned.atexit = False
