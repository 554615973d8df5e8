"""Every import of a private torch module, in one place."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._guards import Source
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensorMode", "enable_python_dispatcher", "pytree", "run_and_save_rng_state", "run_with_rng_state"]


def named_source(name: str) -> Source:
    """What a `ShapeEnv` wants to know about where a symbol comes from."""
    from torch._dynamo.source import ConstantSource  # importing dynamo takes a second

    return ConstantSource(name)


def pretend_compiling() -> contextlib.AbstractContextManager[object]:
    """Make libraries take the paths that they keep for `torch.compile`, which do not look at tensors' values."""
    return patch.object(torch.compiler, "_is_compiling_flag", True)


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Compute on real tensors in the middle of a trace."""
    with (
        disable_proxy_modes_tracing(),
        unset_fake_temporarily(),
        no_python_dispatcher(),
        patch.object(torch.compiler, "_is_compiling_flag", False),
    ):
        yield


def is_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def keeps_graph() -> bool:
    """Whether the running backward was asked to `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward has accumulated all its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def passed_over() -> set[int]:
    """The ids of the running node's leaves whose `.grad` stays as it is, as under `autograd.grad` or `inputs=`."""
    if torch.autograd._is_checkpoint_valid():  # a plain `backward()`
        return set()

    engine: Any = torch._C

    def accumulates(node: Any) -> bool:
        try:
            return bool(engine._will_engine_execute_node(node))
        except RuntimeError:  # `autograd.grad` returns this leaf's gradient
            return False

    nodes = [node for node, _ in engine._current_autograd_node().next_functions]
    return {id(node.variable) for node in nodes if hasattr(node, "variable") and not accumulates(node)}


class RefusingCollectives(TorchDispatchMode):
    """Raises `error` in place of any call of `torch.distributed` that would communicate."""

    def __init__(self, error: Exception) -> None:
        super().__init__()
        self.error = error

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise self.error
        return func(*args, **kwargs or {})


def allow_foreach(tensor_type: type) -> None:
    """Let optimizers and gradient clipping choose their list kernels for a tensor subclass."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for types in (for_optimizers, for_clipping):
        if tensor_type not in types:
            types.append(tensor_type)  # type: ignore[arg-type]


def process_groups() -> list[object]:
    """Every process group of this process."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def has_cpp_compiler() -> bool:
    """Whether Inductor finds one."""
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        return bool(get_cpp_compiler())
    except InvalidCxxCompiler:
        return False


def compile_with_inductor(module: torch.fx.GraphModule, fakes: Sequence[Any], mode: Any, options: Any) -> Any:
    """Compile for fake operands of this mode. What the code assumes of their sizes joins the mode's guards."""
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx

    with tracing(TracingContext(mode)):
        return compile_fx(module, fakes, config_patches=options)


def describe_group(group: Any, description: str) -> None:
    """Change a process group's `group_desc`."""
    group._set_group_desc(description)


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()
