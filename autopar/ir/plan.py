"""A plan: everything that the passes decide, and all that the runtime follows."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from ..strategy import Strategy
from ..torch_compat.graphs import copy_node
from .aten import Trace
from .cuts import Split
from .order import Order
from .pipeline import Stage, Staging
from .placement import Axis, Layout, Mesh, Owned, Partial, Placements, Replicate
from .region import Region
from .values import Role, Value
from .variants import Variant


@dataclass(frozen=True)
class Parameter:
    """One of the model's parameters. Tied parameters are one, under their first name."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    trainable: bool
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype
    #: Where the optimizer's state, and the part of the parameter that it updates, live.
    state: Placements = field(default_factory=Placements)
    #: Where the reduced gradient's memory lives.
    gradient: Placements = field(default_factory=Placements)
    #: Where the weight lives between uses.
    weight: Placements = field(default_factory=Placements)
    #: It shares memory with another tensor of the model, or has sparse gradients, and so stays whole on every rank.
    tied: bool = False
    #: Whether the updated part, with its gradient and its state, lies in host memory; and the weight between uses.
    state_on_host: bool = False
    weight_on_host: bool = False

    def value(self, role: Role, dtype: torch.dtype, placements: Placements) -> Value:
        return Value(role, self.name, self.member_shape, dtype, placements)

    @property
    def member_shape(self) -> tuple[int, ...]:
        """The shape of what the fullest member of a tensor group holds."""
        return split.local_shape(self.shape, 0) if isinstance(split := self.state.tensor, Split) else self.shape

    @property
    def nbytes(self) -> int:
        """The size of the whole weight, as regions read it."""
        return int(self.value(Role.WEIGHT, self.compute_dtype, self.weight).nbytes)

    def layout(self, mesh: Mesh) -> Layout:
        """Which part of it each rank updates."""
        return Layout(mesh, self.state, self.shape, self.state_on_host)

    @property
    def sharded(self) -> bool:
        """Whether a rank keeps only its part of the weight, or none on its device, so that a graph must gather it."""
        return self.weight.shard != Replicate() or self.weight_on_host

    def updated(self, role: Role = Role.WEIGHT) -> Value:
        """The part that a rank updates, or its gradient."""
        return replace(self.value(role, self.dtype, self.state), on_host=self.state_on_host)

    def resting(self) -> Value:
        """The weight as it lies between uses."""
        return self.value(Role.WEIGHT, self.compute_dtype, self.weight) if self.mirrored else self.updated()

    @property
    def whole(self) -> Value:
        """The weight as regions read it, on the pipeline ranks that hold it."""
        return self.value(
            Role.WEIGHT, self.compute_dtype, Placements(pipeline=self.state.pipeline, tensor=self.state.tensor)
        )

    @cached_property
    def mirrored(self) -> bool:
        """Whether ranks keep a copy, unsharded or on the device, which they refresh from the parts after an update."""
        return self.weight != self.state or self.weight_on_host != self.state_on_host


class Progress(Flag):
    """What the passes have established so far, and the verifier holds them to from then on."""

    REGIONS = auto()
    COLLECTIVES = auto()
    FREES = auto()
    LOWERED = auto()
    BATCHES = auto()  # those of a tensor group's members are interleaved


class Thrift(NamedTuple):
    """What a plan gives up to fit `memory_limit`."""

    #: Backward computes at least this many bytes of activations again. With None, what is nearly free.
    recomputed: int | None = None
    chunks_layers: bool = False  # MLPs run in chunks of tokens
    whole_layers: bool = False  # they are recomputed as under "full", in place of ops chosen by cost


class WeightSplits(NamedTuple):
    """The split of each weight that has one, and for each other matrix why it has none. Both by name."""

    splits: Mapping[str, Split]
    reasons: Mapping[str, str]


@dataclass
class Program:
    """What one pipeline rank runs, in every replica and shard. Each graph's output is a dict by `Key`."""

    forward: fx.Graph | None = None
    backward: fx.Graph | None = None
    refresh: fx.Graph | None = None  # starts after an update, to refill unsharded copies; forward holds its waits
    sync_buffers: fx.Graph | None = None  # fills the tensors that it is given with rank 0's buffers
    #: Every region, in the order in which they must run: random ops and opaque modules depend on it.
    regions: list[Region] = field(default_factory=list)
    #: In a pipeline, the graphs of this pipeline rank's stages, which forward calls.
    bodies: dict[str, fx.Graph] = field(default_factory=dict)

    def entries(self) -> dict[str, fx.Graph]:
        return {name: graph for name, graph in vars(self).items() if isinstance(graph, fx.Graph)} | self.bodies

    def computing(self) -> dict[str, fx.Graph]:
        """The graphs that run regions or call bodies, by name."""
        return {name: graph for name, graph in self.entries().items() if name not in ("refresh", "sync_buffers")}

    def copy(self) -> Program:
        graphs = {name: copy_graph(graph) for name, graph in self.entries().items()}
        bodies = {name: graphs.pop(name) for name in self.bodies}
        return replace(self, regions=list(self.regions), bodies=bodies, **graphs)


