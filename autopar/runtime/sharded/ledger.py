"""Records what the script does to sharded tensors on one rank, in a form that ranks can compare.

Under DDP each rank has a whole tensor of its own. Here the ranks' parts make up one, which is DDP's only if all ranks
have applied the same operators to the same operands.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ir.placement import Layout
from ...torch_compat.autograd import in_backward
from .calls import Call, Operator
from .tensor import Mirror, ShardedTensor, ShardedView, Spread

_FEW = 4096  # numbers, which the host can hash one by one
_PIECE = 2**22  # elements that are projected at once, which bounds the temporaries


class _Excursion(NamedTuple):
    """A rank's edits of its whole copy of a weight. They may be its own, if it undoes them before parts are joined."""

    start: Tensor
    rounding: Tensor


class Ledger:
    """Operators and Python numbers go into `digest`. Plain tensors, which may differ by rounding, leave a witness."""

    def __init__(self, device: torch.device, is_shared: bool) -> None:
        self._device, self._is_shared = device, is_shared
        self.digest = 0
        self.stepping = False  # an optimizer's step is running
        #: For each weight that was given another's `.data`, that other. Torch would have tied the two.
        self.ties: dict[Mirror, Mirror] = {}
        self._numbers: dict[int, tuple[int, Layout]] = {}
        self._scalars: list[Tensor] = []
        self._intervals: list[Tensor] = []
        self._excursions: dict[Mirror, _Excursion] = {}
        self._drifts: dict[Mirror, Tensor] = {}

    def register(self, layout: Layout) -> None:
        """Number a parameter by its layout, which its gradient and its optimizer state share."""
        self._numbers[id(layout)] = len(self._numbers) + 1, layout

    def enter(self, op: Operator, operands: Iterable[Any], written: Sequence[Any] = ()) -> None:
        """Note an operator that is about to run on this rank's parts."""
        if not self._is_shared or op.name in ("clone", "_to_copy"):  # one rank may keep a copy that it never uses
            return
        # Whether autograd adds, copies or takes over a gradient depends on who else refers to it.
        if in_backward() and not any(tensor.source.mirror for tensor in written):
            return
        for tensor in written if self._excursions else ():
            if op.overwrites and type(tensor) is ShardedTensor:
                self._excursions.pop(tensor.mirror, None)  # type: ignore[arg-type]
            else:
                self._end_excursion(tensor.source.mirror)
        self._add([op.code, *operands])

    def enter_whole(self, call: Call, written: Spread) -> None:
        """Note an operator that is about to edit this rank's whole copy of a weight."""
        mirror = written.source.mirror
        assert mirror is not None and mirror.whole is not None
        if self.stepping and not call.op.draws and all(isinstance(t, Spread) or not t.dim() for t in call.tensors()):
            self.enter(call.op, call.operands(), [written])  # such as weight decay, which nothing will undo
        elif self._is_shared:
            now = _Excursion(*_project(mirror.whole))
            start, rounding = self._excursions.get(mirror, now)
            self._excursions[mirror] = _Excursion(start, rounding.maximum(now.rounding))

    def witness(self, tensor: Tensor) -> None:
        """Note a plain tensor that must be the same on all ranks."""
        if not self._is_shared:
            return
        if tensor.dim() or tensor.dtype not in (torch.float32, torch.float64):
            self._intervals.append(_interval(*_project(tensor)).to(self._device))
        else:
            self._scalars.append(tensor.detach().to(self._device, torch.float32, copy=True))

    @contextlib.contextmanager
    def trusting(self, *arguments: Any) -> Iterator[None]:
        """Note only the arguments of one of autopar's own edits, whose other operands come from a collective."""
        self._add(arguments if self._is_shared else ())
        is_shared, self._is_shared = self._is_shared, False
        try:
            yield
        finally:
            self._is_shared = is_shared

    def rebind(self, weight: Mirror, value: Tensor) -> None:
        """Note an assignment to a weight's `.data`, which ends its earlier ties."""
        self.ties = {one: other for one, other in self.ties.items() if weight not in (one, other)}
        other = value.source.mirror if isinstance(value, Spread) and value.source.peers.ledger is self else None
        if other is not None and other is not weight:
            self.ties[weight] = other

    def has_drifted(self) -> bool:
        """End all excursions, as parts are about to be joined. Returns whether there were any since `take_drifts`."""
        for mirror in list(self._excursions):
            self._end_excursion(mirror)
        return bool(self._drifts)

    def take_drifts(self, mirrors: Iterable[Mirror]) -> Tensor:
        """For each weight, the least and the most by which this rank's edits have moved its projection."""
        drifts, self._drifts, still = self._drifts, {}, torch.zeros(2, dtype=torch.float32, device=self._device)
        return torch.stack([drifts.get(mirror, still) for mirror in mirrors])

    def take_witnesses(self) -> Tensor | None:
        """An interval for each plain operand since the last call. Equal digests mean equally many."""
        rows = [torch.stack(self._intervals)] if self._intervals else []
        if self._scalars:
            scalars = torch.stack(self._scalars)
            rows.append(_interval(scalars, scalars.abs() * _relative_error(scalars.dtype)))
        self._scalars, self._intervals = [], []
        return torch.cat(rows) if rows else None

    def _add(self, operands: Iterable[Any]) -> None:
        items = [self.digest]
        self._collect(operands, items)
        self.digest = hash(tuple(items))

    def _collect(self, operands: Iterable[Any], items: list[Any]) -> None:
        """Add what hashes alike in every process. Strings, None and NaN do not, and -1 hashes as -2 does."""
        for value in operands:
            kind = type(value)
            if kind is ShardedTensor:
                items.append(self._numbers.get(id(value.placed), (0,))[0])
            elif kind is float or kind is int or kind is bool:
                items.append(value if value >= 0 else (-value,) if value < 0 else ())
            elif kind is list or kind is tuple:
                self._collect(value, items)
            elif kind is ShardedView:
                self._collect((value.source, *value.shape, *value.stride(), value.storage_offset()), items)
            elif isinstance(value, Tensor) and not isinstance(value, Spread):
                if value.device != self._device and value.numel() <= _FEW:  # sending it there would wait
                    self._collect([value.tolist()], items)
                else:
                    items.append(value.dim())
                    self.witness(value)
            elif kind is str or kind is complex or kind is torch.dtype:
                items.append(zlib.crc32(str(value).encode()))

    def _end_excursion(self, mirror: Any) -> None:
        if excursion := self._excursions.pop(mirror, None):
            end, rounding = _project(mirror.whole)
            drift = _interval(end - excursion.start, rounding.maximum(excursion.rounding))
            self._drifts[mirror] = drift + self._drifts.get(mirror, 0)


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
        sums.append(((wide := piece.float()) * weights[rows:]).sum(1))
        norms.append(torch.linalg.vector_norm(wide))
    norm = torch.linalg.vector_norm(torch.stack(norms))
    return (torch.cat(sums) * weights[:rows]).sum(), norm * _relative_error(tensor.dtype)


def _relative_error(dtype: torch.dtype) -> float:
    return 2 * (torch.finfo(dtype).eps if dtype.is_floating_point else 0) + 32 * torch.finfo(torch.float32).eps
