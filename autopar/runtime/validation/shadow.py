"""What the eager and the compiled run of one validation share. Neither leaves a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...capture.state import HostRandomness, has_other_threads
from ...capture.tracing.subject import Subject
from ...ir import Plan
from ...torch_compat.tensors import keeping_versions
from ..meeting import Batch
from ..randomness import RandomState
from .doubles import Doubles
from .sketches import Quantity, Sketches

#: Returns weights by name: whole, in the compute dtype, and to read only.
Fetch = Callable[[Sequence[str]], dict[str, Tensor]]


class Differs(Exception):
    """Raised for a difference that is not one of numbers."""


@dataclass
class Shadow:
    """One call, to be run aside from training."""

    batch: Batch
    plan: Plan
    fetch: Fetch
    #: The outputs that get a tangent. The first eager run adds those that no other is computed from.
    roots: set[int]
    doubles: Doubles = field(default_factory=Doubles)

    def __post_init__(self) -> None:
        self.subject = Subject(self.batch.capture.settings, self.batch.call)
        self.device = self.subject.device

    def outside_tensors(self) -> dict[str, Tensor]:
        """The tensors that a call may read or write, the weights aside."""
        found: dict[str, Any] = {f"the buffer {name}": slot.get() for name, slot in self.subject.state.items()}
        found |= {f"the tensor {name}, from outside the model": t for name, t in self.batch.capture.constants.items()}
        found |= {f"input {index}": tensor for index, tensor in enumerate(self.batch.call.tensors)}
        return {name: tensor for name, tensor in found.items() if _is_plain(tensor)}

    def output(self, index: int) -> Quantity:
        name = self.batch.capture.trace.field_name(index)
        return Quantity(f"output {index}" if name == str(index) else f"output {index} ({name})", is_output=True)

    @contextlib.contextmanager
    def run(self) -> Iterator[Sketches]:
        """A block for one run. Afterwards its writes are among its sketches, and are undone."""
        sketches, random, tensors = Sketches(), RandomState(self.device), self.outside_tensors()
        before = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        on_host = None if has_other_threads() else HostRandomness()  # a loader's draws must stand
        self.doubles.start(sketches)
        try:
            with keeping_versions(tensors.values()), torch.inference_mode(False):
                yield sketches
            for name, tensor in self.outside_tensors().items():
                sketches.add(Quantity(f"{name}, after the call"), tensor)
            sketches.move_to_host()
        finally:
            self.subject.snapshot.restore()
            random.restore()
            if on_host:
                on_host.restore()
            for name, tensor in tensors.items():
                if not torch.equal(tensor, before[name]):
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data.copy_(before[name])


def _is_plain(tensor: Any) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


@dataclass
class Stationary:
    """A `Position` that never moves, so that eager code fetches each layer's weights as it needs them."""

    fetch: Fetch
    given: list[Any] = field(default_factory=list)
    strays: int = 1

    def arrive(self, must: bool = False) -> bool:
        return False

    def operands(self) -> list[Any]:
        return self.given

    def watching_collectives(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
