"""Gives a call's outputs the relations that they have in eager code.

One autograd node stands for the whole call, so autograd takes its outputs for siblings. But some are one object, some
view others, and some are *sources*: others are computed from them, so a part of their gradient arises inside the graph.
The graph marks where each source's gradient is complete, and the script's hooks and `retain_grad` are served there.

`torch.autograd.grad` cannot be served there: it wants a source's gradient before the call's node runs. So the sources
are chained by links, which ordinarily pass nothing on. When a source is asked for, each later link probes: it runs
backward for its own tangents, and hands autograd what arrives at the marks.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..capture.ties import overlap
from ..capture.tracing.kinship import Kinship, View
from ..errors import UsageError
from ..ir.values import Sizes, evaluate
from ..torch_compat.autograd import backward_id, is_plain_backward, keeps_graph, requested_edges
from ..torch_compat.tensors import connect_hooks, set_gradient_hooks, version_of
from .bridge import attach, link
from .regions import Observers

Tangents = Sequence[Tensor | None]
#: Runs backward for a tangent for each output. If the flag is set it only probes, and leaves no gradient behind.
Backward = Callable[[Tangents, Observers, bool], Tangents]


class Outputs:
    """One call's outputs. It refers to them weakly, since their autograd node refers to it."""

    def __init__(self, kinship: Kinship, backward: Backward) -> None:
        self._kinship, self._backward = kinship, backward
        self._count = 0
        self._held: dict[int, tuple[weakref.ref[Tensor], _Hooks]] = {}
        self._sharing: list[dict[int, tuple[Tensor, int]]] = []  # outputs in one storage, each with its version
        self._running = -1  # the backward that the next two belong to
        self._probed: Sequence[int] = ()
        self._found: dict[int, Tensor] = {}

    def attach(
        self, tensors: Sequence[Tensor], differentiable: Sequence[bool], leaves: Sequence[Tensor], sizes: Sizes
    ) -> list[Tensor]:
        """Join the call's results to autograd, and return the tensors that the script gets."""
        kinship, self._count = self._kinship, len(tensors)
        own = {index: tensor for index, tensor in enumerate(tensors) if not kinship.is_derived(index)}
        for view in kinship.views.values():
            if view.parent in own:
                own[view.parent] = _as_traced(own[view.parent], view, sizes)
        live, places = [index for index in own if differentiable[index]], list(own)
        self._note_sharing({index: own[index] for index in live})
        flags = [differentiable[index] for index in places]
        own = dict(zip(places, attach(list(own.values()), flags, leaves, functools.partial(self._run, places))))
        if kinship.sources and len(live) > 1:
            later = [[index] for index in kinship.sources[1:]] + [[i for i in live if i not in kinship.sources]]
            for earlier, group in zip(kinship.sources, filter(None, later)):
                passing = functools.partial(self._pass_on, group, earlier)
                own |= zip(group, link([own[index] for index in group], own[earlier], passing))
        for index in live if len(live) > 1 else ():
            tensor = own[index]
            tensor.grad_fn.metadata[self._key, tensor.output_nr] = index  # type: ignore[union-attr, index]
            self._held[index] = weakref.ref(tensor), _Hooks(tensor, weakref.ref(self), index)
        for index, view in kinship.views.items():
            parent = own[view.parent]
            shape, strides = ([evaluate(size, sizes) for size in each] for each in (view.shape, view.strides))
            own[index] = parent.as_strided(shape, strides, parent.storage_offset() + evaluate(view.offset, sizes))
        returned = [own[kinship.repeats.get(index, index)] for index in range(len(tensors))]
        for index in kinship.retained:
            returned[index].retain_grad()
        return returned

    @property
    def _key(self) -> int:
        return id(self)

    def _index_of(self, node: Any, number: int) -> int | None:
        return None if node is None else node.metadata.get((self._key, number))

    def _unedited(self, index: int) -> Tensor | None:
        """The script's tensor, if it has kept it and autograd has recorded no write to it."""
        tensor = self._held[index][0]()
        return tensor if tensor is not None and self._index_of(tensor.grad_fn, tensor.output_nr) == index else None

    def probed(self, in_hook: bool = False) -> Sequence[int]:
        """The sources whose complete gradients pass through autograd in the running backward."""
        if self._running != backward_id():
            sources = self._kinship.sources
            edges = requested_edges() if in_hook or not is_plain_backward() else []
            wanted = set(sources) if edges is None else {self._index_of(*edge) for edge in edges}
            first = next((place for place, index in enumerate(sources) if index in wanted), len(sources))
            self._running, self._probed, self._found = backward_id(), sources[first:], {}
        return self._probed

    def sees_all(self, index: int) -> bool:
        """Whether autograd has this output's complete gradient."""
        return index not in self._kinship.sources or index in self.probed(in_hook=True)

    def _spread(self, places: Sequence[int], tangents: Tangents) -> list[Tensor | None]:
        given = dict(zip(places, tangents))
        return [given.get(index) for index in range(self._count)]

    def _pass_on(self, group: list[int], earlier: int, tangents: Tangents) -> Tensor | None:
        """A link's backward. Returns the gradient that the source before it gets from inside the graph."""
        if earlier in self.probed() and any(tangent is not None for tangent in tangents):
            spread = self._spread(group, tangents)
            observers = {index: functools.partial(self._record, index, spread[index]) for index in self.probed()}
            self._backward(spread, observers, True)
        return self._found.pop(earlier, None)

    def _record(self, index: int, own: Tensor | None, gradient: Tensor) -> Tensor:
        if own is not None:
            return own
        self._found[index] = self._found[index] + gradient if index in self._found else gradient
        return torch.zeros_like(gradient)  # its own link carries it on

    def _run(self, places: list[int], tangents: Tangents) -> Tangents:
        spread = self._spread(places, tangents)
        self._refuse_shared_edits(spread)
        observers: dict[int, Callable[[Tensor], Tensor]] = {}
        for index in self._kinship.sources if self._held else ():
            tangent, kept = spread[index], self._held[index][0]()
            if index in self.probed():
                observers[index] = functools.partial(_replace, tangent)
            elif self._held[index][1] or (kept is not None and kept.retains_grad):
                observers[index] = functools.partial(self._serve, index, tangent)
        return self._backward(spread, observers, False)

    def _serve(self, index: int, tangent: Tensor | None, gradient: Tensor) -> Tensor:
        """Do for a source what autograd does with a tensor's complete gradient."""
        for hook in list(self._held[index][1].values()):
            if (changed := hook.function(gradient)) is not None:
                if (changed.shape, changed.dtype, changed.device) != (gradient.shape, gradient.dtype, gradient.device):
                    raise RuntimeError("A hook on an output of the model has changed the gradient's size or type.")
                gradient = changed
        if (tensor := self._unedited(index)) is not None and tensor.retains_grad:
            before = tensor.grad  # autograd has added the tangent to it already
            if before is not None and tangent is not None:
                before = before - tangent
            tensor.grad = gradient.clone() if before is None else before + gradient
        return gradient

    def _note_sharing(self, tensors: Mapping[int, Tensor]) -> None:
        groups: dict[int, dict[int, tuple[Tensor, int]]] = {}
        for index, tensor in tensors.items() if len(tensors) > 1 else ():
            if tensor.layout is torch.strided and not tensor.is_nested and tensor.numel():
                groups.setdefault(tensor.untyped_storage().data_ptr(), {})[index] = tensor.detach(), version_of(tensor)
        self._sharing = [group for group in groups.values() if len(group) > 1]

    def _refuse_shared_edits(self, tangents: Tangents) -> None:
        """Raise if an output that gets a tangent overlaps another that was edited in place.

        The edit changes the values of both, and autograd would not know.
        """
        for group in self._sharing:
            for index, (tensor, version) in group.items():
                if tangents[index] is not None and version_of(tensor) != version:
                    for other in group.keys() - {index}:
                        if self._unedited(other) is None and overlap(tensor, group[other][0]):
                            raise UsageError(
                                f"The model's outputs {index} and {other} share memory, and one was edited in place. "
                                f"Edit a copy, as in `x = x / 2` for `x /= 2`."
                            )
        if not keeps_graph():
            self._sharing = []


