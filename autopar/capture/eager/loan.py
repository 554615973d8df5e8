"""The weights that an opaque module is lent for one call, from its forward to its backward."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import CaptureError
from ...torch_compat.autograd import (
    giving_way_to_transforms,
    hide_from_selective_checkpoints,
    in_backward,
    in_custom_forward,
    pack_hook,
)
from ...torch_compat.tensors import Wrapper, has_storage, version_of
from ...torch_compat.tracing import outside_tracing
from ..state import Slot, lend_attributes, substituted
from .frame import Frame
from .layers import BackwardSweep, ForwardSweep, Habits, Layer, Sweep
from .stand_ins import GATHERED_BY_LAYER, LazyWeight
from .tampering import WeightCheck, writes_weight


@dataclass(eq=False)
class ModuleWeights:
    """The weights that an opaque module can reach, and what its calls have shown about them."""

    module: str
    names: list[str]
    slots: list[list[Slot]]
    dtypes: list[torch.dtype]
    #: Each layer, and its module.
    layers: list[Layer] = field(default_factory=list)
    modules: list[nn.Module] = field(default_factory=list)
    without_dynamo: list[tuple[Slot, Any]] = field(default_factory=list)
    habits: Habits = field(default_factory=Habits)

    def __post_init__(self) -> None:
        self.check = WeightCheck(self.module)
        self.layer_checks: dict[int, WeightCheck] = {}


class _Span(NamedTuple):
    """Where a weight's memory lies."""

    place: int
    first: int
    end: int


