"""Runs the one trace of a context group for all its members in one process, with transfers written out plainly."""

import torch
from torch import fx
from torch.utils import _pytree as pytree

import autopar
from autopar.analysis.tokens import shape_of
from autopar.capture import Call
from autopar.ir import Mesh, Owned, Partial, Plan, Role
from autopar.ir.aten import aten, evaluated
from autopar.ir.deals import Dealt
from autopar.ir.redistribution import redistribute
from autopar.ir.values import Key, evaluate
from autopar.passes import run_passes
from autopar.passes.registry import find

PASSES = ("tile_attention", "split_sequence", "exchange_attention")


def trace_of(capture, members, **fields):
    strategy = autopar.Strategy(context=members, **fields)
    plan = Plan(strategy, Mesh(shard=members, context=members), {}, trace=capture.trace)
    run_passes(plan, map(find, PASSES))
    return plan.trace


def check_against_eager(model, batch, capture, trace, members):
    """Hold a group's outputs and gradients against the model's own, with a random gradient for each output."""
    outputs = [leaf for leaf in pytree.tree_leaves(model(**batch)) if isinstance(leaf, torch.Tensor)]
    tangents = [torch.randn_like(output) / output.numel() ** 0.5 for output in outputs]
    weights = dict(model.named_parameters())
    gradients = torch.autograd.grad(outputs, list(weights.values()), tangents, allow_unused=True)
    expected = {Key(Role.OUTPUT, str(index)): output for index, output in enumerate(outputs)}
    expected |= {Key(Role.GRADIENT, name): each for name, each in zip(weights, gradients) if each is not None}
    call = Call.of_example(batch, capture.settings.parameters, "cpu")
    given = {Key(Role.TANGENT, str(index)): each for index, each in enumerate(tangents)}
    given |= {Key(Role.WEIGHT, name): weight.detach() for name, weight in weights.items()}
    sizes = [trace.with_shares(capture.sizes(call), member) for member in range(members)]
    results = _in_step([_run(trace, given | capture.operands(call, own), own) for own in sizes], sizes[0])
    for own in results:
        found = {key: sum(each[key] for each in results) if key.role is Role.GRADIENT else own[key] for key in own}
        torch.testing.assert_close(found, expected)


def _run(trace, given, sizes):
    """Run the trace for one member. It yields at each transfer, and is sent the result."""
    values = {}
    for node in trace.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return args[0]
        if node.target is redistribute:
            values[node] = yield args
        elif node.op == "placeholder":
            values[node] = given[node.meta["value"].key]
        else:  # a view needs the strides that it was traced with, which a part does not have
            op = aten.reshape.default if node.target in (aten.view.default, aten._unsafe_view.default) else node.target
            values[node] = op(*args, **kwargs)
        if isinstance(values[node], torch.Tensor):
            assert values[node].shape == tuple(evaluate(size, sizes) for size in shape_of(node)), node


def _in_step(members, sizes):
    results = [None] * len(members)
    while True:
        sent, returned = [], []
        for member, result in zip(members, results):
            try:
                sent.append(member.send(result))
            except StopIteration as end:
                returned.append(end.value)
        if returned:
            return returned
        moved = sent[0][0]
        whole = _whole([part for _, part in sent], moved.source, sizes)
        whole = whole / moved.divisor if moved.divisor > 1 else whole
        assert whole.shape == tuple(evaluate(size, sizes) for size in moved.shape)
        results = [_part(whole, moved.target, member, sizes) for member in range(len(members))]


def _indices(dealt, member, sizes):
    deal = evaluated(dealt.cut, sizes)
    own = [index for run in deal.runs(member) for index in run]
    return torch.arange(deal.outer * deal.count * deal.inner).view(deal.outer, deal.count, deal.inner)[:, own].flatten()


def _whole(parts, held, sizes):
    if isinstance(held, Owned):
        return parts[0]
    if isinstance(held, Dealt):
        order = torch.cat([_indices(held, member, sizes) for member in range(len(parts))])
        return torch.cat(parts, held.dim).index_select(held.dim, order.argsort())
    assert held == Partial()
    return sum(parts[1:], parts[0])


def _part(whole, held, member, sizes):
    return whole.index_select(held.dim, _indices(held, member, sizes)) if isinstance(held, Dealt) else whole
