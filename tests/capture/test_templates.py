"""Equal layers are traced once. The oracles are the plain model, to the bit, and a trace of every layer in full."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import autopar
from autopar.capture import Call, Settings, capture
from autopar.capture.tracing.templates import candidates
from autopar.ir.aten import is_number, origin_of
from autopar.ir.values import Role, size_of
from tests import models
from tests.oracle import engine_of
from tests.ranks import on_ranks

DEPTH = 5


class Block(nn.Module):
    def __init__(self, number, function):
        super().__init__()
        self.number, self.function = number, function
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("scale", torch.full((4,), 1 + number / 7))

    def forward(self, x, memory, notes):
        return self.function(self, x, memory, notes)


class Tower(nn.Module):
    """Every block may read `memory`, and add to `notes`. `between` runs after each."""

    def __init__(self, function, between=None):
        super().__init__()
        self.embed, self.encode, self.between = nn.Linear(4, 4), nn.Linear(4, 4), between
        self.blocks = nn.ModuleList(Block(number, function) for number in range(DEPTH))

    def forward(self, x):
        memory, x, notes = self.encode(x), self.embed(x), []
        for block in self.blocks:
            x = block(x, memory, notes)
            x = self.between(self, x, notes) if self.between else x
        return x.square().mean(), *notes


def copied_layers(found):
    """The layers whose nodes are copies of an earlier one's."""
    first, copied = {}, set()
    for node in found.trace.graph.nodes:
        if node.op == "call_function" and isinstance(node.meta["val"], torch.Tensor) and not origin_of(node).backward:
            label = origin_of(node).label
            copied |= {label} - {first.setdefault(id(node.meta["val"]), label)}
    return copied


def copies_in(function, between=None, lengths=(5, 7)):
    """Hold a tower to the plain one. Validation is off, so that it cannot hide a fault."""

    def results(model):
        torch.manual_seed(0)
        seen = []
        for length in lengths:
            model.zero_grad()
            loss, *notes = model(torch.randn(3, length, 4))
            for note in (note for note in notes if note.requires_grad):
                note.register_hook(seen.append)
            sum((note.sum() for note in notes[::2]), loss).backward()
            seen += loss, *notes, *(p.grad for p in model.parameters()), *(b.clone() for b in model.buffers())
        return seen

    model = Tower(function, between)
    expected = results(copy.deepcopy(model))
    with warnings.catch_warnings(action="error", category=autopar.OpaqueWarning):
        found = results(autopar.compile(model, dict(validate=False)))
    torch.testing.assert_close(found, expected, atol=0, rtol=0, msg=lambda text: f"{function.__name__}: {text}")
    (count,) = {len(copied_layers(each)) for each in engine_of(model).captures}
    return count


def residual(block, x, memory, notes):
    return x + block.second(block.first(x * block.scale).tanh()) * x


def reads_memory_twice(block, x, memory, notes):
    return x * block.first(memory) + block.second(memory) + memory


def drops_out(block, x, memory, notes):
    return x + functional.dropout(block.first(x), 0.5)


def writes_its_own(block, x, memory, notes):
    y = block.first(x)
    y[:, 0] = 1.0
    y += block.second(x)
    return y.relu_() + torch.tensor([1.0, 2.0, 3.0, 4.0])


def notes_a_source(block, x, memory, notes):
    notes.append(keys := block.first(x))
    with torch.no_grad():
        notes.append(keys.amax(-1))
    return x + block.second(keys.sin())


def is_checkpointed(block, x, memory, notes):
    return checkpoint(drops_out, block, x, memory, notes, use_reentrant=False)


def uses_its_sizes(block, x, memory, notes):
    rows, length, _ = x.shape
    return block.first(x.reshape(rows * length, 4)).view(rows, length, 4) / length


def counts_its_picks(block, x, memory, notes):
    weights, picked = block.first(x).topk(2)
    return x + weights[..., :1] * torch.bincount(picked.flatten(), minlength=4)


EQUAL = residual, reads_memory_twice, drops_out, writes_its_own, notes_a_source, is_checkpointed, uses_its_sizes


@pytest.mark.parametrize("function", [*EQUAL, counts_its_picks])
@on_ranks(1)
def test_equal_layers_are_copied(rank, function):
    assert copies_in(function) == DEPTH - 2


