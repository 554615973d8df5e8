"""Fake tensors, and the tracer that records what is done to them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_impls import fast_detach
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

from .symbols import Symbols

#: The tracer works out the values of tensors up to this size, if it knows those of their operands.
FOLDED_ELEMENTS = 16
#: A block in which no mode sees calls of torch's functions.
without_function_modes = torch._C.DisableTorchFunction


class FakeMode(FakeTensorMode):
    """Makes tensors that have types and no values. Real tensors may meet them."""

    def __init__(self, symbols: Symbols | None) -> None:
        super().__init__(allow_non_fake_inputs=True, shape_env=symbols, static_shapes=True)
        # Otherwise `data_ptr()` answers 0, and Triton or a C++ extension launches a kernel on that address.
        self._allow_unsafe_data_ptr_access = False
        if symbols is not None:  # with symbolic sizes, torch's cache of results costs more than it saves
            self.cache_enabled = False

    def __deepcopy__(self, memo: Any) -> FakeMode:
        """Return this same mode.

        A copy would release each `StorageWeakRef` a second time, and so free storages that are in use.
        """
        return self


class OperatorMode(TorchDispatchMode):
    """A base for modes that see each operator of this thread, in backward too."""

    supports_higher_order_operators = True


def is_fake(value: Any) -> bool:
    """Whether this is a fake tensor."""
    return isinstance(value, FakeTensor)


def is_plain_fake(tensor: Any) -> bool:
    """Whether this is a fake tensor whose type is just a dtype, a device and a geometry."""
    if type(tensor) is not FakeTensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())


def has_known_value(fake: Any) -> bool:
    """Whether the tracer has worked out a small fake tensor's values, from literals."""
    return fake.constant is not None


def fake_like(fake: Any) -> Tensor:
    """Another fake tensor of the same type, without history or values. It counts its writes with `fake`."""
    return fast_detach(fake.fake_mode, fake)


def mode_of(fake: Any) -> Any:
    """The mode that made a fake tensor."""
    return fake.fake_mode


@contextlib.contextmanager
def faking(mode: Any) -> Iterator[None]:
    """Make new tensors fake. C++ kernels turn symbolic sizes into numbers, so their Python versions run instead."""
    with mode, enable_python_dispatcher() if mode.shape_env else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Compute on real, plain tensors in the middle of a trace, or of a transform of `torch.func`."""
    transformed = torch._C._are_functorch_transforms_active()
    untransformed = temporarily_clear_interpreter_stack() if transformed else contextlib.nullcontext()
    with _disable_current_modes(), no_python_dispatcher(), untransformed:
        yield


def is_tracing() -> bool:
    """Whether new tensors are fake on this thread."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def record(function: Callable[[list[Any]], Any], operands: list[Any]) -> fx.GraphModule:
    """The ATen ops that `function(operands)` runs. Without an empty table, torch 2.14 turns `detach` into `alias`."""
    with _use_lazy_graph_module(True):  # nobody runs the module, so it needs no code
        return proxy_tensor.make_fx(lambda operands: function(operands), decomposition_table={})(operands)


def _tracer() -> Any:
    mode = proxy_tensor.get_proxy_mode()
    return mode and mode.tracer


def recorded_graph() -> fx.Graph:
    """The graph that `record` is building."""
    graph: fx.Graph = _tracer().graph
    return graph


def recorded_constants() -> Any:
    """The object whose attributes are the constants of the graph that `record` is building."""
    return _tracer().root


def recorded_node(tensor: Tensor) -> fx.Node | None:
    """The node that stands for a tensor in the graph that `record` is building, if one does."""
    tracer = _tracer()
    slot = tracer and proxy_tensor.get_proxy_slot(tensor, tracer, None)
    return slot.proxy.node if slot else None


def track(tensor: Tensor, node: fx.Node) -> Tensor:
    """Make a node stand for a fake tensor in the graph that `record` is building. Returns the tensor."""
    tracer = _tracer()
    proxy_tensor.set_proxy_slot(tensor, tracer, proxy_tensor._ProxyTensor(fx.Proxy(node, tracer), None))
    return tensor


def kernel_choices() -> tuple[Any, ...]:
    """The rarer settings by which torch chooses the ops for a call."""
    attention = torch.backends.cuda.math_sdp_enabled(), *torch._C._get_sdp_priority_order()
    libraries = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    modes = torch.are_deterministic_algorithms_enabled(), torch.is_inference_mode_enabled()
    return *attention, *libraries, *modes, _device.CURRENT_DEVICE


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work on this thread."""
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def has_foreign_operator_mode() -> bool:
    """Whether the code under a trace has entered a mode of its own that sees operators."""
    return not isinstance(_get_current_dispatch_mode(), OperatorMode)


def has_modes() -> bool:
    """Whether operators are observed or transformed on this thread: by a mode that is not ours, or by `torch.func`."""
    functions = torch.overrides._get_current_function_mode_stack()
    foreign = any(not type(mode).__module__.startswith("autopar.") for mode in functions)
    return foreign or is_transformed() or torch._C._len_torch_dispatch_stack() > 0


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap`, or `is_grads_batched`, hides a dimension in this tensor."""
    return bool(torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor))
