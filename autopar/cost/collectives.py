"""What a collective sends, how long it takes, and the memory that it needs on the way.

It follows the transports: messages between pairs on a CPU and in two-level collectives, else the backend's rings.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..distributed.transport.gloo import PACKED_BYTES
from ..distributed.transport.nccl import JOINED_BYTES
from ..ir import Axis, Collective, Kind, Mesh, Owned, Placements, Replicate, Step, Value
from ..ir.cuts import Split
from ..ir.deals import Dealt
from ..ir.packing import small_tensors
from ..ir.placement import Layout
from ..ir.redistribution import Delivery, Redistribution
from .hardware import Hardware, Link

__all__ = ["Leg", "Traffic", "link_along", "local_elements", "redistribution_traffic", "traffic"]

#: Slicing, copying and summing a tensor of a bucket takes about this many ops.
_OPS_PER_TENSOR = 8
#: And making room for a small one, and copying it into its table and out.
_OPS_IN_TABLE = 2


class Leg(NamedTuple):
    """A stretch of a collective: it occupies a link, and its result arrives `latency` later."""

    link: str
    seconds: float
    latency: float


@dataclass
class Traffic:
    """The cost of one collective: its time on the links, the bytes sent, its scratch memory and the host's time."""

    legs: list[Leg] = field(default_factory=list)
    #: Bytes that every rank sends, and those that the owner at each index of the shard axis sends on top.
    sent: int = 0
    owners_sent: Counter[int] = field(default_factory=Counter)
    scratch: int = 0  # bytes
    casts: list[int] = field(default_factory=list)  # the part of it that holds tensors packed, or in the wire's dtype
    host_seconds: float = 0  # taken from computation


def local_elements(value: Value, mesh: Mesh, member: int) -> int:
    """How many of a value's elements the rank at index `member` of the shard axis holds.

    Where a dimension is cut, the first rank's part stands for all.
    """
    if value.placements is None:
        return int(math.prod(value.shape))
    if isinstance(placement := value.placements.shard, Owned):
        return int(math.prod(value.shape)) if member in placement.indices else 0
    return math.prod(_layout(value, mesh).local_shape(0))


def _layout(value: Value, mesh: Mesh) -> Layout:
    """A value's layout along the shard axis alone."""
    placement = value.placements.shard if value.placements else Replicate()
    return Layout(Mesh(shard=mesh.folded(value.placements).shard), Placements(shard=placement), value.shape)


def link_along(mesh: Mesh, axis: Axis, hardware: Hardware) -> Link:
    """The slowest link between two ranks of an axis, which sets the pace."""
    return hardware.intra if mesh.size(axis) * mesh.stride(axis) <= hardware.node_size else hardware.inter


