"""Masks that are never built: a recipe of pointwise ops computes any tile of one from a few vectors."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir.aten import aten


class Earlier(NamedTuple):
    """Stands in a step for one of the recipe's tensors or, counting on from those, for an earlier step's result."""

    position: int


class RecipeStep(NamedTuple):
    """A call of a pointwise op of ATen. Its arguments are plain values, dtypes or `Earlier`."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]


def recipe_text(steps: Sequence[RecipeStep]) -> str:
    """Write steps as an op's argument. The last value is the mask, so with no steps that is the one tensor."""

    def encoded(value: Any) -> Any:
        if isinstance(value, Earlier):
            return {"earlier": value.position}
        return {"dtype": str(value).removeprefix("torch.")} if isinstance(value, torch.dtype) else value

    return json.dumps(
        [
            [op.__name__, list(map(encoded, args)), [[name, encoded(value)] for name, value in kwargs.items()]]
            for op, args, kwargs in steps
        ]
    )


@functools.lru_cache(maxsize=256)
def _steps(recipe: str) -> list[RecipeStep]:
    def decoded(value: dict[str, Any]) -> Any:
        return Earlier(value["earlier"]) if "earlier" in value else getattr(torch, value["dtype"])

    steps = json.loads(recipe, object_hook=decoded)
    return [RecipeStep(functools.reduce(getattr, op.split("."), aten), args, dict(named)) for op, args, named in steps]


class MaskRecipe(NamedTuple):
    """What attention hides or adds to its scores. Each tensor has no dimensions, or broadcasts to the scores' four."""

    tensors: Sequence[Tensor]
    recipe: str
    is_causal: bool

    @property
    def copies(self) -> tuple[int, int]:
        """For how many rows of the batch, and for how many heads, the mask has values of their own."""
        rows, heads = torch.broadcast_shapes((1, 1), *(tensor.shape[:2] for tensor in self.tensors))
        return rows, heads

    def tile(self, rows: slice, queries: range, keys: range, device: torch.device) -> Tensor:
        """Compute a tile, of booleans or of what is added."""
        values = [_cut(tensor, rows, queries, keys) for tensor in self.tensors]
        for op, args, kwargs in _steps(self.recipe):
            values.append(op(*(values[arg.position] if isinstance(arg, Earlier) else arg for arg in args), **kwargs))
        tile = values[-1] if values else torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
        if self.is_causal:
            asking, asked = (torch.arange(each.start, each.stop, device=device) for each in (queries, keys))
            tile = tile.masked_fill(asked > asking[:, None], False if tile.dtype is torch.bool else -math.inf)
        return tile.expand(-1, -1, len(queries), len(keys))


def _cut(tensor: Tensor, rows: slice, queries: range, keys: range) -> Tensor:
    wanted = rows, slice(None), slice(queries.start, queries.stop), slice(keys.start, keys.stop)
    return tensor[tuple(slice(None) if size == 1 else each for size, each in zip(tensor.shape, wanted))]
