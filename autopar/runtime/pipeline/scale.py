"""The factor on a pipeline's loss. Its ranks have summed their gradients by then, so all must use the same."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...errors import UsageError
from ...torch_compat.operators import foreach_mul_
from ..comm_context import CommContext
from ..streams import DeviceStreams


class LossScale:
    """Checks that all ranks scale the loss alike.

    Reading the scale would make the host wait for a device, so there only the first backward does. Later ones compare
    on the device. If scales differ then, gradients become NaN, and the next call raises.
    """

    def __init__(self, comm_context: CommContext) -> None:
        self._comm_context, self._agreed_once = comm_context, False

    def agree(self, tangent: Tensor | None, linear: bool) -> float | Tensor:
        """Collective: return the factor for the gradients.

        All ranks raise if their scales differ, or if a scale is not one and backward is not `linear`.
        """
        comm_context, check = self._comm_context, functools.partial(_check, linear=linear)
        if not (self._agreed_once and isinstance(comm_context.streams, DeviceStreams)):
            scale = 0.0 if tangent is None else float(tangent)
            check(comm_context.control.all_gather_object("backward", scale))
            self._agreed_once = True
            return scale
        own = torch.zeros((), device=comm_context.device) if tangent is None else tangent.reshape(())
        scales = comm_context.from_each(own.double(), "backward")
        comm_context.streams.read_later(scales, check)
        return own.masked_fill((scales != (scales[0] if linear else 1)).any(), math.nan)


def rescale(gradients: Sequence[Tensor], scale: float | Tensor) -> None:
    if gradients and (isinstance(scale, Tensor) or scale != 1):
        foreach_mul_(list(gradients), scale)


def _check(scales: Sequence[float], linear: bool) -> None:
    for rank, scale in enumerate(scales):
        if not linear and scale != 1:
            raise UsageError(
                f"Rank {rank} scales the loss by {scale}, but a pipeline has run backward for a scale of one. That "
                f"backward has a custom function or a hook, and is not proven linear, so its result cannot be scaled "
                f"now. Apply the scale in autopar.compile(..., loss_fn=...)."
            )
        if repr(scale) != repr(scales[0]):
            raise UsageError(
                f"Rank 0 scales its loss by {scales[0]} and rank {rank} by {scale}, but a pipeline has summed "
                f"their gradients already. Apply the scale in autopar.compile(..., loss_fn=...), from the batch."
            )
