"""Records what the script does to sharded tensors on one rank, in a form that ranks can compare.

Under DDP each rank has a whole tensor of its own. Here the ranks' parts make up one, which is DDP's only if all ranks
have applied the same operators to the same operands.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ir.placement import Layout
from ...torch_compat.autograd import in_backward
from .calls import Operator, OperatorCall, tensors_in
from .tensor import ShardedBase, ShardedTensor, ShardedView, UnshardedCopy

COPIES = ("clone", "_to_copy")
_COPIED_AT = "_autopar_copied_at"
_FEW = 4096  # numbers, which the host can hash one by one
_PIECE = 2**22  # elements that are projected at once, which bounds the temporaries


class _Excursion(NamedTuple):
    """A rank's edits of its whole copy of a weight. They may be its own, if it undoes them before parts are joined."""

    start: Tensor
    rounding: Tensor


class Ledger:
    """One rank's record of the operators that ran on sharded tensors.

    Operators and Python numbers go into `digest`. Plain tensors, which may differ by rounding, leave a witness: an
    interval around a projection of their values.

    Order does not count: ranks may go through the parameters in the order of a set.
    """

    def __init__(self, device: torch.device, is_shared: bool) -> None:
        self._device, self.is_shared = device, is_shared
        self.digest = 0
        self.stepping = False  # an optimizer's step is running
        self.initialising = False  # a meta model awaits its first call, and any rank's draws are as good as another's
        #: For each weight that was given another's `.data`, that other. Torch would have tied the two.
        self.ties: dict[UnshardedCopy, UnshardedCopy] = {}
        #: Inside `model.join()`, a block that tells the joined ranks of an operator.
        self.around_operator: Callable[[OperatorCall], contextlib.AbstractContextManager[None]] | None = None
        self._numbers: dict[int, tuple[int, Layout]] = {}
        self._backwards = 0
        self._zeroings: set[int] = set()  # the latest entries, if they all zeroed something
        self._scalars: list[tuple[int, Tensor]] = []
        self._intervals: list[tuple[int, Tensor]] = []
        self._excursions: dict[UnshardedCopy, _Excursion] = {}
        self._drifts: dict[UnshardedCopy, Tensor] = {}

    def register(self, layout: Layout) -> None:
        """Number a parameter by its layout, which its gradient and its optimizer state share."""
        self._numbers[id(layout)] = len(self._numbers) + 1, layout

    def identify(self, layout: Layout, local: Tensor) -> int:
        """A number that tells a sharded tensor from those of other parameters, and from copies made at other steps."""
        return self._numbers.get(id(layout), (0,))[0] + (vars(local).get(_COPIED_AT, 0) << 32)

    def enter(self, op: Operator, operands: Sequence[Any], written: Sequence[Any] = ()) -> None:
        """Note an operator that is about to run on this rank's parts."""
        if not self.is_shared:
            return
        # Whether autograd adds, copies or takes over a gradient depends on who else refers to it.
        if in_backward() and not _edits_with_data(operands, written):
            return
        if self._excursions:
            for tensor in written if op.overwrites else ():
                if type(tensor) is ShardedTensor:
                    self.overwrite(tensor)
            for tensor in tensors_in(operands):
                if isinstance(tensor, ShardedBase):
                    self._end_excursion(tensor.source.unsharded_copy)
        if op.name not in COPIES:  # one rank may keep a copy that it never uses
            self._add([op.code, *operands], op.zeroes)

    def overwrite(self, tensor: ShardedTensor) -> None:
        """Note that all of a tensor is about to be replaced. Edits that nothing has read then no longer count."""
        if tensor.unsharded_copy is not None:
            self._excursions.pop(tensor.unsharded_copy, None)

    def date(self, op: Operator, result: ShardedTensor) -> ShardedTensor:
        """If the operator made a copy, note on it when."""
        if op.name in COPIES and not in_backward():
            vars(result.local)[_COPIED_AT] = self._backwards
        return result

    def enter_backward(self, holding: int) -> None:
        """Note a backward that all ranks make, and the sharded gradients that it finds: one rank may drop its own."""
        self._backwards += 1
        self._add([self._backwards, holding])

    def enter_whole(self, call: OperatorCall, written: ShardedBase) -> None:
        """Note an operator that is about to edit this rank's whole copy of a weight."""
        unsharded_copy = written.source.unsharded_copy
        assert unsharded_copy is not None and unsharded_copy.whole is not None
        by_numbers = not call.op.draws and all(isinstance(t, ShardedBase) or not t.dim() for t in call.tensors())
        if self.stepping and by_numbers and written.numel() > 1:
            self.enter(call.op, call.operands(), [written])  # such as weight decay, which nothing will undo
        elif self.is_shared:
            now = _Excursion(*_project(unsharded_copy.whole))
            start, rounding = self._excursions.get(unsharded_copy, now)
            self._excursions[unsharded_copy] = _Excursion(start, rounding.maximum(now.rounding))

    def witness(self, target: ShardedTensor, values: Tensor) -> None:
        """Note plain values for a sharded tensor, which must be the same on all ranks."""
        if self.is_shared:
            self._add([target, values])

    @contextlib.contextmanager
    def trusting(self, *arguments: Any) -> Iterator[None]:
        """Note only the arguments of one of autopar's own edits, whose other operands come from a collective."""
        self._add(arguments if self.is_shared else ())
        is_shared, self.is_shared = self.is_shared, False
        try:
            yield
        finally:
            self.is_shared = is_shared

    def rebind(self, weight: UnshardedCopy, value: Tensor) -> None:
        """Note an assignment to a weight's `.data`, which ends its earlier ties."""
        self.ties = {one: other for one, other in self.ties.items() if weight not in (one, other)}
        other = (
            value.source.unsharded_copy
            if isinstance(value, ShardedBase) and value.source.shard_group.ledger is self
            else None
        )
        if other is not None and other is not weight:
            self.ties[weight] = other

    def has_drifted(self) -> bool:
        """End all excursions, as parts are about to be joined. Returns whether there were any since `take_drifts`."""
        for unsharded_copy in list(self._excursions):
            self._end_excursion(unsharded_copy)
        return bool(self._drifts)

    def take_drifts(self, unsharded_copies: Iterable[UnshardedCopy]) -> Tensor:
        """For each weight, the least and the most by which this rank's edits have moved its projection."""
        drifts, self._drifts, still = self._drifts, {}, torch.zeros(2, dtype=torch.float32, device=self._device)
        return torch.stack([drifts.get(unsharded_copy, still) for unsharded_copy in unsharded_copies])

    def take_witnesses(self) -> Tensor | None:
        """An interval for each plain operand since the last call. Equal digests mean equally many."""
        rows = [_in_order(self._intervals)] if self._intervals else []
        if self._scalars:
            scalars = _in_order(self._scalars).nan_to_num(nan=1e37, posinf=2e37, neginf=-2e37)
            rows.append(_interval(scalars, scalars.abs() * _relative_error(scalars.dtype)))
        self._scalars, self._intervals = [], []
        return torch.cat(rows) if rows else None

    def _add(self, operands: Iterable[Any], zeroes: bool = False) -> None:
        plain: list[Tensor] = []
        entry = hash(tuple(self._hash(value, plain) for value in operands))
        if zeroes and entry in self._zeroings:
            return
        self._zeroings.add(entry) if zeroes else self._zeroings.clear()
        self.digest += entry
        for tensor in plain:
            if tensor.dim() or tensor.dtype not in (torch.float32, torch.float64):
                self._intervals.append((entry, _interval(*_project(tensor)).to(self._device)))
            else:
                self._scalars.append((entry, tensor.detach().to(self._device, torch.float32, copy=True)))

    def _hash(self, value: Any, plain: list[Tensor]) -> int:
        """Hash an operand alike in every process, as Python does not for strings, None and NaN."""
        kind = type(value)
        if kind is ShardedTensor:
            return self.identify(value.placed, value.local)
        if kind is float or kind is int or kind is bool:
            return hash(value if value >= 0 else (-value,) if value < 0 else ())  # -1 hashes as -2 does
        if kind is list or kind is tuple:
            return sum(hash((self._hash(item, plain),)) for item in value)
        if kind is ShardedView:
            return hash((self._hash(value.source, plain), *value.shape, *value.stride(), value.storage_offset()))
        if isinstance(value, Tensor) and not isinstance(value, ShardedBase):
            if value.device != self._device and value.numel() <= _FEW:  # sending it there would wait
                return zlib.crc32(str(value.tolist()).encode())
            plain.append(value)
            return value.dim()
        return zlib.crc32(str(value).encode()) if kind in (str, complex, torch.dtype) else 0

    def _end_excursion(self, unsharded_copy: Any) -> None:
        if excursion := self._excursions.pop(unsharded_copy, None):
            end, rounding = _project(unsharded_copy.whole)
            drift = _interval(end - excursion.start, rounding.maximum(excursion.rounding))
            # Undoing an edit after its parts were read must not cancel it.
            self._drifts[unsharded_copy] = (
                drift / 2 + self._drifts[unsharded_copy] if unsharded_copy in self._drifts else drift
            )


