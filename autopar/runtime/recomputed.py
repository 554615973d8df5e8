"""Notices that a weight was edited through `.data` between a forward and the backward that recomputes it."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from ..capture.checksums import checksums
from ..errors import UsageError


class RecomputedWeights:
    """The checksums of plain weights after a forward. No version counts such an edit, so only the values show it.

    Reading them costs time, and makes the host wait for a device. So only calls 1, 2, 4, 8 and so on are checked.
    """

    def __init__(self, call: int, weights: Mapping[str, Tensor]) -> None:
        self._names = list(weights) if call.bit_count() == 1 else []
        self._sums = checksums(weights.values()) if self._names else None

    def refuse_edits(self, weights: Mapping[str, Tensor]) -> None:
        if self._sums is None:
            return
        changed = checksums(weights[name] for name in self._names) != self._sums
        for name, flag in zip(self._names, changed.tolist()):
            if flag:
                raise UsageError(
                    f"{name} was edited through `.data` after forward, and recomputation or a chunked product needs it "
                    f"unchanged until backward. Make the edit after backward, or name its module in opaque."
                )
