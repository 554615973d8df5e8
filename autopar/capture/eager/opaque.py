"""Opaque regions: modules that run eagerly, on gathered weights, in the middle of a graph."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CaptureError
from ...ir.values import Size, Sizes, evaluate
from ...torch_compat.autograd import hide_from_selective_checkpoints, hooks_so_far, is_custom, keeps_graph, nodes_behind
from ...torch_compat.tensors import version_of
from ..call import Call, Mode
from ..guards.snapshot import Snapshot
from ..precision import computing_in
from ..state import Slot, StateSource, lend_attributes, substituted
from ..structure import Structure, first_positions, flatten, unflatten
from .tampering import WeightCheck


@dataclass
class Escape:
    """Tensors with a gradient that left an opaque module by another way than its result, such as an attribute.

    The autograd bridge returns them too, so that a loss made from them reaches the weights.
    """

    tensors: list[Tensor]
    deliver: Callable[[list[Tensor]], None] | None
    tangents: Sequence[Tensor | None] = ()

    def hand_over(self, outer: list[Tensor]) -> None:
        """Put the bridge's tensors where the script will find them, and forget that place, which may lead back here."""
        deliver, self.deliver = self.deliver, None
        assert deliver
        deliver(outer)


@dataclass
class Frame:
    """What the opaque regions of one call share with the autograd bridge."""

    call: Call
    sizes: Sizes
    escapes: list[Escape] = field(default_factory=list)
    output: Any = None  # of an opaque root
    results: dict[OpaqueCall, list[Tensor]] = field(default_factory=dict)  # filled in for the calls that it names
    probing: bool = False  # this backward will be run again
    #: If not None: whether the modules' backward runs a custom function or a hook.
    custom_backward: bool | None = None


@dataclass
class _Context:
    """What an opaque module's forward leaves for its backward."""

    weights: list[Tensor]  # autograd's leaves; they hold memory only while the module runs
    inputs: list[Tensor]
    outputs: list[Tensor] = field(default_factory=list)
    escapes: list[Escape] = field(default_factory=list)
    running: bool = True
    written: Tensor | None = None  # whether forward wrote to its weights, if only their device knows


