"""Hands gradients to autograd, and keeps track of those that are not averaged yet.

As a rule, the compiled backward reduces a gradient, and autograd accumulates the result. A gradient that the script
will see, through a hook or `torch.autograd.grad`, is instead given to autograd as this rank computed it. What then lies
in `.grad` is averaged when backward ends, as under DDP.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UsageError
from ..torch_compat.autograd import after_backward, backward_id, passed_over, returns_gradient
from ..torch_compat.tensors import version_of
from .comm_context import CommContext
from .hooks import accumulator_hooks, is_hooked, put_first, skip_when_unused
from .sharded import ShardedTensor
from .sharded.parameters import ShardGradient
from .sharded.tensor import ShardedBase
from .sharded.unaveraged import Carrier, Unaveraged, terms_of
from .sparse import average_sparse


@dataclass
class Backward:
    """One run of autograd's engine, in which any number of compiled calls take part."""

    syncs: bool = False  # one of the calls was outside `no_sync`
    reduces: bool = False  # one of them communicates
    calls: int = 0
    accumulating: set[str] = field(default_factory=set)  # whose `.grad` it adds to
    returned: set[str] = field(default_factory=set)  # whose gradient `torch.autograd.grad` returns
    seen_here: set[str] = field(default_factory=set)  # whose gradient the script sees on this rank
    seen: set[str] | None = None  # and on any rank, once they have agreed
    carried: dict[str, Tensor] = field(default_factory=dict)  # the terms for which autograd has a `Carrier`
    delivered: dict[str, Tensor] = field(default_factory=dict)  # plain parameters' averaged terms
    arrivals: set[str] = field(default_factory=set)  # the plain parameters that have got a gradient
    deliveries: Counter[str] = field(default_factory=Counter)
    # Tensors that leave `.grad` meanwhile, and return to it: the script may hold them, as views of a flat buffer.
    taken: dict[str, Tensor] = field(default_factory=dict)  # as totals to add to
    assigned: dict[str, Tensor] = field(default_factory=dict)  # whole ones that the script gave to a pipeline's
    #: Earlier backwards' sums that stay in `.grad`, as `reduce_dtype` would round them again each time.
    summed: set[str] = field(default_factory=set)


