"""Operators that run on the local parts. Each function returns `NotImplemented` where that would not be exact."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ...ir.placement import Shard
from ...torch_compat.autograd import in_backward
from .calls import Operator, OperatorCall, OperatorKind, replace
from .tensor import ShardedBase, ShardedTensor, ShardGroup


def foreach(call: OperatorCall) -> Any:
    """Run a list operator whose items at each index are laid out alike, or are all plain: the optimizers' hot path."""
    op = call.op
    if call.kwargs.get("out") is not None:
        return NotImplemented
    args, layouts, models = list(call.args), None, []
    unsharded_copies, others = {}, list(call.kwargs.values())
    for position, value in enumerate(args):
        if type(value) is ShardedTensor:
            return NotImplemented
        if type(value) is not list or not value or not isinstance(value[0], Tensor):
            others.append(value)
            continue
        if op.arguments[position] == "state_steps":
            continue
        these = [t.placed if type(t) is ShardedTensor else None for t in value]
        if layouts is None:
            layouts, models = these, value
            if len({bool(layout and layout.on_host) for layout in these}) > 1:
                return NotImplemented
        elif these != layouts:
            return NotImplemented
        unsharded_copies[position] = [
            t.unsharded_copy for t in value if type(t) is ShardedTensor and t.unsharded_copy is not None
        ]
        args[position] = [t.local if type(t) is ShardedTensor else t for t in value]
    for group in unsharded_copies.values():
        for unsharded_copy in group:
            if unsharded_copy.settle is not None:
                unsharded_copy.settle()
    if sharded := [t for t in models if type(t) is ShardedTensor]:
        lists = {
            position: [t for t in call.args[position] if type(t) is ShardedTensor] for position in unsharded_copies
        }
        written = [t for position in op.written for t in lists.get(position, ())]
        sharded[0].shard_group.ledger.enter(op, [*lists.values(), *others], written)
    kwargs = call.kwargs
    if sharded and sharded[0].placed.on_host:
        args, kwargs = _for_host(sharded[0], args), dict(zip(kwargs, _for_host(sharded[0], list(kwargs.values()))))
    results = op.func(*args, **kwargs)
    for position in op.written:
        for unsharded_copy in unsharded_copies.get(position, ()):
            unsharded_copy.record(zeroed=op.zeroes)
    if results is None:
        return None
    return [model.like(part) if type(model) is ShardedTensor else part for model, part in zip(models, results)]


def _for_host(model: ShardedTensor, values: list[Any]) -> list[Any]:
    """Bring to the host what a list operator on offloaded parts reads from the device: rates, scales and counts."""
    model.shard_group.finish_copies()

    def moved(value: Any) -> Any:
        if type(value) is list and value and isinstance(value[0], Tensor) and not value[0].is_cpu:
            return list(torch.stack(value).cpu().unbind())  # one wait for all the counts of steps
        return value.cpu() if isinstance(value, Tensor) else value

    return list(map(moved, values))