@dataclass(eq=False)
class OpaqueCall:
    """One call of an opaque module. Its operands are its weights, then its tensor arguments."""

    path: str
    function: Callable[..., Any]
    modules: dict[str, nn.Module]  # the module and those inside it
    skip: frozenset[StateSource]
    slots: list[list[Slot]]  # for each weight
    differentiable: list[bool]  # for each operand
    arguments: Structure | None  # None for the root, which takes the call's own arguments and may return anything
    repeats: tuple[int, ...]  # where each tensor argument first occurs
    mode: Mode
    device: torch.device
    compute_dtype: torch.dtype | None
    result: Structure | None = None
    result_types: list[tuple[tuple[Size, ...], torch.dtype]] = field(default_factory=list)
    #: The attributes in here that traced code read, and so froze.
    read_outside: set[StateSource] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._check = WeightCheck(self.path or "the model")

    def forward(self, frame: Frame, *operands: Tensor) -> tuple[Any, ...]:
        """Run the module eagerly. Returns a context for backward, then the module's tensors."""
        count = len(self.slots)
        weights: list[Tensor] = [nn.Parameter(t, flag) for t, flag in zip(operands[:count], self.differentiable)]
        inputs = [t.detach().requires_grad_() if flag else t for t, flag in zip(operands, self.differentiable)][count:]
        for slots, weight in zip(self.slots, weights):
            lend_attributes(slots[0].get(), weight)
        context = _Context(weights, inputs)
        for leaf in weights + inputs:
            if leaf.requires_grad:
                leaf.register_hook(self._guard_against_side_doors(context))
        sums = self._check.before(weights)
        snapshot, hooks = Snapshot(self.modules, self.skip), hooks_so_far()
        with self._lending_gradients(weights), self._running(weights), _saving_no_weights(weights), self._ambient():
            args, kwargs = self._arguments(frame, inputs)
            output = self.function(*args, **kwargs)
        context.written = self._check.after(weights, sums)
        if self.mode.grad:
            refuse_training_inside(self.path or "the model", weights, self.differentiable)
        context.running = False

        tensors, structure = flatten(output)
        if frame.custom_backward is False:
            frame.custom_backward = hooks_so_far() != hooks or any(map(is_custom, nodes_behind(tensors)))
        if self.arguments is None:
            context.escapes.append(_escape(output, lambda value: setattr(frame, "output", value)))
        else:
            self._check_result(tensors, structure, frame.sizes)
            context.outputs = tensors
            if self in frame.results:
                frame.results[self] = tensors
        for change in snapshot.changes():
            if frozen := change.sources & self.read_outside:
                raise CaptureError(
                    f"{self.path} changed {min(frozen)}, which the code around it had read while it was traced. "
                    f"Name the module that reads it in Strategy(opaque=[...])."
                )
            if isinstance(change.slot.container, dict | list) and any(t.grad_fn for t in flatten(change.after)[0]):
                context.escapes.append(_escape(change.after, change.slot.set))
        frame.escapes += context.escapes
        # A result may be a view of a weight, which is about to be freed.
        memory = {_address(weight) for weight in weights}
        results = [t.detach().clone() if _address(t) in memory else t.detach().contiguous() for t in context.outputs]
        _unload(weights)
        return (context, *results)

    def backward(
        self, present: list[int], frame: Frame, context: _Context, *operands: Any
    ) -> tuple[Tensor | None, ...]:
        """Run the module's backward, and return the differentiable operands' gradients.

        `operands` are the weights again, then the tangents of the results listed in `present`.
        """
        count = len(self.slots)
        pairs = [(context.outputs[index], tangent) for index, tangent in zip(present, operands[count:])]
        pairs += [pair for escape in context.escapes for pair in zip(escape.tensors, escape.tangents)]
        pairs = [(root, tangent) for root, tangent in pairs if tangent is not None and root.requires_grad]
        for leaf, weight in zip(context.weights, operands):
            leaf.data = weight
        context.running = True
        # The weights go back into the module because `checkpoint` runs its forward again.
        with self._running(context.weights):
            if pairs:
                roots, tangents = zip(*pairs)
                torch.autograd.backward(roots, tangents, retain_graph=keeps_graph() or frame.probing)
        context.running = False
        leaves = [leaf for leaf, flag in zip(context.weights + context.inputs, self.differentiable) if flag]
        gradients = tuple(
            None if leaf.grad is None else leaf.grad.to_dense().resolve_conj().contiguous() for leaf in leaves
        )
        for leaf in leaves:
            leaf.grad = None
        if context.written is not None:
            factor = torch.where(context.written, math.nan, 1.0)
            gradients = tuple(None if gradient is None else gradient * factor for gradient in gradients)
        _unload(context.weights)
        return gradients

    def _running(self, weights: list[Tensor]) -> contextlib.AbstractContextManager[None]:
        return substituted([(slot, weight) for slots, weight in zip(self.slots, weights) for slot in slots])

    @contextlib.contextmanager
    def _lending_gradients(self, weights: list[Tensor]) -> Iterator[None]:
        """Let forward read what earlier calls have left in `.grad`."""
        gradients = (slots[0].get().grad for slots in self.slots)
        lent = [(w, gradient, version_of(gradient)) for w, gradient in zip(weights, gradients) if gradient is not None]
        for weight, gradient, _ in lent:
            weight.grad_dtype, weight.grad = None, gradient  # under compute_dtype the two dtypes differ
        yield
        if any(version_of(gradient) != version or weight.grad is not gradient for weight, gradient, version in lent):
            raise CaptureError(
                f"The forward of {self.path or 'the model'} calls backward() or zero_grad(), or edits a weight's "
                f".grad. Do that in the training loop."
            )
        for weight, *_ in lent:
            weight.grad, weight.grad_dtype = None, weight.dtype

    @contextlib.contextmanager
    def _ambient(self) -> Iterator[None]:
        autocast = torch.autocast(self.device.type, self.mode.autocast, enabled=self.mode.autocast is not None)
        with torch.set_grad_enabled(self.mode.grad), autocast, computing_in(self.compute_dtype):
            yield

    def _arguments(self, frame: Frame, inputs: list[Tensor]) -> Any:
        if self.arguments is not None:
            return unflatten([inputs[index] for index in self.repeats], self.arguments, frame.sizes)
        if not any(self.differentiable[len(self.slots) :]):
            return frame.call.args, frame.call.kwargs  # the objects themselves: the model may fill a cache among them
        inputs = [t.clone() if t.requires_grad else t for t in inputs]
        return unflatten([inputs[index] for index in first_positions(frame.call.tensors)], frame.call.structure)

    def _check_result(self, tensors: list[Tensor], structure: Structure, sizes: Sizes) -> None:
        expected = [(tuple(evaluate(size, sizes) for size in shape), dtype) for shape, dtype in self.result_types]
        found = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
        if structure != self.result or found != expected:
            raise CaptureError(
                f"{self.path} runs eagerly, and what it returns depends on its data: it gave {found} where the "
                f"graph around it expects {expected}, in the same structure. "
                f"Make its caller eager too, with Strategy(opaque=[{self.path.rpartition('.')[0]!r}])."
            )

    def _guard_against_side_doors(self, context: _Context) -> Callable[[Tensor], None]:
        reference, path = weakref.ref(context), self.path or "the model"

        def guard(_: Tensor) -> None:
            if not getattr(reference(), "running", False):
                raise CaptureError(
                    f"The loss uses a tensor that {path} stored where autopar cannot find it, so its gradient would "
                    f"not be reduced. Return that tensor from forward, or keep it in an attribute of the module."
                )

        return guard


