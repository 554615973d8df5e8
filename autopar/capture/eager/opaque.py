"""Opaque regions: modules that run eagerly, on gathered weights, in the middle of a graph."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CaptureError
from ...ir.aten import OpaqueLayer
from ...ir.values import Size, Sizes, evaluate
from ...torch_compat.autograd import hooks_so_far, is_custom, keeps_graph, nodes_behind
from ...torch_compat.tensors import version_of
from ..call import Mode
from ..guards.snapshot import Snapshot
from ..precision import computing_in
from ..state import StateSource
from ..structure import Structure, first_positions, flatten, unflatten
from .frame import Escape, Frame
from .loan import Loan, ModuleWeights, address_of
from .stand_ins import LazyWeight


@dataclass
class _Context:
    """What an opaque module's forward leaves for its backward."""

    loan: Loan
    inputs: list[Tensor]
    outputs: list[Tensor] = field(default_factory=list)
    escapes: list[Escape] = field(default_factory=list)
    running: bool = True


@dataclass(eq=False)
class OpaqueCall:
    """One call of an opaque module. Its operands are its weights, then its tensor arguments."""

    path: str
    function: Callable[..., Any]
    modules: dict[str, nn.Module]  # the module and those inside it
    skip: frozenset[StateSource]
    weights: ModuleWeights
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
    #: The weights whose gradients stay sparse.
    sparse: frozenset[str] = frozenset()

    def layers(self, backward: bool) -> list[OpaqueLayer]:
        """The layers in the order of their regions, in forward or in backward."""
        positions = self._gradient_positions() if backward else {}
        found = [
            OpaqueLayer(layer.path, layer.names, frozenset(positions[p] for p in layer.places if p in positions))
            for layer in self.weights.layers
        ]
        return found[::-1] if backward else found

    def _gradient_positions(self) -> dict[int, int]:
        """For each differentiable operand, the position of its gradient among backward's results."""
        places = (place for place, flag in enumerate(self.differentiable) if flag)
        return {place: position for position, place in enumerate(places)}

    def forward(self, frame: Frame, *operands: Any) -> tuple[Any, ...]:
        """Run the module eagerly. Returns a context for backward, then the module's tensors.

        A weight is None if it is gathered with its layer.
        """
        count = len(self.weights.names)
        if frame.doubles:
            return frame.doubles.forward(self, operands[count:], frame.sizes)
        loan = Loan(self.weights, operands[:count], self.differentiable)
        given = zip(operands[count:], self.differentiable[count:])
        weights, inputs = loan.leaves, [t.detach().requires_grad_() if flag else t for t, flag in given]
        context = _Context(loan, inputs)
        for leaf in weights + inputs:
            if leaf.requires_grad:
                leaf.register_hook(self._guard_against_side_doors(context))
        snapshot, hooks = Snapshot(self.modules, self.skip), hooks_so_far()
        with self._lending_gradients(weights), loan.forward(frame, operands[:count]), self._ambient():
            args, kwargs = self._arguments(frame, inputs)
            output = _with_plain_weights(self.function(*args, **kwargs))
        if self.mode.grad:
            refuse_training_inside(self.path or "the model", weights, self.differentiable)
        frame.frozen.update(frozen_among(self.weights.names, weights, self.differentiable))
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
        memory = set(map(address_of, weights))
        results = [t.detach().clone() if address_of(t) in memory else t.detach().contiguous() for t in context.outputs]
        loan.unload()
        return (context, *results)

    def backward(
        self, present: list[int], frame: Frame, context: _Context, *operands: Any
    ) -> tuple[Tensor | None, ...]:
        """Run the module's backward, and return the differentiable operands' gradients.

        `operands` are the weights again, then the tangents of the results listed in `present`.
        """
        names, positions = self.weights.names, self._gradient_positions()
        if frame.doubles:
            made_up = frame.doubles.backward(context, dict(zip(present, operands[len(names) :])))
            return tuple(made_up[place - len(names)] if place >= len(names) else None for place in positions)
        loan = context.loan
        leaves = loan.leaves + context.inputs
        pairs = [(context.outputs[index], tangent) for index, tangent in zip(present, operands[len(names) :])]
        pairs += [pair for escape in context.escapes for pair in zip(escape.tensors, escape.tangents)]
        pairs = [(root, tangent) for root, tangent in pairs if tangent is not None and root.requires_grad]
        factor = torch.where(torch.stack(loan.written).any(), math.nan, 1.0) if loan.written else None

        def take(place: int, late: bool = False) -> Tensor | None:
            """Take a leaf's gradient. One that the graph cannot carry goes to the frame instead."""
            gradient, leaves[place].grad = leaves[place].grad, None
            if gradient is None:
                return None
            gradient = gradient if factor is None else gradient * factor
            is_sparse = gradient.is_sparse and place < len(names) and names[place] in self.sparse
            gradient = gradient if is_sparse else gradient.to_dense().resolve_conj().contiguous()
            if not late and not is_sparse:
                return gradient
            frame.late[names[place]] = add_terms(frame.late.get(names[place]), gradient)
            return None

        def hand_over(place: int) -> None:
            if place in positions:
                frame.made[positions[place]] = take(place)

        context.running = True
        with loan.backward(frame, operands[: len(names)], hand_over) as has_left:
            if pairs:
                roots, tangents = zip(*pairs)
                torch.autograd.backward(roots, tangents, retain_graph=keeps_graph() or frame.probing)
        context.running = False
        gradients = tuple(take(place, has_left(place)) for place in positions)
        loan.unload()
        return gradients

    @contextlib.contextmanager
    def _lending_gradients(self, weights: list[Tensor]) -> Iterator[None]:
        """Let forward read what earlier calls have left in `.grad`."""
        gradients = (slots[0].get().grad for slots in self.weights.slots)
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
        if not any(self.differentiable[len(self.weights.names) :]):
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


def frozen_among(names: Iterable[str], weights: Iterable[Tensor], trainable: Sequence[bool]) -> frozenset[str]:
    """The weights whose copies a forward has frozen."""
    return frozenset(name for name, weight, flag in zip(names, weights, trainable) if flag and not weight.requires_grad)


def _escape(value: Any, put: Callable[[Any], None]) -> Escape:
    tensors, structure = flatten(value)
    live = [tensor for tensor in tensors if tensor.requires_grad]

    def deliver(outer: list[Tensor]) -> None:
        replacements = iter(outer)
        put(unflatten([next(replacements) if t.requires_grad else t for t in tensors], structure) if live else value)

    return Escape(live, deliver)


def add_terms(total: Tensor | None, term: Tensor) -> Tensor:
    """Add two terms of a gradient, of which either may be sparse."""
    if total is None:
        return term
    return term + total if total.is_sparse else total + term


def _with_plain_weights(output: Any) -> Any:
    """Give their memory to the weights that a module returns."""
    tensors, structure = flatten(output)
    if not any(isinstance(tensor, LazyWeight) for tensor in tensors):
        return output
    return unflatten([tensor.plain() if isinstance(tensor, LazyWeight) else tensor for tensor in tensors], structure)
