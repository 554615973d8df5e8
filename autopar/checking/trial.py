"""One training step, taken by ranks and by a plain process, and how far apart the two end."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import api
from ..capture.call import batch_of
from ..capture.precision import cast_floats, computing_in
from ..capture.tracing.attention import keeping_masks
from ..errors import Error, UsageError
from ..runtime.sharded import ShardedTensor
from ..strategy import Strategy
from ..strategy.options import sharers_of
from .processes import on_ranks
from .subject import Batch, batch_for, loss_of

#: The step moves the weights by this fraction of their norm: enough to show in the next loss.
STEP = 0.01


class Difference(NamedTuple):
    """How far one quantity on one rank is from the plain process's.

    `size` is the distance relative to the quantity's own size, and `ratio` is that of the two norms.
    """

    size: float
    what: str
    parameter: str | None
    rank: int
    ratio: float


@dataclass(frozen=True)
class StepResult:
    """What one rank has after a step."""

    gradients: dict[str, Tensor | None]
    weights: dict[str, Tensor]
    buffers: dict[str, Tensor]
    losses: tuple[Tensor, Tensor]  # before and after the step


class Trial:
    """Holds the expected result of one step, and compares a strategy's with it.

    Making it takes the step in this process, with ordinary autograd and nothing of the compiler's.
    """

    def __init__(self, model: nn.Module, example: Batch, world_size: int, loss_fn: Any, strategy: Strategy) -> None:
        self.model, self.example, self.world_size, self.loss_fn = model, example, world_size, loss_fn
        self.compute_dtype: Any = strategy.compute_dtype
        self.fields = strategy.outputs
        #: Ranks keep their batches under every strategy that is tried, so one expected result serves all.
        self.sharers = sharers_of(strategy)
        #: Whether the model draws random numbers.
        self.draws = False
        masters = {name: parameter.detach() for name, parameter in model.named_parameters()}
        plains = [self._plain_copy() for _ in range(world_size)]
        before = []
        for rank, plain in enumerate(plains):
            before.append(self._plain_loss(plain, rank))
            before[-1].backward()
        buffers = _buffers(plains[0])

        gradients: dict[str, Tensor | None] = {}
        self._scales: dict[str, float] = {}
        for name, master in masters.items():
            terms = [grad.to(master.dtype) for plain in plains if (grad := plain.get_parameter(name).grad) is not None]
            gradients[name] = torch.stack(terms).sum(0) / world_size if terms else None
            # Rounding errors follow the size of the terms, however much of them cancels.
            self._scales[name] = sum(map(_size, terms)) / world_size
            if not math.isfinite(self._scales[name]):
                raise UsageError(
                    f"The gradient of {name} is not finite in one plain process, so there is nothing to compare. "
                    f"Give an example like the real data."
                )
        trained = {name: gradient for name, gradient in gradients.items() if gradient is not None}
        norms = [math.hypot(*(_norm(tensors[name]) for name in trained)) for tensors in (masters, trained)]
        self.rate = STEP * (norms[0] or 1) / (norms[1] or 1)
        weights = masters | {name: masters[name].add(grad, alpha=-self.rate) for name, grad in trained.items()}

        self.expected = []
        for rank, plain in enumerate(plains):
            for name, parameter in plain.named_parameters():
                parameter.detach().copy_(weights[name])
            own = _buffers(plain)  # rank 0's arrive only before the next forward
            for name, buffer in plain.named_buffers():
                buffer.data = buffers[name].clone()
            losses = before[rank].detach(), self._plain_loss(plain, rank).detach()
            self.expected.append(StepResult(gradients, weights, own, losses))

    def _plain_copy(self) -> nn.Module:
        plain = copy.deepcopy(self.model)
        for parameter in plain.parameters():
            parameter.data = cast_floats(parameter.data, self.compute_dtype)
        return plain

    def _plain_loss(self, plain: nn.Module, rank: int) -> Tensor:
        def call(*args: Any, **kwargs: Any) -> Any:
            cast_args, cast_kwargs = cast_floats((args, kwargs), self.compute_dtype)
            with computing_in(self.compute_dtype):
                output = plain(*cast_args, **cast_kwargs)
                return self.loss_fn(output, batch_of(args, kwargs)) if self.loss_fn else output

        try:
            return self._loss(call, rank)
        except Error:
            raise
        except Exception as error:
            batch = f"rank {rank}'s variation of the example" if rank >= self.sharers else "the example"
            raise UsageError(f"The plain model fails on {batch}: {type(error).__name__}: {error}") from error

    def _loss(self, model: Callable[..., Any], rank: int) -> Tensor:
        args, kwargs = batch_for(self.example, rank // self.sharers)
        state = torch.default_generator.manual_seed(rank // self.sharers).get_state()
        loss = loss_of(model(*args, **kwargs), self.fields)
        self.draws |= not torch.equal(state, torch.get_rng_state())
        if loss is None:
            raise UsageError("None of the model's outputs has a gradient, so there is no step to check.")
        return loss

    def _train(self, strategy: Strategy, rank: int) -> StepResult:
        args, kwargs = batch_for(self.example, rank // self.sharers)
        unvalidated = strategy.to_dict() | {"validate": False}  # falling back to eager code would hide a fault
        model = api.compile(self.model, unvalidated, example=kwargs or args, loss_fn=self.loss_fn)
        optimizer = torch.optim.SGD(model.parameters(), lr=self.rate)
        before = self._loss(model, rank)
        before.backward()
        gradients = {name: None if p.grad is None else _whole(p.grad) for name, p in model.named_parameters()}
        optimizer.step()
        optimizer.zero_grad()
        buffers, after = _buffers(model), self._loss(model, rank)
        weights = {name: _whole(parameter) for name, parameter in model.named_parameters()}
        return StepResult(gradients, weights, buffers, (before.detach().clone(), after.detach().clone()))

    def differences(self, strategy: Strategy, keeps_masks: bool = False) -> list[Difference]:
        """Take the step on real ranks, and return each quantity's largest difference among them.

        The differences come in the order in which one causes the next.
        """
        with keeping_masks() if keeps_masks else contextlib.nullcontext():
            found = on_ranks(self.world_size, lambda rank: list(self._compare(self._train(strategy, rank), rank)))
        return [max(alike) for alike in zip(*found)]

    def _compare(self, outcome: StepResult, rank: int) -> Iterator[Difference]:
        def compare(what: str, name: str | None, found: Any, wanted: Any, scale: float) -> Difference:
            if found is None or wanted is None:
                return Difference(0.0 if found is wanted else math.inf, what, name, rank, math.nan)
            wide = torch.promote_types(wanted.dtype, torch.float64)
            distance = 0.0 if torch.equal(found, wanted) else _size(found.to(wide) - wanted.to(wide))
            size = distance / scale if scale and math.isfinite(distance) else math.inf if distance else 0.0
            return Difference(size, what, name, rank, _size(found) / (_size(wanted) or math.nan))

        expected, scales = self.expected[rank], _floored(self._scales)
        for name, gradient in expected.gradients.items():
            yield compare(f"the gradient of {name}", name, outcome.gradients[name], gradient, scales[name])
        for name, weight in expected.weights.items():
            scale = _size(weight) + self.rate * scales[name]
            yield compare(f"{name} after the step", name, outcome.weights[name], weight, scale)
        for name, buffer in expected.buffers.items():
            yield compare(f"the buffer {name}", name, outcome.buffers.get(name), buffer, _size(buffer))
        scale = max(_size(loss) for other in self.expected for loss in other.losses)
        for when, found, wanted in zip(("before", "after"), outcome.losses, expected.losses):
            yield compare(f"the loss {when} the step", None, found, wanted, scale)


def _floored(scales: Mapping[str, float]) -> dict[str, float]:
    """Raise each parameter's scale to at least a tenth of the largest in its module.

    A gradient that is zero in theory, such as a key's bias, is the rounding noise of its module's others.
    """
    largest: dict[str, float] = {}
    for name, scale in scales.items():
        module = name.rpartition(".")[0]
        largest[module] = max(largest.get(module, 0), scale)
    return {name: max(scale, largest[name.rpartition(".")[0]] / 10) for name, scale in scales.items()}


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.to(torch.promote_types(tensor.dtype, torch.float64))))


def _size(tensor: Tensor) -> float:
    """The root mean square of a tensor's elements."""
    return _norm(tensor) / math.sqrt(tensor.numel() or 1)


def _whole(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return (tensor.whole() if isinstance(tensor, ShardedTensor) else tensor).detach().clone()


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer.detach().clone() for name, buffer in model.named_buffers()}
