"""Bundles, which are sets of tensors that a graph passes on as one value, and the types of the ops on them.

Which tensors a bundle holds depends on the trace of its microbatch. The graph that passes it on does not.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from .placement import Owned, Placements, Shard
from .values import Role, Value

#: A schedule names each bundle several times, and so does its verifier. This many are made only once.
_REMEMBERED = 2**15


class Phase(StrEnum):
    """Which of a stage's computations a body is."""

    FORWARD = "forward"
    BACKWARD = "backward"
    INPUT_GRAD = "input_grad"
    WEIGHT_GRAD = "weight_grad"


class BundleKind(StrEnum):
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

    kind: BundleKind = BundleKind.INPUTS
    stage: int = -1
    microbatch: int = -1

    @staticmethod
    @functools.lru_cache(maxsize=_REMEMBERED)
    def of(kind: BundleKind, stage: int = -1, microbatch: int = -1) -> Bundle:
        name = "_".join([kind, *(str(number) for number in (stage, microbatch) if number >= 0)])
        if kind in (BundleKind.ACTIVATIONS, BundleKind.GRADIENTS):  # as a schedule names their sends
            name = f"{stage}{'F' if kind is BundleKind.ACTIVATIONS else 'B'}{microbatch}"
        return Bundle(Role.BUNDLE, name, kind=kind, stage=stage, microbatch=microbatch)

    @property
    def is_message(self) -> bool:
        """Whether it goes from one stage to its neighbour."""
        return self.kind in (BundleKind.ACTIVATIONS, BundleKind.GRADIENTS)

    @property
    def is_consumed(self) -> bool:
        """Whether the call that reads it takes its tensors out, so that the body's frees are their last references."""
        return self.is_message or self.kind in (BundleKind.SAVED, BundleKind.DEFERRED)

    @property
    def reader(self) -> int:
        """The stage that a message is for."""
        return self.stage + (1 if self.kind is BundleKind.ACTIVATIONS else -1)

    def at(self, pp_rank: int) -> Bundle:
        """This bundle, as one pipeline rank alone holds it."""
        return _held_at(self, pp_rank)


@functools.lru_cache(maxsize=_REMEMBERED)
def _held_at(bundle: Bundle, pp_rank: int) -> Bundle:
    return replace(bundle, placements=Placements(pipeline=Owned((pp_rank,))))


# Inputs and outputs form a table, with a row for each rank's batch and a column for each rank's stages. A pipeline rank
# holds a row where it meets the script, and a column where it computes.
_ROW, _COLUMN = Placements(pipeline=Shard(0)), Placements(pipeline=Shard(1))
OWN_INPUTS, STAGE_INPUTS = (replace(Bundle.of(BundleKind.INPUTS), placements=held) for held in (_ROW, _COLUMN))
OWN_OUTPUTS, STAGE_OUTPUTS = (replace(Bundle.of(BundleKind.OUTPUTS), placements=held) for held in (_ROW, _COLUMN))
SUMS = Bundle.of(BundleKind.SUMS)


@dataclass(frozen=True)
class BundleSignature:
    """The operands and results of a `pack`, `unpack`, `split` or `join`."""

    operands: tuple[Value, ...]
    results: tuple[Value, ...]


@dataclass(frozen=True, repr=False)
class BodyCall:
    """One call of a stage's body. It reads its weights and its microbatch, adds to the sums, and empties the rest."""

    stage: int
    phase: Phase
    microbatch: int
    operands: tuple[Bundle, ...] = field(hash=False)
    results: tuple[Bundle, ...] = field(hash=False)

    @staticmethod
    def of(stage: int, phase: Phase, microbatch: int, placement: Sequence[int], trains: bool) -> BodyCall:
        """The call with the bundles that it must take and leave. `placement` is each stage's pipeline rank."""

        def own(kind: BundleKind) -> Bundle:
            return Bundle.of(kind, stage, microbatch)

        operands = [Bundle.of(BundleKind.MICROBATCH, microbatch=microbatch), Bundle.of(BundleKind.WEIGHTS, stage)]
        results = []
        if phase is not Phase.WEIGHT_GRAD:
            sent = own(BundleKind.ACTIVATIONS if phase is Phase.FORWARD else BundleKind.GRADIENTS)
            source = 2 * stage - sent.reader
            if 0 <= source < len(placement):
                operands.append(Bundle.of(sent.kind, source, microbatch).at(placement[stage]))
            if 0 <= sent.reader < len(placement):
                results.append(sent.at(placement[stage]))
        if phase is Phase.FORWARD:
            results += [own(BundleKind.SAVED), own(BundleKind.OUTPUTS)] if trains else [own(BundleKind.OUTPUTS)]
        elif phase is Phase.INPUT_GRAD:
            operands.append(own(BundleKind.SAVED))
            results.append(own(BundleKind.DEFERRED))
        else:
            operands += [own(BundleKind.SAVED if phase is Phase.BACKWARD else BundleKind.DEFERRED), SUMS]
        return BodyCall(stage, phase, microbatch, tuple(operands), tuple(results))

    def __repr__(self) -> str:
        return f"stage{self.stage}.{self.phase}[{self.microbatch}]"


def split_signature(microbatches: int) -> BundleSignature:
    return BundleSignature(
        (STAGE_INPUTS,), tuple(Bundle.of(BundleKind.MICROBATCH, microbatch=k) for k in range(microbatches))
    )


def join_signature(stages: Sequence[int], microbatches: int) -> BundleSignature:
    pieces = (Bundle.of(BundleKind.OUTPUTS, stage, k) for stage in stages for k in range(microbatches))
    return BundleSignature(tuple(pieces), (STAGE_OUTPUTS,))
