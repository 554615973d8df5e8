"""`trace`: what real steps did on all ranks, beside what was predicted."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..cost.hardware import HardwareLike, as_hardware
from ..cost.span import Span
from ..distributed.log import resolve
from ..errors import UsageError
from ..runtime.comm_context import CommContext
from ..runtime.model import forward_of
from ..runtime.recorder import MAX_SPANS, Activity, Recording
from ..strategy.units import format_seconds
from .chrome import write_trace
from .explain import Report
from .planning import explain


@dataclasses.dataclass(repr=False)
class TraceSummary:
    """The measured and predicted times of a `trace` block, filled in as it ends.

    Times are for one call of the model: the block's, divided by its calls.
    """

    step_seconds: float = 0.0
    #: For each rank, the time that it spent starting transfers and waiting. In a pipeline that includes the bubble.
    exposed_seconds: tuple[float, ...] = ()
    predicted: Report | None = None

    def __repr__(self) -> str:
        if (report := self.predicted) is None:
            return "This trace has no figures until its block has ended."
        exposed, bubble = fmean(self.exposed_seconds), report.bubble * report.step_seconds
        waiting = "exposed communication" + " and bubble" * (report.mesh.pipeline > 1)
        rows = {
            "Step time": (self.step_seconds, report.step_seconds),
            "  computation": (self.step_seconds - exposed, report.computation_seconds),
            f"  {waiting}": (exposed, report.exposed_communication_seconds + bubble),
        }
        table = [("", "measured", "predicted"), *((name, *map(format_seconds, row)) for name, row in rows.items())]
        least, most = (
            f"{format_seconds(seconds)} on rank {self.exposed_seconds.index(seconds)}"
            for seconds in (min(self.exposed_seconds), max(self.exposed_seconds))
        )
        lines = [f"{name:<36}{measured:>12}{predicted:>12}" for name, measured, predicted in table]
        lines.append(f"Measurements are means over the ranks, which waited from {least} to {most}.")
        return "\n".join([*lines, f"Predictions are for {report.prediction.hardware.name}, with {report.optimizer}."])


@contextlib.contextmanager
def trace(
    model: nn.Module, path: str | os.PathLike[str], *, hardware: HardwareLike | None = None
) -> Iterator[TraceSummary]:
    """Record the training steps in this block, which all ranks enter. Rank 0 then writes one Chrome trace of them all.

    Print the result after the block to compare it with `explain(model, hardware)`.
    """
    engine, result = forward_of(model).engine, TraceSummary()
    comm_context, machine = engine.comm_context, None if hardware is None else as_hardware(hardware)
    if comm_context.recorder.recording:
        raise UsageError("This model is being traced already. End that block first.")
    _write_on_rank_0(comm_context, "trace", path, lambda: tempfile.TemporaryFile(dir=Path(path).parent).close())
    with _recording(comm_context) as recording:
        began = recording.now()
        yield result
        ended = recording.now()
    engine.weights.settle()
    seconds = recording.between(began, ended)
    calls = sum(activity is Activity.CALL for _, activity, _, _ in recording.spans)
    flags = comm_context.control.check_equal("the end of trace", flags=recording.is_full | (not calls) << 1).result()
    # Ranks leave a header together, which aligns their clocks.
    spans = _spans(recording, recording.now(), comm_context.rank)
    if flags & 1:
        raise UsageError(f"A trace holds up to {MAX_SPANS:,} spans for each rank. Trace fewer steps.")
    if flags:
        raise UsageError("A rank did not call the model inside autopar.trace. Put a whole step in the block.")
    exposed = sum(span.seconds for span in spans if span.category == Activity.EXPOSED)
    figures = comm_context.control.all_gather_object("the end of trace", [seconds / calls, exposed / calls])
    steps, result.exposed_seconds = zip(*figures)
    result.step_seconds = fmean(steps)
    gathered: list[Any] = [spans] * comm_context.mesh.world_size
    with engine.collectively():
        if len(gathered) > 1:
            group = comm_context.control.members.group
            dist.gather_object(spans, None if comm_context.rank else gathered, group=group, group_dst=0)
    _write_on_rank_0(comm_context, "the end of trace", path, lambda: write_trace(_from_zero(gathered), path))
    result.predicted = explain(model, machine)


@contextlib.contextmanager
def _recording(comm_context: CommContext) -> Iterator[Recording]:
    recording, stepping = Recording(comm_context.device), list[Any]()

    def after_step(*_: Any) -> None:
        if stepping and not recording.is_full:
            recording.spans.append(("optimizer", Activity.COMPUTATION, stepping.pop(), recording.now()))

    comm_context.recorder.recording = recording
    try:
        with (
            register_optimizer_step_pre_hook(lambda *_: stepping.append(recording.now())),
            register_optimizer_step_post_hook(after_step),
        ):
            yield recording
    finally:
        comm_context.recorder.recording = None


def _spans(recording: Recording, origin: Any, rank: int) -> list[Span]:
    spans = [
        Span(name, -recording.between(first, origin), recording.between(first, last), rank, category=str(activity))
        for name, activity, first, last in recording.spans
    ]
    free_at: dict[str, float] = {}
    for name, stream, traffic, moment, seconds in recording.transfers:
        launched = -recording.between(moment, origin)
        start = max(launched, free_at.get(stream, launched))
        # A device times a job from when the stream reaches it; the host, from its launch.
        free_at[stream] = max(start, (start if callable(seconds) else launched) + resolve(seconds))
        facts = {"bytes": traffic.nbytes, "ranks": len(traffic.ranks)}
        spans.append(
            Span(name, start, free_at[stream] - start, rank, f"{stream} stream", str(Activity.TRANSFER), facts)
        )
    return spans


def _from_zero(gathered: list[list[Span]]) -> list[Span]:
    spans = sorted((span for spans in gathered for span in spans), key=lambda span: (span.start, -span.seconds))
    return [dataclasses.replace(span, start=span.start - spans[0].start) for span in spans]


def _write_on_rank_0(
    comm_context: CommContext, doing: str, path: str | os.PathLike[str], write: Callable[[], None]
) -> None:
    problem = None
    try:
        if comm_context.rank == 0:
            write()
    except OSError as error:
        problem = f"Rank 0 cannot write the trace {path}: {error.strerror}. Name a file in a folder that it can write."
    if problem := comm_context.control.all_gather_object(doing, problem, [0])[0]:
        raise UsageError(problem)