@dataclass
class Plan:
    """A model's parallel form, for one kind of call. It is the same on every rank that runs the same graph."""

    strategy: Strategy
    mesh: Mesh
    #: In the order of first use if that is known, else in the model's own. Owners are assigned in this order.
    parameters: dict[str, Parameter]
    buffers: dict[str, Value] = field(default_factory=dict)
    #: None in the plan that places the parameters before the first call.
    trace: Trace | None = None
    programs: list[Program] = field(default_factory=list)
    #: What the ranks have agreed on. `form_regions` fills in the graph's own order.
    order: Order = field(default_factory=Order)
    node_size: int | None = None
    reduces: bool = True  # False under `no_sync`: backward leaves its gradients pending
    accumulates: bool = False  # backward adds to pending gradients
    hardware: Any = None  # the `cost.hardware.Hardware` for which passes weigh their choices
    choice: Any = None  # the `search.choice.Choice`, if a search found the strategy
    staging: Staging | None = None  # None without a pipeline
    stages: tuple[Stage, ...] = ()
    progress: Progress = field(default_factory=lambda: Progress(0))
    #: The sharded weights that stay gathered from forward to backward, or between the calls of a stage's bodies.
    kept: frozenset[str] = frozenset()
    #: The graphs that the lowering passes rewrite. The runtime asks for each as it first runs; a dump, for all.
    variants: dict[Variant, fx.Graph] = field(default_factory=dict)
    thrift: Thrift = field(default_factory=Thrift)
    #: The member of a tensor group that the plan is for, and how the group splits the weights, which is fixed once.
    member: int = 0
    splitting: WeightSplits | None = None
    #: Likewise for an expert group.
    expert_member: int = 0
    experts: WeightSplits | None = None
    token_chunks: int | None = None  # in which a layer's tokens travel to its experts
    #: If each member feeds its own batch: this member's plan for each of those, as far as its regions.
    batches: tuple[Plan, ...] = ()
    captured: Trace | None = None  # `trace` as it was before any pass

    def __str__(self) -> str:
        from .text import plan_text  # which imports this module

        return plan_text(self)

    def graphs(self) -> Iterator[fx.Graph]:
        """Every graph of every program."""
        for program in self.programs:
            yield from program.entries().values()

    @property
    def on_host(self) -> bool:
        """Whether the plan is for CPUs."""
        return self.hardware is None or self.hardware.device == "cpu"

    @property
    def is_cut(self) -> bool:
        """Whether the stages and the splits are known. Until they are, parameters stay whole."""
        has_stages = self.staging is None or bool(self.staging.placement)
        splits = (self.mesh.tensor, self.splitting), (self.mesh.expert, self.experts)
        return has_stages and all(members == 1 or known is not None for members, known in splits)

    @property
    def own_batches(self) -> bool:
        """Whether a tensor group works on a batch of each member's."""
        return self.mesh.tensor > 1 and not self.strategy.shared_batch

    @property
    def gathers(self) -> bool:
        """Whether graphs gather weights for each use."""
        return self.strategy.zero == 3 and (self.has_shards or "weights" in self.strategy.offload)

    @property
    def has_shards(self) -> bool:
        return self.mesh.shard > 1 or (self.mesh.expert > 1 and self.mesh.expert_shard > 1)

    def split_of(self, name: str) -> Split | None:
        """How a tensor or an expert group splits a weight."""
        return next(
            (each.splits[name] for each in (self.experts, self.splitting) if each and name in each.splits), None
        )

    @property
    def window(self) -> int:
        """The most bytes of weights that one region is first to read: the unit in which overlap is measured."""
        return max((sum(self.parameters[name].nbytes for name in group) for group in self.order.forward), default=0)

    @property
    def trains(self) -> bool:
        """Whether a pipeline's stages have a backward."""
        return any(stage.gradients for stage in self.stages)

    @property
    def microbatches(self) -> int:
        """The number of microbatches that a pipeline runs in this call. Evaluation splits no batch."""
        return (self.trains and self.staging and self.staging.microbatches) or self.mesh.pipeline

    def at(self, position: int) -> Plan:
        """A view of the plan with only the parameters that one pipeline rank holds, and no trace."""
        held = {
            name: parameter
            for name, parameter in self.parameters.items()
            if not isinstance(holders := parameter.state.pipeline, Owned) or position in holders.indices
        }
        groups = (tuple(name for name in group if name in held) for group in self.order.forward)
        order = replace(self.order, forward=tuple(filter(None, groups)))
        return replace(self, parameters=held, trace=None, order=order)

    def summed(self, name: str) -> Value:
        """A parameter's gradient, as a pipeline rank has summed it over microbatches."""
        parameter = self.parameters[name]
        holders = parameter.state.pipeline
        shared = isinstance(holders, Owned) and len(holders.indices) > 1
        placements = self.unreduced_of(parameter).having(Axis.PIPELINE, Partial() if shared else holders)
        return parameter.value(Role.GRADIENT, parameter.dtype, placements)

    def layout(self, value: Value) -> Layout:
        return Layout(self.mesh, value.placements or Placements(), tuple(map(int, value.shape)))

    @property
    def unreduced(self) -> Placements:
        """The placements of a gradient as a region computes it, unless its weight is split."""
        placements = Placements(tensor=Partial()) if self.mesh.tensor > 1 else Placements()
        for axis in self.mesh.data_axes:
            placements = placements.having(axis, Partial())
        return placements

    def unreduced_of(self, parameter: Parameter) -> Placements:
        split = parameter.state.tensor
        if parameter.state.of_experts:
            return Placements(**dict.fromkeys(self.mesh.folded(parameter.state).data_axes, Partial()), tensor=split)
        return self.unreduced.having(Axis.TENSOR, split) if isinstance(split, Split) else self.unreduced

    def copy(self) -> Plan:
        """A plan that passes can rewrite without touching this one. Regions and the trace are shared."""
        plan = copy.copy(self)
        plan.parameters, plan.programs = dict(self.parameters), [program.copy() for program in self.programs]
        plan.variants = dict(self.variants)
        return plan


def copy_graph(graph: fx.Graph) -> fx.Graph:
    result, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        copies[node] = copy_node(result, node, (node.args, node.kwargs), copies.__getitem__)
        copies[node].meta.update(node.meta)
    return result
