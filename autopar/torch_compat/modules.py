"""The tables in which an `nn.Module` keeps its parameters, buffers, children and hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

#: The attributes of a module that hold these tables.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
#: A recurrent layer's second references to its weights, which it renews whenever it is lent others.
WEIGHT_CACHES = ("_flat_weights", "_flat_weight_refs")


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The table of a module's own parameters. Writing to it runs no hook and no check."""
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The table of a module's own buffers."""
    return module._buffers


def forward_hooks_of(module: nn.Module) -> list[tuple[Any, list[Any]]]:
    """The tables of hooks that run before and after forward, each with those that hold the keys that have an option."""
    return [
        (module._forward_pre_hooks, [module._forward_pre_hooks_with_kwargs]),
        (module._forward_hooks, [module._forward_hooks_with_kwargs, module._forward_hooks_always_called]),
    ]


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules."""
    return any(getattr(nn.modules.module, f"_global{name}") for name in HOOKS)


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Replace the data of every parameter and buffer, as `Module.to` does."""
    module._apply(convert)


def own_initialiser(cls: type) -> Callable[[nn.Module], object] | None:
    """The method with which a class of module fills its own tensors. Torch's attention layers keep theirs private."""
    return getattr(cls, "reset_parameters", getattr(cls, "_reset_parameters", None))


def hook_results(module: nn.Module) -> list[str]:
    """The attributes that weight norm, spectral norm or pruning compute anew before each of a module's forwards."""
    hooks = module._forward_pre_hooks.values()
    normed = [hook.name for hook in hooks if isinstance(hook, WeightNorm | SpectralNorm)]
    return normed + [hook._tensor_name for hook in hooks if isinstance(hook, BasePruningMethod)]


def caches_parametrizations() -> bool:
    """Whether a block of `parametrize.cached` is open, in which a parametrized tensor is computed only once."""
    return bool(parametrize._cache_enabled)


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a hook sees what a call of this module returns."""
    return bool(module._forward_hooks or nn.modules.module._global_forward_hooks)
