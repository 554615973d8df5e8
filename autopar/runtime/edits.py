"""Makes sure that all ranks have edited the sharded weights, gradients and optimizer state alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

from torch import Tensor

from ..errors import UsageError
from .sharded import UnshardedCopy

if TYPE_CHECKING:
    from .comm_context import CommContext

_BITS = 64
_MASK = (1 << _BITS) - 1


def digest_flags(digest: int) -> int:
    """Pack a digest and its complement into flags. In the OR of all ranks', those overlap if two digests differ."""
    return (digest & _MASK) << _BITS | ~digest & _MASK


def digests_differ(flags: int) -> bool:
    return bool(flags >> _BITS & flags & _MASK)


def verify_digests(flags: int) -> None:
    if digests_differ(flags):
        _refuse()


class Edits:
    """Compares the ranks' ledgers, in a header that travels anyway."""

    def __init__(self, unsharded_copies: Mapping[str, UnshardedCopy], comm_context: CommContext) -> None:
        self._unsharded_copies, self._comm_context, self._ledger = unsharded_copies, comm_context, comm_context.ledger

    def flags(self) -> int:
        return digest_flags(self._ledger.digest) << 1 | self._ledger.has_drifted()

    def verify(self, flags: int) -> None:
        """Collective: raise unless the OR of all ranks' flags shows equal edits. A device reports a little later."""
        verify_digests(flags >> 1)
        if flags & 1:
            self._intersect(self._ledger.take_drifts(self._unsharded_copies.values()), list(self._unsharded_copies))
        if (witnesses := self._ledger.take_witnesses()) is not None:
            self._intersect(witnesses, ())

    def compare(self, doing: str) -> None:
        """Collective: compare the ranks' edits now, in a header sent for that alone."""
        self.verify(self._comm_context.control.check_equal(doing, flags=self.flags()).result())

    def refuse_ties(self) -> None:
        for pair in self._ledger.ties.items():
            first, second = (name for name, unsharded_copy in self._unsharded_copies.items() if unsharded_copy in pair)
            raise UsageError(
                f"{first} and {second} were tied through `.data` after they were sharded, which only copied the "
                f"values. Tie them before autopar.compile, or assign a `.clone()` if a copy is meant."
            )

    def _intersect(self, intervals: Tensor, names: Sequence[str]) -> None:
        """Collective: raise unless, in each row, the ranks' intervals have a point in common."""

        def check(gaps: Sequence[float]) -> None:
            for index, gap in enumerate(gaps):
                if gap > 0:
                    _refuse(*names[index : index + 1])

        bounds = intervals.clone()
        bounds[:, 1].neg_()
        self._comm_context.all_reduce(bounds, "max")
        self._comm_context.streams.read_later(bounds.sum(1), check)


def _refuse(what: str = "a sharded weight, gradient or optimizer state") -> NoReturn:
    raise UsageError(
        f"Ranks have not made the same edits to {what}: some left one out, or its numbers, tensors or random draws "
        "differed, or they are reading different ones. The ranks have only one such tensor between them, whose parts "
        "no longer belong together. Make the edit on every rank, with the same seed and with operands that were "
        "broadcast or averaged; or train with zero=0 and no pipeline. After model.join(), the cause may be a "
        "scheduler or a GradScaler that has missed steps on one rank."
    )
