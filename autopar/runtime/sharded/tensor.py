"""The tensor types, and what they answer without running an operator."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ...errors import CaptureError, UsageError
from ...ir.placement import Layout
from ...torch_compat.tensors import IS_PARAMETER, Wrapper, allow_foreach, before_setting_data
from ...torch_compat.tracing import is_tracing
from . import dcp

if TYPE_CHECKING:
    from .ledger import Ledger
    from .recent import RecentGathers

#: Where a sharded parameter notes the subclass of `nn.Parameter` that it had.
FORMER_CLASS = "_autopar_former_class"
OWN_ATTRIBUTES = ("local", "placed", "shard_group", "unsharded_copy", IS_PARAMETER, FORMER_CLASS)


class ShardGroup(Protocol):
    """The ranks of this replica (pipeline x shard x tensor). The calls block."""

    ledger: Ledger
    recent: RecentGathers
    device: torch.device

    @property
    def rank(self) -> int:
        """This process's world rank."""

    @property
    def ranks(self) -> tuple[int, ...]:
        """The world ranks of the replica."""

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max", "min"]) -> None:
        """Reduce a contiguous tensor in place."""

    def maximum(self, tensor: Tensor, doing: str) -> None:
        """Take the elementwise maximum over the ranks of all replicas, in place."""

    def average(self, tensor: Tensor, subject: int = 0) -> None:
        """Average over the ranks of all replicas, in place. They check that they have the same `subject`."""

    def gather(self, local: Tensor, layout: Layout) -> Tensor:
        """A new whole tensor, from each rank's part."""

    def finish_copies(self) -> None:
        """Wait until the device no longer reads or writes offloaded parts."""


@dataclass(eq=False)
class UnshardedCopy:
    """A weight's unsharded copy, if any, and its record of writes. Its aliases, views and the runtime share this."""

    whole: Tensor | None = None  # if rows are cut, the local part is a view of it
    stale: bool = False  # a write has not reached `whole`; the runtime clears it
    writes: int = 0
    zeroed: bool = False  # the last write zeroed the entire tensor
    settle: Callable[[], None] | None = None  # waits for a transfer in flight; the runtime clears it
    #: Inside `autopar.unsharded`, the plain weight that the model holds in place of the sharded one. It has the values.
    lent: Tensor | None = None
    _aliases: WeakValueDictionary[int, ShardedTensor] | None = field(default=None, init=False, repr=False)

    def record(self, *, zeroed: bool = False, mirrored: bool = False) -> None:
        self.writes += 1
        self.zeroed = zeroed
        if not mirrored:
            self.stale = True


@functools.cache
def _dispatcher() -> Callable[..., Any]:
    from .dispatch import run  # the operators need the types of this file

    return run


