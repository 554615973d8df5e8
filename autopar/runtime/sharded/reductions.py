"""Reductions to one number: each rank reduces its own part, and one small collective joins the results."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...torch_compat.operators import foreach_mul, foreach_norm
from .calls import OperatorCall
from .tensor import ShardedBase, ShardedTensor, ShardedView, ShardGroup

_TO_ONE_NUMBER = {"sum", "mean", "any", "all", "max", "min", "amax", "amin", "linalg_vector_norm"}


def reduce(call: OperatorCall) -> Any:
    """Run a reduction, or return `NotImplemented` if it needs the whole tensor or is no reduction."""
    name = call.op.name
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale(call)
    if name == "_foreach_norm" and not call.op.written:
        return _norms(call.args[0], float(call.get("ord", 2)), call.get("dtype"))
    if name not in _TO_ONE_NUMBER or call.op.written:
        return NotImplemented
    tensor = call.args[0]
    if not _is_split(tensor) or call.get("dim") not in (None, []) or call.get("keepdim") or not tensor.numel():
        return NotImplemented
    if name == "linalg_vector_norm":
        return _norms([tensor], float(call.get("ord", 2)), call.get("dtype"))[0]
    part = tensor.local if _counts(tensor) else tensor.local[:0]
    if name in ("any", "all") and tensor.dtype != torch.uint8:
        return getattr(_from_each(getattr(part, name)().float(), tensor.shard_group), name)()
    dtype = call.get("dtype") or tensor.dtype
    if not dtype.is_floating_point:
        return NotImplemented
    if name in ("sum", "mean"):
        total = _from_each(part.to(dtype).sum(dtype=_wide(dtype)), tensor.shard_group).sum()
        return (total if name == "sum" else total / tensor.numel()).to(dtype)
    extreme, neutral = (torch.amax, -math.inf) if name.endswith("max") else (torch.amin, math.inf)
    mine = extreme(part) if part.numel() else part.new_full((), neutral)
    return extreme(_from_each(mine.to(_wide(dtype)), tensor.shard_group)).to(dtype)


@torch.no_grad()
def clip_grad_norm_(parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Clip by the norm of all gradients, with one collective. Plain gradients must be equal on all ranks."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    gradients = [p.grad for p in parameters if p.grad is not None]
    order = float(norm_type)
    sharded = [g for g in gradients if isinstance(g, ShardedTensor)]
    if not sharded:
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, order)
    plain = [g for g in gradients if not isinstance(g, ShardedTensor)]
    if order == 0:  # torch counts the tensors that are not zero, which parts cannot add up to
        norms = _norms(sharded, order, None)
    else:
        mine = torch.linalg.vector_norm(_partial_norms(sharded, order, None), order)
        norms = list(_from_each(mine, sharded[0].shard_group))
    norms += [torch.linalg.vector_norm(g, order).to(norms[0].device) for g in plain]
    total = torch.linalg.vector_norm(torch.stack(norms), order)
    with sharded[0].shard_group.ledger.trusting(max_norm, order):
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total


def _is_split(tensor: Tensor) -> bool:
    return type(tensor) is ShardedTensor and tensor.fresh() is None


def _counts(tensor: ShardedTensor) -> bool:
    return tensor.local.numel() > 0 and tensor.placed.is_primary(tensor.shard_group.rank)


def _wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype for partial results: at least fp32, since in half precision they would not add up to torch's result."""
    return torch.promote_types(dtype, torch.float32)


def _from_each(mine: Tensor, shard_group: ShardGroup) -> Tensor:
    """Every peer's tensor, stacked. Unlike a backend's "max", reducing this keeps a NaN, on all ranks alike."""
    stacked = mine.new_zeros(len(shard_group.ranks), *mine.shape, device=shard_group.device)
    stacked[shard_group.ranks.index(shard_group.rank)] = mine
    shard_group.all_reduce(stacked, "sum")
    return stacked


def _partial_norms(tensors: list[ShardedTensor], order: float, dtype: torch.dtype | None) -> Tensor:
    """The norm of the part of each tensor that this rank counts."""
    dtypes = {dtype or t.dtype for t in tensors}
    wide = torch.float64 if dtypes & {torch.float64, torch.complex128} else torch.float32
    parts = [t.settled() for t in tensors]
    norms = [parts[0].new_full((), 0.0 if order >= 0 else math.inf, dtype=wide)] * len(tensors)
    groups: dict[torch.dtype, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if _counts(tensor):
            groups.setdefault(parts[index].dtype, []).append(index)
    for own, indices in groups.items():
        computed = foreach_norm([parts[i] for i in indices], order, dtype=_wide(dtype or own))
        for index, norm in zip(indices, computed):
            norms[index] = norm
    return torch.stack(norms).to(wide)


def _norms(tensors: list[Any], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    is_split = [_is_split(t) for t in tensors]
    split = [t for t, flag in zip(tensors, is_split) if flag]
    joined: Iterator[Tensor] = iter(())
    if split:
        parts = _from_each(_partial_norms(split, order, dtype), split[0].shard_group)
        joined = iter(foreach_mul(torch.linalg.vector_norm(parts, order or 1, dim=0).unbind(), 1))  # copies, in one go
    return [
        next(joined).to((dtype or t.dtype).to_real())
        if flag
        else torch.linalg.vector_norm(t.whole() if isinstance(t, ShardedBase) else t, order, dtype=dtype)
        for t, flag in zip(tensors, is_split)
    ]


def _unscale(call: OperatorCall) -> Any:
    """Run `GradScaler`'s unscaling and check, so that an overflow in one rank's part makes every rank skip the step."""
    gradients, found_inf, inverse_scale = call.args
    if any(isinstance(g, ShardedView) for g in gradients):
        return NotImplemented
    sharded = [g for g in gradients if isinstance(g, ShardedTensor)]
    sharded[0].shard_group.ledger.enter(call.op, [sharded, inverse_scale])
    parts = [g.settled() if isinstance(g, ShardedTensor) else g for g in gradients]
    for device in {part.device for part in parts}:  # offloaded ones lie on the host
        found = found_inf.to(device)
        call.op.func([part for part in parts if part.device == device], found, inverse_scale.to(device))
        found_inf.copy_(found)
    for gradient in sharded:
        if gradient.unsharded_copy is not None:
            gradient.unsharded_copy.record()
    sharded[0].shard_group.all_reduce(found_inf, "max")
    return None
