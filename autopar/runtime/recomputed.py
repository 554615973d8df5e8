"""Notices that a weight was edited through `.data` between a forward and the backward that recomputes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from ..capture.checksums import checksums
from ..errors import UsageError
from .streams import Streams


class RecomputedWeights:
    """The checksums of plain weights after a forward. No version counts such an edit, so only the values show it."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._names = list(weights)
        self._sums = checksums(weights.values()) if weights else None

    def refuse_edits(self, weights: Mapping[str, Tensor], streams: Streams) -> None:
        """Raise if a weight has changed. The host does not wait for a device: there a call soon after raises."""
        if self._sums is None:
            return
        changed = checksums(weights[name] for name in self._names) != self._sums
        streams.read_later(changed, self._refuse_any)

    def _refuse_any(self, changed: Sequence[bool]) -> None:
        for name, flag in zip(self._names, changed):
            if flag:
                raise UsageError(
                    f"{name} was edited through `.data` after forward, and recomputation or a chunked product needs it "
                    f"unchanged until backward. Make the edit after backward, or name its module in opaque."
                )
