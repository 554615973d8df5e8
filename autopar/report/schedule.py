"""A timed pipeline schedule as a text grid, a picture, or the spans of a trace."""

from collections.abc import Iterator
from html import escape

from ..cost.schedule import Timing, time_schedule
from ..cost.span import Span
from ..schedules import Action, ActionKind, Overlap, Schedule

__all__ = ["grid", "spans", "summary", "svg"]

_LEGEND = {  # the label, then the fill for a rank's even and odd stages
    ActionKind.FORWARD: ("forward", "#bcd7f5", "#2563ab"),
    ActionKind.BACKWARD: ("backward", "#bfe3c6", "#26773f"),
    ActionKind.INPUT_GRAD: ("input gradient", "#fbdcae", "#a85a08"),
    ActionKind.WEIGHT_GRAD: ("weight gradient", "#dfd0f0", "#71479f"),
}
_UNIT, _ROW, _LEFT, _TOP, _INK = 18, 26, 60, 52, "#1b1f24"


def _title(schedule: Schedule) -> str:
    return f"{schedule.name}: {schedule.ranks} ranks, {schedule.stages} stages, {schedule.microbatches} microbatches"


def summary(timing: Timing) -> str:
    peaks = ", ".join(f"{peak:.12g}" for peak in timing.peak_activations)
    return f"makespan {timing.makespan:.12g}, bubble {timing.bubble:.1%}, peak activations by rank {peaks}"


def _blocks(schedule: Schedule, timing: Timing) -> Iterator[tuple[int, Action, int, int, bool]]:
    """Under unit costs, each computation's rank, action, start and length, and whether it opens a pair."""
    for rank, row in enumerate(schedule.rows):
        for cell in row:
            start = int(timing.timeline.start[cell])
            for action in cell.actions:
                length = 2 if action.kind is ActionKind.BACKWARD else 1
                yield rank, action, start, length, isinstance(cell, Overlap) and action is cell.first
                start += length


def grid(schedule: Schedule, columns: int = 120) -> str:
    """Draw the computations as text, under unit costs: time runs to the right, folded to fit `columns`."""
    schedule = schedule.compute_only()
    timing = time_schedule(schedule)
    ticks = int(timing.makespan)
    width = len(f"{schedule.stages - 1}F{schedule.microbatches - 1} ")
    rows = [["."] * ticks for _ in schedule.rows]
    for rank, action, start, length, opens in _blocks(schedule, timing):
        text = str(action).ljust(length * width - 1, "-" if length > 1 else " ") + ("&" if opens else " ")
        rows[rank][start : start + length] = [text[k * width : (k + 1) * width] for k in range(length)]
    margin = len(f"rank {schedule.ranks - 1}  ")
    fold = max(1, (columns - margin) // width)
    lines = [_title(schedule)]
    for start in range(0, ticks, fold):
        lines += ["", f"{'time':<{margin}}{start}"]
        for rank, row in enumerate(rows):
            text = "".join(tick.ljust(width) for tick in row[start : start + fold])
            lines.append(f"rank {rank}".ljust(margin) + text.rstrip())
    key = "2F0 is stage 2's forward of microbatch 0. F, I and W take 1, B takes 2; & joins a pair, . is idle."
    return "\n".join([*lines, "", key, summary(timing)])


def svg(schedule: Schedule) -> str:
    """Draw the computations as SVG, under unit costs.

    Colour gives the kind, shade the stage, and the number the microbatch.
    """
    schedule = schedule.compute_only()
    timing = time_schedule(schedule)
    unit = max(_UNIT, 7 * len(str(schedule.microbatches - 1)) + 4)
    span, bottom = int(timing.makespan) * unit, _TOP + schedule.ranks * _ROW
    parts = [_text(12, 20, _title(schedule), 'font-size="14" font-weight="bold"'), _text(12, 39, summary(timing))]
    for rank in range(schedule.ranks):
        parts += [_text(12, _TOP + rank * _ROW + 16, f"rank {rank}"), _box(_LEFT, _TOP + rank * _ROW, span, "#f0f1f3")]
    shade = {stage: k % 2 for rank in range(schedule.ranks) for k, stage in enumerate(schedule.stages_of(rank))}
    for rank, action, start, length, _ in _blocks(schedule, timing):
        x, y, dark = _LEFT + start * unit, _TOP + rank * _ROW, shade[action.stage]
        style = f'text-anchor="middle" font-size="11" fill="{"#fff" if dark else _INK}"'
        box = _box(x, y, length * unit, _LEGEND[action.kind][1 + dark])
        number = _text(x + length * unit // 2, y + 16, action.microbatch, style)
        parts.append(f"<g><title>{action}</title>{box}{number}</g>")
    pairs = [(rank, cell) for rank, row in enumerate(schedule.rows) for cell in row if isinstance(cell, Overlap)]
    for rank, cell in pairs:
        start, end = int(timing.timeline.start[cell]), int(timing.timeline.end[cell])
        parts.append(_box(_LEFT + start * unit, _TOP + rank * _ROW, (end - start) * unit, "none", _INK))

    kinds = {action.kind for rank in range(schedule.ranks) for action in schedule.actions(rank)}
    legend = [(label, light, "#fff") for kind, (label, light, _) in _LEGEND.items() if kind in kinds]
    legend += [("overlapped pair", "none", _INK)] if pairs else []
    x = _LEFT
    for label, fill, stroke in legend:
        parts += [_box(x, bottom + 8, _UNIT, fill, stroke), _text(x + _UNIT + 5, bottom + 24, label)]
        x += _UNIT + 20 + 7 * len(label)
    note = "Time runs to the right. Numbers are microbatches."
    note += " A rank's stages are light and dark in turn." if any(shade.values()) else ""
    parts.append(_text(_LEFT, bottom + 50, note))
    width = max(_LEFT + span, x, _LEFT + 7 * len(note), 9 * len(_title(schedule)), 7 * len(summary(timing))) + 12
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 62}" '
        f'viewBox="0 0 {width} {bottom + 62}" font-family="sans-serif" font-size="12" fill="{_INK}" role="img">'
    )
    background = '<rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([head, f"<title>{escape(_title(schedule))}</title>", background, *parts, "</svg>\n"])


def _box(x: int, y: int, width: int, fill: str, stroke: str = "#fff") -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{_ROW - 2}" fill="{fill}" stroke="{stroke}"/>'


def _text(x: int, y: int, text: object, style: str = "") -> str:
    return f'<text x="{x}" y="{y}"{style and " " + style}>{escape(str(text))}</text>'


def spans(schedule: Schedule, timing: Timing, scale: float = 1.0) -> list[Span]:
    """A span for each compute cell and each transfer that takes time. `scale` is the seconds in a unit of `timing`."""
    start, end = timing.timeline.start, timing.timeline.end
    found = []
    for cell in start:
        assert isinstance(cell, Action | Overlap)
        first = cell.actions[0]
        at = (str(cell), start[cell] * scale, (end[cell] - start[cell]) * scale, schedule.placement[first.stage])
        if cell.computes:
            found.append(Span(*at))
        elif end[cell] > start[cell]:
            found.append(Span(*at, f"to rank {schedule.peer(first)}", "communication"))
    return found
