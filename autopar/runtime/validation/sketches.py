"""Sketches: a few hundred random sums of a tensor's elements, which stand for it in a comparison.

A sketch is linear in its tensor, and has about its norm. So the distance of two sketches estimates that of their
tensors, and a gradient can be dropped as soon as it has been sketched.
"""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...torch_compat.tracing import outside_tracing

#: The number of sums. It is prime, so that it shares no period with a tensor's dimensions.
WIDTH = 251
#: So many rows of `WIDTH` elements are widened at once: what fits a CPU's cache, or is worth a kernel's launch.
_HOST_ROWS, _DEVICE_ROWS = 2**10, 2**15


class Quantity(NamedTuple):
    """Something that both runs compute."""

    description: str
    #: For a weight's gradient, its module.
    module: str | None = None
    #: One run may lack it: a library may call an opaque module with other arguments while it is traced.
    optional: bool = False
    is_output: bool = False

    @staticmethod
    def gradient_of(weight: str) -> Quantity:
        return Quantity(f"the gradient of {weight}", weight.rpartition(".")[0])


class Sketch(NamedTuple):
    """The sums of one tensor. It is `exact` if the tensor holds no floating-point numbers."""

    sums: Tensor
    shape: torch.Size
    exact: bool

    @staticmethod
    def of(tensor: Tensor) -> Sketch:
        with unobserved(tensor.device):
            exact = not (tensor.is_floating_point() or tensor.is_complex())
            values = tensor.detach().to_dense().resolve_conj()
            flat = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
            wide = torch.float64 if exact or flat.dtype is torch.float64 else torch.float32
            end = len(flat) - len(flat) % WIDTH
            sums = torch.zeros(WIDTH, dtype=wide, device=flat.device)
            sums[: len(flat) - end] = flat[end:]
            factors = noise("factors", [end // WIDTH], wide, flat.device)
            count = _HOST_ROWS if flat.is_cpu else _DEVICE_ROWS
            for rows, some in zip(flat[:end].view(-1, WIDTH).split(count), factors.split(count)):
                sums.addmv_(rows.to(wide).t(), some)
        return Sketch(sums, tensor.shape, exact)


class Sketches(dict[Quantity, Sketch]):
    """All that one run has computed."""

    def add(self, quantity: Quantity, tensor: Tensor | None, factor: int = 1) -> None:
        """Add a term to a quantity."""
        if tensor is not None:
            sketch, before = Sketch.of(tensor), self.get(quantity)
            sketch.sums.mul_(factor)
            self[quantity] = sketch if before is None else sketch._replace(sums=sketch.sums + before.sums)

    def move_to_host(self) -> None:
        """Bring all sums to the host, in float64."""
        for quantity, sketch in self.items():
            self[quantity] = sketch._replace(sums=sketch.sums.cpu().double())

    def distances(self, expected: Sketches) -> dict[Quantity, float]:
        """How far each quantity is from the expected one, relative to its size."""
        scales, found = expected._scales(), {}
        for quantity in (*expected, *self):
            ours, theirs = self.get(quantity), expected.get(quantity)
            if ours is None or theirs is None or ours.shape != theirs.shape:
                found[quantity] = 0.0 if quantity.optional else math.inf
            elif not torch.equal(finite := ours.sums.isfinite(), theirs.sums.isfinite()):
                found[quantity] = math.inf
            elif distance := _size(ours._replace(sums=(ours.sums - theirs.sums)[finite])):
                found[quantity] = distance / scales[quantity] if scales[quantity] else math.inf
            else:
                found[quantity] = 0.0
        return found

    def _scales(self) -> dict[Quantity, float]:
        """The size of each quantity. A gradient's is at least a tenth of the largest in its module.

        A gradient that is zero in theory, such as that of a key's bias, is the rounding noise of the others.
        """
        sizes, largest = {quantity: _size(sketch) for quantity, sketch in self.items()}, dict[str | None, float]()
        for quantity, size in sizes.items():
            if quantity.module is not None:
                largest[quantity.module] = max(largest.get(quantity.module, 0.0), size)
        return {quantity: max(size, largest.get(quantity.module, 0.0) / 10) for quantity, size in sizes.items()}


def _size(sketch: Sketch) -> float:
    """About the root mean square of a tensor's elements, from the sums that are finite."""
    return float(sketch.sums.nan_to_num(0, 0, 0).norm()) / math.sqrt(sketch.shape.numel() or 1)


def noise(seed: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Normal random numbers that depend only on the arguments. Torch's own generators stay as they are."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(seed.encode()))
    return torch.randn(tuple(shape), generator=generator, dtype=dtype, device=device)


def tangent_for(output: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The gradient that both runs give an output. Its norm is about one, as a loss's is.

    It is never exactly one, which would hide a gradient that is not in proportion to it.
    """
    values = noise(f"output {output}", shape, dtype, device)
    return values.div_(math.sqrt(values.numel())) if values.numel() > 1 else values.fill_(1 + (1 + output) / 8)


@contextlib.contextmanager
def unobserved(device: torch.device) -> Iterator[None]:
    """Leave the modes that the model's code has entered."""
    with outside_tracing(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