class ShardedBase(Wrapper):
    """A tensor with no memory of its own, whose values lie on several ranks."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if is_tracing():
            raise CaptureError(
                "Forward reaches a sharded weight through a tuple, a global or a closure. "
                "Read it from its module, or keep it in a list."
            )
        return _dispatcher()(func, types, args, kwargs or {})

    @property
    def source(self) -> ShardedTensor:
        """The sharded tensor whose values this one shows."""
        raise NotImplementedError

    def within(self, whole: Tensor) -> Tensor:
        """This tensor, as a view of the whole of its source."""
        return whole

    def whole(self) -> Tensor:
        """Return all values as a plain tensor, to read only. Collective, unless the unsharded copy is fresh."""
        source, whole = self.source, self.at_hand()
        return self.within(source.shard_group.gather(source.local, source.placed)) if whole is None else whole

    def at_hand(self) -> Tensor | None:
        """Return all values as a plain tensor, to read only, if this rank has them."""
        source = self.source
        whole = source.fresh() if source.lent is None else source.lent
        return None if whole is None else self.within(whole)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.dim() else format(repr(self), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        source = self.source
        dim, held = source.placed.dim, source.placed.indices(source.shard_group.rank)
        local = f"local_{f'dim{dim}' if dim else 'rows'}={held.start}:{held.stop}"
        local = f"local_shape={tuple(source.local.shape)}" if source.placed.split else local
        return (
            f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"{local}, requires_grad={self.requires_grad})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, torch.nn.Parameter):
            return copy.deepcopy(self.source.as_parameter(self.whole()), memo)
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        source, whole = self.source, self.at_hand()
        if whole is None and len(source.shard_group.ranks) == 1:  # offloaded, and all of it is this rank's
            whole = self.within(source.settled().view(source.shape))
        if whole is None:
            self._refuse("be pickled")
        plain = self.source.as_parameter(whole) if isinstance(self, torch.nn.Parameter) else whole
        return plain.__reduce_ex__(protocol)

    def numpy(self, *, force: bool = False) -> NoReturn:
        self._refuse("become a NumPy array")

    def data_ptr(self) -> NoReturn:
        self._refuse("give its address")

    def untyped_storage(self) -> NoReturn:
        self._refuse("give its storage")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("be exported through DLPack")

    def _refuse(self, action: str) -> NoReturn:
        if self.source.unsharded_copy is None:
            raise UsageError(
                f"A sharded gradient, optimizer state or copy of a weight cannot {action}: this rank holds only a "
                "part of it. On all ranks, call `autopar.state_dict(model, optimizer)`, which gives whole tensors to "
                "rank 0, or `autopar.save`."
            )
        raise UsageError(
            f"A sharded weight cannot {action}: this rank holds only a part of it. Do this inside "
            "`with autopar.unsharded(model):`, entered by all ranks. Or, on all ranks, call `autopar.state_dict`, "
            "which gives whole tensors to rank 0, or `autopar.save`."
        )


class ShardedTensor(ShardedBase):
    """A contiguous tensor, whole in shape, of which this rank holds the part in `local`.

    An offloaded one reports the accelerator as its device, while `local` lies in host memory.

    It has no slots, or an existing `Parameter` could not become one.
    """

    local: Tensor
    placed: Layout
    shard_group: ShardGroup
    unsharded_copy: UnshardedCopy | None

    @staticmethod
    def __new__(
        cls: Any, local: Tensor, layout: Layout, shard_group: ShardGroup, unsharded_copy: UnshardedCopy | None = None
    ) -> Any:
        self = cls.typed(layout.shape, dtype=local.dtype, device=shard_group.device if layout.on_host else local.device)
        self.__dict__.update(local=local, placed=layout, shard_group=shard_group, unsharded_copy=unsharded_copy)
        return self

    @property
    def source(self) -> ShardedTensor:
        return self

    @property
    def lent(self) -> Tensor | None:
        return None if self.unsharded_copy is None else self.unsharded_copy.lent

    def settled(self) -> Tensor:
        """The local part, once no transfer is in flight."""
        if self.unsharded_copy is not None and self.unsharded_copy.settle is not None:
            self.unsharded_copy.settle()
        if self.placed.on_host:
            self.shard_group.finish_copies()
        return self.local

    def to_overwrite(self) -> Tensor:
        """The local part, for a load that fills it on all ranks."""
        local = self.settled()
        self.shard_group.ledger.overwrite(self)
        if self.unsharded_copy:
            self.unsharded_copy.record()
        return local

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        return dcp.write_items(self, name)

    def __create_chunk_list__(self) -> list[Any]:
        self.to_overwrite()  # only a load asks for this
        return dcp.chunks(self)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return dcp.part(self, index)

    def fresh(self) -> Tensor | None:
        """The unsharded copy if it is up to date, once no transfer is in flight."""
        self.settled()
        return None if self.unsharded_copy is None or self.unsharded_copy.stale else self.unsharded_copy.whole

    def as_parameter(self, whole: Tensor) -> torch.nn.Parameter:
        """This parameter as it was before it was sharded, with its class and attributes, on these values."""
        parameter = torch.nn.Parameter(whole, self.requires_grad)
        parameter.__class__ = vars(self).get(FORMER_CLASS, torch.nn.Parameter)
        vars(parameter).update({name: value for name, value in vars(self).items() if name not in OWN_ATTRIBUTES})
        return parameter

    def part_of(self, whole: Tensor) -> Tensor:
        """This rank's part of a plain tensor that broadcasts to this one's shape."""
        return self.placed.part(whole, self.shard_group.rank)

    def beside(self, tensor: Tensor) -> Tensor:
        """A plain tensor, in the memory where this one's part lies."""
        return tensor.cpu() if self.placed.on_host else tensor

    def like(self, local: Tensor) -> ShardedTensor:
        return ShardedTensor(self.beside(local).contiguous(), self.placed, self.shard_group)

    def alias(self) -> ShardedTensor:
        alias = ShardedTensor(self.local, self.placed, self.shard_group, self.unsharded_copy)
        if (unsharded_copy := self.unsharded_copy) is not None:
            if unsharded_copy._aliases is None:
                unsharded_copy._aliases = WeakValueDictionary()
            unsharded_copy._aliases[id(alias)] = alias
        return alias

    @property
    def data(self) -> Tensor:
        return self.alias()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, ShardedTensor) and value.local is self.local:
            return
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise UsageError(
                f"A sharded tensor cannot change from {tuple(self.shape)}, {self.dtype} on {self.device} to "
                f"{tuple(value.shape)}, {value.dtype} on {value.device}. "
                "Resize, cast or move the model before `autopar.compile`."
            )
        if self.unsharded_copy is not None:
            self.shard_group.ledger.rebind(self.unsharded_copy, value)
        # The runtime owns the memory, so the values are copied in. Torch would rebind instead, and
        # `kept = p.data; p.data = other; p.data = kept` relies on earlier aliases keeping the old values.
        if self.unsharded_copy is not None and self.unsharded_copy._aliases:
            part = self.settled() if self.lent is None else self.part_of(self.lent)
            old = self.beside(part).clone(memory_format=torch.contiguous_format)
            for alias in list(self.unsharded_copy._aliases.values()):
                if alias is not self:
                    alias.local, alias.unsharded_copy = old, None
            self.unsharded_copy._aliases = None
        self.alias().copy_(value.detach())


class ShardedView(ShardedBase):
    """A view that cuts across the parts, such as `p[i]` or `p.T`. Nothing moves until it is read or written."""

    _source: ShardedTensor

    @staticmethod
    def __new__(cls: Any, source: ShardedTensor, meta: Tensor) -> Any:
        self = cls.typed(meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=source.device)
        self.__dict__.update(_source=source)
        return self

    @property
    def source(self) -> ShardedTensor:
        return self._source

    def within(self, whole: Tensor) -> Tensor:
        flat = whole.view(-1).view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), flat.storage_offset() + self.storage_offset())

    @property
    def data(self) -> Tensor:
        return ShardedView(self._source, self)

    @data.setter
    def data(self, value: Tensor) -> None:
        raise UsageError("The `.data` of a view of a sharded tensor cannot be replaced. Use `view.copy_(value)`.")


def _refuse_as_data(tensor: Tensor, value: Tensor) -> None:
    if isinstance(value, ShardedBase) and not isinstance(tensor, ShardedBase):
        raise UsageError(
            "A plain tensor cannot take a sharded one as its `.data`, since this rank holds only a part of that. "
            "Use `tensor.data.copy_(value)`, on all ranks."
        )


allow_foreach(ShardedTensor)
_DATA_CHECK = before_setting_data(_refuse_as_data)
