"""Sends the calls that a layer makes to its template."""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from ....ir.values import size_of
from ....torch_compat.autograd import nodes_behind
from ....torch_compat.tensors import version_of
from ..origins import Origins
from ..subject import within
from .backward import Exits, LayerBackward
from .calls import AUTOGRAD_QUESTIONS, QUESTIONS
from .candidates import Candidates
from .forward import LayerForward, Template
from .outside import tells_a_stand_in
from .stamps import Unequal

log = logging.getLogger("autopar")


class Templates(TorchFunctionMode):
    """The templates of one attempt at tracing. Enter it before the modes that rewrite calls."""

    def __init__(self, candidates: Candidates, opaque: Collection[str], device_type: str) -> None:
        super().__init__()
        self._candidates, self._opaque, self._device_type = candidates, opaque, device_type
        self._templates: dict[Hashable, Template] = {}
        self._exits: dict[tuple[Template, tuple[int, ...]], Exits] = {}
        self._running: LayerForward | None = None
        self._failure: tuple[Unequal, frozenset[str]] | None = None
        self._suspects: frozenset[str] = frozenset()  # the layers to give up if something is `Unequal` now
        self._versions: list[tuple[Tensor, int]] = []
        self._readers: Counter[Any] = Counter()

    @property
    def is_in_layer(self) -> bool:
        return self._running is not None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        layer, kwargs = self._running, kwargs or {}
        try:
            if layer is None:
                if self._suspects and tells_a_stand_in(func, args):
                    raise Unequal(f"the model calls {func.__name__} on what a layer has returned")
            elif func not in QUESTIONS and (func not in AUTOGRAD_QUESTIONS or layer.made(args[0])):
                return layer.call(func, args, kwargs)
        except Unequal as reason:
            self._note(reason)
            raise
        return func(*args, **kwargs)

    @contextlib.contextmanager
    def attempt(self, names_in_backward: Collection[str]) -> Iterator[None]:
        """The block in which the model is traced. If it raises `Unequal`, the next attempt will guess less.

        By its end, `names_in_backward` has the attributes that the model's own code for backward names.
        """
        try:
            yield
            # Autograd knows neither what a layer has saved, nor which of its results are views.
            if any(version_of(tensor) != version for tensor, version in self._versions):
                raise Unequal("a tensor that it reads or returns is written later")
            if self._suspects and any(name in names_in_backward for name in ("grad", "backward", "grad_fn")):
                raise Unequal("the model's own backward may walk autograd's graph")
        except Unequal as reason:
            self._note(reason)
        finally:
            self._versions.clear()
            if self._failure:  # whatever the model has made of it
                first, suspects = self._failure
                log.debug("%s are traced in full: %s", sorted(suspects), first, exc_info=first)
                self._candidates.give_up(suspects)
                raise Unequal(str(first))

    def _note(self, reason: Unequal) -> None:
        self._failure = self._failure or (reason, self._suspects)

    def run(self, path: str, call: Callable[[], Any], arguments: Sequence[Any], origins: Origins) -> Any:
        """Call a module, through its group's template if it has one."""
        group = self._candidates.group_of(path)
        if self._running or self._failure or group is None or any(within(inner, path) for inner in self._opaque):
            return call()
        shapes = (tuple(map(size_of, each.shape)) for each in arguments if isinstance(each, Tensor))
        if (key := (group, next(shapes, None))) not in self._templates:
            # The first layer may fill caches for the others, or be given an input without a gradient.
            self._templates[key] = Template()
            return call()
        suspects, self._suspects = self._suspects | group, group
        try:
            output = self._through(self._templates[key], call, origins)
        except Unequal as reason:
            self._note(reason)
            raise
        self._suspects = suspects
        return output

    def _through(self, template: Template, call: Callable[[], Any], origins: Origins) -> Any:
        forward = self._running = LayerForward(template, origins, self._device_type)
        try:
            output = call()
        except Exception as error:
            raise Unequal("it raises") from error
        finally:
            self._running = None
        if self._failure:
            raise self._failure[0]
        stand_ins = forward.finish()
        if (exits := self._exits.get((template, tuple(stand_ins)))) is None:
            exits = self._exits[template, tuple(stand_ins)] = Exits(template, list(stand_ins))
        LayerBackward(forward, exits, origins, self._readers).connect(stand_ins)
        self._versions += [(each, version_of(each)) for each in (*forward.outside.values(), *stand_ins.values())]
        return output

    def start_backward(self, roots: Sequence[Tensor]) -> list[Tensor]:
        """Prepare for a backward from these roots. Returns the roots of the templates' own autograd graphs."""
        if not self._exits:
            return []
        self._readers.update(edge for node in nodes_behind(roots) for edge in node.next_functions)
        self._readers.update((edge.node, edge.output_nr) for edge in map(get_gradient_edge, roots))
        return [result for exits in self._exits.values() for result in exits.results]
