"""What is measured, on a rank and over a contest."""

from dataclasses import dataclass
from statistics import median

from .contenders import Contender
from .links import Link
from .workloads import Workload


@dataclass(frozen=True)
class RankStart:
    seconds: float
    parameters: int


@dataclass(frozen=True)
class RankRun:
    began: float  # on the monotonic clock, which the ranks of one machine share
    ended: float
    busy_seconds: float | None


@dataclass(frozen=True)
class RankEnd:
    peak_bytes: int
    peak_rss_bytes: int
    predicted_bubble: float | None
    activation_bytes: int  # what the peak has beyond the memory that lasts from step to step


@dataclass(frozen=True)
class Result:
    contender: Contender
    parameters: int
    round_seconds: tuple[float, ...]  # of a step, in each round
    first_step_seconds: float
    peak_bytes: int  # this and the next two are the largest rank's
    peak_rss_bytes: int
    bytes_sent: float  # in a step
    idle: float | None  # the share of a step in which a rank's compute thread waits; the mean of the ranks
    predicted_bubble: float | None
    losses: tuple[float, ...]  # at each step; the mean of the ranks
    activation_bytes: int = 0  # the largest rank's

    @property
    def step_seconds(self) -> float:
        return median(self.round_seconds)


@dataclass(frozen=True)
class Setting:
    workload: Workload
    link: Link
    world_size: int = 2
    device: str = "cpu"

    def __str__(self) -> str:
        return f"{self.workload.name}, {self.link.name}, {self.world_size} x {self.device}"


@dataclass(frozen=True)
class Contest:
    setting: Setting
    results: tuple[Result, ...]
    failures: tuple[str, ...]  # one for each contender that did not finish
