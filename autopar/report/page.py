"""A dump as one HTML page, which loads nothing and runs no script."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from ..cost.step import Prediction
from ..strategy.units import format_bytes
from .charts import duration, memory_chart, timeline_chart

__all__ = ["PassOutput", "page"]

#: The most lines shown of one pass's diff. The text files hold the rest.
MAX_LINES = 3000

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>autopar: the passes of a plan</title>
<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #1b1f24; background: #fff; max-width: 1200px;
       margin: 20px auto; padding: 0 16px }
h1 { font-size: 20px; margin: 0 0 4px } h2 { font-size: 15px; margin: 18px 0 6px } p { margin: 2px 0 }
svg { width: 100%; font-size: 11px } svg line { stroke: #e1e4e8 } svg rect { stroke: #fff; stroke-width: .5 }
h2 span { padding: 0 4px } .computation { fill: #a9cbf2; background: #a9cbf2 }
.communication { fill: #f7c77e; background: #f7c77e } .memory { fill: #bfe3c6; stroke: #26773f }
details { border-top: 1px solid #e1e4e8 } summary { cursor: pointer; padding: 3px 0 }
summary * { display: inline-block } summary b { min-width: 240px } small { min-width: 110px; color: #57606a }
pre { font-size: 12px; margin: 4px 0 10px; overflow-x: auto; background: #f6f8fa; padding: 6px }
pre > * { display: block; text-decoration: none; font-style: normal; min-width: max-content }
ins { background: #dafbe1 } del { background: #ffebe9 } i { color: #57606a }
#error { background: #ffebe9; white-space: pre-wrap }
</style>
<h1>The passes of a plan</h1>
"""


class PassOutput(NamedTuple):
    """The plan as a pass left it. The first stage is the passes' input, and took no time."""

    name: str
    text: str
    seconds: float | None


def page(stages: Sequence[PassOutput], outcome: Prediction | str) -> str:
    """Return the page's HTML. `outcome` is the finished plan's prediction, or the message of a failure."""
    strategy_and_mesh = ", ".join(stages[0].text.split("\n", 2)[:2])
    parts = [_HEAD, f"<p><code>{escape(strategy_and_mesh)}</code></p>"]
    if isinstance(outcome, str):
        parts.append(f'<pre id="error">{escape(outcome)}</pre>')
    else:
        end = outcome.step_seconds
        parts += [
            f"<p>Predicted on {escape(outcome.hardware.name)}: a step of {duration(end)}, with "
            f"{duration(outcome.exposed_seconds)} of exposed communication; {format_bytes(outcome.wire_bytes)} sent; "
            f"a peak of {format_bytes(outcome.peak_bytes)}.</p>",
            '<h2><span class="computation">Computation</span> and '
            '<span class="communication">communication</span></h2>',
            timeline_chart(outcome.spans, end),
            "<h2>Memory</h2>",
            memory_chart(outcome.memory_curve, end),
        ]
    parts.append("<h2>What each pass changed</h2>")
    texts = itertools.pairwise(["", *(stage.text for stage in stages)])
    parts += [_section(number, stage, before) for number, (stage, (before, _)) in enumerate(zip(stages, texts))]
    return "\n".join([*parts, "</html>\n"])


def _section(number: int, stage: PassOutput, before: str) -> str:
    lines = list(difflib.unified_diff(before.splitlines(), stage.text.splitlines(), lineterm=""))[2:]
    added, removed = (sum(line.startswith(sign) for line in lines) for sign in "+-")
    if len(lines) > MAX_LINES:
        lines[MAX_LINES:] = [f"@@ {len(lines) - MAX_LINES} more lines: see {number:02}-{stage.name}.txt"]
    tags = ({"+": "ins", "-": "del", "@": "i"}.get(line[:1], "span") for line in lines)
    body = "".join(f"<{tag}>{escape(line)}</{tag}>" for tag, line in zip(tags, lines)) or "The plan is as it was."
    change = f"+{added} -{removed}" if lines else "no change"
    took = "" if stage.seconds is None else duration(stage.seconds)
    title = f"<b>{number:02} {escape(stage.name)}</b><small>{change}</small><small>{took}</small>"
    return f"<details><summary>{title}</summary><pre>{body}</pre></details>"
