"""The few ops of a program's graphs, and the values that they yield.

The functions here are node targets. The runtime interprets them; nothing calls them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from .bundles import BodyCall, BundleSignature
from .placement import Axis
from .redistribution import Redistribution
from .region import Region
from .values import LASTING, Role, Value

COMPUTE = "compute"
#: The streams of copies between the accelerator and host memory.
TO_DEVICE, TO_HOST = "to_device", "to_host"


class Kind(StrEnum):
    """The operation that one step of a collective performs."""

    ALL_GATHER = "all_gather"
    GATHER = "gather"
    BROADCAST = "broadcast"
    REDUCE_SCATTER = "reduce_scatter"
    REDUCE = "reduce"
    ALL_REDUCE = "all_reduce"
    ALL_TO_ALL = "all_to_all"
    # The two ends of a message. Both have the same operand and result; each holds only one of them.
    SEND = "send"
    RECEIVE = "receive"

    @property
    def reduces(self) -> bool:
        return self in (Kind.REDUCE_SCATTER, Kind.REDUCE, Kind.ALL_REDUCE)


class Purpose(StrEnum):
    """What a collective carries."""

    WEIGHT = "weight"
    GRADIENT = "gradient"  # of weights
    ACTIVATION = "activation"  # inputs and outputs too, and the gradients of activations
    COPY = "copy"  # of one rank's buffers


_PURPOSES = {Role.WEIGHT: Purpose.WEIGHT, Role.GRADIENT: Purpose.GRADIENT, Role.STATE: Purpose.COPY}


@dataclass(frozen=True)
class Step:
    """One operation among the ranks of an axis."""

    kind: Kind
    axis: Axis
    #: With a node size, data crosses between nodes once for each node, not once for each rank.
    node_size: int | None = None
    #: The positions along the axis that take part, if not all do.
    members: tuple[int, ...] | None = None
    #: What a reduction divides its sum by. Left out, a step averages over a data axis, and sums over a pipeline.
    divisor: int | None = None

    def __post_init__(self) -> None:
        if self.divisor is None and self.axis is Axis.PIPELINE:  # its ranks hold terms of one gradient
            object.__setattr__(self, "divisor", 1)

    def __str__(self) -> str:
        members = f"{list(self.members)}" if self.members else ""
        nodes = f", nodes of {self.node_size}" if self.node_size else ""
        return f"{self.kind}({self.axis}{members}{nodes})"


@dataclass(frozen=True, repr=False)
class Collective:
    """A bucket: steps that run in order on one stream, over a list of tensors or over one bundle.

    Operands in host memory are first copied to the device, and results there are copied last, on streams of their own.
    With such a copy, there need be no steps.
    """

    steps: tuple[Step, ...]
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    dtype: torch.dtype  # in which the tensors travel; those of a bundle keep their own
    stream: str = COMPUTE
    #: A reduction leaves its result within its operand; a gather fills the rank's lasting copy of the weights.
    in_place: bool = False
    #: For an activation that travels between the ranks that share a layer. It leaves its operand as it is.
    redistribution: Redistribution | None = None
    #: The number of deliveries that start before it, on every rank. With None, as many as its place in the graph says.
    due: int | None = None

    @property
    def reduces(self) -> bool:
        return self.steps[0].kind.reduces if self.steps else self.purpose is Purpose.GRADIENT

    @property
    def stashes(self) -> bool:
        """Whether it copies saved activations to the host or back, which concerns no other rank."""
        return self.operands[0].role is Role.ACTIVATION and not self.redistribution

    @property
    def direction(self) -> str | None:
        """`TO_DEVICE` or `TO_HOST`, if it has such a copy."""
        return TO_DEVICE if self.operands[0].on_host else TO_HOST if self.results[0].on_host else None

    @property
    def purpose(self) -> Purpose:
        return _PURPOSES.get(self.results[0].role, Purpose.ACTIVATION)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(value.name for value in self.operands)

    @cached_property
    def nbytes(self) -> int:
        """The size of the whole tensors, as they travel. Activations, whose size depends on the call, count as 0."""
        if self.purpose is Purpose.ACTIVATION:
            return 0
        return sum(int(math.prod(value.shape)) for value in self.operands if value.dtype) * self.dtype.itemsize

    @property
    def handle(self) -> Value:
        return Value(Role.HANDLE, self.results[0].name)

    def __repr__(self) -> str:
        before, after = ([each] * (self.direction == each) for each in (TO_DEVICE, TO_HOST))
        return " then ".join(map(str, (*before, *self.steps, *after)))


def run(region: Region, *operands: Any) -> Any:
    """Run a region. Yields its results."""


def start(collective: Collective, *operands: Any) -> Any:
    """Start a collective. Yields a handle."""


def wait(handle: Any) -> Any:
    """Wait for a collective. Yields its results."""


def free(*values: Any) -> None:
    """Let go of values."""


def apply(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Call an elementwise function on this rank's part of a value."""


