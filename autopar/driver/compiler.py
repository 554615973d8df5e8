"""Joins capture to the passes: from a model and a call to a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import fx, nn

from ..capture import Call, Capture, Captures, Settings
from ..capture.quantised import is_packed
from ..capture.ties import find_ties
from ..capture.tracing.subject import is_sparse
from ..cost.hardware import Hardware, default_hardware
from ..cost.step import predict
from ..ir import Mesh, Parameter, Plan, Role
from ..ir.order import Order
from ..ir.pipeline import Staging
from ..ir.plan import Thrift
from ..ir.values import Sizes, describe
from ..ir.variants import Variant
from ..passes import Instrument, hold_to_placement, run_passes
from ..passes.graph.chunks import run_in_chunks
from ..passes.graph.split import CannotSplit
from ..passes.lowering.specialize import usual_variants
from ..passes.stages.request import requested
from ..strategy import Strategy
from .budget import Load, check_resting, excess, fit_schedule, refit, sparing, spent, within_limit
from .joints import JointCaptures
from .phases import Phases, dry_run, with_own_trace
from .refusals import refuse_opaque_root, refuse_undividable, refuse_unschedulable, refuse_writes_through
from .thrift import thriftiest_needed


class Compiler:
    """Makes the plans of one model. It needs no process group and no device.

    Unless it `refuses`, a plan may exceed `memory_limit`: a search wants to know by how much.
    The plans are for the `member` of a tensor group, and the one of an expert group, that `rank` is.
    """

    def __init__(
        self,
        captures: Captures,
        strategy: Strategy,
        mesh: Mesh,
        node_size: int | None = None,
        hardware: Hardware | None = None,
        choice: Any = None,
        refuses: bool = True,
        rank: int = 0,
    ) -> None:
        settings = captures.settings
        self.captures = captures.variant(pipelined=True, outputs=strategy.outputs) if mesh.pipeline > 1 else captures
        #: The memory that parameters share with other tensors.
        self.ties = find_ties(settings.model)
        refuse_undividable(self.ties, settings, mesh)
        tied = {name for tie in self.ties for name in tie} | settings.sparse
        if strategy.zero < 3:  # their optimizer state, which is all that would be sharded, does not exist
            tied |= {name for name, parameter in settings.parameters.items() if is_packed(parameter)}
        parameters = {
            name: Parameter(name, tuple(p.shape), p.dtype, p.requires_grad, p.dtype, p.dtype, tied=name in tied)
            for name, p in settings.parameters.items()
        }
        buffers = {name: describe(Role.STATE, name, buffer) for name, buffer in settings.model.named_buffers()}
        self._names, self._weights, self._refuses = list(parameters), settings.parameters, refuses
        hardware = hardware or default_hardware(settings.device)
        self._blank = Plan(strategy, mesh, parameters, buffers, node_size=node_size, hardware=hardware, choice=choice)
        self._blank.staging, self.mesh = requested(strategy) if mesh.pipeline > 1 else None, mesh
        self._must_split = bool(self.staging and self.staging.microbatches)
        self.phases = Phases.of(strategy.passes)
        # A tensor group's members must cut the same stages and recompute the same, so the first one's plans decide.
        self._rank, self._member = rank, rank % mesh.tensor
        self._deciding = 0 if strategy.memory_limit or mesh.pipeline > 1 else rank
        self._own_fronts: WeakKeyDictionary[Capture, Plan] = WeakKeyDictionary()
        self._joints = JointCaptures(self._member)
        self._fronts: WeakKeyDictionary[Capture, Plan] = WeakKeyDictionary()
        self._admitted: WeakKeyDictionary[Capture, list[Load]] = WeakKeyDictionary()
        self._successors: WeakKeyDictionary[Capture, Capture] = WeakKeyDictionary()
        self._unsplittable: WeakSet[Capture] = WeakSet()
        self._placed: Plan | None = None
        self.instruments: list[Instrument] = []

    @property
    def staging(self) -> Staging | None:
        return self._blank.staging

    @property
    def is_cut(self) -> bool:
        """Whether the stages and the splits are known."""
        return self._blank.is_cut

    def capture(self, call: Call) -> tuple[Capture, Sizes]:
        """Return the capture that runs a call, and what its symbols stand for. Refuses a call that cannot run."""
        capture, sizes = self._split_if_possible(call)
        if self.staging and call.trains:
            refuse_unschedulable(capture, self.captures.settings)
            self._keep_stages(capture)  # the first training call settles the schedule
        return self._admit(capture, sizes), sizes

    def capture_to_plan(self, call: Call) -> Capture:
        """Return the capture of a training call that will not run, and assign owners as its first call would."""
        if self.staging:
            return self.capture(call)[0]
        capture, _ = self.captures.get(call)
        if self._blank.strategy.partition != "rows":
            self.assign_owners_in([name for group in self.own_order(capture).forward for name in group])
        return capture

    def cut(self, call: Call) -> None:
        """Cut a pipeline's stages and split the layers for training, even if this call only evaluates."""
        with torch.inference_mode(False):
            self._keep_stages(self._split_if_possible(replace(call, mode=call.mode._replace(grad=True)))[0])

    def _split_if_possible(self, call: Call) -> tuple[Capture, Sizes]:
        """Capture a call for microbatches, if the schedule has room for them.

        Unless the strategy fixes their number, a batch that cannot be split stays whole.
        """
        strategy, staging = self._blank.strategy, self.staging
        if staging and call.trains and staging.microbatches != self.mesh.pipeline:
            capture, sizes = self.captures.variant(splits=True).get(call)
            if self._must_split or (capture.output is not None and capture not in self._unsplittable):
                try:
                    self._through_regions(capture)
                    return capture, sizes
                except CannotSplit:
                    if self._must_split:
                        raise
                    self._unsplittable.add(capture)
        capture, sizes = self.captures.get(call)
        refuse_opaque_root(capture, strategy)
        return capture, sizes

    def _keep_stages(self, capture: Capture) -> None:
        """Keep the splits, the stages and the schedule that were chosen for this capture, for all later ones."""
        if not self.is_cut or (self.staging and not self.staging.settled):
            front = self._through_regions(capture)
            self._blank.staging, self._blank.splitting = front.staging, front.splitting
            self._blank.experts, self._blank.token_chunks = front.experts, front.token_chunks
            self._forget_plans()
            self._fronts[capture] = front
            if self._placed and front.strategy.passes:  # plugins are held to the placement, which the cut has changed
                self.placement()

    def assign_owners_in(self, names: Sequence[str]) -> None:
        """Owners are assigned to these parameters first, in this order. Call it before `placement`."""
        blank = self._blank.parameters
        self._blank.parameters = {name: blank[name] for name in (*names, *blank)}
        self._forget_plans()

    def _forget_plans(self) -> None:
        for plans in (self._fronts, self._own_fronts, self._joints.plans):
            plans.clear()

    def placement(self) -> Plan:
        """The plan without a call: where the parameters live, and how weights and buffers are kept in line."""
        plan = self._blank.copy()
        run_passes(plan, self.phases.splitting + self.phases.front + self.phases.back, self.instruments)
        self._placed = plan
        check_resting(plan)
        return plan

    def unplanned(self, capture: Capture, rank: int | None = None) -> Plan:
        """The plan for a capture, before any pass."""
        plan, rank = self._blank.copy(), self._deciding if rank is None else rank
        plan.member, plan.expert_member = rank % self.mesh.tensor, rank % self.mesh.expert
        plan.trace = plan.captured = capture.trace
        refuse_writes_through(self.ties, capture)
        refuse_opaque_root(capture, plan.strategy)
        for name, trainable in zip(self._names, capture.trainable):
            plan.parameters[name] = replace(plan.parameters[name], trainable=trainable)
        return plan

    def _front_plan(self, capture: Capture, thrift: Thrift, staging: Staging | None, rank: int | None = None) -> Plan:
        plan = replace(self.unplanned(capture, rank), staging=staging, thrift=thrift)
        run_passes(plan, self.phases.splitting + self.phases.front, self.instruments)
        return plan

    def _attempts(self, capture: Capture) -> Callable[[Thrift, Staging | None], Plan]:
        """Return a function that makes a capture's front plans. They share one split, unless a dump shows it."""
        if self.instruments:
            return partial(self._front_plan, capture)
        split = self.unplanned(capture)
        run_passes(split, self.phases.splitting)

        def attempt(thrift: Thrift, staging: Staging | None) -> Plan:
            plan = replace(with_own_trace(split), staging=staging, thrift=thrift)
            run_passes(plan, self.phases.front)
            return plan

        return attempt

    def _through_regions(self, capture: Capture) -> Plan:
        if capture not in self._fronts:
            if not self._blank.strategy.memory_limit:
                plan = self._front_plan(capture, Thrift(), self.staging)
            else:
                plan = self._fitted(capture, holds_gradients=False)
                plan.order = within_limit(plan, self.dry_run) if self._refuses else spent(plan, self.dry_run)[0]
            self._fronts[capture] = plan
        return self._fronts[capture]

    def _fitted(self, capture: Capture, holds_gradients: bool) -> Plan:
        """The front plan that gives up least to fit the limit at the capture's example, or else the leanest."""
        strategy: Any = self._blank.strategy
        policy, attempt = strategy.recompute if capture.trace.trains else "none", self._attempts(capture)

        def scheduled(staging: Staging | None, thrift: Thrift) -> Plan:
            plan = attempt(thrift, staging)
            if staging and not staging.settled:  # the first plan chooses the schedule, for the limit
                return fit_schedule(plan, staging, partial(attempt, thrift), self.dry_run)
            return plan

        over = partial(excess, finish=self.dry_run, load=Load({}, holds_gradients))
        plan = thriftiest_needed(partial(scheduled, self.staging), over, policy, strategy.memory_limit)
        if policy != "auto" or not (self.staging and plan.staging and plan.staging.forgone) or self.staging.settled:
            return plan
        # Ranks would idle for want of memory. It may cost less to recompute, until a faster schedule fits.
        least = predict(self.dry_run(plan)).step_seconds
        for schedule, without_recomputing in plan.staging.forgone:
            if without_recomputing * strategy.assumed_accumulation < least:
                staging = replace(self.staging, schedule=schedule, microbatches=plan.microbatches)
                rival = thriftiest_needed(partial(scheduled, staging), over, policy, strategy.memory_limit)
                if over(rival) <= 0 and (seconds := predict(self.dry_run(rival)).step_seconds) < least:
                    plan, least = rival, seconds
        return plan

    def _admit(self, capture: Capture, sizes: Sizes) -> Capture:
        """Hold a call to `memory_limit`, if it may need more than earlier ones. `own_order` may then keep less.

        Returns the capture to run. If more must be recomputed, that is a copy with plans of its own, since the backward
        of an earlier call may yet need the old ones.
        """
        if not (self._refuses and self._blank.strategy.memory_limit):
            return capture
        sizes = {symbol: size for symbol, size in sizes.items() if symbol not in capture.scalars}
        load = Load(sizes, capture.trace.trains and any(weight.grad is not None for weight in self._weights.values()))
        current = self._successors.get(capture, capture)
        front = self._through_regions(current)
        admitted = self._admitted.setdefault(current, [Load(current.trace.example_sizes, False)])
        if any(load.within(known) for known in admitted):
            return current
        if self._blank.strategy.recompute in ("auto", "full") and excess(front, self.dry_run, load) > 0:
            symbols = {
                s: replace(each, example=sizes.get(s, each.example)) for s, each in capture.trace.symbols.items()
            }
            successor = replace(capture, trace=replace(capture.trace, symbols=symbols))
            leaner = self._fitted(successor, load.holds_gradients)
            if leaner.thrift != front.thrift:
                leaner.order = refit(replace(leaner, order=sparing(leaner)), self.dry_run, load)
                self._fronts[successor], self._admitted[successor], self._successors[capture] = (
                    leaner,
                    [load],
                    successor,
                )
                return successor
        front.order = refit(front, self.dry_run, load)
        self._admitted[current] = [load, *(known for known in admitted if not known.within(load))]
        return current

    def outline(self, capture: Capture) -> Plan:
        """The plan as far as its regions."""
        return self._through_regions(capture).copy()

    def dry_run(self, plan: Plan) -> Plan:
        """Finish a plan that has its regions, only to cost it."""
        return dry_run(plan, self.phases.back)

    def together(self, captures: Sequence[Capture]) -> Capture:
        """Return what to plan for the calls of a tensor group's members."""
        return self._joints.of(captures) if self._blank.own_batches else captures[0]

    def _of_member(self, capture: Capture) -> Plan:
        """This member's plan for one call, as far as its regions."""
        first = self._through_regions(capture)
        cuts = [split.cut for split in first.experts.splits.values()] if first.experts else []
        counts = [
            [cut.local_size(each) for cut in cuts] for each in (first.expert_member, self._rank % self.mesh.expert)
        ]
        if first.member == self._member and counts[0] == counts[1]:
            return first
        if capture not in self._own_fronts:
            self._own_fronts[capture] = self._front_plan(capture, first.thrift, first.staging, self._rank)
        return self._own_fronts[capture]

    def _of_group(self, capture: Capture) -> Plan:
        """This member's plan for all the calls that a capture stands for, as far as its regions."""
        if not self._blank.own_batches:
            return self._of_member(capture)
        if capture not in self._joints.plans:
            batches = tuple(map(self._of_member, self._joints.members(capture, self.mesh.tensor)))
            plan = replace(batches[self._member].copy(), batches=batches)
            run_passes(plan, self.phases.back[:1])
            self._joints.plans[capture] = plan
        return self._joints.plans[capture]

    def own_order(self, capture: Capture) -> Order:
        if self.mesh.tensor == self.mesh.expert == 1:
            return self._through_regions(capture).order
        spares = (self._through_regions(each).order.spare for each in self._joints.members(capture, 1))
        return replace(self._of_group(capture).order, spare=min((s for s in spares if s is not None), default=None))

    def plan(self, capture: Capture, order: Order, reduces: bool = True, accumulates: bool = False) -> Plan:
        plan = self._of_group(capture).copy()
        plan.order, plan.reduces, plan.accumulates = order, reduces, accumulates
        if self.instruments:
            plan.variants = {variant: fx.Graph() for variant in usual_variants(plan)}
        run_passes(plan, self.phases.back + self.phases.lowering, self.instruments)
        plan.variants = {}
        if self._placed and plan.strategy.passes:
            hold_to_placement(plan, self._placed)
        return plan

    def unsplit(self, apart: bool = False) -> Compiler:
        """Return the compiler for whole layers, sequences and sets of experts, whose regions one rank can run alone.

        If that rank has room only for its share of the activations, it recomputes layers. It has the same captures,
        or keeps its own `apart` from them.
        """
        strategy = self._blank.strategy
        if not self.mesh.shares_layers:
            return self
        changes: dict[str, Any] = {"tensor": 1, "shared_batch": False, "memory_limit": None}
        if strategy.shared_batch or strategy.memory_limit:
            changes |= {"recompute": "full", "recompute_layers": ()}
        mesh = self.mesh._replace(tensor=1, context=1, expert=1)
        whole = Compiler(self.captures, replace(strategy, **changes), mesh, hardware=self._blank.hardware)
        whole.captures = self.captures.apart() if apart else self.captures
        return whole

    def for_layer(
        self, path: str, forward: Callable[..., Any], parameters: dict[str, nn.Parameter], fuses: bool
    ) -> Compiler:
        """Return the compiler for a layer that eager code calls. Its plans are for this rank alone."""
        outer, strategy = self.captures.settings, self._blank.strategy
        module, dtype = outer.model.get_submodule(path), outer.compute_dtype
        settings = Settings(module, forward, parameters, outer.device, compute_dtype=dtype, is_layer=True, fuses=fuses)
        if any(map(is_sparse, module.modules())):
            settings = replace(settings, opaque=("",))
        recompute = strategy.recompute if path in (strategy.recompute_layers or [path]) else "none"
        own = Strategy(zero=0, compute_dtype=dtype, recompute=recompute, backend=strategy.backend)
        return Compiler(Captures(settings), own, Mesh(1, 1, 1), hardware=self._blank.hardware)

    run_in_chunks = staticmethod(run_in_chunks)

    def lower(self, variant: Variant, fuses: bool = True) -> fx.Graph:
        """Run the lowering passes on one variant of a region, and return its verified graph."""
        plan = Plan(self._blank.strategy, self.mesh, {}, variants={variant: fx.Graph()})
        run_passes(plan, [step for step in self.phases.lowering if fuses or step.name != "fuse_kernels"])
        return plan.variants[variant]
