"""Gives attention its causal fast path back.

Traced models build a dense mask, since they may not look at values. Flash attention takes no mask, and the other
kernels cannot skip what one hides. A mask that no input or buffer affects is therefore looked at here. If it depends on
symbolic sizes, the trace's guard looks at it again for each new shape, so nothing is inferred from one size to another.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ...ir.values import Sizes, size_of
from ...torch_compat.tracing import recorded_constants, recorded_node
from .fakes import Fakes
from .masks import Mask, Pattern, find_recipe

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class SimplerMasks(TorchFunctionMode):
    """While tracing, replaces a causal mask by `is_causal=True`, and drops one that hides nothing."""

    def __init__(self, fakes: Fakes) -> None:
        super().__init__()
        self._fakes = fakes
        self._known: dict[Any, Pattern | None] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            given = dict(zip(_PARAMETERS, args)) | (kwargs or {})
            masked = given.get("attn_mask") is not None and not given.get("is_causal")
            if masked and (pattern := self._pattern(given["attn_mask"], given["query"], given["key"])):
                return func(**given | {"attn_mask": None, "is_causal": pattern is Pattern.CAUSAL})
        return func(*args, **kwargs or {})

    def _pattern(self, tensor: Tensor, query: Tensor, key: Tensor) -> Pattern | None:
        node = recorded_node(tensor)
        if not node or tensor.dim() < 2 or not (tensor.dtype == torch.bool or tensor.is_floating_point()):
            return None
        if (recipe := find_recipe(node)) is None:
            return None
        scores = [size_of(query.shape[-2]), size_of(key.shape[-2])]
        mask = Mask(recipe, recorded_constants(), list(map(size_of, tensor.shape[-2:])), scores)
        if mask.key not in self._known:
            example = {symbol: dimension.example for symbol, dimension in self._fakes.symbols.items()}
            pattern = self._known[mask.key] = next(iter(mask.patterns(example)), None)
            if pattern and mask.is_symbolic:
                self._fakes.assumptions.append(functools.partial(_failure, mask, pattern, example))
        return self._known[mask.key]


def _failure(mask: Mask, pattern: Pattern, example: Sizes, sizes: Sizes) -> str | None:
    if sizes == example or pattern in mask.patterns(sizes):
        return None
    return f"an attention mask is no longer {pattern.name.lower()}"
