"""One contender on one rank, in the race of host time."""

import ctypes
import gc
import time
import warnings

import torch

from .contenders import Contender
from .host import HostRun
from .launch import Rank
from .trainers import make_trainer
from .workloads import Workload

GIB = 2**30
#: After the first step. Allocators have then settled, and autopar is past its early validations.
WARM_STEPS = 2


class HostSession:
    def __init__(self, rank: Rank, contender: Contender, workload: Workload) -> None:
        warnings.simplefilter("ignore", FutureWarning)  # the peers use names that the newest torch has renamed
        self.on_gpu = rank.device != "cpu"
        if self.on_gpu:
            torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN brings a CUDA runtime of its own, which finds no driver
        model, began = workload.model(rank.device), time.process_time()
        self.trainer = make_trainer(contender, model, workload, rank)
        del model
        self.batch, self.optimizer_seconds = self.trainer.batch(0), 0.0
        self.step()
        self.first_step_seconds = time.process_time() - began
        for _ in range(WARM_STEPS):
            self.step()
        gc.collect()
        gc.freeze()  # or a full collection would fall into one contender's round

    def step(self) -> None:
        self.trainer.backward(self.trainer.forward(self.batch))
        began = time.thread_time()
        self.trainer.step()
        self.optimizer_seconds += time.thread_time() - began

    def run(self, steps: int) -> HostRun:
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self.optimizer_seconds, before, began = 0.0, self._counts(), time.process_time()
        for _ in range(steps):
            self.step()
        seconds = time.process_time() - began
        launches, calls = ((late - early) / steps for early, late in zip(before, self._counts()))
        peaks = (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()) if self.on_gpu else (0, 0)
        times = 1000 * seconds / steps, 1000 * self.optimizer_seconds / steps
        return HostRun(*times, launches, calls, peaks[0] / GIB, peaks[1] / GIB, self.first_step_seconds)

    def _counts(self) -> tuple[int, int]:
        if not self.on_gpu:
            return 0, 0
        library = ctypes.CDLL(None)
        return library.null_gpu_launches(), library.null_gpu_nccl_launches()
