"""Defines a functional twin, which writes nothing, for each custom op that writes to its arguments.

Torch's functionaliser knows only its own ops.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import Tensor

from ..torch_compat.operators import schema_of
from ..torch_compat.tensors import pytree


def on_copies(op: Any, args: Any, kwargs: Any) -> tuple[Any, list[Tensor]]:
    """Run an op with copies in place of the tensors that it writes. Returns its result and those copies."""
    written = written_tensors(op, args, kwargs)
    copies = {id(tensor): tensor.clone() if op.namespace == "aten" else _with_strides(tensor) for tensor in written}
    args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: copies.get(id(tensor), tensor), (args, kwargs))
    return op(*args, **kwargs), [copies[id(tensor)] for tensor in written]


def _with_strides(tensor: Tensor) -> Tensor:
    """A copy that keeps even a view's strides. A kernel may have been given them as numbers."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def through_twin(op: Any, args: Any, kwargs: Any) -> tuple[Any, list[Tensor]]:
    """Do what `on_copies` does, through one op that writes nothing."""
    count = len(schema_of(op).returns)
    results = _twin(op, len(written_tensors(op, args, kwargs)))(*args, **kwargs)
    results = results if isinstance(results, tuple) else (results,)
    return results[0] if count == 1 else results[:count] or None, list(results[count:])


def written_tensors(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments of a call that the op's schema says it writes."""
    declared = schema_of(op).arguments
    given = dict(zip((argument.name for argument in declared), args)) | kwargs
    written = [
        given.get(argument.name) for argument in declared if argument.alias_info and argument.alias_info.is_write
    ]
    return [tensor for tensor in pytree.tree_leaves(written) if tensor is not None]


@functools.cache
def _twin(op: Any, written: int) -> Any:
    """An op that returns what `op` does, and then the new values of its `written` tensors."""
    schema = schema_of(op)
    name = re.sub(r"\W+", "_", f"{op}_{written}")
    arguments = re.sub(r"(?<=Tensor)\([^)]*\)", "", "(" + str(schema).partition("(")[2]).rpartition(" -> ")[0]
    returns = [str(result.real_type) for result in schema.returns] + ["Tensor"] * written
    returns = [re.sub(r"Optional\[(.*)\]", r"\1?", re.sub(r"List\[(.*)\]", r"\1[]", kind)) for kind in returns]

    def run(*args: Any, **kwargs: Any) -> Any:
        result, copies = on_copies(op, args, kwargs)
        own = (result,) if len(schema.returns) == 1 else tuple(result or ())
        own = tuple(x.clone() if declared.alias_info else x for x, declared in zip(own, schema.returns))
        return (*own, *copies) if len(returns) > 1 else (*own, *copies)[0]

    tags = [tag for tag in op.tags if tag == torch.Tag.nondeterministic_seeded]
    torch.library.define(f"autopar::{name}", f"{arguments} -> ({', '.join(returns)})", tags=tags)
    torch.library.impl(f"autopar::{name}", "CompositeExplicitAutograd", run)
    torch.library.register_fake(f"autopar::{name}", run)
    return getattr(torch.ops.autopar, name).default
