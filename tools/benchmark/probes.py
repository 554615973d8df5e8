"""Instruments that a rank reads about itself, and that know nothing of the contender."""

import ctypes
import gc
import resource
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch

from .links import Endpoint

SAMPLE_SECONDS = 0.0005
QUIET_SECONDS = 0.02
CHATTER_BYTES = 4096  # late acknowledgements and heartbeats are not work in flight


class _Mallinfo2(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


class Memory:
    """Live bytes beyond those held when this was made: all threads' by glibc's count, or CUDA's tensors."""

    def __init__(self, device: str = "cpu") -> None:
        self._cuda = device != "cpu"
        if not self._cuda:
            self._mallinfo = ctypes.CDLL(None).mallinfo2
            self._mallinfo.restype = _Mallinfo2
        self._baseline = 0
        self._baseline = self.live_bytes()

    def live_bytes(self) -> int:
        if self._cuda:
            return torch.cuda.memory_allocated() - self._baseline
        info = self._mallinfo()
        return info.uordblks + info.hblkhd - self._baseline

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The most that is live during `work`. Sampling slows it, so do not time it too."""
        gc.collect()
        if self._cuda:
            torch.cuda.reset_peak_memory_stats()
            work()
            return torch.cuda.max_memory_allocated() - self._baseline
        peak, done = self.live_bytes(), threading.Event()

        def sample() -> None:
            nonlocal peak
            while not done.wait(SAMPLE_SECONDS):
                peak = max(peak, self.live_bytes())

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            work()
        finally:
            done.set()
            sampler.join()
        return max(peak, self.live_bytes())


def peak_rss_bytes() -> int:
    """Over the process's life, with the libraries and whatever the allocator keeps."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def busy_seconds() -> float:
    """How long the calling thread has run, or been ready to run and lacked a core."""
    _, queued_ns, _ = Path("/proc/thread-self/schedstat").read_text().split()
    return time.thread_time() + int(queued_ns) / 1e9


def drain(endpoint: Endpoint, device: str = "cpu") -> float:
    """Wait until this rank has nothing in flight, and return the `time.monotonic()` at which that became so."""
    if device != "cpu":
        torch.cuda.synchronize()
        return time.monotonic()
    moved, sent = time.monotonic(), endpoint.bytes_sent()
    while time.monotonic() - moved < QUIET_SECONDS:
        time.sleep(0.001)
        if endpoint.bytes_sent() - sent > CHATTER_BYTES:
            moved, sent = time.monotonic(), endpoint.bytes_sent()
    return moved
