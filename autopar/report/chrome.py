"""Writes spans as a trace for Perfetto or chrome://tracing."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..cost.span import Span

__all__ = ["trace", "write_trace"]


def trace(spans: Iterable[Span]) -> dict[str, Any]:
    """The trace as JSON data: each rank is a process, and each of its tracks a thread."""
    threads: dict[tuple[int, str], int] = {}
    events: list[dict[str, Any]] = [
        {
            "name": span.name,
            "cat": span.category,
            "ph": "X",
            "pid": span.rank,
            "tid": threads.setdefault((span.rank, span.track), len(threads)),
            "ts": span.start * 1e6,
            "dur": span.seconds * 1e6,
            "args": dict(span.args),
        }
        for span in spans
    ]
    for rank in sorted({rank for rank, _ in threads}):
        events.append({"name": "process_name", "ph": "M", "pid": rank, "args": {"name": f"rank {rank}"}})
    for (rank, track), thread in threads.items():
        events.append({"name": "thread_name", "ph": "M", "pid": rank, "tid": thread, "args": {"name": track}})
    return {"traceEvents": events}


def write_trace(spans: Iterable[Span], path: str | os.PathLike[str]) -> None:
    Path(path).write_text(json.dumps(trace(spans)), encoding="utf-8")
