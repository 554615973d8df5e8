"""Operators that may write what their schemas do not declare, or write it later: collectives, and other libraries'.

They run on copies of the whole tensors. Under DDP every rank has a whole of its own, but here the ranks share one, so
a result is kept only if it is the same on all.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...errors import UsageError
from ...torch_compat.collectives import Access, access_of, finish
from .calls import OperatorCall, tensors_in
from .tensor import ShardedBase, ShardedTensor, ShardGroup

_PLAIN_COPY = "On all ranks, make a plain copy with `torch.empty(t.shape, dtype=t.dtype, device=t.device).copy_(t)`"


def collective(call: OperatorCall) -> Any:
    """Run a call of `torch.distributed`. One that writes to a sharded tensor is complete when it returns."""
    access = access_of(call.op.func)
    if access is Access.WAIT:
        return call.args[0]
    _refuse_one_sided(call, access)
    written = _spread(call.written() or (call.args[:1] if access.writes_first else ()))
    wholes = _Wholes(call, copied=written)
    result = call.run(wholes.view)
    if written:
        finish(call.op.func, result, [wholes.view(tensor) for tensor in written])
        wholes.keep(written)
    if access.writes_first and isinstance(result, tuple):
        return call.args[0], *result[1:]
    return result


def _refuse_one_sided(call: OperatorCall, access: Access) -> None:
    """Raise if a sharded tensor that only some ranks pass would be gathered or written, which takes all of them."""
    if access in (Access.SEND, Access.RECEIVE):
        refused = access is Access.RECEIVE or any(t.source.fresh() is None for t in _spread(call.args))
    elif access in (Access.TO_ROOT, Access.FROM_ROOT):
        of_root, of_all = map(_spread, call.args[:2] if access is Access.TO_ROOT else call.args[1::-1])
        refused = any(access is Access.TO_ROOT or t.source.fresh() is None for t in of_root)
        if of_all:
            refused = _anywhere(refused, of_all[0].source.shard_group, of_all[0].device)
    else:
        return
    if refused:
        raise UsageError(
            f"torch.distributed's `{call.op.name.strip('_')}` cannot use a sharded weight or gradient on one rank "
            f"alone, since each rank holds only a part of it. {_PLAIN_COPY}, and pass that."
        )


class _Wholes:
    """The whole tensors behind a call's sharded ones. Aliases and views share theirs. Making it is collective."""

    def __init__(self, call: OperatorCall, copied: list[ShardedBase]) -> None:
        self._name = call.op.name.strip("_")
        private = {id(tensor.source.local) for tensor in copied}
        self._wholes = {}
        for key, source in _sources(_spread(call.tensors())).items():
            whole = source.whole()
            self._wholes[key] = whole.clone() if key in private and whole is source.fresh() else whole

    def view(self, tensor: Tensor) -> Tensor:
        return tensor.within(self._wholes[id(tensor.source.local)]) if isinstance(tensor, ShardedBase) else tensor

    def keep(self, written: list[ShardedBase]) -> None:
        """Collective: write these wholes back, or none of them if one differs between the ranks."""
        results = [(source, self._wholes[key]) for key, source in _sources(written).items()]
        differs = [
            not _same_bits(whole, source.shard_group.gather(source.part_of(whole), source.placed))
            for source, whole in results
        ]
        if _anywhere(any(differs), written[0].source.shard_group, written[0].device):
            raise UsageError(
                f"`{self._name}` would leave other values on each rank in a sharded weight or gradient, of which the "
                f"ranks have only one between them. It is unchanged. {_PLAIN_COPY}, and pass that."
            )
        for source, whole in results:
            source.alias().copy_(whole)


def watched(call: OperatorCall) -> Any:
    """Run an operator, and keep what it writes, declared or not."""
    sources: list[ShardedBase] = list(_sources(_spread(call.tensors())).values())
    declared = _sources(_spread(call.written()))
    wholes = _Wholes(call, copied=sources)
    before = {source: wholes.view(source).clone() for source in sources if id(source.source.local) not in declared}
    result = call.run(wholes.view)
    if changed := [source for source, old in before.items() if not _same_bits(old, wholes.view(source))]:
        wholes.keep(changed)
    for source in declared.values():
        source.alias().copy_(wholes.view(source))
    return result


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8))


def _spread(values: Any) -> list[ShardedBase]:
    return [tensor for tensor in tensors_in([values]) if isinstance(tensor, ShardedBase)]


def _sources(tensors: list[ShardedBase]) -> dict[int, ShardedTensor]:
    return {id(tensor.source.local): tensor.source for tensor in tensors}


def _anywhere(flag: bool, shard_group: ShardGroup, device: torch.device) -> bool:
    shard_group.all_reduce(flags := torch.tensor([float(flag)], device=device), "max")
    return bool(flags)
