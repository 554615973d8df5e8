"""Carries out the tasks of one run of a schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...capture import Call, Capture, Frame
from ...ir import Axis, Plan, Role, Value
from ...ir.ops import COMPUTE
from ...ir.pipeline import PHASES, Message, PipelineTask, Stage, Verb, body_name, messages_of
from ...ir.values import Key, Sizes, evaluate
from ..collectives import Transfer
from ..comm_context import CommContext
from ..executor import Executor, Run
from ..recorder import TransferInfo

Bundle = dict[Key, Any]


@dataclass
class Batch:
    """One rank's call. Another rank's tensors hold values only if this pipeline rank reads them."""

    call: Call
    capture: Capture
    sizes: Sizes
    plan: Plan
    #: What the microbatches have returned on this pipeline rank, and the batch's own copies of the buffers they write.
    pieces: dict[Key, dict[int, Tensor]] = field(default_factory=lambda: defaultdict(dict))

    def stages_at(self, pp_rank: int) -> list[Stage]:
        assert self.plan.staging
        return [self.plan.stages[index] for index in self.plan.staging.stages_at(pp_rank)]

    def read_at(self, pp_rank: int) -> list[int]:
        return sorted({index for stage in self.stages_at(pp_rank) for index in stage.inputs})

    def state_at(self, pp_rank: int) -> list[str]:
        return sorted({name for stage in self.stages_at(pp_rank) for name in stage.state})

    def returned_from(self, pp_rank: int) -> list[Value]:
        return [value for stage in self.stages_at(pp_rank) for value in stage.outputs + stage.writes]


@dataclass
class _Microbatch:
    batch: Batch
    given: Bundle
    frame: Frame


class ScheduleRun:
    """One run of a schedule on this rank.

    Microbatch `k` comes from the batch of pipeline rank `k` modulo the pipeline's depth. An empty one is skipped.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        comm_context: CommContext,
        executor: Executor,
        alike: Collection[str],
        tangent: float,
    ) -> None:
        """`alike` names the buffers that are equal on all ranks. Other state travels with its rank's inputs."""
        self._tangent = tangent
        self.batches, self._comm_context, self._executor, self._alike = batches, comm_context, executor, alike
        self._pp_rank = comm_context.mesh.coordinate(comm_context.rank, Axis.PIPELINE)
        self._ranks, self._plan = comm_context.group(Axis.PIPELINE), batches[self._pp_rank].plan
        assert self._plan.staging
        self._staging, self._links = self._plan.staging, self._plan.staging.links()
        self._microbatches: dict[int, _Microbatch] = {}
        self._sums: dict[str, Tensor | None] = {}
        #: The parameters that have had a gradient here, and what comes back for this rank's own call.
        self.used: set[str] = set()
        self.returned: Bundle = {}
        self.escaped = self.custom_backward = False  # of the modules that ran eagerly

    def perform(self, task: PipelineTask, operands: Sequence[Any]) -> Sequence[Any]:
        if task.verb in PHASES:
            return self._compute(task, *operands)
        if task.verb is Verb.WAIT:
            return operands[0].wait()
        if task.message:
            return [self._post(task.message, *operands)]
        if task.verb is Verb.PACK:
            return [{Key(Role.WEIGHT, name): weight for name, weight in zip(task.names, operands)}]
        if task.verb is Verb.TAKE:
            sums = [self._sums.pop(name, None) for name in task.names]
            self.used.update(name for name, total in zip(task.names, sums) if total is not None)
            return [None if total is None else total.contiguous() for total in sums]
        self._feed() if task.verb is Verb.FEED else self._collect()
        return ()

    def _compute(self, task: PipelineTask, weights: Bundle, *bundles: Bundle) -> Sequence[Any]:
        if task.microbatch not in self._microbatches:
            return {}, {}
        microbatch = self._microbatches[task.microbatch]
        plan, given = microbatch.batch.plan, microbatch.given | weights
        stage = plan.stages[task.stage]
        for handed in bundles:  # emptied, so that the body's frees are the last references
            given |= handed
            handed.clear()
        if task.verb in (Verb.BACKWARD, Verb.WEIGHT_GRAD):
            given |= {Key(Role.PENDING, name): self._sums.get(name) for name in stage.gradients}
        body = plan.programs[self._pp_rank].bodies[body_name(task.stage, task.verb)]
        results = self._executor.run(body, Run(given, microbatch.frame))
        self.escaped |= bool(microbatch.frame.escapes)
        self.custom_backward |= bool(microbatch.frame.custom_backward)
        for key, result in results.items():
            if key.role is Role.GRADIENT:
                self._sums[key.name] = result
            elif key.role is Role.OUTPUT:
                microbatch.batch.pieces[key][task.microbatch] = result
        forward = task.verb is Verb.FORWARD
        left = [stage.sends(not forward)] if messages_of(task, len(plan.stages))[1] else []
        kept = stage.saved if forward else stage.deferred if task.verb is Verb.INPUT_GRAD else ()
        return [{value.key: results[value.key] for value in values} for values in (*left, kept)]

    def _post(self, message: Message, sent: Bundle | None = None) -> Transfer:
        microbatch = self._microbatches.get(message.microbatch)
        values = microbatch.batch.plan.stages[message.stage].sends(message.backward) if microbatch else ()
        if not microbatch or not values:
            return Transfer([{}])
        sizes, (sender, receiver) = microbatch.frame.sizes, self._staging.ends(message)
        pair = min(sender, receiver), max(sender, receiver)
        ranks, peer = [self._ranks[pp_rank] for pp_rank in pair], int(self._pp_rank == pair[0])
        orders = microbatch.batch.plan.stages[message.stage].orders
        if sent is None:
            held = {value.key: self._empty(value, sizes, orders.get(value.key)) for value in values}
        else:  # an opaque module may give no gradient where the trace has one
            held = {v.key: self._empty(v, sizes).zero_() if sent[v.key] is None else sent[v.key] for v in values}
        tensors = {peer: [tensor.permute(orders[key]) if key in orders else tensor for key, tensor in held.items()]}
        if sent is None:
            return self._exchange(self._links[pair], ranks, {}, tensors, f"receive {message}", [held])
        return self._exchange(self._links[pair], ranks, tensors, {}, f"send {message}", ())

    def _empty(self, value: Value, sizes: Sizes, order: tuple[int, ...] | None = None) -> Tensor:
        shape = [evaluate(size, sizes) for size in value.shape]
        if order:
            return torch.empty_permuted(shape, order, dtype=value.dtype, device=self._comm_context.device)
        return torch.empty(shape, dtype=value.dtype, device=self._comm_context.device)

    def _exchange(
        self,
        stream: str,
        ranks: Sequence[int],
        sends: Mapping[int, Sequence[Tensor]],
        receives: Mapping[int, Sequence[Tensor]],
        doing: str,
        results: Sequence[Any] = (),
    ) -> Transfer:
        comm_context = self._comm_context
        outgoing = {peer: [t.to(comm_context.device).contiguous().view(-1) for t in ts] for peer, ts in sends.items()}
        incoming = {peer: [tensor.view(-1) for tensor in tensors] for peer, tensors in receives.items()}
        nbytes = sum(tensor.nbytes for tensors in (*outgoing.values(), *incoming.values()) for tensor in tensors)
        traffic = TransferInfo("exchange" if outgoing and incoming else "send" if outgoing else "recv", nbytes, ranks)
        event = comm_context.launch(
            stream, comm_context.transport.channel(stream, ranks).exchange(outgoing, incoming), doing, traffic
        )
        return Transfer(results, comm_context, event, doing, (outgoing, incoming))

    def _others(self) -> list[tuple[int, Batch]]:
        return [(pp_rank, batch) for pp_rank, batch in enumerate(self.batches) if pp_rank != self._pp_rank]

    def _fed(self, batch: Batch, pp_rank: int) -> dict[Key, Tensor]:
        """What a pipeline rank needs from a batch's rank. On other ranks, these tensors have only the right types."""
        inputs = {Key(Role.INPUT, str(index)): batch.call.tensors[index] for index in batch.read_at(pp_rank)}
        names = (name for name in batch.state_at(pp_rank) if name not in self._alike)
        return inputs | {Key(Role.STATE, name): batch.capture.state[name].get() for name in names}

    def _feed(self) -> None:
        here, own, device = self._pp_rank, self.batches[self._pp_rank], self._comm_context.device
        fed = [self._fed(batch, here) for batch in self.batches]
        sends = {other: list(self._fed(own, other).values()) for other, _ in self._others()}
        receives = {
            other: [torch.empty(like.shape, dtype=like.dtype, device=device) for like in fed[other].values()]
            for other, _ in self._others()
        }
        self._exchange(COMPUTE, self._ranks, sends, receives, "the exchange of inputs").wait()
        for pp_rank, batch in enumerate(self.batches):
            inputs, state = {}, {}
            for (key, like), tensor in zip(fed[pp_rank].items(), receives.get(pp_rank, fed[pp_rank].values())):
                if key.role is Role.INPUT:
                    kind = batch.capture.kinds[int(key.name)]
                    inputs[int(key.name)] = tensor.detach().to(kind.device).contiguous(memory_format=kind.layout)
                elif pp_rank != here:
                    state[key] = torch.empty_like(like).copy_(tensor)
            self._split(batch, inputs, state, range(pp_rank, self._plan.microbatches, len(self.batches)))

    def _split(self, batch: Batch, inputs: Mapping[int, Tensor], state: Bundle, numbers: range) -> None:
        trace, call = batch.plan.trace, replace(batch.call, tensors=[])
        assert trace
        shared = batch.capture.operands(call, batch.sizes) | state
        shared |= {Key(Role.INPUT, f"whole_{index}"): tensor for index, tensor in inputs.items()}
        for value in (value for stage in batch.stages_at(self._pp_rank) for value in stage.writes):
            shared[value.key] = batch.pieces[value.key][0] = shared[value.key].clone()
        values = {value.key: value for value in trace.operands}
        for value in values.values():
            if value.role is Role.TANGENT:
                shared[value.key] = self._empty(value, {}).fill_(self._tangent)
        rows, first = batch.sizes[trace.rows] if trace.rows else 1, 0
        for place, number in enumerate(numbers[:rows]):
            count, sizes = len(range(place, rows, len(numbers))), dict(batch.sizes)
            if trace.rows:
                sizes = {s: count if s in trace.row_counts else n for s, n in sizes.items()}
                sizes[trace.whole_rows] = rows
            given = shared | {Key(Role.SIZE, symbol.name): size for symbol, size in sizes.items()}
            for index, tensor in inputs.items():
                shape = values[key := Key(Role.INPUT, str(index))].shape
                if trace.rows in shape:
                    tensor = tensor.narrow(shape.index(trace.rows), first, count)
                given[key] = tensor.contiguous(memory_format=batch.capture.kinds[index].layout)
            self._microbatches[number] = _Microbatch(batch, given, Frame(call, sizes, custom_backward=False))
            first += count

    def _collect(self) -> None:
        here, own = self._pp_rank, self.batches[self._pp_rank]
        joined = {
            pp_rank: [_join(batch, value) for value in batch.returned_from(here)]
            for pp_rank, batch in enumerate(self.batches)
        }
        receives = {other: [self._empty(v, own.sizes) for v in own.returned_from(other)] for other, _ in self._others()}
        mine = joined.pop(here)
        self._exchange(COMPUTE, self._ranks, joined, receives, "the exchange of outputs").wait()
        for pp_rank, tensors in (receives | {here: mine}).items():
            self.returned |= {value.key: tensor for value, tensor in zip(own.returned_from(pp_rank), tensors)}


def _join(batch: Batch, value: Value) -> Tensor:
    """The whole batch's value, from its microbatches'."""
    trace, pieces = batch.plan.trace, [piece for _, piece in sorted(batch.pieces.pop(value.key).items())]
    assert trace
    if len(pieces) > 1 and value.name in trace.summed:
        return torch.stack(pieces).sum(0)
    dims = [
        dim for dim, size in enumerate(value.shape) if not isinstance(size, int) and trace.rows in size.free_symbols
    ]
    return torch.cat(pieces, dims[0]) if len(pieces) > 1 and dims else pieces[0]