class Doubling(torch.autograd.Function):
    """Its backward is not its derivative, and takes zeros for a gradient that is absent."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Halving(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result / 2 if func is torch.ops.aten.tanh.default else result


def is_last(block):
    return block.number == DEPTH - 1


def hooked(x):
    x.register_hook(lambda gradient: gradient * 3)
    return x


def under(manager, function):
    """Only the last block runs `function` under `manager()`."""

    def run(block, x, *_):
        if not is_last(block):
            return x + function(block.first(x))
        y = block.first(x)
        with manager():
            y = function(y)
        return x + y

    return run


def swallows(block, x, *_):
    try:
        return block.first(x).sin() if is_last(block) else block.first(x).cos()
    except Exception:
        return x


def swallows_everything(block, x, *_):
    try:
        factor = int(torch.tensor(3))
    except BaseException:
        factor = 1
    return block.first(x) * factor


#: Their attributes differ only in a layer's number, so that nothing but their calls can tell them apart.
UNEQUAL = {
    "a constant": lambda b, x, *_: b.first(x) / (b.number + 1),
    "the last one's constant": lambda b, x, *_: b.first(x) * (3 if is_last(b) else 2),
    "a constant's type": lambda b, x, *_: b.first(x) * ((x > 0) + (1 if is_last(b) else True)),
    "the sign of zero": lambda b, x, *_: b.first(x).copysign(-0.0 if is_last(b) else 0.0),
    "a window": lambda b, x, *_: b.first(x) + x[:, : 1 + b.number % 2].sum(1, keepdim=True),
    "the order of operands": lambda b, x, *_: torch.sub(*[x.sin(), b.first(x)][:: -1 if is_last(b) else 1]),
    "one operand for two": lambda b, x, memory, _: b.first(x) * (x if is_last(b) else memory),
    "one more call": lambda b, x, *_: b.first(x).sin() if is_last(b) else b.first(x),
    "one call fewer": lambda b, x, *_: b.first(x) if is_last(b) else b.first(x).sin(),
    "another result": lambda b, x, memory, _: [b.first(x) * memory, x][is_last(b)].exp(),
    "a caught exception": swallows,
    "a handler for everything": swallows_everything,
    "no_grad": under(torch.no_grad, torch.sin),
    "autocast": under(functools.partial(torch.autocast, "cpu"), lambda y: y @ y.new_ones(4, 4)),
    "a mode": under(Halving, torch.tanh),
    "a custom function": lambda b, x, *_: Doubling.apply(b.first(x)),
    "the last one's custom function": lambda b, x, *_: (Doubling.apply if is_last(b) else torch.clone)(b.first(x)),
    "a hook": lambda b, x, *_: hooked(b.first(x)).sin(),
    "a written buffer": lambda b, x, *_: b.first(x) * b.scale.mul_(2),
    "a written input": lambda b, x, *_: x.add_(b.first(x.clone())),
    "a changed layout": lambda b, x, *_: b.first(x).clone().transpose_(0, 1).transpose(0, 1),
    "results that share memory": lambda b, x, _, notes: (y := b.first(x).sin(), notes.append(y[0]))[0],
}


@on_ranks(1)
def test_layers_that_a_copy_would_get_wrong_are_traced_in_full(rank):
    for name, function in UNEQUAL.items():
        assert copies_in(function, lengths=[5]) == 0, name


def writes_a_view(tower, x, notes):
    x[:, 0] *= 2
    return x


def hooks_a_source(tower, x, notes):
    hooked(notes[-2])
    notes.clear()
    return x


def differentiates(tower, x, notes):
    (slope,) = torch.autograd.grad(x.sum(), tower.embed.bias, create_graph=True)
    return x + slope


def differentiates_by_a_source(tower, x, notes):
    (slope,) = torch.autograd.grad(x.sum(), notes[-2], retain_graph=True) if len(notes) == 2 * DEPTH else [0]
    return x + slope


def replaces_a_tangent(tower, x, notes):
    memory = notes.pop()
    x.register_hook(lambda _: memory)
    return x


def hooks_a_node(tower, x, notes):
    x.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2, *gradients[1:]))
    return x


def passes_a_literal(tower, x, notes):
    notes.append(torch.tensor(len(notes)))
    return x


def reads_a_literal(block, x, memory, notes):
    return block.first(x) * (notes[-1] if notes else 1)


def indexes_by_a_literal(block, x, memory, notes):
    return block.first(x) * block.scale.cumsum(0)[notes[-1] if notes else 0]


def reads_a_note(tower, x, notes):
    return x * notes.pop().item()


class WithBranch(Tower):
    """Its blocks compute something from a custom function's result, and it throws that away."""

    def forward(self, x):
        memory, x, notes = Doubling.apply(self.encode(x)), self.embed(x), []
        for block in self.blocks:
            x = block(x, memory, notes)
        return (x.square().mean(),)


def notes_memory(block, x, memory, notes):
    notes.append(block.second(memory))
    return block.first(x)


@on_ranks(1)
def test_what_the_model_does_to_a_layers_results_counts(rank):
    assert copies_in(residual, lambda _, x, notes: (notes.append(x), x)[1]) == DEPTH - 2
    assert copies_in(residual, lambda _, x, notes: hooked(x)) == DEPTH - 2
    assert copies_in(residual, writes_a_view, [5]) == 0
    assert copies_in(notes_a_source, hooks_a_source, [5]) == 0
    assert copies_in(lambda b, x, *_: b.first(x).tanh(), differentiates, [5]) == 0
    assert copies_in(notes_a_source, differentiates_by_a_source, [5]) == 0
    assert copies_in(lambda b, x, m, notes: (notes.append(m), b.first(x) * m)[1], replaces_a_tangent, [5]) == 0
    assert copies_in(notes_a_source, hooks_a_node, [5]) == 0
    assert copies_in(lambda b, x, *_: b.first(x).sin()[:], lambda _, x, notes: x * (1 + (x._base is None)), [5]) == 0
    assert copies_in(reads_a_literal, passes_a_literal) == DEPTH - 2
    assert copies_in(indexes_by_a_literal, passes_a_literal, [5]) == 0
    assert copies_in(lambda b, x, _, notes: (notes.append(torch.tensor(2) + 1), b.first(x))[1], reads_a_note, [5]) == 0
    model = autopar.compile(WithBranch(notes_memory), dict(validate=False))
    model(torch.ones(2, 4))[0].backward()
    assert model.encode.weight.grad is None and model.embed.weight.grad is not None