def _in_order(witnesses: list[tuple[int, Tensor]]) -> Tensor:
    return torch.stack([tensor for _, tensor in sorted(witnesses, key=lambda witness: witness[0])])


def _interval(middle: Tensor, error: Tensor) -> Tensor:
    return torch.stack([middle - error, middle + error], dim=-1)


def _project(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A sum of the values with scattered weights, and how far a few roundings of each value can move it."""
    dense = tensor.detach().to_dense()
    matrix = torch.atleast_2d(torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).flatten(1)
    rows, columns = matrix.shape
    weights = torch.arange(rows + columns, device=matrix.device).square_().remainder_(65521).add_(1).float().sin()
    sums, norms = [], []
    for piece in matrix.split(max(1, _PIECE // max(1, columns))):
        wide = piece.to(torch.float32, copy=True).nan_to_num_(0, 0, 0)
        norms.append(torch.linalg.vector_norm(wide))
        sums.append(wide.mul_(weights[rows:]).sum(1))
    norm = torch.linalg.vector_norm(torch.stack(norms))
    return (torch.cat(sums) * weights[:rows]).sum(), norm * _relative_error(tensor.dtype)


def _relative_error(dtype: torch.dtype) -> float:
    return (torch.finfo(dtype).eps if dtype.is_floating_point else 0) + 32 * torch.finfo(torch.float32).eps


def _edits_with_data(operands: Sequence[Any], written: Sequence[Any]) -> bool:
    """Whether an operator writes to a weight, or writes a plain tensor's values, which may be one rank's own."""
    if any(tensor.source.unsharded_copy for tensor in written):
        return True
    return bool(written) and any(t.dim() and not isinstance(t, ShardedBase) for t in tensors_in(operands))
