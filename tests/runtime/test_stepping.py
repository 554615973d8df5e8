"""Steps of torch's elementwise optimizers that run on plain parts."""

import functools
from unittest.mock import patch

import pytest
import torch
from torch import optim

import autopar
from autopar.runtime.sharded import dispatch
from tests.eager.support import STAGES, Stack, in_order, rows
from tests.oracle import assert_equals_ddp
from tests.ranks import on_ranks

make = functools.partial(Stack, in_order, 2)
OPTIMIZERS = [
    (optim.AdamW, dict(eps=1e-4, amsgrad=True)),
    (optim.Adam, dict(eps=1e-4, foreach=True, weight_decay=0.1, maximize=True)),
    (optim.SGD, dict(weight_decay=0.1)),
    (optim.SGD, dict(momentum=0.9, nesterov=True, foreach=True)),
    (optim.RMSprop, dict(eps=1e-3, centered=True, momentum=0.5)),
    *((kind, dict(eps=1e-4)) for kind in (optim.NAdam, optim.RAdam, optim.Adamax, optim.Adadelta, optim.Adagrad)),
]


@pytest.mark.parametrize("strategy", [STAGES[1], STAGES[3] | dict(partition="greedy_even")])
@on_ranks(2)
def test_later_steps_equal_ddps_and_run_no_operator_on_a_sharded_tensor(rank, strategy):
    def script(model, module, rank):
        states = []
        for kind, options in OPTIMIZERS:
            optimizer = kind(module.parameters(), lr=1e-3, **options)
            for step in range(3):
                model(**rows(step, rank)).backward()
                with patch.object(dispatch, "_run", wraps=dispatch._run) as operators:
                    optimizer.step()
                assert step == 0 or not operators.called, kind
                optimizer.zero_grad()
            states += [value + 0 for state in optimizer.state.values() for value in state.values()]
        return [torch.zeros(value.shape).copy_(value) for value in states]

    assert_equals_ddp(rank, make, script, [strategy])


@on_ranks(2)
def test_hooks_new_groups_and_weights_without_a_gradient(rank):
    def halve(optimizer, *_):
        optimizer.param_groups[0]["lr"] /= 2
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = None if parameter.grad is None else parameter.grad / 2

    def script(model, module, rank):
        first, *others, last = module.parameters()
        optimizer = optim.SGD([first, *others], lr=0.1, momentum=0.9)
        optimizer.register_step_pre_hook(halve)
        optimizer.state[others[0]]["the script's own"] = torch.zeros_like(others[0])
        if rank == 0:
            optimizer.register_step_pre_hook(lambda *_: None)
        for step in range(4):
            if step == 2:
                optimizer.add_param_group(dict(params=[last], lr=0.05))
            model(**rows(step, rank)).backward()
            if step in (0, 2):
                first.grad = None
            optimizer.step()
            module.zero_grad()

    assert_equals_ddp(rank, make, script, STAGES[1:])


@pytest.mark.parametrize("differs", ["lr", "step", "gradient"])
@on_ranks(2)
def test_ranks_that_step_differently_are_found_out(rank, differs):
    model = autopar.compile(make(), STAGES[3])
    optimizer, weight = optim.Adam(model.parameters()), next(model.parameters())
    with pytest.raises(autopar.Error, match="same edits"):
        for step in range(3):
            model(**rows(step, rank)).backward()
            if step == 1 and rank == 1:
                if differs == "lr":
                    optimizer.param_groups[0]["lr"] *= 2
                elif differs == "step":
                    optimizer.state[weight]["step"] += 1
                else:
                    weight.grad = None
            optimizer.step()
            optimizer.zero_grad()
