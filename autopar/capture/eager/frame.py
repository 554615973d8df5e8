"""What the opaque regions of one call share with the runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from ...ir.values import Sizes
from ..call import Call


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


class Position(Protocol):
    """The executor's place among the regions of a module's layers. `runtime.cursor` has the details."""

    #: How many layers that were fetched out of turn are held, beside the one whose turn it is.
    strays: int

    def arrive(self, must: bool = False) -> bool: ...

    def leave(self) -> None: ...

    def operands(self) -> list[Any]: ...

    def weights(self) -> dict[str, Tensor]: ...

    def fetch(self, names: Sequence[str]) -> dict[str, Tensor]: ...

    def watching_collectives(self) -> AbstractContextManager[None]: ...


class Substitute(Protocol):
    """What runs in place of opaque modules during a validation. `runtime.validation.doubles` has the details."""

    def forward(self, call: Any, operands: Sequence[Tensor], sizes: Sizes) -> tuple[Any, ...]: ...

    def backward(self, context: Any, tangents: Mapping[int, Tensor | None]) -> list[Tensor | None]: ...


@dataclass
class Frame:
    """What the opaque regions of one call share with the executor and the autograd bridge."""

    call: Call
    sizes: Sizes
    escapes: list[Escape] = field(default_factory=list)
    output: Any = None  # of an opaque root
    #: Filled in with the tensors that an opaque call returns, for the calls that it names.
    results: dict[Any, list[Tensor]] = field(default_factory=dict)
    probing: bool = False  # this backward will be run again
    #: If not None: whether the modules' backward runs a custom function or a hook.
    custom_backward: bool | None = None
    #: Keeps what forward has written to a whole weight; the flag says that backward reads it. None in a pipeline.
    keep_write: Callable[[str, Tensor, bool], None] | None = None
    frozen: set[str] = field(default_factory=set)  # the weights that forward has frozen
    #: Runs a layer of an opaque module, compiled if it can be. It takes the layer, its `forward` and arguments.
    run_layer: Callable[[Any, Callable[..., Any], Any, Any], Any] | None = None
    doubles: Substitute | None = None

    #: Set by the executor, for a graph that runs a module layer by layer.
    cursor: Position | None = None
    by_layer: bool = False  # the running module does
    made: dict[int, Any] = field(default_factory=dict)  # its results by position, until their regions return them
    #: Terms of gradients that the graph does not carry: they are sparse, or came after their layer's region had run.
    late: dict[str, Tensor] = field(default_factory=dict)