@contextlib.contextmanager
def observing(eager: Mapping[int, Tensor], observers: Observers) -> Iterator[None]:
    """Observe the sources that eager code made, whose gradients are completed in that code's own autograd graph."""
    with contextlib.ExitStack() as stack:
        for index in eager.keys() & observers.keys():
            if eager[index].requires_grad:
                hook = functools.partial(_unless_absent, observers[index])
                stack.callback(eager[index].register_hook(hook).remove)
        yield


def _unless_absent(observer: Callable[[Tensor], Tensor], gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else observer(gradient)


class _Hooks(OrderedDict[int, Any]):
    """The table that an output's `register_hook` adds to."""

    def __init__(self, tensor: Tensor, outputs: weakref.ref[Outputs], index: int) -> None:
        super().__init__()
        self._unconnected: weakref.ref[Tensor] | None = weakref.ref(tensor)
        self._outputs, self._index = outputs, index
        set_gradient_hooks(tensor, self)

    def __setitem__(self, key: int, function: Any) -> None:
        if self._unconnected and (tensor := self._unconnected()) is not None:
            self._unconnected = None
            connect_hooks(tensor)
        super().__setitem__(key, _Hook(function, self._outputs, self._index))


class _Hook:
    """Lets autograd call a hook only with a complete gradient."""

    def __init__(self, function: Any, outputs: weakref.ref[Outputs], index: int) -> None:
        self.function, self._outputs, self._index = function, outputs, index
        self.__name__ = getattr(function, "__name__", "hook")

    def __call__(self, gradient: Tensor | None) -> Any:
        outputs = self._outputs()
        return self.function(gradient) if gradient is not None and outputs and outputs.sees_all(self._index) else None


def _replace(tangent: Tensor | None, gradient: Tensor) -> Tensor:
    return gradient if tangent is None else tangent


def _as_traced(parent: Tensor, view: View, sizes: Sizes) -> Tensor:
    """Return `parent` with its traced strides, copied if a real kernel laid it out otherwise than the fake one did."""
    strides = [evaluate(stride, sizes) for stride in view.parent_strides]
    if all(size == 1 or found == traced for size, found, traced in zip(parent.shape, parent.stride(), strides)):
        return parent
    return parent.new_empty_strided(parent.shape, strides).copy_(parent)