def traffic(collective: Collective, mesh: Mesh, hardware: Hardware, member: int = 0) -> Traffic:
    """Estimate a collective's cost. `member` is the shard axis's index of the rank whose memory is counted."""
    result, size = Traffic(), collective.dtype.itemsize
    values = collective.results if collective.reduces else collective.operands
    ends = collective.operands if collective.reduces else collective.results
    if small := small_tensors(collective, mesh):
        table = (sum(int(math.prod(values[place].shape)) for place in small),)
        alone = sorted(set(range(len(values))).difference(small))
        values = (*(values[place] for place in alone), replace(values[small[0]], shape=table))
        # The table is a copy whatever its dtype, and so counts as a cast.
        ends = (*(ends[place] for place in alone), replace(ends[small[0]], shape=table, dtype=None))
    wholes = [int(math.prod(value.shape)) * size for value in values]
    parts = [local_elements(value, mesh, member) * size for value in values]
    for whole, value, end in zip(wholes, values, ends):
        is_cast, is_packed = end.dtype != collective.dtype, _layout(value, mesh).dim > 0
        if is_packed and collective.reduces:  # a gather packs and casts into one buffer
            result.casts += [int(end.nbytes), local_elements(value, mesh, member) * size]
        if is_cast or (is_packed and not collective.reduces):
            result.casts.append(whole)
    cast = sum(result.casts)
    result.host_seconds = (len(values) * _OPS_PER_TENSOR + len(small) * _OPS_IN_TABLE) * hardware.op_seconds
    # A gather first copies the rank's own part into the whole, unless it lies there already.
    copied = 3 * cast + (0 if collective.reduces or collective.in_place else 2 * sum(parts))
    for step in collective.steps:
        group = _Group(step, mesh, hardware)
        if group.members == 1:
            continue
        if step.kind is Kind.ALL_REDUCE:
            wholes = wholes if step.axis in (Axis.SHARD, Axis.EXPERT_SHARD) else parts
            spans = [-(-whole // size // group.members) * size for whole in wholes]
            group.rows(result, wholes, spans, reduces=True, in_place=True)
            group.rows(result, wholes, spans, reduces=False, in_place=True)
        elif step.kind in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER):
            spans = parts
            group.rows(result, wholes, spans, step.kind.reduces, collective.in_place or bool(cast))
        else:
            spans = parts
            owned: Counter[int] = Counter()
            for whole, value in zip(wholes, values):
                placement = value.placements.on(step.axis) if value.placements else None
                owned[placement.indices[0] if isinstance(placement, Owned) else 0] += whole
            group.owners(result, owned, wholes, step.kind.reduces, member, collective.in_place or bool(cast))
        if step.kind.reduces and group.pairwise:
            copied += sum(spans) * group.members  # summing what each peer sent, while it is in the cache
    result.scratch += cast
    result.host_seconds += copied / hardware.update_bandwidth
    return result


def redistribution_traffic(
    step: Step, moved: Redistribution, nbytes: int, mesh: Mesh, hardware: Hardware, member: int
) -> Traffic:
    """Estimate what moving an activation of so many bytes costs one member of a group."""
    result, group = Traffic(host_seconds=_OPS_PER_TENSOR * hardware.op_seconds), _Group(step, mesh, hardware)
    span = -(-nbytes // group.members)
    if isinstance(moved, Delivery):  # `nbytes` are the member's own
        result.sent += nbytes - span
        group.exchange(result, nbytes - span, 1)
        result.host_seconds += 2 * span / hardware.update_bandwidth
        return result
    if step.kind in (Kind.REDUCE_SCATTER, Kind.ALL_REDUCE):
        group.rows(result, [nbytes], [span], reduces=True, in_place=False)
    if step.kind in (Kind.ALL_GATHER, Kind.ALL_REDUCE):
        group.rows(result, [nbytes], [span], reduces=False, in_place=False)
    if step.kind is Kind.ALL_TO_ALL:
        group.rows(result, [span], [-(-span // group.members)], reduces=False, in_place=False)
    if isinstance(moved.source, Dealt) or isinstance(moved.target, Dealt):  # the parts travel in tables
        copied = 2 * span if step.kind is Kind.ALL_TO_ALL else nbytes
        result.scratch += copied
        result.host_seconds += 2 * copied / hardware.update_bandwidth
    if holders := next((each for each in (moved.source, moved.target) if isinstance(each, Owned)), None):
        (owner,), each = holders.indices, span if step.kind is Kind.GATHER else nbytes
        group.owners(result, Counter({owner: each}), [each], step.kind is not Kind.BROADCAST, member, in_place=True)
        result.sent += result.owners_sent[member]
    if isinstance(moved.source, Split) and (holders is None or member in holders.indices):
        result.scratch += nbytes  # the parts arrive in a table, from which they are copied into place
    result.host_seconds += 2 * span / hardware.update_bandwidth
    return result


class _Group:
    def __init__(self, step: Step, mesh: Mesh, hardware: Hardware) -> None:
        self.step, self.hardware, self._stride = step, hardware, mesh.stride(step.axis)
        self.members = len(step.members) if step.members else mesh.size(step.axis)
        self.pairwise = hardware.device == "cpu" or step.node_size is not None
        self.neighbours = max(1, min(self.members, hardware.node_size // self._stride))  # itself included
        self.nodes = -(-self.members // self.neighbours)

    def _terms_at_once(self, in_place: bool) -> int:
        """How many spans a reduction by pairs receives into scratch memory in one round."""
        near = min(self.members, max(1, (self.step.node_size or 1) // self._stride))
        nodes = -(-self.members // near)
        return max((near - 1) * nodes, nodes - 1 - (not in_place))

    def rows(self, result: Traffic, wholes: list[int], spans: list[int], reduces: bool, in_place: bool) -> None:
        others = self.members - 1
        sent = sum(wholes) - sum(spans) if reduces and self.pairwise else sum(spans) * others
        result.sent += sent
        if self.pairwise:
            small = [span for span in spans if span < PACKED_BYTES] if self.hardware.device == "cpu" else []
            received = sum(spans) * self._terms_at_once(in_place) if reduces else 0
            packed = 2 * others * sum(small) if len(small) > 1 else 0
            result.scratch = max(result.scratch, received + packed)
            self.exchange(result, sent, len(spans) - len(small) + bool(small))
        else:
            padded = sum(span for span, whole in zip(spans, wholes) if span * self.members != whole) * self.members
            if self.step.kind is not Kind.ALL_REDUCE:
                result.scratch = max(result.scratch, padded)
                result.host_seconds += 2 * padded / self.hardware.memory_bandwidth
            self._ring(result, sent, 1)

    def owners(
        self, result: Traffic, owned: Counter[int], wholes: list[int], reduces: bool, member: int, in_place: bool
    ) -> None:
        total, others, tensors = owned.total(), self.members - 1, len(wholes)
        if not self.pairwise:
            result.sent += total
            joined = [whole for whole in wholes if whole <= JOINED_BYTES]
            result.scratch = max(result.scratch, min(sum(joined), max(owned.values())) if len(joined) > 1 else 0)
            self._ring(result, total, tensors - len(joined) + min(len(joined), len(owned)))
            return
        result.sent += total if reduces else 0
        for owner, nbytes in owned.items():
            result.owners_sent[owner] += -nbytes if reduces else nbytes * others
        if reduces:
            result.scratch = max(result.scratch, owned[member] * (others - (not in_place)))
        self.exchange(result, max(max(owned.values()) * others, total - owned[member]), -(-tensors // self.members))

    def exchange(self, result: Traffic, sent: int, messages: int) -> None:
        """Add the cost of each rank sending `messages` to each other one, directly or through an agent in its node."""
        remote = self.nodes - 1 if self.step.node_size else self.members - self.neighbours
        others = self.members - 1
        for name, peers in (("inter", remote), ("intra", others - remote)):
            if peers:
                link: Link = getattr(self.hardware, name)
                nbytes = sent * peers / others
                result.legs.append(Leg(name, nbytes / link.bandwidth, link.latency))
                result.host_seconds += peers * messages * link.message_seconds + nbytes * link.byte_seconds

    def _ring(self, result: Traffic, sent: int, calls: int) -> None:
        """Add the cost of `calls` ring collectives.

        The backend lays one ring through each network card, so a node's members share what crosses.
        """
        intra, inter = self.hardware.intra, self.hardware.inter
        bandwidth = min(
            intra.bandwidth if self.neighbours > 1 else math.inf,
            inter.bandwidth * self.neighbours if self.nodes > 1 else math.inf,
        )
        latency = (self.members - self.nodes) * intra.latency + (self.nodes - 1) * inter.latency
        result.legs.append(Leg("inter" if self.nodes > 1 else "intra", sent / bandwidth, calls * latency))
        result.host_seconds += calls * intra.message_seconds
