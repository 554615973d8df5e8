"""Sorts the parameters that are no plain `nn.Parameter` into those that can be sharded and those that stay whole."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ..errors import UsageError
from ..torch_compat.tensors import inner_tensors


def is_packed(parameter: Tensor) -> bool:
    """Whether this is a 4-bit weight of bitsandbytes: plain bytes, which carry their scales as an attribute."""
    kind = type(parameter)
    is_quantised = (kind.__module__.partition(".")[0], kind.__name__) == ("bitsandbytes", "Params4bit")
    # Stored as floats, the bytes would be cast and rounded as numbers.
    return is_quantised and vars(parameter).get("quant_state") is not None and parameter.dtype is torch.uint8


def find_foreign(parameters: Mapping[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    """Return the frozen parameters of other classes, which only their own code can read. Refuses trained ones."""
    foreign = {name: p for name, p in parameters.items() if type(p) is not nn.Parameter and not is_packed(p)}
    for name, parameter in foreign.items():
        kind = type(parameter).__name__
        if kind in ("ShardedTensor", "DTensor", "FlatParameter"):
            raise UsageError(f"{name} is a {kind}: it is sharded already. Compile a model with whole parameters, once.")
        if parameter.requires_grad:
            raise UsageError(
                f"{name} is a {kind}, which autopar cannot train. Freeze it with requires_grad_(False), and train "
                f"adapters beside it."
            )
        if parameter.is_meta:
            raise UsageError(f"{name} is a {kind} on the meta device. Load the quantised model on a real one.")
    return foreign


def keep_packing(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking a weight in place when a CPU evaluates it, after which it could not train."""
    for module in model.modules():
        if vars(module).get("support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors with memory that make up a tensor of any class."""
    if (inner := inner_tensors(tensor)) is None:
        yield tensor.data
    for each in inner or ():
        yield from plain_parts(each)
