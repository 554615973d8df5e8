"""The block of `model.join()`.

Inside it, a rank announces whatever needs the others: a call, a backward, a step, or an operator on sharded tensors.
A rank that has reached the end of the block has joined. It listens, and follows, until all have.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet

import torch

from ...capture import Call
from ...errors import UsageError
from ...torch_compat.autograd import after_backward, backward_id, in_backward
from ..header import Header
from ..sharded import ShardedTensor
from ..sharded.calls import OperatorCall
from ..sharded.tensor import ShardedBase
from ..sharded.unaveraged import Unaveraged
from .aftermath import Aftermath
from .events import Codec, Event, obstacle
from .follower import Follower

if TYPE_CHECKING:
    from ..engine import Engine

_WAY_OUT = "Give all ranks equally many batches, as DistributedSampler does."


class _EarlyEnd(UsageError, RuntimeError):
    """What `throw_on_early_termination` asks for. DDP's is a `RuntimeError`."""


class Join:
    """One model's part in `join` blocks. Outside one, it only checks what an earlier block left."""

    _open: ClassVar[WeakSet[Join]] = WeakSet()  # of all models

    def __init__(self, engine: Engine) -> None:
        self._engine, self._comm_context = engine, engine.comm_context
        self._codec = Codec(engine.weights.parameters, engine.comm_context.device)
        self._aftermath = Aftermath(engine.weights.parameters)
        self._announces = False  # the block is open, this rank has not joined, and no announced event is running
        self._divides_by_all = self._throws = False
        self._active: list[int] = []  # the ranks that had not joined by the latest event
        self._calls, self._numbers = 0, WeakKeyDictionary[Any, int]()
        self._last: Call | None = None
        self._backward, self._synced = -1, True  # the latest run of autograd, and whether it was outside `no_sync`
        self._left_terms = False  # a rank has joined with terms in the shared gradients that DDP would drop
        self._accumulating = False  # a rank has joined between a backward and a step

    @property
    def is_open(self) -> bool:
        return self in self._open

    @contextlib.contextmanager
    def block(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> Iterator[None]:
        """A block in which ranks may train on unequal numbers of batches. The arguments are those of DDP's `join`."""
        mesh, ledger = self._comm_context.mesh, self._comm_context.ledger
        if not enable or mesh.world_size == 1:
            yield
            return
        if mesh.pipeline > 1:
            raise UsageError(f"A pipeline's microbatches are its ranks' batches, so none can join early. {_WAY_OUT}")
        if mesh.shares_layers:
            raise UsageError(
                f"The ranks of {mesh.team_name} work on each other's batches, so none can join early. {_WAY_OUT}"
            )
        if any(other._ranks() == self._ranks() for other in self._open):
            raise UsageError(f"A rank that has run out of batches can follow only one model's join. {_WAY_OUT}")
        self._divides_by_all, self._throws = divide_by_initial_world_size, throw_on_early_termination
        self._active, self._left_terms, self._calls = list(range(mesh.world_size)), False, 0
        self._accumulating = False
        self._announces = True
        ledger.around_operator = self._operator
        self._open.add(self)
        try:
            yield
            self._announces = False
            self._follow()
        finally:
            self._announces = False
            ledger.around_operator = self._last = None
            self._open.discard(self)

    @contextlib.contextmanager
    def forward(self, call: Call) -> Iterator[None]:
        """A block for one call of the model."""
        engine = self._engine
        for other in list(self._open) if engine.always_meets and not self.is_open else ():
            if other._announces and other._ranks() == self._ranks():
                other._exchange(obstacle("a call of another model under zero=3 or in a pipeline"))
        if not (self._announces and (call.mode.grad or engine.gathers)):
            yield
            return
        self._last = call
        modes = {"grad": call.mode.grad, "training": engine.model.training, "syncing": engine.syncing}
        arguments = Header(self._comm_context.device).describe(call)
        with self._announced({"kind": "forward", "call": self._calls + 1, "arguments": arguments, **modes}):
            yield

    def _ranks(self) -> list[int]:
        return list(self._engine.control.members.global_ranks())

    def number(self, invocation: Any) -> None:
        """Give the running call the number by which its backward is announced."""
        if self.is_open:
            self._numbers[invocation] = self._calls

    def before_backward(self, invocation: Any, syncs: bool) -> None:
        with self._engine.collectively():
            self._aftermath.refuse_gradients()
        if not self.is_open:
            return
        again, self._backward = self._backward == backward_id(), backward_id()
        if self._announces:
            if again and len(self._active) < self._comm_context.mesh.world_size:
                with self._engine.collectively():
                    self._refuse("one backward through several calls of the model")
            if not again:
                self._exchange({"kind": "backward", "call": self._numbers.get(invocation, 0)})
        if not again:
            self._weigh_gradients(syncs)

    def before_step(self, index: int, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        with self._engine.collectively():
            self._aftermath.refuse_gradients()
            self._aftermath.refuse_state(optimizer)
        if self._announces:
            self._exchange(obstacle("a step with a closure") if has_closure else self._codec.step(index, optimizer))
        if self.is_open and len(self._active) < self._comm_context.mesh.world_size:
            self._aftermath.miss_step(optimizer)

    @contextlib.contextmanager
    def _operator(self, call: OperatorCall) -> Iterator[None]:
        """A block for one operator on sharded tensors."""
        parts = (t for t in call.tensors() if isinstance(t, ShardedBase) and t.at_hand() is None)
        needs_others = any(isinstance(t, ShardedBase) for t in call.written()) or next(parts, None) is not None
        if self._announces and needs_others and not (self._comm_context.ledger.stepping or in_backward()):
            with self._announced(self._codec.operator(call)):
                yield
        else:
            yield

    @contextlib.contextmanager
    def _announced(self, event: Event) -> Iterator[None]:
        self._exchange(event)
        self._announces = False
        try:
            yield
        finally:
            self._announces = True

    def _follow(self) -> None:
        """Follow the others until all have joined, and then take the whole weights and buffers of the last of them."""
        engine, follower = self._engine, Follower(self._engine, self._last)
        parameters = engine.weights.parameters.values()
        accumulating = not (engine.stepped and self._synced) and any(map(_has_gradient, parameters))
        shared = engine.always_reduces and not self._synced
        own: Event | None = {"kind": "join", "shared": shared, "accumulating": accumulating}
        plain = [(parameter, parameter.grad) for parameter in parameters if not isinstance(parameter, ShardedTensor)]
        while (event := self._exchange(own))["kind"] != "join":
            with engine.collectively():
                if own:
                    follower.drop_own_gradients()
                follower.catch_up(event)
                follower.follow(event)
            own = None
        with engine.collectively():
            if own is None:
                follower.catch_up(event)
            engine.buffers.take_from(self._active[-1])
            for parameter, gradient in plain:
                self._comm_context.broadcast(parameter.detach(), self._active[-1], "the end of join")
                parameter.grad = gradient
            if len(self._active) < self._comm_context.mesh.world_size:
                self._aftermath.end_block(self._accumulating)

    def _exchange(self, own: Event | None) -> Event:
        """Collective: return what the ranks that have not joined are about to do. A rank that has gives None."""
        engine = self._engine
        if own:
            held = [name for name, parameter in engine.weights.parameters.items() if parameter.grad is not None]
            own |= {"held": engine.gradients.flags(held), "alive": list(self._numbers.values())}
        events = dict(enumerate(engine.control.all_gather_object("model.join()", own)))
        active = [rank for rank, event in events.items() if event and event["kind"] != "join"]
        self._accumulating |= any(each.get("accumulating") for each in events.values() if each)
        if not active:
            self._active = [rank for rank, event in events.items() if event]
            return events[self._active[-1]]
        self._active, event = active, events[active[-1]]
        self._left_terms |= any(each.get("shared") for each in events.values() if each)
        if len(active) < len(events):
            self._refuse_if_impossible(event)
        if event["kind"] == "forward":
            self._calls = event["call"]
            if engine.buffers.is_due:  # as in DDP's join, buffers follow the last rank that still trains
                engine.buffers.take_from(active[-1])
        return event

    def _refuse_if_impossible(self, event: Event) -> None:
        if self._throws:
            raise _EarlyEnd("A rank has run out of batches, and join was asked to throw on that.")
        if self._left_terms:
            raise UsageError(
                "A rank joined after a backward under no_sync. DDP would drop that gradient, but from zero=2 on it is "
                "reduced already. Leave no_sync out, or train with zero=0 or 1."
            )
        if event["kind"] == "obstacle":
            self._refuse(event["what"])

    def _refuse(self, what: str) -> None:
        raise UsageError(f"A rank that has run out of batches cannot take part in {what}. {_WAY_OUT}")

    def _weigh_gradients(self, syncs: bool) -> None:
        """Make this backward divide as DDP's would, which sums the `.grad` of the ranks that have not joined."""
        share = len(self._active) / self._comm_context.mesh.world_size
        if share < 1 and self._synced:
            self._scale(share, whole=False)
        if share < 1 and syncs and not self._divides_by_all:
            last = functools.partial(self._scale, 1 / share, whole=True)
            after_backward(functools.partial(after_backward, last))  # after the callbacks that average
        self._synced = syncs

    def _scale(self, factor: float, whole: bool) -> None:
        """Scale the parts of sharded gradients, and if asked the `whole` ones too."""
        for parameter in self._engine.weights.parameters.values():
            gradient = parameter.grad.terms.reduced if isinstance(parameter.grad, Unaveraged) else parameter.grad
            if isinstance(gradient, ShardedTensor):
                gradient.local.mul_(factor)
            elif whole and gradient is not None:
                gradient.mul_(factor)


def _has_gradient(parameter: torch.Tensor) -> bool:
    """Whether this rank holds any term of a gradient that is not zero."""
    if isinstance(gradient := parameter.grad, Unaveraged):
        return True
    return gradient is not None and bool((gradient.local if isinstance(gradient, ShardedTensor) else gradient).any())
