"""Follows the user's training loop: a call of the model, its backward, and the optimizer's step."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..capture import Call
from ..capture.state import tensor_slots
from ..errors import UsageError
from ..ir import Axis, Plan
from ..ir.values import Key, Sizes
from .agreement import Agreement, Planner, streams_of, trainable_fact
from .buffers import Buffers
from .comm_context import CommContext
from .executor import Executor, Run
from .gradients import Gradients
from .group import Team
from .invocation import Invocation
from .join import Join
from .layers import Layers
from .meeting import Batch, Meeting
from .peers import Peers
from .pipeline.invocation import ScheduledInvocation
from .pipeline.scale import LossScale
from .recorder import Activity
from .regions import Regions
from .sharded import on_parts, shard_state
from .steps import Steps
from .validation import Validator
from .validation.shortened import shortened
from .weights import Weights


class Engine:
    """Runs one compiled model on this rank, under any strategy. Making it is collective."""

    def __init__(self, planner: Planner, comm_context: CommContext, weights: Weights, placed: Plan) -> None:
        self.captures, self.planner, self.comm_context, self.weights = planner.captures, planner, comm_context, weights
        self.strategy, self.control, self.model = placed.strategy, comm_context.control, self.captures.settings.model
        mesh = comm_context.mesh
        self.pp_rank = mesh.coordinate(comm_context.rank, Axis.PIPELINE)
        #: The plan that placed the parameters, that of the latest call, and the latest that all ranks share.
        self.placed = self.latest = self.refresh_plan = placed
        self.latest_sizes: list[Sizes] = []
        self.executor = Executor(comm_context, weights, Regions(planner.lower))
        rounds, sparse = self.strategy.reduce_dtype is not None, self.captures.settings.sparse
        self.gradients = Gradients(weights.parameters, comm_context, rounds, sparse)
        slots, sync = tensor_slots(dict(self.model.named_modules())), placed.programs[self.pp_rank].sync_buffers
        self.buffers = Buffers(placed.buffers, slots, comm_context, functools.partial(_broadcast, self.executor, sync))
        self.agreement = Agreement(planner, comm_context)
        self.steps, self.loss_scale = Steps(), LossScale(comm_context)
        self._is_placed = planner.is_cut
        self._aliases = weights.count_aliases() if mesh.tensor * mesh.expert > 1 and not planner.is_cut else {}
        self.gathers = placed.gathers
        self.always_reduces = (self.strategy.zero >= 2 and placed.has_shards) or not mesh.data_axes
        self.always_meets = self.gathers or mesh.divides_model  # every call needs the other ranks
        validating = functools.partial(Validator, comm_context, self.executor.regions, self.strategy)
        self._unsplit, self._for_shortened = planner.unsplit(), planner.unsplit(apart=mesh.context > 1)
        self.validator = validating(self._unsplit, "", weights.whole, self.always_meets)
        self.layers = Layers(planner, self.executor.regions, comm_context.streams, validating)
        is_due, shares = self.validator.is_due, self.strategy.shared_batch
        self._peers = (
            Peers(planner, self.agreement, weights.edits, comm_context, is_due, shares) if mesh.divides_model else None
        )
        self.group = Team(comm_context, shares) if mesh.shares_layers else None

        self.join = Join(self)

        self.syncing = True
        self.only_loss = False  # the caller reads nothing else of a training call's output
        self.unsharded = False
        self.stepped = False  # since the last backward that reduced
        self.shows_own = False  # the last backward left this rank's own gradients in `.grad`
        self.trains_in_eval = False  # a backward has followed a call in evaluation mode
        self._synced = True  # the last training call was outside `no_sync`

        comm_context.connect(streams_of(placed))
        if self.buffers:
            self.buffers.sync()
        for register, method in (
            (register_optimizer_step_pre_hook, self._before_step),
            (register_optimizer_step_post_hook, self._after_step),
        ):
            weakref.finalize(self, register(_weakly(method)).remove)

    @contextlib.contextmanager
    def collectively(self, others_wait: bool = True) -> Iterator[None]:
        """Tell the other ranks of an error in here, since they would wait for this one."""
        try:
            yield
        except BaseException as error:
            if others_wait:
                self.control.fail(error)
            raise

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one call of the model, and return its output."""
        call = Call.of(args, kwargs, self.weights.parameters, self.comm_context.device.type)
        if self.only_loss and call.mode.grad and self.comm_context.mesh.pipeline == 1:
            call = dataclasses.replace(call, mode=call.mode._replace(only_loss=True))
        with self.join.forward(call):
            return self._forward(call)

    def _forward(self, call: Call) -> Any:
        syncs = self.syncing or self.comm_context.mesh.world_size == 1
        reduces = syncs or self.always_reduces or not call.mode.grad
        trains = call.mode.grad and (self.model.training or self.trains_in_eval)
        meets = self.always_meets or (trains and self._synced and bool(self.buffers))
        if self.always_meets:
            self.comm_context.recent.clear()
        self.validator.count_call()
        meeting = self._meet_or_refuse(call, reduces, meets)
        with self.collectively(meets):
            alike = self._follow_buffers(meeting.buffers)
            if self.group:
                self.group.compare_batches(meeting.batches[self.pp_rank])
            self._prepare_weights()
        while meeting.validates and self._validate(meeting):
            meeting = self._meet_or_refuse(call, reduces, self.always_meets)

        capture, executable = meeting.batches[self.pp_rank].capture, meeting.executables[self.pp_rank]
        invocation: Invocation | ScheduledInvocation
        with self.collectively(meets):
            self.latest, self.latest_sizes = executable.plan, meeting.sizes_at(self.pp_rank)
            if executable.plan.stages:  # its schedule runs backward too
                invocation = ScheduledInvocation(self, meeting, syncs, alike)
            else:
                invocation = Invocation(self, meeting, syncs, meets or trains)
                self.join.number(invocation)
            try:
                invocation.forward(meeting)
            except Exception:
                self.captures.failed(capture)
                raise
            self.captures.succeeded(capture)
            self.validator.count_use(capture)
            self._synced = syncs if trains else self._synced
            self.buffers.after_forward(syncs and call.mode.grad, sends_ahead=trains and not self.always_meets)
        output = invocation.output()
        for name in capture.freezes | invocation.frozen:
            self.weights.parameters[name].requires_grad_(False)
        return output

    def _meet_or_refuse(self, call: Call, reduces: bool, meets: bool) -> Meeting:
        with self.collectively(meets):
            self.control.check()
            self.weights.edits.refuse_ties()
            meeting = self._meet(call, reduces, meets)
        if meeting.refusal:  # every rank raises, so none waits, and the model stays usable
            raise meeting.refusal
        return meeting

    def _validate(self, meeting: Meeting) -> bool:
        """Hold this rank's capture against the eager model. Returns whether the call must be planned again."""
        batch, plan = meeting.batches[self.pp_rank], meeting.executables[self.pp_rank].plan
        with self.collectively(), self.comm_context.recorder.span("call", "validation", Activity.CALL):
            if self.group and self.validator.is_due(batch.capture):  # this rank runs it alone
                if shorter := shortened(batch.call, plan, batch.sizes):
                    return self.validator.validate_shortened(batch.capture, *shorter, self._for_shortened)
                plan = self._unsplit.plan(batch.capture, self._unsplit.own_order(batch.capture))
            return self.validator.validate(batch, plan)

    def _meet(self, call: Call, reduces: bool, meets: bool) -> Meeting:
        """Plan the batches that this rank works on: those of its peers, or its own. Collective, if it `meets`."""
        facts = {"gradients enabled": call.mode.grad, "training": self.model.training, **self.progress()}
        if self._peers:
            modes = {"autocast": str(call.mode.autocast), "outside no_sync": reduces, **trainable_fact(call.trainable)}
            pending = bool(self.gradients.unreduced())
            return self._peers.meet(call, {**facts, **modes}, reduces, pending, self.buffers.flags())
        capture, sizes = self.planner.capture(call)
        validates = self.validator.is_due(capture)
        if self.gathers:
            order = self.agreement.negotiate("forward", capture, facts, self.weights.edits, validates)
            validates = self.agreement.validates
        else:
            order = self.agreement.order_for(capture)
        executable, buffers = self.agreement.executable(capture, order, reduces, not reduces), None
        if meets and self.buffers:
            buffers = self.control.check_equal("forward", flags=self.buffers.flags(executable.touches_buffers)).result()
        by_layer = self.gathers and self.agreement.by_layer and not self.strategy.passes
        batches = [Batch(call, capture, sizes)]
        return Meeting(batches, [executable], order, buffers, by_layer=by_layer, validates=validates, planned=[capture])

    def _follow_buffers(self, flags: int | None) -> Collection[str]:
        """Take rank 0's buffers if they are due. Returns the names of those known to be equal on all ranks."""
        if flags is None:
            self.buffers.follow_alone()
            return ()
        return self.placed.buffers if self.buffers.follow(flags) else ()

    def follow_buffers(self, doing: str) -> None:
        """Collective: take rank 0's buffers now, if they are due."""
        self.buffers.follow(self.control.check_equal(doing, flags=self.buffers.flags()).result())

    def _prepare_weights(self) -> None:
        """Place the parameters if they have waited for a call to cut the model, and start refreshing stale ones."""
        if not self._is_placed:
            self.weights.refuse_new_aliases(self._aliases)
            self._is_placed = True
            self.placed = self.refresh_plan = self.planner.placement()
            with torch.inference_mode(False):
                self.weights.place(self.placed)
            self.comm_context.connect(streams_of(self.placed))
        if self.shows_own:
            self.weights.refuse_own_edits()
        self.refresh()

    def progress(self) -> dict[str, bool]:
        """The fact for ranks to compare in a header: whether the optimizer has stepped.

        A rank that skips a step would otherwise train on with other weights than the rest.
        """
        return {"whether optimizer.step() ran since the last backward": self.stepped}

    def refresh(self) -> None:
        """Start refreshing the whole copies of weights that were written. Collective, if there are any."""
        if stale := self.weights.stale():
            with self.collectively():
                self.weights.settle()
                edits = self.weights.edits
                edits.verify(
                    self.control.check_equal(
                        "the refresh of weights", {"written weights": stale}, edits.flags()
                    ).result()
                )
                if graph := self.refresh_plan.programs[self.pp_rank].refresh:
                    self.executor.run(graph, Run({}))
                self.weights.mark_refreshed()

    def _steps(self, optimizer: torch.optim.Optimizer) -> set[int]:
        own = {id(parameter) for parameter in self.weights.parameters.values()}
        return own.intersection(id(parameter) for group in optimizer.param_groups for parameter in group["params"])

    def _before_step(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Prepare a step, and return its arguments. A closure among them then checks the gradients when it ends."""
        if not (stepping := self._steps(optimizer)):
            return None
        if self.unsharded:
            raise UsageError("The optimizer cannot step inside autopar.unsharded(model). Leave that block first.")
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self.join.before_step(self.steps.number(optimizer), optimizer, callable(closure))
        shard_state(optimizer)
        if not callable(closure):
            self._start_updating(optimizer, stepping)
            is_sharded = self.comm_context.ledger.is_shared and not torch.compiler.is_compiling()
            return ((on_parts(optimizer), *args[1:]), kwargs) if is_sharded else None

        def checked(*given: Any, **options: Any) -> Any:
            self.comm_context.ledger.stepping = False
            loss = closure(*given, **options)
            self._start_updating(optimizer, stepping)
            return loss

        return ((args[0], checked, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": checked})

    def _start_updating(self, optimizer: torch.optim.Optimizer, stepping: Collection[int]) -> None:
        self.gradients.require_averaged(stepping)
        self.comm_context.recent.clear()
        self.steps.begin(optimizer)
        self.comm_context.ledger.stepping = True

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._steps(optimizer):
            self.steps.end(optimizer)
            self.comm_context.ledger.stepping = False
            self.stepped, self.shows_own = True, False
            self.refresh()


def _broadcast(executor: Executor, graph: Any, tensors: dict[Key, Any]) -> None:
    executor.run(graph, Run(tensors))


def _weakly(method: Any) -> Any:
    """Wrap a method so as to hold its object weakly: optimizer hooks are global, and must not keep a model alive."""
    reference = weakref.WeakMethod(method)
    return lambda *args: bound(*args) if (bound := reference()) else None
