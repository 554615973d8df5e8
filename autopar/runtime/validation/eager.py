"""The eager run of a validation: the model's own code and autograd, on weights that are lent layer by layer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ...analysis.rules import is_foreign
from ...capture import Frame
from ...capture.eager.dry_run import leaving_no_trace
from ...capture.eager.frame import Position
from ...capture.eager.loan import Loan, ModuleWeights
from ...capture.guards.snapshot import Snapshot
from ...capture.precision import computing_in
from ...capture.state import Slot, lend_attributes, substituted, tensor_slots
from ...capture.structure import Leaf, first_positions, flatten, unflatten
from ...capture.structure import leaves as leaves_of
from ...capture.tracing.marks import weights_of
from ...capture.tracing.subject import within
from ...ir import Role
from ...ir.aten import OPAQUE
from ...torch_compat import interception
from ...torch_compat.autograd import nodes_behind
from ...torch_compat.dynamo import ignoring_dynamo
from ...torch_compat.tensors import base_of
from .deferred import Deferring, computed
from .shadow import Differs, Fetch, Shadow, Stationary
from .sketches import Quantity, Sketches, tangent_for


class Frugality(NamedTuple):
    """How an eager run does with about as little memory as the plan."""

    checkpoints: bool = False  # only one layer's activations exist at a time
    deferring: Deferring | None = None


def run_eagerly(shadow: Shadow, fetch: Fetch, frugality: Frugality) -> Sketches:
    """Run forward and backward."""
    deferring = frugality.deferring or contextlib.nullcontext()
    with shadow.run() as sketches, torch.autograd.set_multithreading_enabled(False), ignoring_dynamo(), deferring:
        _EagerRun(shadow, fetch, sketches).run(frugality.checkpoints)
    return sketches


class _EagerRun:
    def __init__(self, shadow: Shadow, fetch: Fetch, sketches: Sketches) -> None:
        self.shadow, self.subject, self.fetch, self.sketches = shadow, shadow.subject, fetch, sketches
        self.call, self.capture, self.sizes = shadow.batch
        self.weights = weights_of(self.subject, "", by_layer=True)
        self.in_opaque = False

    def run(self, checkpoints: bool) -> None:
        call, weights = self.call, self.weights
        lazy = {name for layer in weights.layers for name in layer.names}
        whole = self.copies([name for name in weights.names if name not in lazy])
        operands = [whole.get(name) for name in weights.names]
        loan, inputs = Loan(weights, operands, call.trainable), self.inputs()
        leaves = dict(zip(map(Quantity.gradient_of, weights.names), loan.leaves))
        leaves |= {Quantity(f"the gradient of input {index}"): inputs[index] for index in first_positions(inputs)}

        position = Stationary(self.copies)
        frame = Frame(
            call, self.sizes, keep_write=self.note_write, cursor=cast(Position, position), by_layer=bool(lazy)
        )
        with interception.module_calls(self.call_module) if self.capture.opaque else contextlib.nullcontext():
            with loan.forward(frame, operands), self.checkpointing(weights, checkpoints), self.ambient():
                args, kwargs = unflatten(inputs, call.structure)
                roots = self.examine(self.subject.run(*args, **kwargs))
            if roots:
                position.fetch = self.fetch  # forward has shown that no layer writes, and copies would raise the peak
                with (
                    loan.backward(frame, operands, lambda _: None),
                    torch.autocast(self.shadow.device.type, enabled=False),
                ):
                    self.backward(roots, leaves)

    def copies(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Weights that eager code may write to."""
        return {name: weight.clone() for name, weight in self.fetch(names).items()}

    def note_write(self, name: str, *_: Any) -> None:
        if not any(name in self.subject.weights_within(path) for path in self.capture.opaque):
            raise Differs(f"eager code writes to {name}, and the compiled code does not")

    def inputs(self) -> list[Tensor]:
        """The call's tensors, cut off from the script's autograd graph."""
        given = self.call.tensors
        if self.capture.draws:  # dropout draws in the order of memory, and a graph is given contiguous tensors
            given = [tensor.contiguous(memory_format=kind.layout) for tensor, kind in zip(given, self.capture.kinds)]
        leaves = [_as_leaf(tensor) if tensor.requires_grad else tensor for tensor in given]
        for tensor, leaf in zip(self.call.tensors, leaves):
            lend_attributes(tensor, leaf)
        return [leaves[index] for index in first_positions(self.call.tensors)]

    @contextlib.contextmanager
    def ambient(self) -> Iterator[None]:
        """The call's modes. Autocast's cache would hold on to weights until the script's block ends."""
        mode = self.call.mode
        autocast = torch.autocast(
            self.shadow.device.type, mode.autocast, mode.autocast is not None, cache_enabled=False
        )
        with torch.set_grad_enabled(mode.grad), autocast, computing_in(self.subject.compute_dtype):
            yield

    def examine(self, output: Any) -> dict[int, Tensor]:
        """Sketch the outputs, and return those from which backward starts."""
        capture, (tensors, structure) = self.capture, flatten(output)
        assert capture.output is not None
        same_count = len(tensors) == sum(isinstance(leaf, Leaf) for leaf in leaves_of(capture.output))
        if not same_count or flatten(unflatten(tensors, capture.output, self.sizes))[1] != structure:
            raise Differs("eager code returns other fields or other Python values")
        bases = {view.parent: base_of(tensors[index]) for index, view in capture.kinship.views.items()}
        tensors += [
            bases[index] for index in range(len(tensors), len(capture.differentiable))
        ]  # graphs return these too
        for index, tensor in enumerate(tensors):
            if index not in capture.trace.withheld:
                self.sketches.add(self.shadow.output(index), computed(tensor))
                if tensor.requires_grad and not capture.differentiable[index]:
                    raise Differs(f"{self.shadow.output(index).description} has a gradient only in eager code")
        traced = (int(value.name) for value in capture.trace.operands if value.role is Role.TANGENT)
        candidates = {index: tensors[index] for index in traced if tensors[index].requires_grad}
        self.shadow.roots |= _last_among(candidates)
        return {index: tensor for index, tensor in candidates.items() if index in self.shadow.roots}

    def backward(self, roots: dict[int, Tensor], leaves: dict[Quantity, Tensor]) -> None:
        def take(quantity: Quantity, leaf: Tensor) -> None:
            self.sketches.add(quantity, computed(leaf.grad))
            leaf.grad = None

        leaves = {quantity: leaf for quantity, leaf in leaves.items() if leaf.requires_grad}
        outside = (*self.capture.constants.values(), *(slot.get() for slot in self.capture.state.values()))
        # Those must get no gradient. A reentrant checkpoint, though, does not allow naming the leaves that do.
        only = list(leaves.values()) if any(tensor.requires_grad for tensor in outside) else None
        tangents = [tangent_for(index, root.shape, root.dtype, root.device) for index, root in roots.items()]
        self.shadow.doubles.in_backward = True
        with contextlib.ExitStack() as stack:
            for quantity, leaf in leaves.items():
                stack.enter_context(leaf.register_post_accumulate_grad_hook(functools.partial(take, quantity)))
            if only != []:
                torch.autograd.backward(list(roots.values()), tangents, inputs=only)

    def checkpointing(self, weights: ModuleWeights, wanted: bool) -> contextlib.AbstractContextManager[None]:
        """A block in which layers are checkpoints, except those that would then write to a buffer twice."""
        layers = zip(weights.layers, weights.modules) if wanted and self.call.mode.grad else ()
        return substituted(
            [
                (Slot(vars(module), "forward"), self.checkpointed(module.forward))
                for layer, module in layers
                if not any(within(key.name, layer.path) for key in self.capture.written)
            ]
        )

    def checkpointed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            arguments = Snapshot({}, (), {"<arguments>": (args, kwargs)})

            def run(*_: Tensor) -> Any:
                if not self.shadow.doubles.in_backward:
                    return forward(*args, **kwargs)
                arguments.restore()  # the first run may have filled a cache among them
                with computing_in(self.subject.compute_dtype):
                    return forward(*args, **kwargs)

            # From a tensor on the device, `checkpoint` learns which generator to rewind.
            return checkpoint(run, torch.empty(0, device=self.shadow.device), use_reentrant=False, **self.keeping)

        return wrapped

    @functools.cached_property
    def keeping(self) -> dict[str, Any]:
        """The options with which a checkpoint keeps the results of custom ops, as the model would.

        A plan may run one twice, and only this shows if it then gives another result.
        """
        ops = list({node.target for node in self.capture.trace.graph.nodes if is_foreign(node.target)} - {OPAQUE})
        return {"context_fn": functools.partial(create_selective_checkpoint_contexts, ops)} if ops else {}

    @functools.cached_property
    def opaque_paths(self) -> dict[int, str]:
        modules = self.subject.modules.items()
        return {id(module): path for path, module in modules if any(within(path, top) for top in self.capture.opaque)}

    def call_module(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.in_opaque or (path := self.opaque_paths.get(id(module))) is None:
            return call(module, *args, **kwargs)
        subject = self.subject

        def run() -> Any:
            modules = {inner: each for inner, each in subject.modules.items() if within(inner, path)}
            buffers = {name: slot.get() for name, slot in tensor_slots(modules).items()}
            self.in_opaque = True
            try:
                dry_run = leaving_no_trace(path, modules, subject.skip, buffers, subject.device)
                with torch.no_grad(), dry_run:
                    return call(module, *args, **kwargs)
            finally:
                self.in_opaque = False

        trains = any(subject.settings.parameters[name].requires_grad for name in subject.weights_within(path))
        return self.shadow.doubles.call(path, run, args, kwargs, trains)


def _as_leaf(tensor: Tensor) -> Tensor:
    with torch.inference_mode(tensor.is_inference()):
        return tensor.detach().requires_grad_()


def _last_among(outputs: dict[int, Tensor]) -> set[int]:
    """The outputs that no other is computed from, and without a scalar, the first. Their backward covers the rest's."""
    read = {edge for node in nodes_behind(outputs.values()) for edge in node.next_functions}
    last = {index for index, tensor in outputs.items() if (tensor.grad_fn, tensor.output_nr) not in read}
    return last if not outputs or any(not tensor.ndim for tensor in outputs.values()) else last | {min(outputs)}
