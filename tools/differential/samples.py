"""Runs the samples of torch's own tests of operators and modules through `compile`, on one rank."""

import copy
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.testing._internal import common_methods_invocations, common_modules
from torch.utils import _pytree as pytree

import autopar
from autopar.runtime.model import forward_of

from .verdicts import Result, judge

#: Their results are whatever the memory held.
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_CANDIDATES = 40  # an operator's first samples, from which some are drawn

OPERATORS = {
    ".".join(filter(None, (op.name, op.variant_test_name))): op
    for op in common_methods_invocations.op_db
    if op.name not in _UNINITIALISED and op.supported_dtypes("cpu") & {torch.float32, torch.int64, torch.complex64}
}
MODULES = {info.formatted_name: info for info in common_modules.module_db}


class OutOfPlace(nn.Module):
    def __init__(self, function: Callable[..., Any], first: Any) -> None:
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(()))

    def scaled(self, x: Any) -> Any:
        """The same values, computed from the weight."""
        return x * self.weight if isinstance(x, Tensor) and x.is_floating_point() else x

    def forward(self, first: Any, args: Any, kwargs: Any) -> Any:
        return self.function(pytree.tree_map(self.scaled, first), *args, **kwargs)


class TwiceOnAView(OutOfPlace):
    """The view is neither contiguous nor at the start of its base, and another view of that base is older."""

    def forward(self, first: Any, args: Any, kwargs: Any) -> Any:
        base = torch.stack([self.scaled(first)] * 2, dim=-1)
        older = base.flatten()
        once = self.function(base[..., 1], *args, **kwargs)
        between = older.clone()
        return between, self.function(once, *args, **kwargs), older.clone()


class OnATranspose(OutOfPlace):
    def forward(self, first: Any, args: Any, kwargs: Any) -> Any:
        backwards = tuple(reversed(range(first.dim())))
        base = self.scaled(first).permute(backwards).clone(memory_format=torch.contiguous_format)
        self.function(base.permute(backwards), *args, **kwargs)
        return base.view(-1) * 1


class TwiceOnABuffer(OutOfPlace):
    def __init__(self, function: Callable[..., Any], first: Tensor) -> None:
        super().__init__(function, first)
        self.register_buffer("state", first.detach().clone())

    def forward(self, first: Any, args: Any, kwargs: Any) -> Any:
        with torch.no_grad():
            self.function(self.function(self.state, *args, **kwargs), *args, **kwargs)
        return self.scaled(self.state.clone())


class Holding(nn.Module):
    """Gives a module a parent, and a weight if it has none."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner, self.weight = inner, nn.Parameter(torch.ones(()))

    def forward(self, args: Any, kwargs: Any) -> Any:
        return self.inner(*args, **kwargs), self.weight * 1


def run_operator(name: str, count: int) -> Iterator[Result]:
    """Try `count` of an operator's samples in each form."""
    op = OPERATORS[name]
    dtype = next(d for d in (torch.float32, torch.int64, torch.complex64) if d in op.supported_dtypes("cpu"))
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype != torch.int64
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=differentiable), _CANDIDATES))
    forms: list[tuple[type[OutOfPlace], Any, bool]] = [(OutOfPlace, op.op, False), (OutOfPlace, op.op, True)]
    if op.inplace_variant:
        forms += [(TwiceOnAView, op.inplace_variant, False), (OnATranspose, op.inplace_variant, True)]
        forms += [(TwiceOnABuffer, op.inplace_variant, False)]
    # Torch's tests seed a random op inside its call, which would make it run eagerly.
    with mock.patch.object(common_methods_invocations, "wrapper_set_seed", _unseeded):
        for form, function, symbolic in forms:
            usable = [
                (index, sample)
                for index, sample in enumerate(samples)
                if form is OutOfPlace or (isinstance(sample.input, Tensor) and not sample.broadcasts_input)
            ]
            draw = random.Random(f"{name} {form.__name__} {symbolic}")
            for index, sample in draw.sample(usable, min(count, len(usable))):
                case = f"{name}[{index}] {form.__name__}{' symbolic' * symbolic}"
                make = functools.partial(form, function, sample.input)
                yield _try(case, make, (sample.input, sample.args, sample.kwargs), symbolic)


def run_module(name: str, count: int) -> Iterator[Result]:
    """Try `count` of a module's samples, in training and in evaluation."""
    info = MODULES[name]
    for training, symbolic in ((True, False), (True, True), (False, False))[: 2 + info.train_and_eval_differ]:
        torch.manual_seed(0)
        samples = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=training)
        usable = [(index, sample) for index, sample in enumerate(samples) if sample.forward_input]
        for index, sample in random.Random(f"{name} {symbolic}").sample(usable, min(count, len(usable))):
            module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).train(training)
            given = sample.forward_input.args, sample.forward_input.kwargs
            if info.is_lazy:
                module(*given[0], **given[1])
            case = f"{name}[{index}] {'training' if training else 'evaluation'}{' symbolic' * symbolic}"
            yield _try(case, lambda module=module: Holding(copy.deepcopy(module)), given, symbolic)


def _unseeded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _try(case: str, make: Callable[[], nn.Module], arguments: Any, symbolic: bool) -> Result:
    def run(compiled: bool) -> Any:
        model = make()
        if compiled:
            autopar.compile(model, dict(zero=0))
            forward_of(model).engine.captures._symbolic = symbolic  # as after a change of shape
        return [_step(model, arguments) for _ in range(2)]

    return judge(case, run, functools.partial(torch.testing.assert_close, equal_nan=True))


def _step(model: nn.Module, arguments: Any) -> Any:
    """The outputs, the gradients of a loss that weighs their elements differently, and the buffers."""
    arguments = pytree.tree_map_only(Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), arguments)
    model.zero_grad()
    torch.manual_seed(1)
    outputs = [x for x in pytree.tree_leaves(model(*arguments)) if isinstance(x, Tensor | int | float)]
    roots = [x for x in outputs if isinstance(x, Tensor) and x.requires_grad and x.layout is torch.strided]
    generator = torch.Generator().manual_seed(2)
    if roots:
        torch.autograd.backward(roots, [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in roots])
    leaves = [x for x in (*pytree.tree_leaves(arguments), *model.parameters()) if isinstance(x, Tensor)]
    gradients = [x.grad if x.grad is None or x.grad.layout is torch.strided else x.grad.to_dense() for x in leaves]
    state = (outputs, gradients, list(model.buffers()))
    return pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), state)
