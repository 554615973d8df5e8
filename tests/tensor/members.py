"""Runs the traces of a tensor group's members in one process, with transfers that are written out plainly."""

import math

import torch
from torch import fx
from torch.utils import _pytree as pytree

import autopar
from autopar.analysis.tokens import shape_of
from autopar.capture import Call, capture
from autopar.driver.settings import settings_for
from autopar.ir import Mesh, Owned, Parameter, Partial, Plan, Role
from autopar.ir.aten import aten
from autopar.ir.cuts import Split, SplitTokens
from autopar.ir.members import owners_nodes
from autopar.ir.plan import WeightSplits
from autopar.ir.redistribution import redistribute, redistribution_of
from autopar.ir.values import Key, evaluate
from autopar.passes import run_passes
from autopar.passes.registry import find

PASSES = ("split_layers", "cut_products", "defer_weight_gradients")


def captured(model, batch, symbolic=False):
    settings = settings_for(model, autopar.Strategy(), None)
    return capture(settings, Call.of_example(batch, settings.parameters, "cpu"), symbolic)


def trace_of(capture, splits, members, member=0, shared=True):
    parameters = {
        name: Parameter(name, tuple(p.shape), p.dtype, p.requires_grad, p.dtype, p.dtype)
        for name, p in capture.settings.parameters.items()
    }
    strategy = autopar.Strategy(tensor=members, shared_batch=shared)
    plan = Plan(strategy, Mesh(tensor=members), parameters, trace=capture.trace, member=member)
    plan.splitting = WeightSplits(splits, {})
    run_passes(plan, map(find, PASSES))
    return plan.trace


def transfers(trace):
    return [moved for node in trace.graph.nodes if (moved := redistribution_of(node))]


def check_against_eager(model, batch, capture, splits, members):
    """Hold a group's outputs and gradients against the model's own, with a random gradient for each output."""
    outputs = [leaf for leaf in pytree.tree_leaves(model(**batch)) if isinstance(leaf, torch.Tensor)]
    tangents = [torch.randn_like(output) / output.numel() ** 0.5 for output in outputs]
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    gradients = torch.autograd.grad(outputs, list(weights.values()), tangents, allow_unused=True)
    expected = {Key(Role.OUTPUT, str(index)): output for index, output in enumerate(outputs)}
    expected |= {Key(Role.GRADIENT, name): each for name, each in zip(weights, gradients) if each is not None}
    call = Call.of_example(batch, capture.settings.parameters, "cpu")
    sizes = capture.sizes(call)
    given = capture.operands(call, sizes) | {Key(Role.TANGENT, str(i)): each for i, each in enumerate(tangents)}
    given |= {Key(Role.WEIGHT, name): weight.detach() for name, weight in model.named_parameters()}
    for shared in (True, False):
        traces = [trace_of(capture, splits, members, member, shared) for member in range(members)]
        results = _in_step([_run(trace, given, sizes, member, shared) for member, trace in enumerate(traces)], sizes)
        found = {key: _joined(key, [each[key] for each in results], splits, shared) for key in results[0]}
        torch.testing.assert_close(found, expected)


def indices(cut, member):
    return torch.tensor([index for run in cut.runs(member) for index in run])


def _run(trace, given, sizes, member, shared):
    """Run one member's trace. It yields at each transfer, and is sent the result."""
    values, skipped = {}, owners_nodes(trace.graph) if member and not shared else ()
    for node in trace.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return args[0]
        if node.target is redistribute:
            values[node] = yield args
        elif node in skipped:
            values[node] = None
        elif node.op == "placeholder":
            whole, held = given[node.meta["value"].key], node.meta["placement"]
            values[node] = whole.index_select(held.dim, indices(held.cut, member)) if isinstance(held, Split) else whole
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
            assert not sent, "the members have different numbers of transfers"
            return returned
        (moved,) = {each for each, _ in sent}
        shape = [evaluate(size, sizes) for size in moved.shape]
        results = _shared_out(
            _whole([part for _, part in sent], moved.source, shape, moved.divisor), moved.target, sent
        )


def _by_token(tensor, dims):
    return tensor.movedim(dims, tuple(range(len(dims)))).flatten(0, len(dims) - 1)


def _from_tokens(rows, dims, sizes):
    return rows.unflatten(0, sizes).movedim(tuple(range(len(dims))), dims)


def _whole(parts, held, shape, divisor=1):
    if isinstance(held, Owned):
        return parts[0]
    if isinstance(held, SplitTokens):
        rows = torch.cat([_by_token(part, held.dims) for part in parts])
        return _from_tokens(rows, held.dims, [shape[dim] for dim in held.dims])
    if isinstance(held, Split):
        order = torch.cat([indices(held.cut, member) for member in range(len(parts))])
        return torch.cat(parts, held.dim).index_select(held.dim, order.argsort())
    assert held == Partial()
    return sum(parts[1:], parts[0]) / divisor


def _shared_out(whole, held, members):
    if not isinstance(held, SplitTokens):
        return [None if isinstance(held, Owned) and member else whole for member in range(len(members))]
    rows = _by_token(whole, held.dims)
    each = math.ceil(len(rows) / len(members))
    parts = [rows[member * each : (member + 1) * each] for member in range(len(members))]
    return [_from_tokens(part, held.dims, [1] * (len(held.dims) - 1) + [len(part)]) for part in parts]


def _joined(key, parts, splits, shared):
    if key.role is not Role.GRADIENT:
        return parts[-1] if shared else parts[0]
    if split := splits.get(key.name):
        return _whole(parts, split, None)
    return sum(part for part in parts if part is not None)
