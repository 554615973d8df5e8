"""A script's own collectives, and other operators that write unannounced, on sharded weights and gradients."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

import autopar
from tests import oracle, ranks
from tests.models import seeded

STRATEGIES = [dict(zero=1), dict(zero=2, partition="greedy_even"), dict(zero=3)]
LIBRARY = torch.library.Library("autopar_unannounced", "DEF")
LIBRARY.define("scale(Tensor target, float factor) -> ()")
LIBRARY.impl("scale", lambda target, factor: (target.mul_(factor), None)[1], "CPU")
scale = torch.ops.autopar_unannounced.scale


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.gain = nn.Linear(4, 6), nn.Linear(6, 2), nn.Parameter(torch.ones(()))

    def forward(self, x):
        return (self.second(self.first(x).tanh()) * self.gain - 1).square().mean()


def own(like, rank):
    """A plain tensor that differs by rank."""
    return torch.full(like.shape, 0.01 * (rank + 1))


def coalesced(t, other, rank, size):
    with dist._coalescing_manager(async_ops=True) as manager:
        dist.all_reduce(t)
        dist.all_reduce(other)
    manager.wait()


def all_gather(t, other, rank, size):
    dist.all_gather(found := [torch.empty_like(t) for _ in range(size)], own(t, rank))
    dist.all_gather(plain := [torch.empty(t.shape) for _ in range(size)], t)
    t.add_(found[-1]).add_(plain[0])


def gather(t, other, rank, size):
    dist.gather(t, found := None if rank else [torch.empty(t.shape) for _ in range(size)])
    return found


def reduce_scatter_to_plain(t, other, rank, size):
    dist.reduce_scatter_tensor(found := torch.empty(t.numel() // size), t.view(-1))
    return found


def in_pairs(t, other, rank, size):
    group, _ = dist.new_subgroups(2)
    dist.all_reduce(t, group=group)


def functional_in_place(t, other, rank, size):
    operators = torch.ops._c10d_functional
    operators.wait_tensor(operators.all_reduce_(t, "sum", dist.group.WORLD.group_name))
    operators.all_reduce_coalesced_([t, other], "sum", dist.group.WORLD.group_name)
    for tensor in (t, other):
        operators.wait_tensor(tensor)


def statistics(t, other, rank, size):
    nn.functional.batch_norm(torch.arange(12.0).view(2, 6) / 9, other, torch.ones(6), training=True)


#: Each gets a weight or a gradient of shape (6, 4), and another of shape (6,).
EQUAL_ON_ALL = {
    "all_reduce": lambda t, other, rank, size: dist.all_reduce(t),
    "async_op": lambda t, other, rank, size: dist.all_reduce(t, async_op=True).wait(),
    "future": lambda t, other, rank, size: dist.all_reduce(t, async_op=True).get_future().wait()[0].clone(),
    "product": lambda t, other, rank, size: autopar.comm.all_reduce(t, dist.ReduceOp.PRODUCT),
    "a row": lambda t, other, rank, size: dist.all_reduce(t[4]),
    "flattened": lambda t, other, rank, size: dist.all_reduce(t.view(-1)[5:17]),
    "broadcast": lambda t, other, rank, size: dist.broadcast(t, size - 1),
    "all_reduce_coalesced": lambda t, other, rank, size: dist.all_reduce_coalesced([t, own(t, rank), other]),
    "coalescing manager": coalesced,
    "all_gather": all_gather,
    "all_gather_into_tensor": lambda t, other, rank, size: dist.all_gather_into_tensor(
        t.view(-1), torch.full((24 // size,), rank / 9)
    ),
    "reduce_scatter": lambda t, other, rank, size: dist.reduce_scatter(t, [own(t, rank)] * size),
    "reduce_scatter_tensor": reduce_scatter_to_plain,
    "gather": gather,
    "scatter": lambda t, other, rank, size: dist.scatter(t, None if rank else [own(t, 0)] * size),
    "subgroups": in_pairs,
    "functional": lambda t, other, rank, size: t.copy_(functional.all_reduce(t, "sum", dist.group.WORLD)).sum(),
    "functional in place": functional_in_place,
    "a library's operator": lambda t, other, rank, size: scale(t[1:], 0.5),
    "running statistics": statistics,
}


def _equals_ddp(rank, size, strategy):
    torch.manual_seed(0)
    plain, model = Net(), autopar.compile(Net(), strategy)
    ddp, start = nn.parallel.DistributedDataParallel(plain), oracle.whole_state(model)

    def train(model, module, operation):
        module.load_state_dict(start)
        optimizer, seen = torch.optim.SGD(module.parameters(), 0.1), []
        for step in range(2):
            loss = model(torch.randn(4, 4, generator=seeded(step, rank)))
            loss.backward()
            weight, bias = module.first.parameters()
            seen += [loss.detach(), operation(weight.grad, bias.grad, rank, size)]
            optimizer.step()
            optimizer.zero_grad()
            seen.append(operation(weight.data, bias.data, rank, size))
        return seen

    for name, operation in EQUAL_ON_ALL.items():
        found, expected = (train(model, model, operation), oracle.whole_state(model)), train(ddp, plain, operation)
        torch.testing.assert_close(found, (expected, plain.state_dict()), msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_what_leaves_the_same_on_all_ranks_equals_ddp(strategy):
    ranks.run(2, _equals_ddp, strategy)


@pytest.mark.slow
def test_the_same_with_replicas():
    ranks.run(4, _equals_ddp, dict(zero=3, shard_degree=2))


@ranks.on_ranks(2)
def test_averaging_gradients_again_changes_nothing(rank):
    def script(model, module, rank):
        optimizer = oracle.sgd(module.parameters())
        for step in range(2):
            model(torch.randn(4, 4, generator=seeded(step, rank))).backward()
            for parameter in module.parameters():
                dist.all_reduce(parameter.grad)
                parameter.grad /= 2
            optimizer.step()
            optimizer.zero_grad()
            for parameter in module.parameters():
                dist.broadcast(parameter, 0)

    oracle.assert_equals_ddp(rank, Net, script, STRATEGIES)


DIFFERENT = "would leave other values on each rank"
ONE_SIDED = "cannot use a sharded weight or gradient on one rank alone"
REFUSED = [
    (DIFFERENT, lambda t, rank: dist.reduce_scatter(t, [own(t, 0), own(t, 1)])),
    (DIFFERENT, lambda t, rank: dist.reduce_scatter_tensor(t[0], torch.arange(8.0))),
    (DIFFERENT, lambda t, rank: dist.scatter(t, None if rank else [own(t, 0), own(t, 1)])),
    (DIFFERENT, lambda t, rank: dist.all_to_all_single(t, torch.arange(24.0).view(6, 4))),
    (DIFFERENT, lambda t, rank: dist.reduce(t, 0)),
    (DIFFERENT, lambda t, rank: scale(t, 2.0 + rank)),
    (ONE_SIDED, lambda t, rank: dist.gather(t, None if rank else [torch.empty_like(t) for _ in range(2)])),
    (ONE_SIDED, lambda t, rank: dist.irecv(t, 1 - rank)),
]


@pytest.mark.parametrize("zero", [1, 3])
@ranks.on_ranks(2)
def test_what_would_differ_by_rank_is_refused_on_every_rank_and_changes_nothing(rank, zero):
    model = autopar.compile(Net(), dict(zero=zero))
    model(torch.ones(2, 4)).backward()
    weight = model.first.weight
    for tensor in (weight.data, weight.grad):
        before = tensor.tolist()
        for message, operation in REFUSED:
            with pytest.raises(autopar.UsageError, match=message):
                operation(tensor, rank)
            assert tensor.tolist() == before
    with pytest.raises(autopar.UsageError, match=ONE_SIDED):
        dist.recv(weight.grad, 0) if rank else dist.send(weight.grad, 1)
    with pytest.raises(autopar.UsageError, match=ONE_SIDED):
        dist.batch_isend_irecv([dist.P2POp(dist.isend, weight.grad, 1 - rank)])

    plain = torch.empty(weight.shape).copy_(weight.grad)  # the way out that the errors give
    dist.recv(found := torch.empty(weight.shape), 0) if rank else dist.send(found := plain, 1)
    assert found.tolist() == weight.grad.tolist()
