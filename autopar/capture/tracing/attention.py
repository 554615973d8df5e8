"""Gives attention its causal fast path back.

Traced models build a dense mask, since they may not look at values. Flash attention takes no mask, and the other
kernels cannot skip what one hides. A mask that no input or buffer affects is therefore looked at here. If it depends on
symbolic sizes, the trace's guard looks at it again for each new shape, so nothing is inferred from one size to another.
A long mask that does depend on the batch is left to `block_attention`, which looks at it in each call.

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
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ...ir.values import Sizes, size_of
from ...torch_compat.tensors import base_of, version_of
from ...torch_compat.tracing import recorded_constants, recorded_node
from ..precision import cast_floats
from .block_attention import MIN_LENGTH, block_attention, mask_blocks
from .fakes import Fakes
from .masks import Mask, Pattern, find_recipe
from .module_tracker import ModuleTracker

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
    """While tracing, replaces a causal mask by `is_causal=True`, drops one that hides nothing, or cuts it up."""

    def __init__(self, fakes: Fakes, tracker: ModuleTracker, rewrites: list[str]) -> None:
        """It adds a line to `rewrites` for each mask that it drops."""
        super().__init__()
        self._fakes, self._tracker, self._rewrites = fakes, tracker, rewrites
        self._blocks: dict[Tensor, tuple[int, tuple[Tensor, Tensor]]] = {}  # for each mask, as of a version
        self._known: dict[Any, Pattern | None] = {}
        self._by_nodes: dict[Any, Pattern | None] = {}  # layers often share one mask

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not scaled_dot_product_attention:
            return func(*args, **kwargs or {})  # from this frame, by which templates tell the model's calls from ours
        given = dict(zip(_PARAMETERS, args)) | (kwargs or {})
        return self._as_on_accelerator(**given) if self._tracker.subject.settings.stands_in else self._simplified(given)

    def _as_on_accelerator(self, query: Tensor, value: Tensor, **given: Any) -> Tensor:
        """Trace a kernel that costs what an accelerator's does. A CPU's takes no dropout, and no narrower values."""
        size, missing = value.shape[-1], query.shape[-1] - value.shape[-1]
        given |= {"query": query, "value": pad(value, (0, missing)) if missing > 0 else value, "dropout_p": 0.0}
        result: Tensor = self._simplified(given)
        return result[..., :size] if missing > 0 else result

    def _simplified(self, given: dict[str, Any]) -> Any:
        if given.get("attn_mask") is not None and not given.get("is_causal") and not _keeps_masks.get():
            place = self._tracker.origins.current.path or "model"
            if pattern := self._pattern(given["attn_mask"], given["query"], given["key"]):
                change = "is_causal replaces a causal mask" if pattern is Pattern.CAUSAL else "an open mask is dropped"
                self._rewrites.append(f"{NAME}: in {place}, {change}")
                given = given | {"attn_mask": None, "is_causal": pattern is Pattern.CAUSAL}
            elif not self._tracker.subject.settings.pipelined and _suits_blocks(**given):
                self._rewrites.append(f"{NAME}: in {place}, attention runs by blocks")
                return self._by_blocks(**given)
        return scaled_dot_product_attention(**given)

    def _by_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, scale: float | None = None, **_: Any
    ) -> Tensor:
        device, operands = query.device.type, (query, key, value)
        if torch.is_autocast_enabled(device) and query.dtype is not torch.float64:
            operands = cast_floats(operands, torch.get_autocast_dtype(device))
        # Layers often slice or expand one mask, each for itself, which changes nothing if its shape stays.
        source = base_of(attn_mask) if _is_all_of_its_base(attn_mask) else attn_mask
        if (known := self._blocks.get(source)) is None or known[0] != version_of(source):
            known = self._blocks[source] = version_of(source), mask_blocks(attn_mask)
        trains = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
        result: Tensor = block_attention(*operands, *known[1], scale, trains)[0]
        return result

    def _pattern(self, tensor: Tensor, query: Tensor, key: Tensor) -> Pattern | None:
        node = recorded_node(tensor)
        if not node or tensor.dim() < 2 or not (tensor.dtype == torch.bool or tensor.is_floating_point()):
            return None
        if (recipe := find_recipe(node)) is None:
            return None
        shape, scores = list(map(size_of, tensor.shape[-2:])), [size_of(query.shape[-2]), size_of(key.shape[-2])]
        if (same := (*recipe, *shape, *scores)) not in self._by_nodes:
            self._by_nodes[same] = self._pattern_of(Mask(recipe, recorded_constants(), shape, scores))
        return self._by_nodes[same]

    def _pattern_of(self, mask: Mask) -> Pattern | None:
        if mask.key not in self._known:
            example = {symbol: dimension.example for symbol, dimension in self._fakes.symbols.items()}
            pattern = self._known[mask.key] = next(iter(mask.patterns(example)), None)
            if pattern and mask.symbols:
                known = {tuple(example[symbol] for symbol in mask.symbols): True}
                self._fakes.assumptions.append(functools.partial(_failure, mask, pattern, known))
        return self._known[mask.key]


def _suits_blocks(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, dropout_p: float = 0.0, **options: Any
) -> bool:
    """Whether this is long attention without dropout, under one boolean mask for all heads."""
    if dropout_p or attn_mask.dtype is not torch.bool or not torch.backends.cuda.flash_sdp_enabled():
        return False
    if any(tensor.dim() != 4 for tensor in (query, key, value, attn_mask)):
        return False
    rows, heads, length, _ = query.shape
    if length < MIN_LENGTH or key.shape[:3] != value.shape[:3] or key.shape[0] != rows:
        return False
    fits = attn_mask.shape[1:] == (1, length, key.shape[2]) and attn_mask.shape[0] in (1, rows)
    return bool(fits and (options.get("enable_gqa") or key.shape[1] == heads))


def _is_all_of_its_base(tensor: Tensor) -> bool:
    def geometry(each: Tensor) -> list[Any]:
        return [size_of(size) for size in (*each.shape, *each.stride(), each.storage_offset())]

    return geometry(tensor) == geometry(base_of(tensor))


def _failure(mask: Mask, pattern: Pattern, known: dict[tuple[int, ...], bool], sizes: Sizes) -> str | None:
    """`known` spares looking at the mask again when only other symbols change, such as a step's number."""
    if (key := tuple(sizes[symbol] for symbol in mask.symbols)) not in known:
        known[key] = pattern in mask.patterns(sizes)
    return None if known[key] else f"an attention mask is no longer {pattern.name.lower()}"
