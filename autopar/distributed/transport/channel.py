"""Collectives over lists of tensors, which is what a bucket is.

An operation is a generator. Each time that it yields, it has posted some work and wants it waited for; so it can run
on a thread, or be queued on a device's stream. Two transports implement them: `GlooTransport` and `NcclTransport`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Job = Generator[Sequence[Any], None, None]
Messages = Mapping[int, Sequence[Tensor]]  # flat tensors, by the peer's index in the group


@dataclass(frozen=True)
class FlatBuffer:
    """A flat tensor, and the span of it that belongs to each member of a group. Spans do not overlap."""

    whole: Tensor
    spans: Sequence[slice]

    def part(self, member: int) -> Tensor:
        return self.whole[self.spans[member]]


def drive(job: Job, posted: Sequence[Any] = ()) -> None:
    """Run a job to its end. `posted` is what it has yielded already."""
    for work in posted:
        work.wait()
    for works in job:
        for work in works:
            work.wait()


def even_spans(size: int, members: int) -> list[slice]:
    chunk = -(-size // members)
    return [slice(min(member * chunk, size), min((member + 1) * chunk, size)) for member in range(members)]


class Channel(ABC):
    """Runs collectives for one use of a group of ranks, on one stream.

    Members open their channels to each other in the same order.
    """

    def __init__(self, ranks: Sequence[int], rank: int) -> None:
        self.ranks, self.me = tuple(ranks), ranks.index(rank)
        self.others = [(self.me + shift) % len(ranks) for shift in range(1, len(ranks))]

    @abstractmethod
    def exchange(self, sends: Messages, receives: Messages) -> Job:
        """Send and receive at once. Both sides of a pair list tensors of the same sizes and dtypes."""

    def gather(self, tensors: Sequence[FlatBuffer], *, rows: bool = False) -> Job:
        """Fill each tensor in place from its members' spans. `rows` promises that the spans are nearly equal."""
        mine = [tensor.part(self.me) for tensor in tensors]
        yield from self.exchange(
            dict.fromkeys(self.others, mine), {peer: [tensor.part(peer) for tensor in tensors] for peer in self.others}
        )

    def reduce(
        self, tensors: Sequence[FlatBuffer], results: Sequence[Tensor], divisor: int, *, rows: bool = False
    ) -> Job:
        """Sum this member's spans into `results`, which may be those spans themselves or have a wider dtype."""
        sends = {peer: [tensor.part(peer) for tensor in tensors] for peer in self.others}
        yield from self._sum([tensor.part(self.me) for tensor in tensors], results, sends, self.others, divisor)

    def all_reduce(self, tensors: Sequence[Tensor], divisor: int) -> Job:
        spreads = [FlatBuffer(tensor, even_spans(tensor.numel(), len(self.ranks))) for tensor in tensors]
        yield from self.reduce(spreads, [spread.part(self.me) for spread in spreads], divisor)
        yield from self.gather(spreads)

    def extreme(self, tensor: Tensor, largest: bool) -> Job:
        """Take the elementwise maximum or minimum over the members, in place. For small tensors."""
        table = tensor.repeat(len(self.ranks))
        yield from self.gather([FlatBuffer(table, even_spans(table.numel(), len(self.ranks)))])
        rows = table.view(len(self.ranks), -1)
        tensor.copy_(rows.amax(0) if largest else rows.amin(0))

    def _sum(
        self, own: Sequence[Tensor], results: Sequence[Tensor], sends: Messages, sources: Sequence[int], divisor: int
    ) -> Job:
        """results = (own + what each of `sources` sends) / divisor."""
        in_place = [part.data_ptr() == result.data_ptr() for part, result in zip(own, results)]
        # Where it can, the first source writes straight into the result, which saves a buffer and a copy.
        direct = [bool(sources) and not same and a.dtype == b.dtype for same, a, b in zip(in_place, own, results)]
        receives = {
            peer: [r if first and not turn else torch.empty_like(part) for first, part, r in zip(direct, own, results)]
            for turn, peer in enumerate(sources)
        }
        yield from self.exchange(sends, receives)
        for index, (part, result) in enumerate(zip(own, results)):
            if direct[index]:
                result.add_(part)
            elif not in_place[index]:
                result.copy_(part)
            for peer in sources[direct[index] :]:
                result.add_(receives[peer][index])
            if divisor != 1:
                result.div_(divisor)


class HierarchicalChannel:
    """The collectives of a channel in two levels, so that a span crosses between two nodes only once.

    In each node one member is the agent for each other member of the group: it sums the node's terms for that member,
    and passes that member's span on to the node. Nodes may hold different numbers of members.
    """

    def __init__(self, channel: Channel, node_size: int) -> None:
        self.channel, self.me = channel, channel.me
        self.node_of = [rank // node_size for rank in channel.ranks]
        self.nodes: dict[int, list[int]] = {}
        for member, node in enumerate(self.node_of):
            self.nodes.setdefault(node, []).append(member)
        home = self.node_of[self.me]
        self.neighbours = [member for member in self.nodes[home] if member != self.me]
        self.clients = {
            agent: [member for member in range(len(self.node_of)) if self._agent(home, member) == agent]
            for agent in self.nodes[home]
        }
        self.my_agents = [self._agent(node, self.me) for node in self.nodes if node != home]

    def _agent(self, node: int, member: int) -> int:
        return member if self.node_of[member] == node else self.nodes[node][member % len(self.nodes[node])]

    def _parts(self, tensors: Sequence[FlatBuffer], members: Sequence[int]) -> list[Tensor]:
        return [tensor.part(member) for member in members for tensor in tensors]

    def gather(self, tensors: Sequence[FlatBuffer], *, rows: bool = False) -> Job:
        remote = {member: self._parts(tensors, [member]) for member in self.clients[self.me] if member != self.me}
        yield from self.channel.exchange(dict.fromkeys(self.my_agents, self._parts(tensors, [self.me])), remote)
        yield from self.channel.exchange(
            dict.fromkeys(self.neighbours, self._parts(tensors, self.clients[self.me])),
            {peer: self._parts(tensors, self.clients[peer]) for peer in self.neighbours},
        )

    def reduce(
        self, tensors: Sequence[FlatBuffer], results: Sequence[Tensor], divisor: int, *, rows: bool = False
    ) -> Job:
        held = self._parts(tensors, self.clients[self.me])
        sends = {peer: self._parts(tensors, self.clients[peer]) for peer in self.neighbours}
        yield from self.channel._sum(held, held, sends, self.neighbours, divisor)
        sends = {member: self._parts(tensors, [member]) for member in self.clients[self.me] if member != self.me}
        yield from self.channel._sum(self._parts(tensors, [self.me]), results, sends, self.my_agents, 1)

    def all_reduce(self, tensors: Sequence[Tensor], divisor: int) -> Job:
        spreads = [FlatBuffer(tensor, even_spans(tensor.numel(), len(self.node_of))) for tensor in tensors]
        yield from self.reduce(spreads, [spread.part(self.me) for spread in spreads], divisor)
        yield from self.gather(spreads)


class Transport(ABC):
    """The communicators of one compiled model: one for each stream. Making it is collective."""

    @abstractmethod
    def prepare(self, stream: str, groups: Sequence[Sequence[int]]) -> None:
        """Collective over all ranks: make ready a stream for these disjoint groups."""

    @abstractmethod
    def channel(self, stream: str, ranks: Sequence[int]) -> Channel: ...

    @abstractmethod
    def abort(self) -> None:
        """Make everything that is in flight fail."""
