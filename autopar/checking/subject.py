"""The copy of the model, and the batches, on which a check runs."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.structure import flatten, unflatten
from ..capture.tracing.fields import field_names

Batch = tuple[tuple[Any, ...], dict[str, Any]]

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def cpu_copy(model: nn.Module) -> nn.Module:
    """Deep-copy a model straight to the CPU, since the GPU may have no room for a second one."""
    memo: dict[int, Any] = {id(buffer): buffer.detach().to("cpu", copy=True) for buffer in model.buffers()}
    memo |= {id(p): nn.Parameter(p.detach().to("cpu", copy=True), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, memo)


def turn_off_dropout(model: nn.Module) -> bool:
    """Zero every rate that a module holds, as in `attention_dropout`. Returns whether any was on."""
    rates = [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, float) and 0 < value <= 1
        if "drop" in name.lower() or (name == "p" and isinstance(module, _DROPOUTS))
    ]
    for module, name in rates:
        setattr(module, name, 0.0)
    return model.training and bool(rates)


def batch_for(example: Batch, rank: int) -> Batch:
    """Make a rank's batch, on the CPU.

    Rank 0 gets the example. The others get data that is as valid, with the same shapes.
    """
    tensors, structure = flatten(example)
    copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    if rank:
        copies = [_varied(tensor, rank, first=index == 0) for index, tensor in enumerate(copies)]
    batch: Batch = unflatten([new.requires_grad_(old.requires_grad) for new, old in zip(copies, tensors)], structure)
    return batch


def _varied(tensor: Tensor, rank: int, first: bool) -> Tensor:
    """Vary a tensor's values for a rank, so that they stay valid.

    Floats shrink, which keeps signs and bounds. Ids are drawn from those present. Masks and positions stay.
    """
    generator = torch.Generator().manual_seed(rank)
    if tensor.layout is not torch.strided or not tensor.numel() or tensor.is_complex():
        return tensor
    if not first and (not tensor.ndim or ((tensor == 0) | (tensor == 1)).all()):
        return tensor
    if tensor.is_floating_point():
        return tensor * (1 - torch.rand(tensor.shape, generator=generator) / 2).to(tensor.dtype)
    if not first and (tensor[..., 1:] >= tensor[..., :-1]).all():
        return tensor
    ids = tensor[tensor >= 0]  # a negative label marks a place to ignore
    drawn = ids[torch.randint(max(len(ids), 1), ids.shape, generator=generator)]
    return tensor.masked_scatter(tensor >= 0, drawn)


def are_alike(batches: list[Batch]) -> bool:
    first, *others = (flatten(batch)[0] for batch in batches)
    pairs = [pair for tensors in others for pair in zip(first, tensors) if pair[0].layout is torch.strided]
    return bool(others) and all(torch.equal(*pair) for pair in pairs)


def loss_of(output: Any, fields: Collection[str] = ()) -> Tensor | None:
    """The model's own loss, or else the distance from fixed noise of these fields of its output, or of all."""
    own = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", output)
    if isinstance(own, tuple | list) and own:
        own = own[0]
    if isinstance(own, Tensor) and own.numel() == 1 and own.requires_grad:
        return own.reshape(())
    generator = torch.Generator().manual_seed(0)
    tensors = flatten(output)[0]
    named = [t for t, names in zip(tensors, field_names(output, tensors)) if not fields or set(names) & set(fields)]
    outputs = [tensor for tensor in named if tensor.requires_grad and tensor.numel()]
    terms = [(tensor - torch.randn(tensor.shape, generator=generator)).abs().square().mean() for tensor in outputs]
    return torch.stack(terms).sum() if terms else None
