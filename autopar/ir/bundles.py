"""Bundles, which are sets of tensors that a graph passes on as one value, and the types of the ops on them.

Which tensors a bundle holds depends on the trace of its microbatch. The graph that passes it on does not.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from .placement import Owned, Placements, Shard
from .values import Role, Value


class Phase(StrEnum):
    """Which of a stage's computations a body is."""

    FORWARD = "forward"
    BACKWARD = "backward"
    INPUT_GRAD = "input_grad"
    WEIGHT_GRAD = "weight_grad"


class Contents(StrEnum):
    """What a bundle holds."""

    INPUTS = "inputs"  # of whole batches
    MICROBATCH = "microbatch"  # one microbatch's inputs, sizes, buffers and tangent
    WEIGHTS = "weights"  # those of a stage that stay whole between its calls
    ACTIVATIONS = "activations"  # for the next stage
    GRADIENTS = "gradients"  # for the stage before
    SAVED = "saved"  # from forward, for backward
    DEFERRED = "deferred"  # from the input gradient, for the weight gradient
    SUMS = "sums"  # the weights' gradients, to which calls add in place
    OUTPUTS = "outputs"


@dataclass(frozen=True)
class Bundle(Value):
    """A set of tensors. `stage` is the one that it belongs to or comes from; -1 stands for all, as in `microbatch`."""

    contents: Contents = Contents.INPUTS
    stage: int = -1
    microbatch: int = -1

    @staticmethod
    def of(contents: Contents, stage: int = -1, microbatch: int = -1) -> Bundle:
        name = "_".join([contents, *(str(number) for number in (stage, microbatch) if number >= 0)])
        if contents in (Contents.ACTIVATIONS, Contents.GRADIENTS):  # as a schedule names their sends
            name = f"{stage}{'F' if contents is Contents.ACTIVATIONS else 'B'}{microbatch}"
        return Bundle(Role.BUNDLE, name, contents=contents, stage=stage, microbatch=microbatch)

    @property
    def is_message(self) -> bool:
        """Whether it goes from one stage to its neighbour."""
        return self.contents in (Contents.ACTIVATIONS, Contents.GRADIENTS)

    @property
    def is_consumed(self) -> bool:
        """Whether the call that reads it takes its tensors out, so that the body's frees are their last references."""
        return self.is_message or self.contents in (Contents.SAVED, Contents.DEFERRED)

    @property
    def reader(self) -> int:
        """The stage that a message is for."""
        return self.stage + (1 if self.contents is Contents.ACTIVATIONS else -1)

    def at(self, pp_rank: int) -> Bundle:
        """This bundle, as one pipeline rank alone holds it."""
        return replace(self, placements=Placements(pipeline=Owned((pp_rank,))))


# Inputs and outputs form a table, with a row for each rank's batch and a column for each rank's stages. A pipeline rank
# holds a row where it meets the script, and a column where it computes.
_ROW, _COLUMN = Placements(pipeline=Shard(0)), Placements(pipeline=Shard(1))
OWN_INPUTS, STAGE_INPUTS = (replace(Bundle.of(Contents.INPUTS), placements=held) for held in (_ROW, _COLUMN))
OWN_OUTPUTS, STAGE_OUTPUTS = (replace(Bundle.of(Contents.OUTPUTS), placements=held) for held in (_ROW, _COLUMN))
SUMS = Bundle.of(Contents.SUMS)


@dataclass(frozen=True)
class Signature:
    """The operands and results of a `pack`, `unpack`, `split` or `join`."""

    operands: tuple[Value, ...]
    results: tuple[Value, ...]


@dataclass(frozen=True, repr=False)
class BodyCall:
    """One call of a stage's body. It reads its weights and its microbatch, adds to the sums, and empties the rest."""

    stage: int
    phase: Phase
    microbatch: int
    operands: tuple[Bundle, ...]
    results: tuple[Bundle, ...]

    @staticmethod
    def of(stage: int, phase: Phase, microbatch: int, placement: Sequence[int], trains: bool) -> BodyCall:
        """The call with the bundles that it must take and leave. `placement` is each stage's pipeline rank."""

        def own(contents: Contents) -> Bundle:
            return Bundle.of(contents, stage, microbatch)

        operands = [Bundle.of(Contents.MICROBATCH, microbatch=microbatch), Bundle.of(Contents.WEIGHTS, stage)]
        results = []
        if phase is not Phase.WEIGHT_GRAD:
            sent = own(Contents.ACTIVATIONS if phase is Phase.FORWARD else Contents.GRADIENTS)
            source = 2 * stage - sent.reader
            if 0 <= source < len(placement):
                operands.append(Bundle.of(sent.contents, source, microbatch).at(placement[stage]))
            if 0 <= sent.reader < len(placement):
                results.append(sent.at(placement[stage]))
        if phase is Phase.FORWARD:
            results += [own(Contents.SAVED), own(Contents.OUTPUTS)] if trains else [own(Contents.OUTPUTS)]
        elif phase is Phase.INPUT_GRAD:
            operands.append(own(Contents.SAVED))
            results.append(own(Contents.DEFERRED))
        else:
            operands += [own(Contents.SAVED if phase is Phase.BACKWARD else Contents.DEFERRED), SUMS]
        return BodyCall(stage, phase, microbatch, tuple(operands), tuple(results))

    def __repr__(self) -> str:
        return f"stage{self.stage}.{self.phase}[{self.microbatch}]"


def split_signature(microbatches: int) -> Signature:
    return Signature((STAGE_INPUTS,), tuple(Bundle.of(Contents.MICROBATCH, microbatch=k) for k in range(microbatches)))


def join_signature(stages: Sequence[int], microbatches: int) -> Signature:
    pieces = (Bundle.of(Contents.OUTPUTS, stage, k) for stage in stages for k in range(microbatches))
    return Signature(tuple(pieces), (STAGE_OUTPUTS,))
