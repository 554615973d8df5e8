"""A contest as tables, JSON and a plot."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .results import Contest
from .targets import problems, share_of_limit, verdicts

MIB = 2**20


def table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Aligned Markdown, which reads in a terminal and pastes into a page."""
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    lines = [
        [
            cell.ljust(width) if i < text_columns else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths))
        ]
        for row in (header, ["-" * width for width in widths], *rows)
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def as_text(contest: Contest) -> str:
    header = "contender,step s,range,of limit,first s,peak MiB,activations,RSS MiB,sent MiB,idle,bubble,loss".split(",")  # noqa: SIM905
    rows = [
        (
            result.contender.name,
            f"{result.step_seconds:.3f}",
            f"{min(result.round_seconds):.2f}-{max(result.round_seconds):.2f}",
            _percent(share_of_limit(contest, result)),
            f"{result.first_step_seconds:.1f}",
            f"{result.peak_bytes / MIB:.0f}",
            f"{result.activation_bytes / MIB:.0f}",
            f"{result.peak_rss_bytes / MIB:.0f}",
            f"{result.bytes_sent / MIB:.1f}" if contest.setting.device == "cpu" else "",
            _percent(result.idle),
            _percent(result.predicted_bubble),
            f"{result.losses[-1]:.5f}",
        )
        for result in contest.results
    ]
    parts = [f"## {contest.setting}", table(header, rows)]
    judged = [
        (
            verdict.contender,
            verdict.measure,
            verdict.against,
            f"{verdict.value:.2f}",
            f"{'<=' if verdict.at_most else '>='} {verdict.target:.2f}",
            "met" if verdict.met else "MISSED",
        )
        for verdict in verdicts(contest)
    ]
    if judged:
        parts.append(table(("contender", "measure", "against", "value", "target", "verdict"), judged, text_columns=3))
    return "\n\n".join(parts) + "\n"


def as_data(contest: Contest) -> dict[str, Any]:
    return {
        **asdict(contest.setting),
        "results": [
            {**asdict(result), "step_seconds": result.step_seconds, "share_of_limit": share_of_limit(contest, result)}
            for result in contest.results
        ],
        "targets": [{**asdict(verdict), "met": verdict.met} for verdict in verdicts(contest)],
        "problems": list(problems(contest)),
    }


def plot(contests: Sequence[Contest], path: Path) -> None:
    """A row for each contest: step time, with its range over the rounds, and peak memory."""
    from matplotlib.figure import Figure

    heights = [len(contest.results) + 3 for contest in contests]
    figure = Figure(figsize=(11, 0.27 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(contests), 2, sharey="row", squeeze=False, height_ratios=heights)
    for contest, (speed, memory) in zip(contests, grid):
        results = contest.results[::-1]
        names = [result.contender.name for result in results]
        colours = [
            {"autopar": "#0b6bcb", "alone": "#d5d8dc"}.get(result.contender.kind, "#8b939c") for result in results
        ]
        seconds = [result.step_seconds for result in results]
        spread = [
            [result.step_seconds - min(result.round_seconds) for result in results],
            [max(result.round_seconds) - result.step_seconds for result in results],
        ]
        speed.bar_label(speed.barh(names, seconds, xerr=spread, color=colours), fmt="%.2f", padding=3)
        peaks = [result.peak_bytes / MIB for result in results]
        memory.bar_label(memory.barh(names, peaks, color=colours), fmt="%.0f", padding=3)
        speed.set_title(str(contest.setting), loc="left")
        for axes, label in ((speed, "seconds a step"), (memory, "peak MiB on a rank")):
            axes.set_xlabel(f"{label} (less is better)")
            axes.margins(x=0.12)
            axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