def uniform(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The for-loop optimizers' hot path: `pointwise` for operands that are all laid out alike, or Python numbers."""
    first = args[0]
    if type(first) is not ShardedTensor or op.written not in ((), (0,)):
        return NotImplemented
    if kwargs and not kwargs.keys() <= {"alpha", "value"}:
        return NotImplemented
    parts = []
    for value in args:
        if type(value) is ShardedTensor and (value.placed is first.placed or value.placed == first.placed):
            parts.append(value.settled())
        elif value is None or type(value) in (float, int):
            parts.append(value)
        else:
            return NotImplemented
    if op.written and first.fresh() is not None:
        return NotImplemented
    first.shard_group.ledger.enter(op, (*args, *kwargs.values()), (first,) if op.written else ())
    if not op.written:
        result = op.func(*parts, **kwargs)
        return (
            first.shard_group.ledger.date(op, first.like(result))
            if type(result) is Tensor
            else replace(result, first.like)
        )
    op.func(*parts, **kwargs)
    if first.unsharded_copy is not None:
        first.unsharded_copy.record(zeroed=op.zeroes)
    return first


def pointwise(call: OperatorCall) -> Any:
    tensors = call.tensors()
    if call.op.written:
        return _write(call, tensors)
    sharded: list[Any] = [t for t in tensors if isinstance(t, ShardedBase)]
    if not sharded or not _alike(sharded) or not stays_on_device(call):
        return NotImplemented
    model = sharded[0]
    if len(sharded) < len(tensors) and not _same_on_all_ranks(
        [t for t in tensors if not isinstance(t, ShardedBase)], sharded
    ):
        return NotImplemented
    model.shard_group.ledger.enter(call.op, call.operands())
    return replace(
        call.run(lambda t: _part(model, t)), lambda part: model.shard_group.ledger.date(call.op, model.like(part))
    )


def masked_put(call: OperatorCall) -> Any:
    """Run `tensor[mask] = number`, on which Rprop is built."""
    tensor, indices, value = call.args[:3]
    if len(indices) != 1 or not _alike([tensor, indices[0]]) or indices[0].dtype != torch.bool:
        return NotImplemented
    if value.dim() or isinstance(value, ShardedBase) or call.get("accumulate"):
        return NotImplemented
    return tensor.masked_fill_(indices[0], value)


def product(call: OperatorCall) -> Any:
    """Multiply matrices of gradients or optimizer state that one rank owns, so that Muon runs on the owners alone."""
    tensors: list[Any] = call.tensors()
    if not all(isinstance(t, ShardedBase) and not t.requires_grad and t.source.unsharded_copy is None for t in tensors):
        return NotImplemented
    model, (left, right) = tensors[0].source, tensors[-2:]
    if model.placed.on_host:  # the device multiplies far faster
        return NotImplemented
    if not all(_owned_with(model, t) and t.dim() == 2 for t in tensors) or left.shape[1] != right.shape[0]:
        return NotImplemented
    layout = dataclasses.replace(model.placed, shape=(left.shape[0], right.shape[1]))
    model.shard_group.ledger.enter(call.op, call.operands())
    if layout.holds(model.shard_group.rank):
        part = call.run(lambda t: t.within(t.source.local.view(t.source.shape))).contiguous()
    else:
        part = model.local.new_empty(
            layout.local_shape(model.shard_group.rank), dtype=call.get("out_dtype", left.dtype)
        )
    return ShardedTensor(part, layout, model.shard_group)


def stays_on_device(call: OperatorCall) -> bool:
    """Whether the result is a dense tensor on the first argument's device, where the peers can gather it."""
    if not call.kwargs:
        return True
    device, layout = call.kwargs.get("device"), call.kwargs.get("layout")
    if layout not in (None, torch.strided) or call.kwargs.get("pin_memory"):
        return False
    if call.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
        return False
    return device is None or device in (call.args[0].device, torch.device(call.args[0].device.type))


def agree(tensor: Tensor, shard_group: ShardGroup) -> bool:
    """Whether all ranks hold these values. Collective."""
    values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    bounds = torch.stack([values, values]).double().nan_to_num_(nan=torch.finfo(torch.float64).max)
    bounds[1].neg_()
    shard_group.maximum(bounds, "a regulariser's backward")
    return torch.equal(bounds[0], -bounds[1])


def _alike(tensors: list[Any]) -> bool:
    first = tensors[0]
    return all(type(t) is ShardedTensor and (t.placed is first.placed or t.placed == first.placed) for t in tensors)


def _owned_with(model: ShardedTensor, tensor: ShardedBase) -> bool:
    """Whether the ranks that hold any of the one hold all of both."""
    ours, theirs = model.placed, tensor.source.placed
    is_cut = isinstance(ours.placements.shard, Shard) or ours.split is not None
    return ours.placements == theirs.placements and ours.mesh == theirs.mesh and not is_cut


def _part(model: ShardedTensor, tensor: Any) -> Tensor:
    if isinstance(tensor, ShardedBase):
        if type(tensor) is ShardedTensor and (tensor.placed is model.placed or tensor.placed == model.placed):
            return tensor.settled()
        if not _owned_with(model, tensor):
            tensor = tensor.whole()
        elif model.placed.holds(model.shard_group.rank):
            tensor = tensor.within(tensor.source.settled().view(tensor.source.shape))
        else:
            tensor = model.local.new_empty((), dtype=tensor.dtype).expand(tensor.shape)
    return model.beside(model.part_of(tensor) if tensor.dim() else tensor)


def _same_on_all_ranks(plain: list[Tensor], sharded: list[ShardedTensor]) -> bool:
    """Whether plain operands are known to be numbers that all ranks share, rather than a rank's own data."""
    model = sharded[0]
    if in_backward():
        # In a regulariser's backward the incoming gradient is one number, which a rank may have scaled its own way.
        if any(t.dim() and (t.shape != model.shape or (t.numel() != 1 and any(t.stride()))) for t in plain):
            return False
        if any(t.is_complex() or not t.numel() for t in plain):
            return False
        return agree(torch.stack([t[(0,) * t.dim()].to(model.device, torch.float64) for t in plain]), model.shard_group)
    if not model.dim() and not model.shard_group.ledger.stepping:  # they are as large as it, like a moving average
        return False
    # With gradients and optimizer state, a scalar is a step size or a scale. With weights, it may be a loss.
    return not any(t.dim() for t in plain) and not any(t.requires_grad or t.unsharded_copy is not None for t in sharded)


def _write(call: OperatorCall, tensors: list[Tensor]) -> Any:
    written: list[Any] = call.written()
    if call.op.kind is OperatorKind.FOREACH and "state_steps" in call.op.arguments:
        written = [t for t in written if not any(t is step for step in call.get("state_steps"))]
    if not _alike(written):
        return NotImplemented
    model = written[0]
    if any(t.dim() > model.dim() for t in tensors):
        return NotImplemented
    if model.fresh() is not None and all(t.source.fresh() is not None for t in tensors if isinstance(t, ShardedBase)):
        return NotImplemented  # editing the unsharded copy keeps it fresh
    scalars = call.get("scalars")
    model.shard_group.ledger.enter(call.op, call.operands(), written)
    result = call.run(lambda t: t if t is scalars else _part(model, t))
    for tensor in written:
        if tensor.unsharded_copy is not None:
            tensor.unsharded_copy.record(zeroed=call.op.zeroes)
    return result
