"""The factor on a pipeline's loss. Its ranks have summed their gradients by then, so all must use the same."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...errors import UsageError
from ...torch_compat.operators import foreach_mul_
from ..comm_context import CommContext
from ..edits import digest_flags, digests_differ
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
        comm_context, control = self._comm_context, self._comm_context.control
        if not (self._agreed_once and isinstance(comm_context.streams, DeviceStreams)):
            scale = 0.0 if tangent is None else float(tangent)
            (bits,) = struct.unpack("q", struct.pack("d", scale))
            differ = digests_differ(control.check_equal("the scale of the loss", flags=digest_flags(bits)).result())
            _check(dict(enumerate(control.all_gather_object("backward", scale) if differ else [scale])), linear)
            self._agreed_once = True
            return scale
        own = torch.zeros((), device=comm_context.device) if tangent is None else tangent.reshape(())
        # Bits are compared, so that NaN is no special case. The second pair has a rank's number in its low half.
        exact = (own.double() + 0).view(torch.int64)
        tagged = (own.float() + 0).view(torch.int32).long() * 2**32 + comm_context.rank
        extremes = torch.stack([exact, -exact, tagged, -tagged])
        comm_context.maximum(extremes, "backward")
        comm_context.streams.read_later(extremes, functools.partial(_check_extremes, linear=linear))
        unequal = extremes[0] != -extremes[1]
        return own.masked_fill(unequal if linear else unequal | (own != 1), math.nan)


def rescale(gradients: Sequence[Tensor], scale: float | Tensor) -> None:
    for device in {gradient.device for gradient in gradients} if isinstance(scale, Tensor) or scale != 1 else ():
        own = [gradient for gradient in gradients if gradient.device == device]  # offloaded ones lie on the host
        foreach_mul_(own, scale.to(device) if isinstance(scale, Tensor) else scale)


def _check_extremes(extremes: Sequence[int], linear: bool) -> None:
    highest, lowest = struct.unpack("dd", struct.pack("qq", extremes[0], -extremes[1]))
    _check({-extremes[3] % 2**32: lowest, extremes[2] % 2**32: highest}, linear)


def _check(scales: Mapping[int, float], linear: bool) -> None:
    """Raise unless these ranks' scales are equal, and one if backward is not `linear`."""
    first = min(scales)
    for rank, scale in sorted(scales.items()):
        if not linear and scale != 1:
            raise UsageError(
                f"Rank {rank} scales the loss by {scale}, but a pipeline has run backward for a scale of one. That "
                f"backward has a custom function, a hook or a pass's function, and is not proven linear, so its result "
                f"cannot be scaled now. Apply the scale in autopar.compile(..., loss_fn=...)."
            )
        if repr(scale) != repr(scales[first]):
            raise UsageError(
                f"Rank {first} scales its loss by {scales[first]} and rank {rank} by {scale}, but a pipeline has "
                f"summed their gradients already. Apply the scale in autopar.compile(..., loss_fn=...), from the batch."
            )
