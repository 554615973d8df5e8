"""Questions to the autograd engine."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .patching import patched_unlocked

#: What a mode for torch's functions is given when code turns gradients on or off.
SET_GRAD_MODE = torch._C._set_grad_enabled


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def backward_id() -> int:
    """A number that tells the running backward pass from all others."""
    return int(torch._C._current_graph_task_id())


def keeps_graph() -> bool:
    """Whether the running backward was asked to `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> None:
    """Have `callback` called when the running backward has accumulated all its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def passed_over() -> tuple[set[int], set[int]]:
    """The ids of the running node's leaves whose `.grad` stays as it is, and of those that `autograd.grad` returns."""
    skipped: set[int] = set()
    returned: set[int] = set()
    if not is_plain_backward():
        engine: Any = torch._C
        for node, _ in engine._current_autograd_node().next_functions:
            if hasattr(node, "variable"):
                try:
                    if not engine._will_engine_execute_node(node):
                        skipped.add(id(node.variable))
                except RuntimeError:
                    returned.add(id(node.variable))
    return skipped | returned, returned


def returns_gradient() -> bool:
    """Whether `torch.autograd.grad` returns the gradient of the leaf whose hook is running."""
    engine: Any = torch._C
    try:
        engine._will_engine_execute_node(engine._current_autograd_node())
    except RuntimeError:
        return True
    return False


def in_custom_forward() -> bool:
    """Whether this thread is in the forward of a custom function, which turns forward-mode derivatives off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_plain_backward() -> bool:
    """Whether the running backward was given no `inputs`. Only a node's own code can ask; a hook may be misled."""
    return bool(torch.autograd._is_checkpoint_valid())


def requested_edges() -> list[tuple[Any, int]] | None:
    """The nodes' results that the running backward was given as `inputs`, or None if they cannot be found.

    The engine does not tell a result that it captures from one that it passes through, so they are read off the stack
    of the thread that waits for it.
    """
    calls = []
    for top in sys._current_frames().values():
        frame: Any = top
        while frame is not None:
            if frame.f_code.co_name == "_engine_run_backward":
                calls.append(frame.f_locals.get("args", ()))
            frame = frame.f_back
    if not calls or any(len(args) < 4 for args in calls):
        return None
    edges = [
        (each.grad_fn if isinstance(each, torch.Tensor) else each.node, each.output_nr)
        for args in calls
        for each in args[3]
    ]
    return [edge for edge in edges if edge[0] is not None]


def node_hooks(node: Any) -> list[Any]:
    """The live tables of the Python hooks that run before and after a node."""
    tables = []
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:
            tables.append(handle.hooks_dict_ref())
    return tables


def is_custom(node: Any) -> bool:
    """Whether an autograd node is a custom function's, in Python or in C++."""
    return isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()


def nodes_behind(tensors: Iterable[torch.Tensor]) -> list[Any]:
    """The autograd nodes that a backward from these tensors would run, the leaves' aside."""
    found: dict[Any, None] = {}
    todo: list[Any] = [tensor.grad_fn for tensor in tensors]
    while todo:
        node = todo.pop()
        if node is not None and node not in found and node.next_functions:
            found[node] = None
            todo += [parent for parent, _ in node.next_functions]
    return list(found)


def hide_from_selective_checkpoints(pack: Any) -> None:
    """Mark a pack hook for saved tensors as one of torch's checkpoints' own.

    A selective checkpoint of a recent torch raises under a hook that is not so marked.
    """
    pack._checkpoint_internal, pack._user_hooks = True, None


def hooks_so_far() -> int:
    """How many hooks of any kind this process has registered."""
    return RemovableHandle.next_id


def creation_order(tensor: torch.Tensor) -> tuple[int, int]:
    """A key that sorts tensors as autograd has seen them made."""
    return (-1, 0) if tensor.grad_fn is None else (sequence_number(tensor.grad_fn), tensor.output_nr)


def next_sequence_number() -> int:
    """The number that this thread's next autograd node will get."""
    return int(torch.autograd._get_sequence_nr())


def sequence_number(node: Any) -> int:
    """The number that an autograd node got when it was made."""
    return int(node._sequence_nr())


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """A block that a running profiler does not see."""
    if not is_profiling():
        yield
        return
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


def is_profiling() -> bool:
    """Whether torch's profiler is recording."""
    return torch._C._autograd._profiler_enabled()


def pack_hook() -> Any:
    """The innermost hook that packs saved tensors, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


@contextlib.contextmanager
def without_pack_hook() -> Iterator[None]:
    """Leave the innermost `saved_tensors_hooks` for a while."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def giving_way_to_transforms(pack: Any) -> contextlib.AbstractContextManager[None]:
    """A block in which `torch.func.grad` and its like, which refuse `saved_tensors_hooks`, run without this one."""

    @contextlib.contextmanager
    def disable(original: Any, message: str) -> Iterator[None]:
        with without_pack_hook() if pack_hook() is pack else contextlib.nullcontext(), original(message):
            yield

    return patched_unlocked(torch.autograd.graph, "disable_saved_tensors_hooks", disable)


@contextlib.contextmanager
def recording_inside_an_operator() -> Iterator[None]:
    """Let autograd work in a custom operator's code, where torch has turned it off. Nothing is packed by hooks."""
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        without_pack_hook() if pack_hook() else contextlib.nullcontext(),
    ):
        yield
