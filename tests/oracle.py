"""Holds compiled training against one plain process, and against DDP."""

import warnings

import torch
from torch.nn.parallel import DistributedDataParallel

import autopar
from autopar.runtime.model import forward_of

TOLERANCE = 2e-5

#: Every stage with every partition. Tiny buckets give tiny models several of them.
STRATEGIES = [dict(zero=0, grad_bucket_mb=0.004)] + [
    dict(zero=zero, partition=partition, grad_bucket_mb=0.004, param_bucket_mb=0.004)
    for zero in (1, 2, 3)
    for partition in ("rows", "greedy_even", "use_order")
]
#: Every stage, by rows and by owners. For a script's behaviour it makes no difference how owners are chosen.
PLACEMENTS = [STRATEGIES[index] for index in (0, 1, 3, 4, 5, 7, 9)]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(parameters):
    # With the default eps, Adam turns the rounding error of a gradient that is zero in theory into a full step.
    return torch.optim.AdamW(parameters, lr=1e-3, eps=1e-6, fused=True)


def loss_of(output):
    return output if isinstance(output, torch.Tensor) else output["loss"]


def engine_of(model):
    return forward_of(model).engine


def whole_state(model):
    with autopar.unsharded(model):
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_close(found, expected, label=""):
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0, msg=lambda text: f"{label}: {text}")


def train(model, batches, rank, optimizer=sgd, steps=3):
    """The ordinary loop. Returns its losses."""
    optimizer, losses = optimizer(model.parameters()), []
    for step in range(steps):
        loss = loss_of(model(**batches(step, rank)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses


def train_plain(make, batches, world_size, optimizer=sgd, steps=3):
    """One process that sees every rank's batch. Returns each rank's losses, and the final state."""
    torch.manual_seed(0)
    model = make()
    optimizer, losses = optimizer(model.parameters()), [[] for _ in range(world_size)]
    for step in range(steps):
        for rank in range(world_size):
            loss = loss_of(model(**batches(step, rank)))
            (loss / world_size).backward()
            losses[rank].append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
    return losses, model.state_dict()


def assert_equals_plain(rank, world_size, make, batches, strategies, optimizer=sgd, steps=3, **options):
    """Call on every rank. Each seeds its model differently, and no module may fall back to eager."""
    losses, state = train_plain(make, batches, world_size, optimizer, steps)
    for strategy in strategies:
        torch.manual_seed(rank)
        model = autopar.compile(make(), strategy, **options)
        with warnings.catch_warnings():
            warnings.simplefilter("error", autopar.OpaqueWarning)
            assert_close(train(model, batches, rank, optimizer, steps), losses[rank], strategy)
        assert_close(whole_state(model), state, strategy)
    return model


def assert_equals_ddp(rank, make, script, strategies=PLACEMENTS, opaque=False):
    """Call on every rank. `script(model, module, rank)` trains `model`, which wraps or is `module`.

    What it returns, and the final weights, must be DDP's. Returns the last compiled model.
    """
    torch.manual_seed(rank)
    module = make()
    ddp = DistributedDataParallel(module, find_unused_parameters=True)
    expected = script(ddp, module, rank)
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    for tensor in state.values() if ddp.will_sync_module_buffers() else ():
        torch.distributed.broadcast(tensor, 0)  # as `unsharded` does, and as DDP would before its next forward
    for strategy in strategies:
        torch.manual_seed(rank)
        model = autopar.compile(make(), strategy)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if opaque else "error", autopar.OpaqueWarning)
            assert_close(script(model, model, rank), expected, strategy)
        assert_close(whole_state(model), state, strategy)
    return model
