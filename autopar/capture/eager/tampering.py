"""Notices an opaque module that writes to its weights, also through `.data` or a kernel of its own."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import CaptureError


def writes_weight(name: str) -> str:
    return (
        f"Forward writes to a weight of {name}, and only sees a gathered copy of it. "
        f"Make that edit in the training loop, between steps."
    )


class WeightCheck:
    """Compares checksums of one module's weights around each of its calls.

    Reading a comparison would make the host wait for an accelerator, so there only the first is read at once. A later
    one is read by a following call, when it has arrived. Meanwhile, backward turns its own gradients into NaN.
    """

    def __init__(self, name: str) -> None:
        self._name, self._calls = name, 0
        self._unread: collections.deque[tuple[Any, Tensor]] = collections.deque()

    def before(self, weights: Sequence[Tensor]) -> Tensor | None:
        """Return the checksums to give to `after`. Raises if an earlier call is now known to have written."""
        while self._unread and self._unread[0][0].query():
            if self._unread.popleft()[1]:
                raise CaptureError(f"{writes_weight(self._name)} An earlier call did so: its gradients were NaN.")
        return _checksums(weights) if weights else None

    def after(self, weights: Sequence[Tensor], before: Tensor | None) -> Tensor | None:
        """Raise if the weights were written. If that is not known yet, return it as a flag on their device."""
        if before is None:
            return None
        changed = (_checksums(weights) != before).any()
        self._calls += 1
        can_read = changed.is_cpu or self._calls == 1
        if can_read and changed:
            raise CaptureError(writes_weight(self._name))
        if can_read:
            return None
        copy = changed.to("cpu", non_blocking=True)
        self._unread.append((torch.accelerator.current_stream(changed.device).record_event(), copy))
        return changed


def _checksums(weights: Sequence[Tensor]) -> Tensor:
    """Sums of the bits, which work for any dtype and lose no small change to rounding."""
    words = {1: torch.int8, 2: torch.int16}
    bits = [weight.detach().reshape(-1).view(words.get(weight.itemsize, torch.int32)) for weight in weights]
    return torch.stack([each.sum(dtype=each.dtype) for each in bits])
