"""Gives attention its causal fast path back.

Traced models build a dense mask, since they may not look at values. Flash attention takes no mask, and the other
kernels cannot skip what one hides. A mask that no input or buffer affects is therefore looked at here. If it depends on
symbolic sizes, the trace's guard looks at it again for each new shape, so nothing is inferred from one size to another.

This rewrite alone is made while tracing, and not by a pass: torch chooses attention's kernel, its backward and the
layout of its result by whether there is a mask. A dump lists what it changed, and `check` can blame it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ...ir.values import Sizes, size_of
from ...torch_compat.tracing import recorded_constants, recorded_node
from .fakes import Fakes
from .masks import Mask, Pattern, find_recipe
from .origins import Origins

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
#: What a dump and `check` call this rewrite.
NAME = "simplify_masks"

_keeps_masks = ContextVar("keeps_masks", default=False)


@contextlib.contextmanager
def keeping_masks() -> Iterator[None]:
    """Leave every mask as the model made it, in the traces of this block."""
    token = _keeps_masks.set(True)
    try:
        yield
    finally:
        _keeps_masks.reset(token)


class SimplerMasks(TorchFunctionMode):
    """While tracing, replaces a causal mask by `is_causal=True`, and drops one that hides nothing."""

    def __init__(self, fakes: Fakes, origins: Origins, rewrites: list[str]) -> None:
        """It adds a line to `rewrites` for each mask that it drops."""
        super().__init__()
        self._fakes, self._origins, self._rewrites = fakes, origins, rewrites
        self._known: dict[Any, Pattern | None] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention and not _keeps_masks.get():
            given = dict(zip(_PARAMETERS, args)) | (kwargs or {})
            masked = given.get("attn_mask") is not None and not given.get("is_causal")
            if masked and (pattern := self._pattern(given["attn_mask"], given["query"], given["key"])):
                change = "is_causal replaces a causal mask" if pattern is Pattern.CAUSAL else "an open mask is dropped"
                self._rewrites.append(f"{NAME}: in {self._origins.current.path or 'model'}, {change}")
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
            if pattern and mask.symbols:
                known = {tuple(example[symbol] for symbol in mask.symbols): True}
                self._fakes.assumptions.append(functools.partial(_failure, mask, pattern, known))
        return self._known[mask.key]


def _failure(mask: Mask, pattern: Pattern, known: dict[tuple[int, ...], bool], sizes: Sizes) -> str | None:
    """`known` spares looking at the mask again when only other symbols change, such as a step's number."""
    if (key := tuple(sizes[symbol] for symbol in mask.symbols)) not in known:
        known[key] = pattern in mask.patterns(sizes)
    return None if known[key] else f"an attention mask is no longer {pattern.name.lower()}"
