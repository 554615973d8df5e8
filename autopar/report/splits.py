"""Says how a tensor or expert group holds each weight, and what a context group exchanges."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ..ir import Parameter, Plan
from ..ir.aten import Trace
from ..ir.cuts import Split


def layouts_of(plan: Plan) -> dict[str, str]:
    """Describe each weight that is split, and each matrix that is not."""
    found = {}
    for name, parameter in plan.parameters.items():
        if split := plan.split_of(name):
            found[name] = _split_text(parameter, split)
        elif plan.splitting and len(parameter.shape) > 1:
            found[name] = f"whole: {plan.splitting.reasons.get(name, 'no product that can be split reads it')}"
    return found


def mixing_of(trace: Trace) -> dict[str, str]:
    """Describe how each module that mixes positions gets the other members'."""
    found: dict[str, str] = {}
    for path, text in trace.mixing:
        found[path] = f"{found[path]}, and {text}" if path in found else text
    return found


def _split_text(parameter: Parameter, split: Split) -> str:
    dim, cut = split
    sizes = [cut.local_size(member) for member in range(cut.members)]
    shares = f"{sizes[0]:,}" if len(set(sizes)) == 1 else f"{min(sizes):,} to {max(sizes):,}"
    runs = len(list(cut.runs(0)))
    parts = f", cut from each of {runs} parts" * (runs > 1)
    return f"split along dimension {dim}: {shares} of {parameter.shape[dim]:,} on a rank{parts}"


def layout_lines(layouts: Mapping[str, str]) -> Iterator[str]:
    """Yield a line for each weight or module. Those that differ only in a layer's number share one."""
    alike: dict[tuple[str, str], list[str]] = {}
    for name, text in layouts.items():
        alike.setdefault((re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text), []).append(name)
    for (pattern, text), names in alike.items():
        yield f"{pattern} ({len(names)}): {text}" if names[1:] else f"{names[0]}: {text}"
