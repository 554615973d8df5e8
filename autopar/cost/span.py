"""What timelines are made of, simulated or recorded."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Span:
    """A stretch of time, in seconds, on one named track of one rank. `args` shows when the span is selected."""

    name: str
    start: float
    seconds: float
    rank: int = 0
    track: str = "compute"
    category: str = "computation"
    args: Mapping[str, object] = field(default_factory=dict)
