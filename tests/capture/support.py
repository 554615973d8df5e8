"""Captures without a process group, and comparisons with the plain model on one rank."""

import copy
import warnings

import torch
from torch import nn

import autopar
from autopar.capture import Call, Settings, capture
from tests.oracle import assert_close, engine_of

LENGTHS = (5, 7, 6)


def captured(model, x, symbolic=False):
    parameters = dict(model.named_parameters())
    settings = Settings(model, model.forward, parameters, torch.device("cpu"))
    return capture(settings, Call.of((x,), {}, parameters, "cpu"), symbolic)


class Middle(nn.Linear):
    """Runs `function(self, x)` on its layer's result."""

    def __init__(self, function):
        super().__init__(4, 4)
        self.function = function
        self.register_buffer("mean", torch.ones(4))

    def forward(self, x):
        return self.function(self, super().forward(x))


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.before, self.middle, self.after = nn.Linear(4, 4), Middle(function), nn.Linear(4, 4)

    def forward(self, x):
        return self.after(self.middle(self.before(x))).square().mean()


def eager_modules(function, before=None, between=None, prepare=None, lengths=LENGTHS, **strategy):
    """Hold `Around(function)` to the plain model, over inputs of [3, length, 4]. Returns the modules that ran eagerly.

    `before(model, step)` runs before each forward, `between` before each backward, and `prepare(model)` once.
    """

    def results(model, compiled):
        if prepare:
            prepare(model)
        if compiled:
            autopar.compile(model, strategy)
        torch.manual_seed(0)
        seen = []
        for step, length in enumerate(lengths):
            model.zero_grad()
            if before:
                before(model, step)
            loss = model(torch.randn(3, length, 4))
            if between:
                between(model, step)
            loss.backward()
            seen.append((loss.detach(), [p.grad for p in model.parameters()], [b.clone() for b in model.buffers()]))
        return seen

    model = Around(function)
    expected = results(copy.deepcopy(model), compiled=False)
    with warnings.catch_warnings(action="ignore", category=autopar.OpaqueWarning):
        assert_close(results(model, compiled=True), expected, getattr(function, "__name__", ""))
    return {path for found in engine_of(model).captures for path in found.opaque}
