"""One way to call torch's fused attention kernels, whose backward can take the logsumexp over more keys than it has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..ir.aten import aten

#: On a GPU, a head's size and a mask's rows must be multiples of these. And the efficient kernel's logsumexp.
_HEAD_MULTIPLE, _MASK_MULTIPLE, _LOGSUMEXP_MULTIPLE = 8, 16, 32


class Attention(NamedTuple):
    """The arguments of one call. Heads have one size, which the kernels take."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    is_causal: bool
    scale: float

    def forward(self) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
        """Return the result, the logsumexp, and the state from which the kernel drew."""
        query, key, value, bias, dropout, is_causal, scale = self
        if query.is_cpu:
            result, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(
                query, key, value, dropout, is_causal, attn_mask=bias, scale=scale
            )
            return result, logsumexp, ()
        if self._suits_flash():
            found = aten._scaled_dot_product_flash_attention(query, key, value, dropout, is_causal, scale=scale)
            return found[0], found[1], found[6:8]
        result, logsumexp, *state = aten._scaled_dot_product_efficient_attention(
            *self._efficient_operands(), True, dropout, is_causal, scale=scale
        )
        return result, logsumexp[..., : query.shape[2]], state

    def backward(self, gradient: Tensor, result: Tensor, logsumexp: Tensor) -> Sequence[Tensor]:
        """Return the gradients of the query, the key and the value. The generator must be as it was for `forward`."""
        query, key, value, bias, dropout, is_causal, scale = self
        state: Any = self.forward()[2] if dropout else None
        if query.is_cpu:
            return aten._scaled_dot_product_flash_attention_for_cpu_backward(
                gradient, query, key, value, result, logsumexp, dropout, is_causal, attn_mask=bias, scale=scale
            )
        gradient, result = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in (gradient, result))
        if self._suits_flash():
            state = state or [query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
            lengths = None, None, query.shape[2], key.shape[2]
            return aten._scaled_dot_product_flash_attention_backward(
                *(gradient, query, key, value, result, logsumexp.contiguous()),
                *(*lengths, dropout, is_causal, *state),
                scale=scale,
            )
        state = state or [torch.zeros((), dtype=torch.int64, device="cpu")] * 2
        logsumexp = pad(logsumexp, (0, -query.shape[2] % _LOGSUMEXP_MULTIPLE), value=math.inf).contiguous()
        for_query, *others, _ = aten._scaled_dot_product_efficient_attention_backward(
            *(gradient, *self._efficient_operands(), result, logsumexp),
            *(*state, dropout, [True, True, True, False], is_causal),
            scale=scale,
        )
        return [for_query, *(each.unflatten(1, (key.shape[1], -1)).sum(2) for each in others)]

    def _suits_flash(self) -> bool:
        """Whether flash attention takes the call. It is asked as for training, since backward follows."""
        operands = (tensor.detach().requires_grad_() for tensor in self[:3])
        parameters = torch.backends.cuda.SDPAParams(*operands, None, self.dropout, self.is_causal, True)  # type: ignore[call-arg, arg-type]
        with torch.enable_grad():
            return self.bias is None and torch.backends.cuda.can_use_flash_attention(parameters)

    def _efficient_operands(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """That kernel needs a key head for each head, and a bias with aligned rows."""
        query, key, value, bias = self[:4]
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = (each.repeat_interleave(group, dim=1) for each in (key, value))
        if bias is not None:
            keys = key.shape[2]
            bias = pad(bias, (0, -keys % _MASK_MULTIPLE)).contiguous()[..., :keys].expand(*query.shape[:3], keys)
        return query, key, value, bias


def as_bias(tile: Tensor, like: Tensor) -> Tensor:
    """Return a mask as the numbers that a kernel adds to the scores of this query."""
    if tile.dtype is torch.bool:
        return torch.where(tile, like.new_zeros(()), -math.inf).contiguous()
    return tile.contiguous()


def with_equal_heads(*tensors: Tensor) -> list[Tensor]:
    """Pad the heads of these tensors with zeros, to one size that the kernels take, and lay each out in one run."""
    size = max(tensor.shape[-1] for tensor in tensors)
    size += 0 if tensors[0].is_cpu else -size % _HEAD_MULTIPLE
    padded = [pad(tensor, (0, size - tensor.shape[-1])) if tensor.shape[-1] < size else tensor for tensor in tensors]
    return [tensor if _is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format) for tensor in padded]


def _is_aligned(tensor: Tensor) -> bool:
    offsets = () if tensor.is_cpu else (tensor.storage_offset(), *tensor.stride()[:-1])
    return tensor.stride(-1) == 1 and not any(offset % _HEAD_MULTIPLE for offset in offsets)
