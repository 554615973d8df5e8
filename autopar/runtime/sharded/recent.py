"""Keeps the weights that the script's own code has just read, whole, so that a loop over chunks gathers them once."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from ...torch_compat.tensors import version_of

if TYPE_CHECKING:
    from .tensor import ShardedTensor


class _Kept(NamedTuple):
    local: Tensor  # holding it keeps its id from being used again
    writes: int
    whole: Tensor


class RecentGathers:
    """The latest gathers, up to twice the bytes of the largest among them.

    What it holds does not depend on how often a loop has run. So ranks may have other numbers of chunks, and still make
    the same gathers.
    """

    def __init__(self) -> None:
        self._kept: dict[int, _Kept] = {}  # the most recently used last

    def whole(self, tensor: ShardedTensor) -> Tensor:
        """Return a tensor's values, to read only. Collective, unless they are here."""
        if tensor.fresh() is not None or tensor.local.is_inference():
            return tensor.whole()
        writes = tensor.unsharded_copy.writes if tensor.unsharded_copy else version_of(tensor.local)
        kept = self._kept.pop(id(tensor.local), None)
        if kept is None or kept.writes != writes:
            kept = None  # its memory goes first
            kept = _Kept(tensor.local, writes, tensor.whole())
        self._kept[id(tensor.local)] = kept
        while sum(sizes := [each.whole.nbytes for each in self._kept.values()]) > 2 * max(sizes):
            del self._kept[next(iter(self._kept))]
        return kept.whole

    def clear(self) -> None:
        """Forget them all. Every rank must do so at the same point."""
        self._kept.clear()