def sets_itself_up(block, x, memory, notes):
    if getattr(block, "kind", None) is None:
        block.kind = x.type()
    return block.first(x) + torch.tensor([1.0, 2.0, 3.0, 4.0])


@on_ranks(1)
def test_layers_that_differ_only_in_the_first_call_stay_compiled(rank):
    assert copies_in(sets_itself_up, lengths=[5, 5]) == 0


def lines_of(found):
    """A trace without its nodes' names, its numbers' nodes and the count of its constants, which copies share."""
    lines, names = [], {}

    def name(node):
        return str(node.meta["val"]) if is_number(node) else names[node]

    for node in found.trace.graph.nodes:
        value, fake = node.meta.get("value"), node.meta.get("val")
        if node.op == "placeholder" and value.role is Role.CONSTANT:
            names[node] = str(found.constants[value.name])
        elif not is_number(node):
            names[node] = len(lines)
            geometry = list(map(size_of, (*fake.shape, *fake.stride()))) if isinstance(fake, torch.Tensor) else None
            made = value or (node.target, torch.fx.map_arg((node.args, node.kwargs), name), node.meta.get("origin"))
            lines.append(f"{made} {geometry}")
    return [*lines, found.kinship, found.trace.rewrites, found.trace.custom_backward, set(found.shapes.conditions)]


def assert_same_trace(model, batch, symbolic=False, **options):
    """Returns how many layers were copied."""
    parameters = dict(model.named_parameters())
    setup = Settings(model, model.forward, parameters, torch.device("cpu"), **options)
    call = Call.of((), batch, parameters, "cpu")
    with mock.patch.object(candidates, "MIN_LAYERS", 1000):
        expected = capture(setup, call, symbolic)
    found = capture(setup, call, symbolic)
    assert not copied_layers(expected) and not found.opaque
    assert lines_of(found) == lines_of(expected)
    return len(copied_layers(found))


STEPS = {
    "first": lambda block, x, y: block.first(x),
    "second": lambda block, x, y: block.second(y),
    "product": lambda block, x, y: x * y,
    "sum": lambda block, x, y: x + y * block.scale,
    "detach": lambda block, x, y: x.detach(),
    "halves": lambda block, x, y: torch.cat([x.chunk(2, -1)[1], y[..., :2]], -1),
    "norm": lambda block, x, y: functional.layer_norm(x, [4], block.first.bias),
    "write": lambda block, x, y: x.clone().mul_(2),
    "cast": lambda block, x, y: x.float().double().float(),
    "number": lambda block, x, y: x * (block.number // 4),
}


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=5))
def test_any_layer_gives_the_trace_that_it_gives_in_full(program):
    def function(block, x, memory, notes):
        values = [x]
        for name, one, other in program:
            values.append(STEPS[name](block, values[one % len(values)], values[other % len(values)]))
        return values[-1] + x.sin()

    is_equal = all(name != "number" for name, *_ in program)
    assert assert_same_trace(Tower(function), dict(x=torch.ones(2, 4))) == (DEPTH - 2) * is_equal


def test_a_transformer_with_its_cache_gives_the_trace_that_it_gives_in_full():
    model = models.llama(num_hidden_layers=4)
    assert assert_same_trace(model, models.tokens(0, 0), compute_dtype=torch.bfloat16) == 2


def test_layers_of_two_kinds_get_a_template_each():
    tower = Tower(lambda block, x, *_: block.first(x).roll(block.window, 0))
    tower.blocks = nn.ModuleList(Block(number, tower.blocks[0].function) for number in range(9))
    for block in tower.blocks:
        block.window = 1 + block.number % 2
    assert assert_same_trace(tower, dict(x=torch.ones(3, 4))) == 9 - 2 * 2


def test_equal_regions_share_a_body_unless_a_plugin_may_rewrite_it():
    def bodies(function, **strategy):
        plan = autopar.plan(Tower(function), strategy, torch.ones(2, 4), 2)
        return len({region.body for region in plan.programs[0].regions if region.name.startswith("blocks")})

    autopar.register_pass("leaves_all_as_it_is")(lambda plan: None)
    assert bodies(residual) == 4  # the last block has the loss
    assert bodies(residual, passes=["leaves_all_as_it_is"]) == 2 * DEPTH
    assert bodies(lambda block, x, *_: block.first(x) * [1, 1.0, True, 2, 2][block.number]) == 2 * DEPTH
