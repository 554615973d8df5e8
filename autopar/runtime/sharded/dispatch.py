"""Chooses how an operator runs: on the local parts where that is exact, else on whole tensors.

The choice depends only on what all ranks share (shapes, layouts, freshness), never on the rows that one holds, so
the ranks enter the same collectives.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...errors import UsageError
from ...torch_compat.autograd import in_backward, in_custom_forward
from . import foreign, local, reductions
from .calls import Operator, OperatorCall, OperatorKind, describe, replace, tensors_in
from .ledger import COPIES
from .tensor import ShardedBase, ShardedTensor, ShardedView

_COMPARISONS = {"equal", "allclose", "eq", "ne", "lt", "le", "gt", "ge", "is_same_size"}


#: The kinds of operator that read or write values themselves. The others make views, or call these.
_USE_VALUES = (OperatorKind.POINTWISE, OperatorKind.FOREACH, OperatorKind.EDIT, OperatorKind.OTHER)


def run(func: Any, types: tuple[type, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    op = describe(func)
    if op.kind in _USE_VALUES:
        sources = [t.source for t in tensors_in((args, *kwargs.values())) if isinstance(t, ShardedBase)]
        if any(source.lent is not None for source in sources):
            return _on_lent(OperatorCall(op, args, kwargs))
        if sources and (around := sources[0].shard_group.ledger.around_operator):
            with around(OperatorCall(op, args, kwargs)):
                return _run(op, types, args, kwargs)
    return _run(op, types, args, kwargs)


def _run(op: Operator, types: tuple[type, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kind = op.kind
    if op.name in COPIES and _is_copied_whole(args[0]):
        return op.func(args[0].whole(), *args[1:], **kwargs)
    if kind is OperatorKind.POINTWISE and (result := local.uniform(op, args, kwargs)) is not NotImplemented:
        return result
    call = OperatorCall(op, args, kwargs)
    if kind is OperatorKind.ALIAS or kind is OperatorKind.VIEW:
        if torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False), torch.no_grad():  # a view shares its base's version counter
                return _view(call)
        return _view(call)
    if kind is OperatorKind.COMPOSITE:
        return op.func.decompose(*args, **kwargs)
    if kind is OperatorKind.RESHAPE_IN_PLACE:
        raise UsageError(
            f"`{call.op.name}` would change the shape or memory of a sharded tensor. "
            "Use the form that returns a new tensor, or do this before `autopar.compile`."
        )
    if kind is OperatorKind.COLLECTIVE:
        return foreign.collective(call)
    if kind is OperatorKind.FACTORY:
        return _create(call)
    if kind is OperatorKind.FOREACH:
        result = NotImplemented if ShardedView in types else local.foreach(call)
        return _item_by_item(call) if result is NotImplemented else result
    return _single(call)


def _is_copied_whole(tensor: ShardedBase) -> bool:
    """Whether the script copies a weight that this rank has whole. It may then save the copy, or use it alone."""
    if tensor.source.shard_group.ledger.stepping or in_backward() or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    return tensor.source.fresh() is not None


def _is_lent(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedBase) and tensor.source.lent is not None


def _on_lent(call: OperatorCall) -> Any:
    """Run an operator on the plain weights of an `unsharded` block, for a script that kept the sharded ones."""
    if torch.is_grad_enabled():
        _refuse_local_data(call)
    return call.run(lambda t: t.whole() if _is_lent(t) else t)


def _single(call: OperatorCall) -> Any:
    if call.op.kind is OperatorKind.FOREIGN:
        return foreign.watched(call)
    if call.op.kind is OperatorKind.POINTWISE or call.op.kind is OperatorKind.FOREACH:
        result = local.pointwise(call)
    elif call.op.name == "index_put_":
        result = local.masked_put(call)
    elif call.op.name in ("mm", "addmm") and not call.op.written:
        result = local.product(call)
    else:
        result = reductions.reduce(call)
    return _on_wholes(call) if result is NotImplemented else result


def _refuse_local_data(call: OperatorCall) -> None:
    tensors = call.tensors()
    trained = next((t for t in tensors if isinstance(t, ShardedBase) and t.requires_grad), None)
    plain = [t for t in tensors if not isinstance(t, ShardedBase)]
    if trained is None or not plain or call.op.name in _COMPARISONS:
        return
    # `isclose`, or a penalty on the distance to other weights: the gradient comes back whole, and is averaged.
    if call.op.kind is OperatorKind.POINTWISE and not call.op.written and all(t.shape == trained.shape for t in plain):
        return
    raise UsageError(
        f"A sharded parameter met other data in `{call.op.name}`, inside `autopar.unsharded`, where its gradient would "
        "not be averaged over the ranks. Read the weight from its module, or use `torch.no_grad()`."
    )


def _view(call: OperatorCall) -> Any:
    viewed = call.args[0]
    source = viewed.source
    if call.op.kind is OperatorKind.ALIAS:
        return viewed.data

    def wrap(meta: Tensor) -> Tensor:
        same = meta.shape == source.shape and meta.dtype == source.dtype
        if same and meta.is_contiguous() and not meta.storage_offset():
            return source.alias()
        return ShardedView(source.alias(), meta)

    meta = viewed.within(torch.empty(source.shape, dtype=source.dtype, device="meta"))
    return replace(call.op.func(meta, *call.args[1:], **call.kwargs), wrap)


def _create(call: OperatorCall) -> Tensor:
    model, name = call.args[0], call.op.name
    if isinstance(model, ShardedTensor) and local.stays_on_device(call):
        # A custom function sums this rank's own gradient in such a tensor, which must therefore be whole.
        if name.endswith("_like") and not name.startswith("rand") and not (in_backward() or in_custom_forward()):
            if name != "empty_like":
                model.shard_group.ledger.enter(call.op, call.args)
            return model.like(call.run(lambda t: t.local))
        # This is how autograd copies a gradient that it cannot take over.
        if name == "new_empty_strided" and (tuple(call.args[1]), tuple(call.args[2])) == (model.shape, model.stride()):
            return model.like(torch.empty_like(model.local, dtype=call.get("dtype")))
    shape = model.shape if name.endswith("_like") else ()
    return call.run(lambda t: torch.empty(shape, dtype=t.dtype, device=t.device))


def _item_by_item(call: OperatorCall) -> list[Tensor] | None:
    """Run a list operator one item at a time, as its operands are not all laid out alike."""
    count = max(len(value) for value in call.args if isinstance(value, list))
    results: list[Tensor] = []
    for index in range(count):
        args = tuple(
            value[index : index + 1] if isinstance(value, list) or name == "scalars" else value
            for name, value in zip(call.op.arguments, call.args)
        )
        results += _single(OperatorCall(call.op, args, call.kwargs)) or []
    return results or None


def _on_wholes(call: OperatorCall) -> Any:
    """Run on whole tensors, then keep this rank's part of those that were written."""
    written = [t for t in call.written() if isinstance(t, ShardedBase)]
    spread = [t for t in call.tensors() if isinstance(t, ShardedBase)]
    if call.op.name == "_to_copy" and call.get("device") == torch.device("meta"):
        return call.run(lambda t: torch.empty_like(t, device="meta"))
    # Aliases share their local part, so each is gathered once, and sees the others' writes.
    sources = {id(t.source.local): t.source for t in spread}
    targets = [id(t.source.local) for t in written]
    # With a second written tensor, such as whole optimizer state, the parts that other ranks hold would matter.
    elementwise = (
        call.op.kind in (OperatorKind.POINTWISE, OperatorKind.FOREACH, OperatorKind.EDIT) and len(call.written()) == 1
    )
    meets_data = not written and any(t.dim() and not isinstance(t, ShardedBase) for t in call.tensors())
    wholes = {}
    for key, source in sources.items():
        only_edited = elementwise and key in targets and sum(t.source.local is source.local for t in spread) == 1
        if only_edited and source.fresh() is None:
            wholes[key] = _padded(source)
        else:
            wholes[key] = source.shard_group.recent.whole(source) if meets_data else source.whole()
    replicas = {
        key for key, source in sources.items() if source.unsharded_copy and wholes[key] is source.unsharded_copy.whole
    }
    draws_freely = call.op.draws and any(tensor.source.shard_group.ledger.initialising for tensor in written)
    replicas = set() if draws_freely else replicas
    for tensor, key in zip(written, targets):
        if key in replicas:
            tensor.source.shard_group.ledger.enter_whole(call, tensor)
        else:
            tensor.source.shard_group.ledger.enter(call.op, call.operands(), [tensor])
    result = call.run(lambda t: t.within(wholes[id(t.source.local)]) if isinstance(t, ShardedBase) else t)
    for tensor, key in zip(written, targets):
        source, whole = tensor.source, wholes[key]
        mirrored = key in replicas
        if not mirrored and call.op.draws and not draws_freely:
            source.shard_group.ledger.witness(source, tensor.within(whole))
        if not mirrored or source.placed.dim:  # only rows are a view of the unsharded copy
            source.local.copy_(source.part_of(whole))
        if source.unsharded_copy is not None:
            source.unsharded_copy.record(zeroed=call.op.zeroes and tensor is source, mirrored=mirrored)
    return result


def _padded(tensor: ShardedTensor) -> Tensor:
    """This rank's part in a tensor of the whole shape. The other elements are ones, and edits of them are dropped."""
    whole = tensor.local.new_ones(tensor.shape, device=tensor.device)
    tensor.placed.put(whole, tensor.shard_group.rank, tensor.local)
    return whole
