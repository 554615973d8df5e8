"""The parameter type: whole in shape, holding only this rank's part, and giving one plain process's results."""

from .parameters import convert, shard_state
from .reductions import clip_grad_norm_
from .stepping import on_parts
from .tensor import ShardedTensor, ShardGroup, UnshardedCopy

__all__ = ["ShardGroup", "ShardedTensor", "UnshardedCopy", "clip_grad_norm_", "convert", "on_parts", "shard_state"]
