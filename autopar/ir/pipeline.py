"""What a plan knows about a pipeline: its stages, and the tasks that make up a pipeline rank's schedule.

A stage's bodies are graphs of regions, and exist once. A pipeline rank's forward graph runs tasks, which call those
bodies by stage and microbatch and pass bundles of tensors between them. It is therefore the same for every trace.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from .order import Names
from .region import Region
from .values import Key, Role, Value


class Verb(StrEnum):
    """What a pipeline task does."""

    FORWARD = "forward"
    BACKWARD = "backward"
    INPUT_GRAD = "input_grad"
    WEIGHT_GRAD = "weight_grad"
    SEND = "send"
    RECEIVE = "receive"
    WAIT = "wait"  # for a send or a receive
    FEED = "feed_inputs"  # each rank's inputs travel to the pipeline ranks that read them
    COLLECT = "collect_outputs"  # each batch's outputs travel back to its rank
    PACK = "pack_weights"
    TAKE = "take_gradients"  # the sums that backward tasks have added to


#: The verbs that call a body.
PHASES = (Verb.FORWARD, Verb.BACKWARD, Verb.INPUT_GRAD, Verb.WEIGHT_GRAD)


class Message(NamedTuple):
    """What a stage hands to its neighbour, for one microbatch."""

    stage: int
    backward: bool
    microbatch: int

    @property
    def reader(self) -> int:
        return self.stage + (-1 if self.backward else 1)

    def __str__(self) -> str:
        return f"{self.stage}{'B' if self.backward else 'F'}{self.microbatch}"


class PipelineTask(NamedTuple):
    """One item of a pipeline rank's schedule. The runtime's step, which it is called with, carries it out."""

    verb: Verb
    stage: int = -1
    microbatch: int = -1
    message: Message | None = None
    names: Names = ()  # the parameters that are packed or taken

    def __call__(self, step: Any, *operands: Any) -> Any:
        return step.perform(self, operands)

    def __str__(self) -> str:
        if self.message:
            return f"{self.verb}_{self.message}"
        if self.verb in PHASES:
            return f"stage{self.stage}.{self.verb}[{self.microbatch}]"
        return self.verb if self.stage < 0 else f"stage{self.stage}.{self.verb}"


class Directive(Region):
    """A pipeline task wrapped as a region, so that a graph can run it."""

    body: Any  # its `PipelineTask`

    def __repr__(self) -> str:
        return self.name


class Block(NamedTuple):
    """One call of a layer, named so that another trace can find it."""

    label: str
    occurrence: int


@dataclass(frozen=True)
class Staging:
    """A model's stages and schedule, which are fixed once.

    Until its first trace is cut, it holds only what the strategy asks for.
    """

    microbatches: int | None = None
    schedule: Any = None  # a `schedules.Schedule`; written out with its communication once it is `settled`
    settled: bool = False
    placement: tuple[int, ...] = ()  # each stage's pipeline rank
    blocks: Mapping[Block, int] = field(default_factory=dict)  # each block's stage
    weights: tuple[tuple[Names, ...], ...] = ()  # what each stage may read, grouped by block
    #: The peak bytes that the schedule was chosen by, and those that this estimate is known to leave out.
    estimate: int = 0
    reserve: int = 0

    def stages_at(self, pp_rank: int) -> list[int]:
        return [stage for stage, home in enumerate(self.placement) if home == pp_rank]

    def weights_of(self, stage: int) -> Names:
        return tuple(name for group in self.weights[stage] for name in group)

    def ends(self, message: Message) -> tuple[int, int]:
        """The pipeline ranks that send and receive a message."""
        return self.placement[message.stage], self.placement[message.reader]

    def links(self) -> dict[tuple[int, int], str]:
        """A stream for each pair of pipeline ranks that exchange messages. No rank has two peers on one stream."""
        streams: dict[tuple[int, int], int] = {}
        for ends in zip(self.placement, self.placement[1:]):
            pair = min(ends), max(ends)
            if pair[0] != pair[1] and pair not in streams:
                taken = {stream for other, stream in streams.items() if set(other) & set(pair)}
                streams[pair] = min(set(range(len(taken) + 1)) - taken)
        return {pair: f"link{stream}" for pair, stream in streams.items()}


@dataclass(frozen=True)
class Stage:
    """The values that a stage reads, writes, saves and sends to its neighbours, in one trace."""

    forward_sends: tuple[Value, ...]
    backward_sends: tuple[Value, ...]
    saved: tuple[Value, ...]  # from forward, for backward
    deferred: tuple[Value, ...]  # from the input gradient, for the weight gradient
    inputs: frozenset[int]  # the call's tensors that it reads
    outputs: tuple[Value, ...]
    writes: tuple[Value, ...]  # the buffers that it changes
    gradients: Names
    state: Names = ()  # the buffers and other tensors of the model that it reads
    #: For what it sends that is not contiguous: the dimensions as they lie in memory, outermost first.
    orders: Mapping[Key, tuple[int, ...]] = field(default_factory=dict)

    def sends(self, backward: bool) -> tuple[Value, ...]:
        return self.backward_sends if backward else self.forward_sends


def body_name(stage: int, verb: Verb) -> str:
    return f"stage{stage}.{verb}"


def bundle(name: object) -> Value:
    return Value(Role.BUNDLE, str(name))


def in_transit(message: Message) -> Value:
    return Value(Role.TRANSFER, str(message))


def messages_of(task: PipelineTask, stages: int) -> tuple[Message | None, Message | None]:
    """The message that a computation reads, and the one that it leaves."""
    if task.verb is Verb.WEIGHT_GRAD:
        return None, None
    backward = task.verb is not Verb.FORWARD
    read = Message(task.stage + (1 if backward else -1), backward, task.microbatch)
    left = Message(task.stage, backward, task.microbatch)
    return read if 0 <= read.stage < stages else None, left if 0 <= left.reader < stages else None


def signature(task: PipelineTask, staging: Staging, pp_rank: int, trains: bool) -> tuple[list[Value], list[Value]]:
    """The operands and the results of a computation or of a transfer's task."""
    if message := task.message:
        data, handle = [bundle(message)], [in_transit(message)]
        if task.verb is Verb.WAIT:
            return handle, [] if staging.placement[message.stage] == pp_rank else data
        return data if task.verb is Verb.SEND else [], handle
    read, left = messages_of(task, len(staging.placement))
    saved, deferred = (bundle(f"{what}_{task.stage}_{task.microbatch}") for what in ("saved", "deferred"))
    takes, keeps = {
        Verb.FORWARD: (None, saved if trains else None),
        Verb.BACKWARD: (saved, None),
        Verb.INPUT_GRAD: (saved, deferred),
        Verb.WEIGHT_GRAD: (deferred, None),
    }[task.verb]
    operands = [bundle(f"weights_{task.stage}"), read and bundle(read), takes]
    return [value for value in operands if value], [value for value in (left and bundle(left), keeps) if value]
