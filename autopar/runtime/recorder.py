"""Reports what this rank does to the timing log, `torch.profiler` and a trace, whichever are on."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import torch

from ..distributed.log import Seconds, logger
from ..torch_compat.autograd import is_profiling
from .streams import Timer

#: The most that a rank records for one trace.
MAX_SPANS = 200_000

_UNOBSERVED = contextlib.nullcontext()


class Activity(StrEnum):
    """What a span's time is spent on."""

    CALL = "call"  # these two hold other spans
    TASK = "task"
    COMPUTATION = "computation"
    EXPOSED = "exposed communication"  # starting a transfer, or waiting for one or for a header
    TRANSFER = "communication"


class TransferInfo(NamedTuple):
    """A transfer, as the timing log knows it."""

    operation: str
    nbytes: int
    ranks: Sequence[int]


@dataclass
class Recording:
    """The spans and transfers of one trace.

    Moments are the host's on a CPU. Elsewhere they are events on the current stream, which are read later.
    """

    device: torch.device
    #: Name, activity, first and last moment.
    spans: list[tuple[str, Activity, Any, Any]] = field(default_factory=list)
    #: Name, stream, traffic, the moment of its launch, and its duration.
    transfers: list[tuple[str, str, TransferInfo, Any, Seconds]] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return len(self.spans) + len(self.transfers) >= MAX_SPANS

    def now(self) -> Any:
        if self.device.type == "cpu":
            return time.perf_counter()
        api = torch.get_device_module(self.device)
        return api.current_stream(self.device).record_event(api.Event(enable_timing=True))

    def between(self, first: Any, last: Any) -> float:
        """The seconds between two moments. This waits for the device."""
        if self.device.type == "cpu":
            return float(last - first)
        last.synchronize()
        return float(first.elapsed_time(last)) / 1000


class Recorder:
    """Times spans and transfers, while a trace, the profiler or the timing log wants them."""

    def __init__(self) -> None:
        self.recording: Recording | None = None

    @property
    def observed(self) -> bool:
        return self.recording is not None or is_profiling()

    def span(self, verb: str, name: str, activity: Activity = Activity.EXPOSED) -> contextlib.AbstractContextManager:
        return self._span(f"{verb} {name}".strip(), activity) if self.observed else _UNOBSERVED

    @contextlib.contextmanager
    def _span(self, name: str, activity: Activity) -> Iterator[None]:
        recording = None if self.recording is None or self.recording.is_full else self.recording
        first = recording and recording.now()
        with torch.profiler.record_function(f"autopar: {name}") if is_profiling() else _UNOBSERVED:
            yield
        if recording:
            recording.spans.append((name, activity, first, recording.now()))

    def timer(self, name: str, stream: str, traffic: TransferInfo) -> Timer | None:
        """Return the function that records the duration of a transfer launched now, or None if nothing wants it."""
        if (recording := self.recording) is None or recording.is_full:
            return functools.partial(logger.record, *traffic) if logger.enabled else None
        launched = recording.now()

        def timer(seconds: Seconds) -> None:
            recording.transfers.append((name, stream, traffic, launched, seconds))
            logger.record(*traffic, seconds)

        return timer