def accumulate(total: Any, term: Any) -> Any:
    """Add a gradient to a pending one, in place. Either may be None."""


def absent(value: Value) -> None:
    """Stand for a value that this rank lacks: a gradient, which counts as zeros, or something to be received."""


def call(body: BodyCall, *bundles: Any) -> Any:
    """Run one of the program's bodies for a microbatch. Yields bundles of its results."""


def pack(signature: BundleSignature, *values: Any) -> Any:
    """Put values into a bundle. Yields it."""


def unpack(signature: BundleSignature, bundle: Any) -> Any:
    """Take gradients out of the bundle of sums. Yields them."""


def split(signature: BundleSignature, inputs: Any) -> Any:
    """Cut the batches' inputs by rows. Yields a bundle for each microbatch."""


def join(signature: BundleSignature, *outputs: Any) -> Any:
    """Add up or concatenate the microbatches' outputs. Yields a bundle of the batches'."""


#: The ops whose first argument has their `operands` and `results`. They keep their order, and collectives move.
ORDERED = (run, call, pack, unpack, split, join)
#: The ops whose results are taken apart by `getitem`.
YIELDING = (*ORDERED, wait)


@dataclass(frozen=True)
class Cast:
    """The function with which `apply` changes a dtype, and averages in place a gradient that does not travel."""

    dtype: torch.dtype
    divisor: int = 1

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if self.divisor == 1 else tensor.to(self.dtype).div_(self.divisor)

    def __repr__(self) -> str:
        return f"to_{str(self.dtype).removeprefix('torch.')}" + f"/{self.divisor}" * (self.divisor > 1)


def collective_of(handle: fx.Node) -> Collective:
    """The collective of a `start` node, or of a placeholder for a handle that another graph started."""
    collective: Any = handle.args[0] if handle.target is start else handle.meta["collective"]
    return collective


def operands_of(node: fx.Node) -> tuple[Any, ...]:
    return node.args[1:] if node.target in (*ORDERED, start, apply) else node.args


def yielded_by(node: fx.Node) -> tuple[Value, ...]:
    """The values that a node of a `YIELDING` op yields."""
    subject: Any = node.args[0]
    return collective_of(subject).results if node.target is wait else subject.results


def is_lasting(node: fx.Node) -> bool:
    """Whether a value outlives the call, so that the graph does not free it. Weights that forward kept do not."""
    return node.op == "placeholder" and value_of(node).role in LASTING and not node.meta.get("kept")


def value_of(node: fx.Node) -> Value:
    """The value that a node stands for."""
    args: Any = node.args
    if node.op == "placeholder":
        return node.meta["value"]
    if node.target is operator.getitem:
        return yielded_by(args[0])[args[1]]
    if node.target is start:
        return collective_of(node).handle
    if node.target is absent:
        return args[0]
    if node.target is accumulate:
        return replace(value_of(args[0]), role=Role.GRADIENT)
    if node.target is apply:
        value = value_of(args[1])
        probe = args[0](torch.empty(0, dtype=value.dtype, device="meta"))
        return replace(value, dtype=probe.dtype, storage=None)
    raise TypeError(f"{node.name} is not one value")
