"""Notices an opaque module that writes to its weights, also through `.data` or a kernel of its own."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import CaptureError
from ..checksums import checksums


def writes_weight(name: str, obstacle: str) -> str:
    """The message for a write that cannot be kept."""
    return f"Forward writes to a weight of {name}, but {obstacle}. Make that edit in the training loop, between steps."


class Writes(NamedTuple):
    """The weights that a call has written. If only their device knows yet, `flag` says there whether any was."""

    places: list[int]
    flag: Tensor | None = None


class WeightCheck:
    """Compares checksums of one module's weights around each of its calls.

    Reading a comparison would make the host wait for an accelerator, so there only the first is read at once, unless
    the module is known to write. A later one is read by a following call, when it has arrived. Meanwhile, backward
    turns its own gradients into NaN.
    """

    def __init__(self, name: str) -> None:
        self._name, self._calls = name, 0
        self.expects_writes = False
        self._unread: collections.deque[tuple[Any, Tensor]] = collections.deque()

    def before(self, weights: Sequence[Tensor]) -> Tensor | None:
        """Return the checksums to give to `after`. Raises if an earlier call is now known to have written."""
        while self._unread and self._unread[0][0].query():
            if self._unread.popleft()[1]:
                refusal = writes_weight(self._name, "its first call did not, and a GPU tells of later ones too late")
                raise CaptureError(f"{refusal} An earlier call did so: its gradients were NaN.")
        return checksums(weights) if weights else None

    def after(self, weights: Sequence[Tensor], before: Tensor | None) -> Writes:
        if before is None:
            return Writes([])
        changed = checksums(weights) != before
        self._calls += 1
        if changed.is_cpu or self._calls == 1 or self.expects_writes:
            places = [place for place, flag in enumerate(changed.tolist()) if flag]
            self.expects_writes |= bool(places)
            return Writes(places)
        flag = changed.any()
        copy = flag.to("cpu", non_blocking=True)
        self._unread.append((torch.accelerator.current_stream(flag.device).record_event(), copy))
        return Writes([], flag)