class Gradients:
    """Tracks which gradients are still to be averaged, and decides what autograd gets.

    A gradient of this rank's alone lies whole in `.grad`, as under DDP, or is a term of an `Unaveraged` there.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], comm_context: CommContext, rounds: bool, sparse: Collection[str]
    ) -> None:
        """`rounds` says that gradients travel in another dtype than their own. No graph carries the `sparse` ones."""
        self._sparse = set(sparse) if comm_context.mesh.world_size > 1 else set()
        self._parameters, self._comm_context, self._rounds = parameters, comm_context, rounds
        mesh = comm_context.mesh
        #: What several ranks make up that work on each batch, if they do.
        self._divider = "a pipeline" if mesh.pipeline > 1 else mesh.team_name if mesh.shares_layers else None
        self._versions: dict[str, int] = {}  # of the plain gradients, when the last backward ended
        self._bits = {name: 1 << index for index, name in enumerate(parameters)}
        self._local: set[str] = set()  # whose `.grad` may not be an ordinary, averaged one
        # A backward's final callback holds its entry, which so goes even if that backward raises.
        self._running: weakref.WeakValueDictionary[int, Backward] = weakref.WeakValueDictionary()
        self._plain: set[str] = set()
        self._direct: dict[str, int] = {}  # the versions of the gradients that no compiled call has had a part in
        self._on_nodes: dict[str, list[Any]] = {}  # looking again in every backward would slow it down
        offloaded = any(isinstance(parameter, ShardedTensor) for parameter in parameters.values())
        self._is_ordinary = comm_context.mesh.world_size == 1 and not offloaded  # autograd alone handles them
        if not self._is_ordinary and not comm_context.mesh.divides_model:  # or the parameters are yet to be placed
            for name, parameter in parameters.items():
                if not isinstance(parameter, ShardedTensor):
                    self._plain.add(name)
                put_first(parameter, functools.partial(_on_arrival, weakref.ref(self), name))
        for name, parameter in parameters.items() if mesh.divides_model else ():
            if not isinstance(parameter, ShardedTensor):  # placing it replaces the hook
                put_first(parameter, functools.partial(_averaged, comm_context, self._bits[name].bit_length()))

    def flags(self, names: Collection[str]) -> int:
        """A set of parameters, as bits for a header."""
        return sum(self._bits[name] for name in names)

    def named(self, flags: int) -> set[str]:
        return {name for name, bit in self._bits.items() if flags & bit} if flags else set()

    def hooked(self) -> set[str]:
        """The trainable parameters that have a hook of the script's on this rank."""
        parameters = self._parameters.items()
        self._on_nodes = self._on_nodes or {name: accumulator_hooks(p) for name, p in parameters}
        return {name for name, p in parameters if (is_hooked(p) or any(self._on_nodes[name])) and p.requires_grad}

    def _current(self) -> Backward:
        if (backward := self._running.get(backward_id())) is None:
            backward = self._running[backward_id()] = Backward(seen_here=self.hooked() | self._sparse)
            for name in backward.seen_here:
                skip_when_unused(self._parameters[name])
            after_backward(functools.partial(self._finish, backward))
        return backward

    def join(self, names: Collection[str], syncs: bool, reduces: bool) -> Backward:
        """Note that a compiled call's backward starts, with these parameters as its leaves."""
        backward, (skipped, returned) = self._current(), passed_over()
        backward.syncs |= syncs
        backward.reduces |= reduces
        backward.calls += 1
        parameters = self._parameters
        backward.accumulating.update(n for n in names if id(p := parameters[n]) not in skipped and p.requires_grad)
        backward.returned.update(name for name in names if id(parameters[name]) in returned)
        backward.seen_here |= backward.returned
        self._claim(backward)
        if backward.reduces or self._comm_context.mesh.divides_model:
            self._comm_context.recent.clear()
            self._comm_context.ledger.enter_backward(self._holding())
        return backward

    def _claim(self, backward: Backward) -> None:
        """Treat whatever lies whole in `.grad` as this rank's own gradient, since the script may have edited it."""
        for name in backward.accumulating - self._local:
            parameter = self._parameters[name]
            if type(gradient := parameter.grad) is not Tensor or self._is_ordinary:
                continue
            if gradient.is_sparse:
                self._local.add(name)
            elif not self._comm_context.mesh.divides_model:
                self._local.add(name)
                backward.taken.setdefault(name, gradient)
                if self._rounds and self._versions.get(name) == version_of(gradient):
                    backward.summed.add(name)
            elif backward.syncs:
                backward.assigned[name], parameter.grad = gradient, None
            else:
                raise UsageError(
                    f"The script has given {name} a whole `.grad`, to which {self._divider} cannot add under "
                    f"no_sync. Make it with `torch.zeros_like(p)` after the first call, or leave no_sync out."
                )

    def _holding(self) -> int:
        """The parameters whose `.grad` has a term that the ranks share."""
        gradients = ((name, p.grad) for name, p in self._parameters.items())
        return self.flags(
            [
                name
                for name, gradient in gradients
                if isinstance(gradient, ShardedTensor)
                or (isinstance(gradient, Unaveraged) and (self._divider or gradient.terms.reduced is not None))
            ]
        )

    def agreed(self, backward: Backward, flags: int) -> set[str]:
        """Record and return the gradients that a backward must not reduce. `flags` has those that any script sees."""
        backward.seen = self.named(flags) | (set() if backward.syncs else self._plain)
        return backward.seen

    def unreduced(self) -> list[str]:
        """The parameters that have a gradient of this rank's alone."""
        found = []
        for name in sorted(self._local):
            gradient = self._parameters[name].grad
            if gradient is None or isinstance(gradient, ShardedTensor):
                self._local.remove(name)
            elif not isinstance(gradient, Unaveraged) or gradient.terms.own is not None:
                found.append(name)
        return found

    def take(self, backward: Backward, names: Collection[str], reducing: bool) -> dict[str, Tensor | None]:
        """Take out of `.grad`, and return, the totals that a compiled backward adds to. Call `unreduced` first."""
        totals: dict[str, Tensor | None] = dict.fromkeys(names)
        for name in self._local.intersection(names, backward.accumulating) - backward.seen_here - backward.summed:
            parameter = self._parameters[name]
            if isinstance(gradient := parameter.grad, Unaveraged):
                totals[name], gradient.terms.own = gradient.terms.own, None
            elif reducing or isinstance(parameter, ShardedTensor):
                totals[name], parameter.grad = gradient, None
                self._local.remove(name)
                if name in self._plain and gradient is not None:
                    backward.taken.setdefault(name, gradient)
        return totals

    def keep(self, backward: Backward, totals: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
        """Hold the gradients of a backward that did not reduce. Returns those that autograd accumulates."""
        given = {}
        for name, total in totals.items():
            parameter = self._parameters[name]
            if total is None:
                continue
            if name in backward.seen_here or not isinstance(parameter, ShardedTensor):
                given[name] = self._carry(backward, name, total)
            elif name in backward.accumulating:
                self._local.add(name)
                if parameter.grad is None and not self._divider:
                    parameter.grad = total
                elif (terms := terms_of(parameter)).own is None:
                    terms.own = total
                else:
                    terms.add(total)
        return given

    def deliver(self, backward: Backward, parts: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return what autograd gets from a backward that reduced: the reduced `parts`, and this rank's `own` terms."""
        seen = backward.seen or set()
        self._comm_context.finish_copies()
        self._unwrap(backward.accumulating - seen)
        for name in sorted(seen & backward.accumulating):
            self._make_whole(name)
        given = {name: self._carry(backward, name, term) for name, term in own.items()}
        for name, part in parts.items():
            parameter = self._parameters[name]
            if isinstance(parameter, ShardedTensor):  # a fused optimizer takes the strides to be the parameter's
                local = _shaped(part, parameter.local).contiguous()
                given[name] = ShardedTensor(local, parameter.placed, self._comm_context)
                if name in self._local and parameter.grad is not None:
                    terms_of(parameter)
            else:
                given[name] = _shaped(part, parameter)
                if name in self._plain:  # holding on to it keeps autograd from adding to it in place
                    backward.delivered[name] = given[name]
                    backward.deliveries[name] += 1
        return given

    def add_late(self, name: str, part: Tensor | None, term: Tensor | None) -> Tensor:
        """Collective: average a term that missed its gradient's reduction on some rank, and add it to the result."""
        parameter = self._parameters[name]
        if term is None:
            term = torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
        self._comm_context.average(term)
        term = parameter.like(parameter.part_of(term)).settled() if isinstance(parameter, ShardedTensor) else term
        return term if part is None else part.add_(term.reshape(part.shape))

    def _carry(self, backward: Backward, name: str, term: Tensor) -> Tensor:
        """What to give autograd for a term of this rank's alone."""
        parameter = self._parameters[name]
        if not isinstance(parameter, ShardedTensor):
            return term
        term = term.to(parameter.dtype)
        backward.carried[name] = backward.carried[name].add_(term) if name in backward.carried else term
        return Carrier(parameter.local, parameter.placed, parameter.shard_group)

    def _make_whole(self, name: str) -> None:
        """Collective: make a sharded parameter's `.grad` whole.

        A hook may read it on one rank, where it could not be gathered.
        """
        parameter = self._parameters[name]
        if isinstance(parameter, ShardedTensor) and parameter.grad is not None:
            self._local.add(name)
            if not (terms := terms_of(parameter)).refusal:
                parameter.grad = None if terms.reduced is None and terms.own is None else terms.value()

    def _unwrap(self, names: Collection[str]) -> None:
        for name in self._local.intersection(names):
            parameter = self._parameters[name]
            if isinstance(gradient := parameter.grad, Unaveraged) and gradient.terms.own is None:
                parameter.grad = gradient.terms.reduced
                self._local.remove(name)

    def arrived(self, name: str, gradient: Tensor | None) -> Tensor | None:
        """The first hook on each parameter. Returns what the script's hooks get, and autograd accumulates."""
        if gradient is None:
            return None
        backward, parameter = self._current(), self._parameters[name]
        if name not in backward.accumulating and name not in backward.returned and returns_gradient():
            return None  # no compiled call has a term for it
        if not isinstance(parameter, ShardedTensor):
            backward.arrivals.add(name)
            delivered, count = backward.delivered.pop(name, None), backward.deliveries.pop(name, 0)
            if delivered is None or count > 1 or delivered.data_ptr() != gradient.data_ptr():
                self._mark(backward, name)
            return None
        if isinstance(gradient, Carrier):
            gradient = backward.carried.pop(name)
        else:
            if isinstance(gradient, ShardedBase) or backward.reduces or not backward.calls:
                if name not in self._seen(backward):
                    if name in self._local and parameter.grad is not None:
                        terms_of(parameter)
                    sharded = type(gradient) is ShardedTensor
                    return None if sharded else ShardGradient(parameter.placed, parameter.shard_group)(gradient)
                gradient = gradient.whole() if isinstance(gradient, ShardedBase) else gradient
            if name in backward.carried:
                gradient = backward.carried.pop(name).add_(gradient)
        if self._mark(backward, name) and isinstance(parameter.grad, ShardedTensor):
            terms_of(parameter)
        return gradient

    def _mark(self, backward: Backward, name: str) -> bool:
        if accumulates := name not in backward.returned:
            self._local.add(name)
        return accumulates

    def _seen(self, backward: Backward) -> set[str]:
        """The gradients that the script sees on any rank.

        Collective, if no call has communicated: a regulariser's gradient arrives on all ranks, hooked or not.
        """
        if backward.seen is None:
            flags = self.flags(backward.seen_here)
            backward.seen = self.named(
                self._comm_context.control.check_equal("a regulariser's backward", flags=flags).result()
            )
        return backward.seen

    def _finish(self, backward: Backward) -> None:
        if backward.syncs and (self._plain or backward.seen):
            self._average(backward.accumulating)
            self._unwrap(backward.accumulating)
        self._put_back(backward)
        if self._rounds:
            gradients = ((name, self._parameters[name].grad) for name in self._plain)
            self._versions = {name: version_of(gradient) for name, gradient in gradients if gradient is not None}
        if not backward.syncs:
            self._set_aside(backward)
        if backward.calls:
            self._direct = {}
        else:
            direct = ((name, self._parameters[name].grad) for name in backward.arrivals)
            self._direct |= {name: version_of(gradient) for name, gradient in direct if gradient is not None}

    def _put_back(self, backward: Backward) -> None:
        """Return the tensors that left `.grad` to it, with the new values. Collective, if the script assigned one."""
        for name, gradient in sorted((backward.taken | backward.assigned).items()):
            parameter = self._parameters[name]
            if name in backward.assigned:
                self._comm_context.average(gradient)
            if parameter.grad is not None and parameter.grad is not gradient:
                gradient.add_(parameter.grad) if name in backward.assigned else gradient.copy_(parameter.grad)
            parameter.grad = gradient
            if name not in self._plain:  # so that the next backward claims it again
                self._local.discard(name)

    def _set_aside(self, backward: Backward) -> None:
        """After `no_sync`, wrap sharded gradients in `Unaveraged`, so that they read as DDP's would, or not at all."""
        for name in backward.accumulating:
            parameter = self._parameters[name]
            if isinstance(parameter, ShardedTensor) and isinstance(parameter.grad, ShardedTensor | Unaveraged):
                self._local.add(name)
                terms = terms_of(parameter)
                if self._divider or (backward.reduces and name not in (backward.seen or ())):
                    terms.refusal = _unreadable(name, self._divider)

    def _average(self, names: set[str]) -> None:
        """Collective: average those of these gradients that any rank has left unreduced.

        Averaging a whole `.grad` again leaves its averaged part as it is, and averages the rest.
        """
        flags = self.flags(names.intersection(self.unreduced()))
        for name in sorted(
            self.named(self._comm_context.control.check_equal("the end of backward", flags=flags).result())
        ):
            parameter = self._parameters[name]
            if isinstance(parameter, ShardedTensor):
                terms = terms_of(parameter)
                whole = (
                    parameter.local.new_zeros(parameter.shape, device=parameter.device)
                    if terms.own is None
                    else terms.own
                )
                self._comm_context.average(whole)
                terms.add(parameter.like(parameter.part_of(whole)))
                parameter.grad, terms.own = terms.reduced, None
            elif name in self._sparse:
                parameter.grad = average_sparse(parameter, self._comm_context)
            else:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                self._comm_context.average(parameter.grad)
            self._local.discard(name)

    def average_all(self) -> None:
        """Collective: average every gradient that any rank has left unreduced, as the end of DDP's backward does."""
        self._average(set(self._parameters))
        self._unwrap(self._parameters)
        self._direct = {}

    def require_averaged(self, stepping: Collection[int]) -> None:
        """Raise if these parameters, given by their ids, have gradients of this rank's alone.

        Collective, if the script has made some by calling submodules: they are averaged now, unless it has edited them.
        """
        direct, self._direct = {name: self._direct[name] for name in self.unreduced() if name in self._direct}, {}
        gradients: dict[str, Any] = {name: self._parameters[name].grad for name in direct}
        if names := {name for name, gradient in gradients.items() if version_of(gradient) == direct[name]}:
            self._average(names)
        for name in sorted(self._local):
            gradient = self._parameters[name].grad
            if id(self._parameters[name]) in stepping and (isinstance(gradient, Unaveraged) or gradient.any()):  # type: ignore[union-attr]
                raise UsageError(
                    f"The optimizer is about to step on a gradient of {name} that ranks have not averaged. Either the "
                    f"last backward ran under no_sync, or the step is made in a hook; or, under zero=0, the loss did "
                    f"not go through the model's forward and `.grad` was edited. Clip with autopar.clip_grad_norm_."
                )


def _shaped(part: Tensor, like: Tensor) -> Tensor:
    return part if part.shape == like.shape else part.view(like.shape)


def _unreadable(name: str, divider: str | None) -> str:
    why = f"{divider} sums it over the ranks' batches" if divider else "from zero=2 on it is reduced at once"
    what = (divider or "a pipeline").partition(" ")[2]
    return (
        f"The gradient of {name} is used after a backward under no_sync. DDP would give this rank's own, but {why}. "
        f"Use it after a backward outside no_sync, or train with zero=0 or 1 and no {what}."
    )


def _averaged(comm_context: CommContext, subject: int, gradient: Tensor | None) -> Tensor | None:
    """Collective: average a gradient from outside the model, for a parameter that is yet to be placed."""
    if gradient is None or returns_gradient():
        return None
    gradient = gradient.to_dense().clone(memory_format=torch.contiguous_format)
    comm_context.average(gradient, subject)
    return gradient


def _on_arrival(reference: weakref.ref[Gradients], name: str, gradient: Tensor | None) -> Tensor | None:
    return gradients.arrived(name, gradient) if (gradients := reference()) else None