def refuse_training_inside(name: str, weights: Sequence[Tensor], trainable: Sequence[bool]) -> None:
    """Raise if a forward has unfrozen a weight, or left a gradient on one.

    Forward sees copies of the weights, so their flags and gradients would be lost.
    """
    if any(weight.requires_grad and not flag for weight, flag in zip(weights, trainable)):
        raise CaptureError(
            f"The forward of {name} sets requires_grad on a frozen weight. Do that in the training loop."
        )
    if any(weight.grad is not None for weight in weights):
        raise CaptureError(
            f"The forward of {name} calls backward(). Return that loss to the script, or use torch.autograd.grad."
        )


def _escape(value: Any, put: Callable[[Any], None]) -> Escape:
    tensors, structure = flatten(value)
    live = [tensor for tensor in tensors if tensor.requires_grad]

    def deliver(outer: list[Tensor]) -> None:
        replacements = iter(outer)
        put(unflatten([next(replacements) if t.requires_grad else t for t in tensors], structure) if live else value)

    return Escape(live, deliver)


def _address(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided and tensor.numel() else None


def _unload(weights: list[Tensor]) -> None:
    for weight in weights:
        weight.data = weight.new_empty(0)


def _saving_no_weights(weights: list[Tensor]) -> torch.autograd.graph.saved_tensors_hooks:
    """Make autograd remember where in a weight a saved tensor lies, so that the weight can be freed until backward."""
    spans = [(weight, weight.data_ptr(), weight.data_ptr() + weight.nbytes) for weight in weights if weight.numel()]
    by_address: dict[int | None, list[tuple[Tensor, int, int]]] = {}
    for span in spans:
        by_address.setdefault(_address(span[0]), []).append(span)

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        for weight, first, end in by_address.get(_address(tensor), ()):
            if first <= tensor.data_ptr() < end and tensor.dtype == weight.dtype and not tensor.is_conj():
                shape, strides, offset = tensor.shape, tensor.stride(), (tensor.data_ptr() - first) // tensor.itemsize
                return lambda: weight.detach().as_strided(shape, strides, weight.storage_offset() + offset)
        saved, version = tensor.detach(), version_of(tensor)

        def unpack() -> Tensor:
            if version_of(saved) != version:  # autograd skips its own check under these hooks
                raise RuntimeError("A tensor needed for gradient computation was modified by an inplace operation")
            return saved

        return unpack

    hide_from_selective_checkpoints(pack)
    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())
