"""A predicted step as two SVG charts that share their time axis."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from html import escape

from ..cost.span import Span
from ..strategy.units import format_bytes

__all__ = ["duration", "memory_chart", "timeline_chart"]

_LEFT, _PLOT, _RIGHT, _ROW, _TICKS = 130, 1030, 40, 28, 5


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 or not seconds else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.4g} {unit}" if seconds * scale >= 999 else f"{seconds * scale:.3g} {unit}"


def timeline_chart(spans: Sequence[Span], end: float) -> str:
    """Draw spans as SVG, with one row for each track. A span's name shows in it if it fits, and on hovering."""
    tracks = sorted({(span.rank, span.track) for span in spans})
    several = len({rank for rank, _ in tracks}) > 1
    parts = [
        _text(_LEFT - 8, row * _ROW + 18, f"rank {rank} {track}" if several else track, "end")
        for row, (rank, track) in enumerate(tracks)
    ]
    for span in spans:
        x, y = _x(span.start, end), tracks.index((span.rank, span.track)) * _ROW + 2
        width = max(_x(span.start + span.seconds, end) - x, 0.5)
        kind = "computation" if span.category == "computation" else "communication"
        label = _text(x + width / 2, y + 16, span.name, "middle") if 6.5 * len(span.name) < width else ""
        box = f'<rect class="{kind}" x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_ROW - 4}"/>'
        parts.append(f"<g><title>{escape(span.name)}: {duration(span.seconds)}</title>{box}{label}</g>")
    return _chart("timeline", parts, len(tracks) * _ROW, end)


def memory_chart(curve: Sequence[tuple[float, int]], end: float) -> str:
    top, height, peak = 10, 130, max((nbytes for _, nbytes in curve), default=0) or 1
    points = [f"{_LEFT},{height}"]
    for (start, nbytes), (stop, _) in itertools.pairwise([*curve, (end, 0)]):
        y = height - (height - top) * nbytes / peak
        points += [f"{_x(moment, end):.1f},{y:.1f}" for moment in (start, stop)]
    parts = [f'<polygon class="memory" points="{" ".join(points)} {_LEFT + _PLOT},{height}"/>']
    for share in (0, 0.5, 1):
        parts.append(_text(_LEFT - 8, height - (height - top) * share + 4, format_bytes(peak * share), "end"))
    return _chart("memory", parts, height, end)


def _x(moment: float, end: float) -> float:
    return _LEFT + _PLOT * moment / (end or 1)


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _chart(name: str, parts: list[str], height: int, end: float) -> str:
    axis = []
    for tick in range(_TICKS + 1):
        x = _LEFT + _PLOT * tick / _TICKS
        axis += [f'<line x1="{x}" x2="{x}" y1="0" y2="{height + 4}"/>']
        axis += [_text(x, height + 18, duration(end * tick / _TICKS), "middle")]
    box = f"0 0 {_LEFT + _PLOT + _RIGHT} {height + 24}"
    return f'<svg id="{name}" role="img" aria-label="{name}" viewBox="{box}">{"".join(axis + parts)}</svg>'
