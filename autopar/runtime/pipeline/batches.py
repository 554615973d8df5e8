"""The batches of a pipeline's ranks in one step: cuts them into microbatches, and puts their outputs together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...capture import Capture, Frame
from ...ir import Plan, Role, Value
from ...ir.aten import Trace
from ...ir.bundles import Bundle, BundleKind
from ...ir.pipeline import Stage
from ...ir.values import Key, Sizes, evaluate
from ..meeting import Meeting, sizes_of_others

Tensors = dict[Key, Any]  # a bundle
#: A bundle of inputs or outputs, by the pipeline rank that each part goes to or has come from.
Parts = dict[int, Tensors]


class Microbatch(NamedTuple):
    """Some rows of a batch. `frame` is None if there are none, in the batch of any member of the tensor group."""

    plan: Plan
    frame: Frame | None = None
    rows: range = range(0)
    empty: frozenset[int | None] = frozenset()  # the members whose own batches have no rows for it


class Batches:
    """The batches of one run of a schedule, by pipeline rank.

    Microbatch `k` comes from the batch of pipeline rank `k` modulo the pipeline's depth.
    """

    def __init__(
        self,
        meeting: Meeting,
        plans: Sequence[Plan],
        pp_rank: int,
        context_index: int,
        device: torch.device,
        alike: Collection[str],
        tangent: float,
    ) -> None:
        """`alike` names the buffers that are equal on all ranks. Other state travels with its rank's inputs."""
        self._batches, self._members, self._plans, self.pp_rank = meeting.batches, meeting.members, plans, pp_rank
        self._device, self._alike, self._tangent = device, alike, tangent
        self._count, self._context_index = plans[pp_rank].microbatches, context_index
        self.microbatches: dict[int, Microbatch] = {}
        for index in range(len(self._batches)):
            self._divide(index)

    def _numbers(self, index: int) -> range:
        return range(index, self._count, len(self._batches))

    def _trace(self, index: int) -> Trace:
        trace = self._plans[index].trace
        assert trace
        return trace

    def _stages(self, index: int, pp_rank: int) -> list[Stage]:
        """A pipeline rank's stages, in the trace of one batch."""
        plan = self._plans[index]
        assert plan.staging
        return [plan.stages[stage] for stage in plan.staging.stages_at(pp_rank)]

    def _divide(self, index: int) -> None:
        plan, batch, numbers = self._plans[index], self._batches[index], self._numbers(index)
        members = zip(plan.batches, self._members[index]) if plan.batches else [(plan, batch)]
        parts = [_parts(each.trace, member.sizes, len(numbers)) for each, member in members]
        call, own = replace(batch.call, tensors=[]), plan.member if plan.batches else 0
        for number, *theirs in zip(numbers, *parts):
            spans, sizes = zip(*theirs)
            known = self._trace(index).with_shares(sizes[own], self._context_index) | sizes_of_others(sizes, own)
            frame = Frame(call, known, custom_backward=False) if any(spans) else None
            empty = frozenset(member for member, rows in enumerate(spans) if not rows)
            self.microbatches[number] = Microbatch(plan, frame, spans[own], empty)

    def empty(self, value: Value, sizes: Sizes, order: tuple[int, ...] | None = None) -> Tensor:
        """New memory for a value, with its dimensions in this order."""
        shape = [evaluate(size, sizes) for size in value.shape]
        if order:
            return torch.empty_permuted(shape, order, dtype=value.dtype, device=self._device)
        return torch.empty(shape, dtype=value.dtype, device=self._device)

    def _read_at(self, index: int, pp_rank: int) -> Tensors:
        """What a pipeline rank needs from the rank of a batch."""
        batch, stages = self._batches[index], self._stages(index, pp_rank)
        inputs = sorted({position for stage in stages for position in stage.inputs})
        names = sorted({name for stage in stages for name in stage.state if name not in self._alike})
        state = {Key(Role.STATE, name): batch.capture.state[name].get() for name in names}
        return {Key(Role.INPUT, str(position)): batch.call.tensors[position] for position in inputs} | state

    def _returned_from(self, index: int, pp_rank: int) -> list[Value]:
        return [value for stage in self._stages(index, pp_rank) for value in stage.outputs + stage.writes]

    def own_inputs(self) -> Parts:
        return {pp_rank: self._read_at(self.pp_rank, pp_rank) for pp_rank in range(len(self._batches))}

    def expected(self, kind: BundleKind, source: int) -> Tensors:
        """New memory for the inputs or the outputs that another pipeline rank sends to this one."""
        if kind is BundleKind.INPUTS:
            likes = self._read_at(source, self.pp_rank).items()
            return {key: torch.empty(like.shape, dtype=like.dtype, device=self._device) for key, like in likes}
        sizes = self._batches[self.pp_rank].sizes
        return {value.key: self.empty(value, sizes) for value in self._returned_from(self.pp_rank, source)}

    def split(self, inputs: Parts) -> list[Tensors]:
        """Return each microbatch's operands, from the inputs of all batches."""
        operands: dict[int, Tensors] = {}
        for index, received in inputs.items():
            operands |= self._split(index, received)
        return [operands.get(number, {}) for number in range(self._count)]

    def _split(self, index: int, received: Mapping[Key, Tensor]) -> dict[int, Tensors]:
        (call, capture, sizes), trace = self._batches[index], self._trace(index)
        shared, inputs = capture.operands(replace(call, tensors=[]), sizes), {}
        for key, tensor in received.items():
            if key.role is Role.INPUT:
                kind = capture.kinds[int(key.name)]
                tensor = tensor.detach().to(kind.device).contiguous(memory_format=kind.layout)
                inputs[key] = shared[Key(Role.INPUT, f"whole_{key.name}")] = tensor
            elif index != self.pp_rank:
                shared[key] = torch.empty_like(shared[key]).copy_(tensor)
        for stage in self._stages(index, self.pp_rank):
            for value in stage.writes:  # each batch has its own copy
                shared[value.key] = shared[value.key].clone()
        for value in trace.operands:
            if value.role is Role.TANGENT:
                shared[value.key] = self.empty(value, {}).fill_(self._tangent)
        frames = {number: frame for number in self._numbers(index) if (frame := self.microbatches[number].frame)}
        spans, operands = [self.microbatches[number].rows for number in frames], {}
        for (number, frame), taken in zip(frames.items(), take_rows(trace, capture, inputs, spans)):
            numbers = {Key(Role.SIZE, symbol.name): size for symbol, size in frame.sizes.items()}
            operands[number] = shared | numbers | taken
        return operands

    def join(self, bundles: Sequence[Bundle], outputs: Sequence[Tensors]) -> Parts:
        """Return each batch's outputs from this pipeline rank, given those of its microbatches in their order."""
        pieces: dict[tuple[int, Key], list[Tensor]] = defaultdict(list)
        for bundle, tensors in zip(bundles, outputs):
            for key, tensor in tensors.items():
                if self.microbatches[bundle.microbatch].rows:
                    pieces[bundle.microbatch % len(self._batches), key].append(tensor)
        return {
            index: {
                value.key: join_pieces(self._trace(index), value, pieces[index, value.key])
                for value in self._returned_from(index, self.pp_rank)
            }
            for index in range(len(self._batches))
        }


