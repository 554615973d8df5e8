"""One contender on one rank.

A timed step runs from the end of one forward to the end of the next. That forward needs every weight, so a refresh
that the optimizer's step left in flight is counted once, and overlaps just as it does in a long run.
"""

import gc
import time
import warnings

import torch

from . import probes
from .contenders import Contender
from .launch import Rank
from .results import RankEnd, RankRun, RankStart
from .trainers import make_trainer
from .workloads import Workload


class Session:
    def __init__(self, rank: Rank, contender: Contender, workload: Workload) -> None:
        if contender.kind != "autopar":
            warnings.simplefilter("ignore", FutureWarning)  # the peers use names that the newest torch has renamed
        self.rank, self.contender, self.workload = rank, contender, workload
        self.losses: list[torch.Tensor | None] = []
        self.memory = probes.Memory(rank.device)
        self.model = workload.model(rank.device)

    def start(self) -> RankStart:
        """Set the contender up and take the first step, then the forward from which runs are timed."""
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        began = time.monotonic()
        self.trainer = make_trainer(self.contender, self.model, self.workload, self.rank)
        del self.model  # a pipeline's rank keeps only its stages
        self._forward(self.trainer.batch(0))
        self.trainer.update(self.loss)
        seconds = self._drain() - began
        self._forward(self.trainer.batch(1))
        self._drain()
        gc.collect()
        return RankStart(seconds, parameters)

    def run(self, steps: int) -> RankRun:
        batches = [self.trainer.batch(len(self.losses) + step) for step in range(steps)]
        on_cpu = self.rank.device == "cpu"
        busy = probes.busy_seconds() if on_cpu else None
        began = time.monotonic()
        for batch in batches:
            self._step(batch)
        busy = probes.busy_seconds() - busy if on_cpu else None
        return RankRun(began, self._drain(), busy)

    def bytes_sent(self) -> float:
        return self.rank.endpoint.bytes_sent()

    def read_losses(self) -> list[float | None]:
        return [None if loss is None else loss.item() for loss in self.losses]

    def finish(self) -> RankEnd:
        """Take one more step, untimed, to watch its memory."""
        batch = self.trainer.batch(len(self.losses))
        peak = self.memory.peak_bytes(lambda: self._step(batch))
        self.trainer.update(self.loss)
        self._drain()
        gc.collect()
        activations = peak - self.memory.live_bytes()
        return RankEnd(peak, probes.peak_rss_bytes(), self.trainer.predicted_bubble(), activations)

    def _step(self, batch: dict[str, torch.Tensor]) -> None:
        self.trainer.update(self.loss)
        self._forward(batch)

    def _forward(self, batch: dict[str, torch.Tensor]) -> None:
        self.loss = self.trainer.forward(batch)
        self.losses.append(None if self.loss is None else self.loss.detach().clone())

    def _drain(self) -> float:
        return probes.drain(self.rank.endpoint, self.rank.device)


class Machine:
    """Answers questions about the hardware, for a directing process that has no torch."""

    def __init__(self, rank: Rank) -> None:
        pass

    def gpu_bytes(self) -> list[int]:
        return [torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())]
