"""What a real training step sends and holds, by the operating system's and the allocator's counts."""

import gc
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from .probes import Memory


class _Growth(TorchDispatchMode):
    """Reads glibc's count for all threads after every op, when its operands and results are all alive."""

    def __init__(self) -> None:
        super().__init__()
        self._memory, self.peak = Memory(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.peak = max(self.peak, self._memory.live_bytes())
        return result


def live_tensor_bytes() -> int:
    gc.collect()
    plain = (t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter) and t.is_cpu)
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in plain}.values())


def _written_bytes() -> int:
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])


class Training:
    """The model that `build` makes and compiles, with its optimizer and batch, after its first step."""

    def __init__(self, build: Callable[[], torch.nn.Module], batch: dict[str, torch.Tensor]) -> None:
        others = live_tensor_bytes()
        self.model, self.batch = build(), {name: tensor.clone() for name, tensor in batch.items()}
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.step()
        self.settle()
        self._resting = live_tensor_bytes() - others

    def step(self) -> None:
        self.model(**self.batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def settle(self) -> None:
        """Let the refresh of weights, which a step leaves in flight, finish on all ranks."""
        self.model.forward.engine.weights.settle()
        dist.barrier()

    def footprint(self) -> tuple[int, int]:
        """One more step's bytes written to sockets, and its peak of live tensor bytes."""
        with _Growth():
            torch.ones(1)  # a mode's first op imports half of torch
        written = _written_bytes()
        with _Growth() as growth:
            self.step()
        self.settle()
        return _written_bytes() - written, self._resting + growth.peak
