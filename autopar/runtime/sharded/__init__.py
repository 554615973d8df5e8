"""The parameter type: whole in shape, holding only this rank's part, and giving one plain process's results."""

from .parameters import convert, shard_state
from .reductions import clip_grad_norm_
from .tensor import Mirror, Peers, ShardedTensor

__all__ = ["Mirror", "Peers", "ShardedTensor", "clip_grad_norm_", "convert", "shard_state"]
