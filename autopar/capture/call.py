"""One call of the model, as guards see it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..torch_compat.modules import caches_parametrizations
from .integers import integers
from .structure import Structure, flatten


class Mode(NamedTuple):
    """The ambient settings that a trace bakes in."""

    grad: bool
    autocast: torch.dtype | None
    #: The default dtype, the host's autocast, and the attention kernels that are allowed.
    others: tuple[Any, ...] = ()
    caches_parametrizations: bool = False
    only_loss: bool = False  # the caller has said that it reads nothing else of the output

    @staticmethod
    def current(device_type: str) -> Mode:
        kernels = torch.backends.cuda
        allowed = (kernels.flash_sdp_enabled(), kernels.mem_efficient_sdp_enabled(), kernels.cudnn_sdp_enabled())
        others = (torch.get_default_dtype(), _autocast("cpu"), *allowed)
        return Mode(torch.is_grad_enabled(), _autocast(device_type), others, caches_parametrizations())

    @contextlib.contextmanager
    def entered(self, device_type: str) -> Iterator[None]:
        """A block with these settings, but for the default dtype."""
        _, on_host, *allowed = self.others
        kernels = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
        with (
            torch.set_grad_enabled(self.grad),
            torch.autocast("cpu", on_host, enabled=on_host is not None),
            torch.autocast(device_type, self.autocast, enabled=self.autocast is not None),
            sdpa_kernel([*itertools.compress(kernels, allowed), SDPBackend.MATH]),
        ):
            yield


def _autocast(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


class TensorKind(NamedTuple):
    """All that a trace bakes in about a tensor, its shape aside."""

    ndim: int
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    layout: torch.memory_format

    @staticmethod
    def of(tensor: Tensor) -> TensorKind:
        last = tensor.ndim == 4 and tensor.layout is torch.strided and not tensor.is_contiguous()
        last = last and tensor.is_contiguous(memory_format=torch.channels_last)
        layout = torch.channels_last if last else torch.contiguous_format
        return TensorKind(tensor.ndim, tensor.dtype, tensor.device, tensor.requires_grad, layout)


@dataclass(frozen=True)
class Call:
    """The arguments of a call, taken apart."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    structure: Structure
    mode: Mode
    trainable: tuple[bool, ...]  # for each parameter

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any], parameters: dict[str, nn.Parameter], device: str) -> Call:
        tensors, structure = flatten((args, kwargs))
        trainable = tuple(parameter.requires_grad for parameter in parameters.values())
        return Call(args, kwargs, tensors, structure, Mode.current(device), trainable)

    @staticmethod
    def of_example(example: Any, parameters: dict[str, nn.Parameter], device: str) -> Call:
        """A training call with a dict of keyword arguments, a tuple of positional ones, or one tensor."""
        args = () if hasattr(example, "keys") else tuple(example) if isinstance(example, tuple | list) else (example,)
        with torch.enable_grad():
            return Call.of(args, dict(example) if hasattr(example, "keys") else {}, parameters, device)

    @property
    def trains(self) -> bool:
        """Whether autograd records this call for some parameter."""
        return self.mode.grad and any(self.trainable)

    @property
    def kinds(self) -> tuple[TensorKind, ...]:
        return tuple(map(TensorKind.of, self.tensors))

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(tensor.shape) for tensor in self.tensors)

    def shapes_with(self, lifted: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """The shapes, and as one more the magnitudes of the integers at these positions, if there are any."""
        if not lifted:
            return self.shapes
        values = integers(self.structure)
        return (*self.shapes, tuple(abs(values[position]) for position in lifted))

    @property
    def batch(self) -> Any:
        """The arguments as `loss_fn` is given them."""
        return batch_of(self.args, self.kwargs)


def batch_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The batch that `loss_fn` is given.

    It is the keyword arguments, the one positional argument, the tuple of several, or both as `(args, kwargs)`.
    """
    if args and kwargs:
        return args, kwargs
    return kwargs if not args else args[0] if len(args) == 1 else args