class Loan:
    """Autograd's leaves for one call's weights. They hold memory only while the module runs, or while their layer does.

    Autograd saves where in a weight a tensor lies, and not the tensor, so that the weight can be freed until backward.
    """

    def __init__(self, weights: ModuleWeights, operands: Sequence[Tensor | None], trainable: Sequence[bool]) -> None:
        """An operand is None if the weight is gathered with its layer."""
        self._weights = weights
        self._layer_of = {place: index for index, layer in enumerate(weights.layers) for place in layer.places}
        self._lazy = any(operand is None for operand in operands)
        self.leaves = [self._leaf(place, operand, trainable[place]) for place, operand in enumerate(operands)]
        self._sweep: Sweep | None = None
        self._spans: dict[int | None, list[_Span]] = {}
        self._order: dict[int, None] = {}  # the layers, as forward first reads them
        self._saved: set[int] = set()
        self._compiling: tuple[Frame, Any] | None = None  # during forward: its frame, and its hook for saved tensors
        self._replaced: dict[int, Tensor] = {}  # the saved values of weights whose `.data` forward then assigned
        #: Whether forward wrote to the weights, as far as only their device knows.
        self.written: list[Tensor] = []

    def _leaf(self, place: int, operand: Tensor | None, trainable: bool) -> Tensor:
        weights, real = self._weights, self._weights.slots[place][0].get()
        leaf: Tensor
        if operand is None:
            gather = functools.partial(_gather, weakref.ref(self), place, weights.module)
            leaf = LazyWeight(weights.names[place], real, weights.dtypes[place], gather).requires_grad_(trainable)
        else:
            leaf = nn.Parameter(operand.data, trainable)
        lend_attributes(real, leaf)
        return leaf

    @contextlib.contextmanager
    def forward(self, frame: Frame, operands: Sequence[Tensor | None]) -> Iterator[None]:
        """A block in which the module has the weights. What it writes to them is kept, or refused."""
        weights = self._weights
        whole = {place: operand for place, operand in enumerate(operands) if operand is not None}
        sums = weights.check.before(list(whole.values()))
        self._note_spans(whole)
        if self._lazy:
            assert frame.cursor
            self._sweep = ForwardSweep(weights.layers, frame.cursor, weights.habits, self._watch)
        try:
            with self._in_place(frame), self._saving_no_weights(), giving_way_to_transforms(pack_hook()):
                self._compiling = frame, pack_hook()
                yield
            if self._sweep:
                self._sweep.close()
        finally:
            self._sweep, self._spans, self._compiling = None, {}, None
        weights.habits.learn(list(self._order))
        assigned = {place for place, operand in whole.items() if not self.leaves[place].is_set_to(operand)}
        for place in assigned:
            self._take_assigned(place, whole[place])
        writes = weights.check.after(list(whole.values()), sums)
        self.written += [] if writes.flag is None else [writes.flag]
        for place in sorted(assigned.union(map(list(whole).__getitem__, writes.places))):
            if frame.keep_write is None:
                raise CaptureError(writes_weight(weights.module, "in a pipeline it runs once for each microbatch"))
            frame.keep_write(weights.names[place], whole[place], place in self._saved)

    @contextlib.contextmanager
    def backward(
        self, frame: Frame, operands: Sequence[Tensor | None], hand_over: Callable[[int], None]
    ) -> Iterator[Callable[[int], bool]]:
        """A block in which backward has the weights. `hand_over` is called for each place whose region is about to run.

        It yields a function that says whether a place's region has run.
        """
        layers, leaves = self._weights.layers, self.leaves
        for leaf, operand in zip(leaves, operands):
            if operand is not None:
                leaf.data = operand

        def hand_over_layer(layer: int) -> None:
            for place in layers[layer].places:
                hand_over(place)

        with contextlib.ExitStack() as stack:
            sweep = None
            if frame.by_layer:
                assert frame.cursor
                trained = [(place, layer) for place, layer in self._layer_of.items() if leaves[place].requires_grad]
                awaited = {
                    index: sum(leaves[p].requires_grad for p in each.places) for index, each in enumerate(layers)
                }
                sweep = self._sweep = BackwardSweep(layers, frame.cursor, list(self._order), awaited, hand_over_layer)
                stack.callback(setattr, self, "_sweep", None)
                stack.callback(sweep.close)
                for place, layer in trained:
                    completed = functools.partial(_completed, sweep, layer)
                    stack.enter_context(leaves[place].register_post_accumulate_grad_hook(completed))
            # The weights go back into the module because `checkpoint` runs its forward again.
            stack.enter_context(self._in_place(frame))
            yield lambda place: bool(sweep and place in self._layer_of and sweep.has_left(self._layer_of[place]))

    def unload(self) -> None:
        for leaf in self.leaves:
            if not isinstance(leaf, LazyWeight):
                leaf.data = leaf.new_empty(0)

    def gather(self, place: int) -> Tensor | None:
        """Return a weight whose layer is gathered on demand, or None if the module is not running."""
        if self._sweep is None:
            return None
        self._order.setdefault(self._layer_of[place])
        return self._sweep.weights(self._layer_of[place])[self._weights.names[place]]

    @contextlib.contextmanager
    def _in_place(self, frame: Frame) -> Iterator[None]:
        """Put the leaves into their modules, and wrap each layer's forward."""
        weights = self._weights
        values: list[tuple[Slot, Any]] = [(s, leaf) for slots, leaf in zip(weights.slots, self.leaves) for s in slots]
        for index, module in enumerate(weights.modules if frame.cursor or frame.keep_write else ()):
            wrapped = functools.partial(self._run_layer, index, module.forward)
            values.append(
                (Slot(vars(module), "forward"), functools.update_wrapper(wrapped, module.forward, updated=()))
            )
        watching = frame.cursor.watching_collectives() if frame.cursor and self._lazy else contextlib.nullcontext()
        with substituted(values + weights.without_dynamo), watching:
            yield

    def _run_layer(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._order.setdefault(index)
        slots = [self._weights.slots[place][0] for place in self._weights.layers[index].places]
        lazy = [(slot, leaf) for slot in slots if isinstance(leaf := slot.get(), LazyWeight)]
        plain = [(slot, leaf.plain()) for slot, leaf in lazy]
        addresses = [weight.data_ptr() for _, weight in plain]
        with substituted(plain):
            output = self._compiled_or_not(self._weights.layers[index], forward, args, kwargs)
        if addresses != [weight.data_ptr() for _, weight in plain]:
            raise CaptureError(writes_weight(self._weights.layers[index].path, GATHERED_BY_LAYER))
        return output

    def _compiled_or_not(self, layer: Layer, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a layer. Inside a checkpoint of either kind it stays eager, as both of its runs must do the same."""
        if self._compiling and not in_backward() and not in_custom_forward():
            frame, own_hook = self._compiling
            if frame.run_layer and pack_hook() is own_hook:
                return frame.run_layer(layer, forward, args, kwargs)
        return forward(*args, **kwargs)

    def _watch(self, index: int, weights: Mapping[str, Tensor]) -> Callable[[], None]:
        """Note a layer's gathered weights, and return the function that checks and forgets them."""
        layer, tensors = self._weights.layers[index], list(weights.values())
        check = self._weights.layer_checks.setdefault(index, WeightCheck(layer.path))
        with outside_tracing():
            sums = check.before(tensors)
        self._note_spans(dict(zip(layer.places, tensors)))

        def unwatch() -> None:
            for tensor in tensors:
                self._spans.pop(address_of(tensor), None)
            with outside_tracing():
                writes = check.after(tensors, sums)
            if writes.places:
                raise CaptureError(writes_weight(layer.path, GATHERED_BY_LAYER))
            self.written += [] if writes.flag is None else [writes.flag]

        return unwatch

    def _take_assigned(self, place: int, operand: Tensor) -> None:
        """Copy into a weight's memory what forward has assigned to its `.data`."""
        leaf = self.leaves[place]
        if (leaf.shape, leaf.dtype, leaf.device) != (operand.shape, operand.dtype, operand.device):
            raise CaptureError(writes_weight(self._weights.module, "it changes that weight's shape or type"))
        if place in self._saved:
            self._replaced[place] = operand.clone()
        operand.data.copy_(leaf.detach().clone())  # it may be a view of that very memory

    def _note_spans(self, weights: Mapping[int, Tensor]) -> None:
        for place, weight in weights.items():
            if weight.numel():
                span = _Span(place, weight.data_ptr(), weight.data_ptr() + weight.nbytes)
                self._spans.setdefault(address_of(weight), []).append(span)

    def _saving_no_weights(self) -> torch.autograd.graph.saved_tensors_hooks:
        places, reference = {id(leaf): place for place, leaf in enumerate(self.leaves)}, weakref.ref(self)

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            loan = reference()
            assert loan
            if (place := places.get(id(tensor))) is not None:
                return loan._saving(place, None)
            for place, first, end in loan._spans.get(address_of(tensor), ()):
                alike = tensor.dtype == loan.leaves[place].dtype and not tensor.is_conj()
                if first <= tensor.data_ptr() < end and alike:
                    offset = (tensor.data_ptr() - first) // tensor.itemsize
                    return loan._saving(place, (tensor.shape, tensor.stride(), offset))
            return functools.partial(_unchanged, tensor.detach(), version_of(tensor))

        hide_from_selective_checkpoints(pack)
        return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())

    def _saving(self, place: int, view: tuple[Any, Any, int] | None) -> Callable[[], Tensor]:
        """Return the function that makes a saved weight, or view of it, again."""
        leaf, replaced = self.leaves[place], self._replaced
        version = version_of(leaf)
        self._saved.add(place)

        def unpack() -> Tensor:
            with outside_tracing():
                weight = _unchanged(leaf, version).data
                if view is None:
                    return weight
                weight = replaced.get(place, weight)  # in eager code a view keeps the old memory
                return weight.as_strided(*view[:2], weight.storage_offset() + view[2])

        return unpack


def address_of(tensor: Tensor) -> int | None:
    """Where a tensor's storage lies, if it has any."""
    has_memory = has_storage(tensor) and tensor.numel() and not isinstance(tensor, Wrapper)
    return tensor.untyped_storage().data_ptr() if has_memory else None


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    if version_of(tensor) != version:  # autograd skips its own check under hooks
        raise RuntimeError("A tensor needed for gradient computation was modified by an inplace operation")
    return tensor


def _completed(sweep: BackwardSweep, layer: int, _: Tensor) -> None:
    sweep.completed(layer)


def _gather(reference: weakref.ref[Loan], place: int, module: str) -> Tensor:
    weight = loan.gather(place) if (loan := reference()) else None
    if weight is None:
        raise CaptureError(
            f"A weight that {module} stored or returned is used after that call, when it is no longer gathered. "
            f"Read it from its module, or store a clone."
        )
    return weight
