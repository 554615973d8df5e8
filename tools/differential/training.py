"""Trains a generated model under a drawn strategy and a drawn habit of the loop, against DDP. For two ranks."""

import contextlib
import copy
import functools
import random
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import autopar

from .programs import WIDTH, Scaled, model_class, write_forward
from .verdicts import Result, Verdict, judge

TOLERANCE = 2e-5
SHAPES = ((4, 5), (4, 7), (6, 9), (2, 4))  # rows and length, for each step; ranks' lengths differ by one

STRATEGIES = (
    *(dict(zero=zero) for zero in range(4)),
    dict(zero=1, partition="greedy_even"),
    dict(zero=3, partition="use_order", param_bucket_mb=0, grad_bucket_mb=0),
    dict(zero=2, recompute="full"),
    dict(zero=3, recompute="selective", overlap=False),
    dict(pipeline=2),
    dict(pipeline=2, schedule="ZBVZeroBubble"),
)


def plain(model: Any, module: Any, x: Tensor) -> None:
    model(x)[0].backward()


def scaled_loss(model: Any, module: Any, x: Tensor) -> None:
    (model(x)[0] / 4).backward()


def accumulation(model: Any, module: Any, x: Tensor) -> None:
    with model.no_sync():
        model(x)[0].backward()
    model(x.flip(1) * 0.5)[0].backward()


def two_forwards(model: Any, module: Any, x: Tensor) -> None:
    (model(x)[0] + model(x * 0.5)[0]).backward()


def clipping(model: Any, module: Any, x: Tensor) -> None:
    model(x)[0].backward()
    nn.utils.clip_grad_norm_(module.parameters(), 0.1)


def evaluation_between(model: Any, module: Any, x: Tensor) -> None:
    with torch.no_grad():
        model.eval()(x[:2])
    model.train()(x)[0].backward()


def changed_attribute(model: Any, module: Any, x: Tensor) -> None:
    module.factor *= 0.9
    model(x)[0].backward()


def changed_before_backward(model: Any, module: Any, x: Tensor) -> None:
    loss = model(x)[0]
    Scaled.scale *= 1.5
    loss.backward()


def edited_buffer(model: Any, module: Any, x: Tensor) -> None:
    module.table.data.add_(0.1 * (dist.get_rank() + 1))
    model(x)[0].backward()


def hook_on_a_weight(model: Any, module: Any, x: Tensor) -> None:
    with module.layers[2].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)):
        model(x)[0].backward()


def hook_on_an_output(model: Any, module: Any, x: Tensor) -> None:
    loss, features = model(x)
    features.register_hook(lambda gradient: gradient * 0.5)
    (loss + features.mean()).backward()


def own_average(model: Any, module: Any, x: Tensor) -> None:
    model(x)[0].backward()
    for parameter in module.layers.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= 2


HABITS: tuple[Callable[[Any, Any, Tensor], None], ...] = (
    *(plain, scaled_loss, accumulation, two_forwards, clipping, evaluation_between, changed_attribute),
    *(changed_before_backward, edited_buffer, hook_on_a_weight, hook_on_an_output, own_average),
)


def run_program(seed: int) -> Result:
    """Every rank calls this, and gets the worst of their results."""
    draw = random.Random(seed)
    forward, strategy, habit = write_forward(draw), draw.choice(STRATEGIES), draw.choice(HABITS)
    case, cls = f"program {seed}: {strategy}, {habit.__name__}", model_class(forward)

    # To find unused parameters DDP returns copies of the outputs, whose hooks miss the gradient inside the model.
    finds_unused = habit is not hook_on_an_output

    def run(compiled: bool) -> dict[str, Tensor]:
        torch.manual_seed(seed)
        module = cls()
        module.norm.requires_grad_(finds_unused)
        if compiled:
            return _train(autopar.compile(module, strategy | dict(timeout=60)), module, habit, autopar.unsharded)
        return _train(DistributedDataParallel(module, find_unused_parameters=finds_unused), module, habit)

    # One rank's error would leave the other waiting inside DDP, so each first tries its own batches alone.
    invalid = _from_each(_error_alone(cls()))
    if any(invalid):
        return Result(case, Verdict.INVALID, str(invalid))
    compare = functools.partial(torch.testing.assert_close, atol=TOLERANCE, rtol=TOLERANCE, equal_nan=True)
    results = _from_each(judge(case, run, compare))
    worst = max(results, key=lambda result: list(Verdict).index(result.verdict))
    if worst.verdict is Verdict.REFUSED and any(result.verdict is not Verdict.REFUSED for result in results):
        worst = Result(case, Verdict.CRASHED, f"Only some ranks raised: {worst.detail}")
    return worst._replace(detail=f"{worst.detail}\n{forward}") if worst.is_fault else worst


def _batch(step: int) -> Tensor:
    (rows, length), rank = SHAPES[step], dist.get_rank()
    return torch.randn(rows, length + rank, WIDTH, generator=torch.Generator().manual_seed(10 * step + rank))


def _error_alone(module: nn.Module) -> str:
    try:
        for step in range(len(SHAPES)):
            copy.deepcopy(module)(_batch(step))[0].backward()
    except (RuntimeError, IndexError) as error:
        return repr(error)[:200]
    return ""


def _train(model: Any, module: Any, habit: Any, whole: Any = contextlib.nullcontext) -> dict[str, Tensor]:
    """The weights, and rank 0's buffers, which the next forward would start from."""
    Scaled.scale, optimizer = 0.5, torch.optim.SGD(module.parameters(), 0.02, momentum=0.9)
    for step in range(len(SHAPES)):
        habit(model, module, _batch(step))
        optimizer.step()
        optimizer.zero_grad()
    with whole(module):
        state = dict(module.named_parameters()) | dict(module.named_buffers() if dist.get_rank() == 0 else ())
        return {name: tensor.detach().clone() for name, tensor in state.items()} | {"plain": module.plain}


def _from_each(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