def _parts(trace: Trace | None, sizes: Sizes, count: int) -> list[tuple[range, dict[Any, int]]]:
    """The rows and the sizes of each of a batch's microbatches."""
    assert trace
    total, first, spans = sizes[trace.rows] if trace.rows else 1, 0, []
    for place in range(count):
        spans.append(range(first, first + len(range(place, total, count))))
        first = spans[-1].stop
    return list(zip(spans, microbatch_sizes(trace, sizes, spans)))


def microbatch_sizes(trace: Trace, sizes: Sizes, spans: Sequence[range]) -> list[dict[Any, int]]:
    """The sizes of the microbatches with these rows, from those of their batch."""
    if not trace.rows:
        return [dict(sizes) for _ in spans]
    counts = trace.row_counts
    return [{**sizes, **dict.fromkeys(counts, len(rows)), trace.whole_rows: sizes[trace.rows]} for rows in spans]


def take_rows(trace: Trace, capture: Capture, inputs: Mapping[Key, Tensor], spans: Sequence[range]) -> list[Tensors]:
    """For each span, those rows of each input that has the batch's, and the other inputs whole."""
    shapes = {value.key: value.shape for value in trace.operands}

    def take(key: Key, tensor: Tensor, rows: range) -> Tensor:
        if trace.rows in shapes[key]:
            tensor = tensor.narrow(shapes[key].index(trace.rows), rows.start, len(rows))
        return tensor.contiguous(memory_format=capture.kinds[int(key.name)].layout)

    return [{key: take(key, tensor, rows) for key, tensor in inputs.items()} for rows in spans]


def join_pieces(trace: Trace, value: Value, pieces: list[Tensor]) -> Tensor:
    """The whole batch's value, from its microbatches'."""
    if len(pieces) > 1 and value.name in trace.summed:
        return torch.stack(pieces).sum(0)
    dims = [
        dim for dim, size in enumerate(value.shape) if not isinstance(size, int) and trace.rows in size.free_symbols
    ]
    return torch.cat(pieces, dims[0]) if len(pieces) > 1 and dims else pieces[0]
