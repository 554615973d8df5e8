"""Checksums of a tensor's bits, computed on its own device."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

#: The words are summed as a matrix of this width. It is prime, so that it shares no period with a tensor's dimensions.
_WIDTH = 251
_WORDS = {1: torch.int8, 2: torch.int16}
_MODULUS = 2**31 - 1


def checksums(tensors: Iterable[Tensor]) -> Tensor:
    """An integer below 2^31 for each tensor. It changes with any one bit, and when elements trade places or signs."""
    return torch.stack([_checksum(tensor) for tensor in tensors]).remainder_(_MODULUS)


def _checksum(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    words = flat.as_strided(flat.shape, (1,)).view(_WORDS.get(tensor.itemsize, torch.int32))
    end = len(words) - len(words) % _WIDTH
    matrix = words[:end].view(-1, _WIDTH)
    # Sums in the words' own type wrap around, and need no wider copy of the tensor.
    sums = torch.cat([matrix.sum(0, dtype=words.dtype), matrix.sum(1, dtype=words.dtype), words[end:]])
    return torch.arange(1, len(sums) + 1, device=sums.device).square_().mul_(sums).sum()
