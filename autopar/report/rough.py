"""The search's favourite with its estimated figures, for those who do not want to wait for its whole plan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from ..cost.hardware import Hardware
from ..cost.regions import model_flops
from ..search import search
from ..search.auto import prepare
from ..search.batches import tokens_in_row
from ..search.choice import Choice
from ..strategy import Strategy
from ..strategy.units import format_bytes, format_seconds
from .explain import row, speed_rows


@dataclass(frozen=True)
class RoughReport:
    """A choice whose strategy has not been planned in full."""

    choice: Choice
    hardware: str
    step_seconds: float
    bound_bytes: int
    tokens_per_second: float | None
    mfu: float | None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "choice"} | self.choice.to_dict()

    def __str__(self) -> str:
        lines = [
            f"Estimated for {self.hardware}. Its whole plan may differ, and may not fit.",
            "",
            row("With the reserve", format_bytes(self.bound_bytes)),
            row("Step time", format_seconds(self.step_seconds)),
            *speed_rows(self.tokens_per_second, self.mfu),
        ]
        return "\n".join([*lines, "", str(self.choice)])


def estimate_choice(
    model: nn.Module, auto: Strategy, example: Any, world_size: int, hardware: Hardware, global_batch: int | None
) -> RoughReport:
    trials, planner = prepare(model, auto, example, world_size, hardware, global_batch)
    outcome = search(trials, planner, confirms=False)
    best, trace = outcome.best, trials.sketcher.capture.trace
    flops = model_flops(trace.graph, {**trace.example_sizes, trace.rows: best.rows} if trace.rows else {}) / best.rows
    return RoughReport(
        Choice.of(outcome, chose_rows=global_batch is not None),
        hardware.name,
        best.step.seconds,
        int(best.step.peak),
        tokens_in_row(planner.call) / best.pace or None,
        flops / best.pace / hardware.peak_flops if hardware.peak_flops else None,
    )
