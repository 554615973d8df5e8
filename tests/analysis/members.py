"""Runs a joint graph as a group would: each member on its own parts, with only the transfers that are listed."""

import operator

import torch
from torch import fx
from torch.utils import _pytree as pytree

import autopar
from autopar.analysis.factors import OperandKey
from autopar.analysis.rules import factors_of
from autopar.analysis.splitting.calls import operands_read, slicing_of
from autopar.analysis.splitting.placements import GraphPlacements
from autopar.analysis.tokens import MEANS
from autopar.capture import Call, capture
from autopar.driver.settings import settings_for
from autopar.ir.aten import arguments, aten
from autopar.ir.cuts import Split
from autopar.ir.placement import Partial
from autopar.ir.values import Key, Role


def captured(model, batch, symbolic=False):
    settings = settings_for(model, autopar.Strategy(), None)
    return capture(settings, Call.of_example(batch, settings.parameters, "cpu"), symbolic)


def check_against_eager(model, batch, capture, splits, members):
    """Hold a group's outputs and gradients against the model's own, with a random gradient for each output."""
    outputs = [leaf for leaf in pytree.tree_leaves(model(**batch)) if isinstance(leaf, torch.Tensor)]
    tangents = [torch.randn_like(output) / output.numel() ** 0.5 for output in outputs]
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    gradients = torch.autograd.grad(outputs, list(weights.values()), tangents, allow_unused=True)
    sources = {
        Role.WEIGHT: lambda name: model.get_parameter(name).detach(),
        Role.STATE: lambda name: operator.attrgetter(name)(model),
        Role.CONSTANT: capture.constants.get,
        Role.INPUT: lambda name: batch[capture.keywords[int(name)]],
        Role.TANGENT: lambda name: tangents[int(name)],
    }
    found = Group(capture.trace, splits, members).run(lambda value: sources[value.role](value.name))
    expected = {Key(Role.OUTPUT, str(index)): output for index, output in enumerate(outputs)}
    expected |= {Key(Role.GRADIENT, name): each for name, each in zip(weights, gradients) if each is not None}
    torch.testing.assert_close(found, expected)


def indices(cut, member):
    return torch.tensor([index for run in cut.runs(member) for index in run])


def _placed(part, split, member):
    shape = list(part.shape)
    shape[split.dim] = split.cut.size
    return part.new_zeros(shape).index_copy(split.dim, indices(split.cut, member), part)


class Group:
    def __init__(self, trace, splits, members):
        self.trace, self.splits, self.members = trace, splits, range(members)
        self.placements = GraphPlacements(trace, splits)
        self.travelling = set(self.placements.travelling)
        self.values = {}  # for each node, what each member holds

    def run(self, given):
        """Take the whole value of each placeholder, and return each result, whole."""
        for node in self.trace.graph.nodes:
            if node.op == "placeholder":
                self.values[node] = self._shared_out(given(node.meta["value"]), self.placements.held.get(node))
            elif node.op == "call_function":
                self.values[node] = [self._call(node, member) for member in self.members]
        results = {}
        for key, node in self.trace.results.items():
            wanted = self.splits.get(key.name) if key.role is Role.GRADIENT else None
            results[key] = self._joined(self._as_wanted(node, wanted), wanted)
        return results

    def _shared_out(self, whole, held):
        if isinstance(held, Split):
            return [whole.index_select(held.dim, indices(held.cut, member)) for member in self.members]
        return [torch.zeros_like(whole) if held and member else whole for member in self.members]

    def _joined(self, parts, held):
        if isinstance(held, Split):
            parts = [_placed(part, held, member) for member, part in enumerate(parts)]
        return sum(parts[1:], parts[0]) if held else parts[-1]

    def _as_wanted(self, node, wanted):
        held, parts = self.placements.held.get(node), self.values[node]
        if held == wanted:
            return parts
        if isinstance(held, Split) and wanted == Partial():
            return [_placed(part, held, member) for member, part in enumerate(parts)]
        assert not held or node in self.travelling, f"{node} would have to travel"
        return self._shared_out(self._joined(parts, held), wanted)

    def _call(self, node, member):
        found = self.placements.calls.get(node)
        if node.target is operator.getitem or not hasattr(node.target, "overloadpacket"):
            return node.target(*fx.map_arg(node.args, lambda source: self.values[source][member]))
        read = operands_read(node)

        def operand(key, value):
            if key in read:
                return self._as_wanted(value, found.operands.get(key) if found else None)[member]
            return self.values[value][member] if isinstance(value, fx.Node) else value

        passed = {*list(arguments(node))[: len(node.args)], *node.kwargs}
        given = {
            name: [operand(OperandKey(name, i), item) for i, item in enumerate(value)]
            if isinstance(value, list)
            else operand(OperandKey(name), value)
            for name, value in arguments(node).items()
            if name in passed
        }
        op, share = self._localize(node, found, given, member) if found else (node.target, 1)
        # A view needs the strides that it was traced with, which a part does not have.
        if op in (aten.view.default, aten._unsafe_view.default):
            return given["self"].reshape(given["size"])
        args = [given.pop(name) for name in list(given)[: len(node.args)]]
        return op(*args, **given) if share == 1 else op(*args, **given) * share

    def _localize(self, node, found, given, member):
        """Rewrite a call's arguments for a member. Return the op, and the member's share of a mean."""
        splits = [held for held in (*found.results.values(), *found.operands.values()) if isinstance(held, Split)]
        if not splits:
            return node.target, 1
        (dim, cut), slicing = splits[0], slicing_of(node)
        if isinstance(found.results.get(0), Split):
            for name in given.keys() & {"size", "input_sizes"}:
                given[name][dim] = cut.local_size(member)
        if slicing and slicing.dim == dim:
            own = indices((found.operands | found.results)[slicing.whole].cut, member)
            bounds = [[int((own < end).sum()) for end in (at.start, at.stop)] for at in slicing.parts.values()]
            if "start" in arguments(node):
                if arguments(node)["step"] == 1:  # a slice with steps reaches both ends of a part too
                    given["start"], given["end"] = bounds[0]
            elif node.target is not aten.cat.default:
                given[list(given)[1]] = [stop - start for start, stop in bounds]
                return aten.split_with_sizes.default, 1
        elif found.results.get(0) == Partial():
            if (addend := factors_of(node).addend) and member:
                given[addend.argument] = torch.zeros_like(given[addend.argument])
            if node.target in MEANS:
                return node.target, cut.local_size(member) / cut.size
        return node.target, 1
