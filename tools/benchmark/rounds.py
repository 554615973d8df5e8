"""Contenders take turns, so that a machine's drift touches them all alike."""

import sys
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean, median

from .contenders import Contender
from .launch import RankError, Ranks
from .links import Endpoint, connect
from .results import Contest, Result, Setting


def available_bytes() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) * 1024


def compete(setting: Setting, contenders: Sequence[Contender], rounds: int, steps: int, room_bytes: int) -> Contest:
    """Contenders stay alive between their turns if all fit in `room_bytes`, and otherwise start afresh for each."""
    models = sum(0.7 if contender.pipelined else 1 for contender in contenders)  # a stage is part of a model
    stay = models * setting.world_size * setting.workload.rank_gib * 2**30 <= room_bytes
    if not stay and rounds > 1:
        print("The contenders do not all fit in memory, so each turn starts afresh.", file=sys.stderr)
    results, failures = {}, {}
    with connect(setting.link, setting.world_size) as endpoints, ExitStack() as stack:
        turns = {
            contender.name: stack.enter_context(closing(_turns(setting, endpoints, contender, rounds, steps, stay)))
            for contender in contenders
        }
        for round_ in range(rounds):
            for name in reversed(turns) if round_ % 2 else turns:
                if name in failures:
                    continue
                try:
                    results[name] = next(turns[name])
                except RankError as error:
                    failures[name] = f"{name}: {error}"
                    print(f"{name} failed; the reason follows the tables.", file=sys.stderr)
    finished = tuple(result for name, result in results.items() if name not in failures)
    return Contest(setting, finished, tuple(failures.values()))


def _turns(
    setting: Setting, endpoints: Sequence[Endpoint], contender: Contender, rounds: int, steps: int, stay: bool
) -> Generator[Result | None, None, None]:
    """Run one round at each `next`. The last gives the result."""
    seconds, sent, idle, starts, ranks = [], [], [], [], None
    with ExitStack() as alive:
        for round_ in range(rounds):
            if round_ > 0:
                if not stay:
                    alive.close()
                yield None
            if ranks is None or not stay:
                session = ("benchmark.session:Session", contender, setting.workload)
                ranks = alive.enter_context(Ranks(endpoints, *session, device=setting.device))
                starts.append(ranks.call("start"))
            before, runs, after = ranks.call("bytes_sent"), ranks.call("run", steps), ranks.call("bytes_sent")
            elapsed = max(run.ended for run in runs) - min(run.began for run in runs)
            seconds.append(elapsed / steps)
            print(f"{setting}, round {round_ + 1}/{rounds}: {contender.name} {seconds[-1]:.3f} s", file=sys.stderr)
            sent.append(max(late - early for early, late in zip(before, after)) / steps)
            if runs[0].busy_seconds is not None:
                idle.append(max(0.0, 1 - fmean(run.busy_seconds for run in runs) / elapsed))
        ends, losses = ranks.call("finish"), ranks.call("read_losses")
    yield Result(
        contender=contender,
        parameters=starts[0][0].parameters,
        round_seconds=tuple(seconds),
        first_step_seconds=max(start.seconds for start in starts[0]),
        peak_bytes=max(end.peak_bytes for end in ends),
        peak_rss_bytes=max(end.peak_rss_bytes for end in ends),
        bytes_sent=median(sent),
        idle=median(idle) if idle else None,
        predicted_bubble=ends[0].predicted_bubble,
        losses=tuple(fmean(loss for loss in step if loss is not None) for step in zip(*losses)),
        activation_bytes=max(end.activation_bytes for end in ends),
    )
