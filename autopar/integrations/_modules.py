"""What the integrations do to a model before they compile it, and to its loaders."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..errors import UsageError
from ..runtime.model import find_forward
from ..strategy import Strategy
from ..strategy.options import sharers_of
from ..torch_compat.dynamo import unwrapped
from ..torch_compat.modules import convert_tensors

#: The options of DDP that ask for nothing that autopar does not do anyway.
_NEEDLESS = ("find_unused_parameters", "static_graph", "gradient_as_bucket_view")
#: The functions with which transformers and Lightning seed a loader's workers by rank.
_WORKER_SEEDERS = ("seed_worker", "pl_worker_init_function")


def refuse_ddp_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value is not None and name not in _NEEDLESS:
            raise UsageError(f"{name} is an option of DDP's. Leave it out: the autopar strategy has its own fields.")


def move_to(model: nn.Module, device: torch.device) -> None:
    """Move a model that is yet to be compiled. Its meta tensors stay, for `compile` to give them memory."""
    if not find_forward(model):
        convert_tensors(model, lambda tensor: tensor if tensor.is_meta else tensor.to(device))


def seed_workers_by(loader: Any, index: int) -> None:
    """Where a trainer seeds a loader's workers by rank, have it use the index of the rank's batch."""
    seeder = getattr(loader, "worker_init_fn", None)
    if isinstance(seeder, functools.partial) and getattr(seeder.func, "__name__", None) in _WORKER_SEEDERS:
        loader.worker_init_fn = functools.partial(seeder, rank=index)


def warn_of_repeats(strategy: Strategy, collective: str) -> None:
    """Warn that a collective among all ranks meets each shared batch more than once."""
    if strategy.shared_batch:
        warnings.warn(
            f"With a shared batch, {collective} has each batch's values {sharers_of(strategy)} times, from consecutive "
            f"ranks. Count one rank of each {sharers_of(strategy)}, or leave shared_batch and context out.",
            stacklevel=3,
        )


def parts_of(module: nn.Module) -> list[nn.Module]:
    """Return what to compile in a `LightningModule`, whose steps call its parts and often not its `forward`.

    That is the children that hold its weights, if they are networks of their own, and otherwise the module itself.
    """
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    held = [id(parameter) for child in children for parameter in child.parameters()]
    are_apart = len(held) == len(set(held)) == len(list(module.parameters()))
    are_called = all(type(unwrapped(child)).forward is not nn.Module.forward for child in children)
    are_networks = len(children) == 1 or all(next(child.children(), None) is not None for child in children)
    return children if are_apart and are_called and are_networks and not find_forward(module) else [module]
