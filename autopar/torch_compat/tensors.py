"""Tensors' hidden fields, and what it takes to write a tensor subclass."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

__all__ = [
    "HIDDEN_GETTERS",
    "IDENTITY_QUESTIONS",
    "IS_PARAMETER",
    "Wrapper",
    "allow_foreach",
    "base_of",
    "before_setting_data",
    "connect_hooks",
    "gradient_hooks",
    "hook_tables",
    "pytree",
    "set_gradient_hooks",
    "storage_id",
    "storage_use_count",
    "swap_contents",
    "use_count",
    "version_of",
]

#: The attribute by which `isinstance` takes a tensor of another class for an `nn.Parameter`.
IS_PARAMETER = "_is_param"
#: What a mode for torch's functions is given when code calls `version_of` or `base_of`.
HIDDEN_GETTERS = tuple(getattr(Tensor, name).__get__ for name in ("_version", "_base"))
#: The same for all questions about a tensor's place in autograd's graph, or in memory.
IDENTITY_QUESTIONS = (
    *HIDDEN_GETTERS,
    *(getattr(Tensor, name).__get__ for name in ("grad_fn", "output_nr")),
    *(Tensor._is_view, Tensor.is_set_to, Tensor.untyped_storage, Tensor.storage),
)


class Wrapper(Tensor):
    """A tensor with a type and no memory. Every operator on it goes to its class's `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def typed(cls: Any, shape: Any, *strides_and_offset: Any, dtype: torch.dtype | None, device: torch.device) -> Any:
        """Make an instance with this shape, dtype and device, and optionally strides and an offset."""
        make: Any = Tensor._make_wrapper_subclass
        return make(cls, shape, *strides_and_offset, dtype=dtype, device=device)


def allow_foreach(tensor_type: type) -> None:
    """Let optimizers and gradient clipping choose their list kernels for a tensor subclass."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for types in (for_optimizers, for_clipping):
        if tensor_type not in types:
            types.append(tensor_type)  # type: ignore[arg-type]


def before_setting_data(check: Callable[[Tensor, Tensor], None]) -> object:
    """Have `tensor.data = value` call `check(tensor, value)` if either is a subclass, for as long as the result lives.

    A plain tensor would take over a `Wrapper`'s storage, which has no memory, and the next read would crash.
    """
    compatible = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checked(tensor: Tensor, value: Tensor) -> Any:
        check(tensor, value)
        return compatible.decompose(tensor, value)

    library = torch.library.Library("aten", "IMPL")
    library.impl(compatible, checked, "PythonTLSSnapshot")
    return library


def version_of(tensor: Tensor) -> int:
    """How often the tensor and its views have been written, other than through `.data`."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def storage_id(tensor: Tensor) -> int:
    """A number that tells a tensor's storage from all others, even where it has no address."""
    return int(tensor.untyped_storage()._cdata)


def storage_use_count(tensor: Tensor) -> int:
    """The references to a tensor's memory: one for each tensor that views it, and one for this question."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def use_count(tensor: Any) -> int:
    """How many views, autograd nodes and Python objects hold this tensor."""
    return int(tensor._use_count())


def swap_contents(first: Any, second: Any) -> None:
    """Make two Python objects trade their tensors and classes. Each keeps its attributes and its hooks.

    `torch.utils.swap_tensors` refuses an object with weak references, which tracing leaves.
    """
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    # The tables of hooks stay with the Python object; assigning them ties them to its new tensor.
    if first._backward_hooks is not None:
        first._backward_hooks = first._backward_hooks
    if first._post_accumulate_grad_hooks is not None:
        first._post_accumulate_grad_hooks = first._post_accumulate_grad_hooks


def set_gradient_hooks(tensor: Any, table: OrderedDict[int, Any]) -> None:
    """Make `register_hook` add to this table. For a tensor that is no leaf, autograd does not know of it yet."""
    tensor._backward_hooks = table


def connect_hooks(tensor: Any) -> None:
    """Make autograd run the table of hooks of a tensor that is no leaf."""
    tensor.grad_fn._register_hook_dict(tensor)


def hook_tables(tensor: Any) -> tuple[Any, Any]:
    """A leaf's hooks on its gradient, and those that run once it is accumulated. Either may be None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def gradient_hooks(tensor: Any) -> OrderedDict[int, Any]:
    """The table that `register_hook` adds to, and whose hooks autograd runs in order."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
    hooks: OrderedDict[int, Any] = tensor._backward_hooks
    return hooks


def keeping_versions(tensors: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """A block whose writes to these tensors do not count. The caller undoes them."""
    counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
    block: AbstractContextManager[Any] = torch.autograd._unsafe_preserve_version_counter(counted)
    return block


def has_storage(tensor: Tensor) -> bool:
    """False of a sparse tensor, of the zeros of forward-mode autograd, and of one that `torch.func` has wrapped."""
    virtual = tensor._is_zerotensor() or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return torch._C._has_storage(tensor) and not virtual


def inner_tensors(tensor: Any) -> list[Tensor] | None:
    """The tensors that a subclass wraps, if it names them."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
