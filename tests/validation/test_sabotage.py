"""A graph that is wrong never reaches the weights: validation finds it, and the module at fault runs eagerly."""

import contextlib
import functools
import importlib
import operator
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from autopar.capture import Capture, guarded
from autopar.capture.guards.reads import Reads
from autopar.capture.tracing import fakes, functional, normalise
from autopar.capture.tracing.module_tracker import ModuleTracker
from autopar.capture.tracing.subject import Subject
from autopar.ir import region
from autopar.ir.aten import add_node, is_mutation, origin_of
from autopar.passes.graph import split
from autopar.torch_compat import interception
from tests import models
from tests.cases.scripts import loop
from tests.eager.support import STAGES, Stack, in_order, rows
from tests.oracle import assert_close, assert_equals_ddp, train, train_plain, whole_state
from tests.ranks import on_ranks
from tests.validation.support import Around, alarms_during, breaking, drop, hidden_counter, ops_of, plugin, scale, swap


def assert_caught(rank, world_size, make, batches, strategy, culprit):
    """Training equals one plain process's, after one warning that names the culprit."""
    np.random.seed(0)
    losses, state = train_plain(make, batches, world_size)
    torch.manual_seed(0)
    np.random.seed(0)
    model = autopar.compile(make(), strategy)
    found, alarms = alarms_during(lambda: train(model, batches, rank))
    assert_close(found, losses[rank], strategy)
    assert_close(whole_state(model), state, strategy)
    assert len(alarms) == 1 and alarms[0].startswith(f"{culprit} runs eagerly") and "To report" in alarms[0], alarms
    return model


def _step(model):
    loss = model(**rows(0, 0))
    loss.backward()
    return torch.cat([loss.view(1), *(p.grad.flatten() for p in model.parameters())])


def _gated(self, x):
    return nn.functional.layer_norm(x, [8]).softmax(-1) * x - x.sigmoid()


@pytest.mark.slow
@pytest.mark.parametrize("how", [swap, *(pytest.param(how, marks=pytest.mark.slow) for how in (drop, scale))])
@on_ranks(1)
def test_every_broken_op_that_changes_a_result_is_caught(rank, how):
    def make():
        torch.manual_seed(0)
        return Around(_gated)

    expected, changed = _step(make()), 0
    count = len(ops_of(autopar.plan(make(), {}, rows(0, 0), 1).trace.graph, "middle"))
    for index in range(count):
        applied = []
        name = plugin(lambda graph: applied.extend(map(how, ops_of(graph, "middle")[index : index + 1])))  # noqa: B023
        autopar.plan(make(), dict(passes=[name]), rows(0, 0), 1)
        if any(applied):
            is_wrong = not torch.allclose(_step(autopar.compile(make(), dict(passes=[name], validate=False))), expected)
            found, alarms = alarms_during(lambda: _step(autopar.compile(make(), dict(passes=[name]))))  # noqa: B023
            assert_close(found, expected, index)
            assert [alarm.split()[0] for alarm in alarms] == ["middle"] * is_wrong, (index, alarms)
            changed += is_wrong
    assert changed >= 8


@pytest.mark.slow
@on_ranks(2)
def test_the_smallest_module_at_fault_runs_eagerly_under_each_kind_of_strategy(rank):
    make = functools.partial(Stack, in_order, 2)
    for strategy, backward in ((STAGES[1], False), (STAGES[3], True), (dict(pipeline=2, recompute="full"), True)):
        broken = strategy | dict(passes=[breaking("layers.1.up", backward=backward)])
        model = assert_caught(rank, 2, make, rows, broken, "layers.1.up")
        assert "layers.1.up runs eagerly since" in str(autopar.explain(model))


@pytest.mark.slow
@on_ranks(2)
def test_a_fault_in_a_transformer_and_one_that_only_one_rank_has(rank):
    broken = dict(zero=3, passes=[breaking("model.layers.1.mlp.act_fn", drop)])
    assert_caught(rank, 2, models.llama, models.padded_tokens, broken, "model.layers.1.mlp.act_fn")

    def for_four_rows(node):
        return str(node.meta["val"].shape[0]) == "4" and scale(node)

    def batches(step, rank):
        return models.features(step, rank, rows=3 + rank)

    broken = dict(zero=3, passes=[breaking("layers.0", for_four_rows)])
    assert_caught(rank, 2, functools.partial(Stack, in_order, 3), batches, broken, "layers.0")


@pytest.mark.slow
@on_ranks(2)
def test_a_fault_in_the_root_makes_it_eager_or_is_refused_by_a_pipeline(rank):
    make, passes = functools.partial(Stack, in_order, 2), [breaking("")]
    assert_caught(rank, 2, make, rows, dict(zero=3, passes=passes), "The whole model")
    with pytest.raises(autopar.Error, match=r"does not equal the eager one.*leave pipeline out"):
        autopar.compile(make(), dict(pipeline=2, passes=passes))(**rows(0, rank))


def _losing_second_writes():
    replay = functional._Replay._replay

    def lose(self, node):
        if is_mutation(node) and is_mutation(node.args[0]):
            self.values[node] = self.values[node.args[0]]
        else:
            replay(self, node)

    return [mock.patch.object(functional._Replay, "_replay", lose)]


def _moving_average(self, x):
    self.centre.mul_(0.9).add_(x.detach().mean(0), alpha=0.1)
    return x


def _chained_on_a_view(self, x):
    total = torch.ones(x.shape[0], 16)
    total[:, :8].mul_(0.5).add_(x)
    return total[:, :8]


def _two_names(model):
    model.middle.register_buffer("other", model.middle.centre)


def _a_view(model):
    model.middle.register_buffer("other", model.middle.centre[:])


def _writes_one_and_reads_the_other(self, x):
    self.centre.add_(1)
    return x * self.other / 4


def _swallows(self, x):
    try:
        return x / x.detach().abs().max().item()
    except Exception:
        return x


def _drops_in_a_checkpoint(self, x):
    return checkpoint(lambda x: nn.functional.dropout(x.sin(), 0.5), x, use_reentrant=False)


def _tracing_checkpoints_as_they_are():
    forwards = mock.patch.object(normalise, "origin_of", lambda node: replace(origin_of(node), backward=False))
    return [forwards, mock.patch.object(interception, "checkpoints", lambda *_: contextlib.nullcontext())]


def _ignoring_aliases():
    capture = importlib.import_module("autopar.capture.capture")
    return [mock.patch.object(module, "written_alias", lambda *_: None) for module in (capture, guarded)]


#: For each fault that capture once had: a forward that shows it, what the model needs, and what puts the fault back.
MISCOMPILES = {
    "a second write to a buffer": (_moving_average, None, _losing_second_writes),
    "a second write to a view": (_chained_on_a_view, None, _losing_second_writes),
    "a function of a size": (
        lambda self, x: x * 8 / nn.functional.pad(x, (0, abs(x.shape[0] - 7))).shape[1],
        None,
        lambda: [mock.patch.dict(region._UNARY, Abs=operator.pos)],
    ),
    "a buffer with two names": (
        _writes_one_and_reads_the_other,
        _two_names,
        lambda: [mock.patch.object(Subject, "names_of", lambda _, name: [name]), *_ignoring_aliases()],
    ),
    "a view of a buffer": (_writes_one_and_reads_the_other, _a_view, _ignoring_aliases),
    "a swallowed error": (_swallows, None, lambda: [mock.patch.object(Reads, "_raised", lambda *_: None)]),
    "an attribute of a weight": (
        lambda self, x: x * getattr(self.weight, "scale", 1.0),
        lambda model: setattr(model.middle.weight, "scale", 3.0),
        lambda: [mock.patch.object(fakes, "lend_attributes", lambda *_: None)],
    ),
    "the type of a size": (
        lambda self, x: x * (2 if isinstance(x.shape[0], int) else 1),
        None,
        lambda: [mock.patch.object(Reads, "_shadow", lambda *_: None)],
    ),
    "a draw from NumPy": (
        lambda self, x: x * float(np.random.rand()),
        None,
        lambda: [mock.patch.object(ModuleTracker, "check_host_randomness", lambda *_: None)],
    ),
    "dropout in a checkpoint": (_drops_in_a_checkpoint, None, _tracing_checkpoints_as_they_are),
}


@pytest.mark.parametrize("name", MISCOMPILES)
@on_ranks(1)
def test_a_miscompile_that_is_put_back_is_caught(rank, name):
    function, prepare, patches = MISCOMPILES[name]

    def make():
        model = Around(function)
        if prepare:
            prepare(model)
        return model

    with contextlib.ExitStack() as stack:
        for patch in patches():
            stack.enter_context(patch)
        if name == "a draw from NumPy":  # the frozen number is the one that eager code draws next, until it is used
            return _assert_raises_late(make(), lambda: np.random.rand())
        assert_caught(rank, 1, make, rows, dict(zero=0), "middle")


class Injects(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, loss: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: (gradient, torch.ones(())))


def _centres_its_gradient(self, x):
    x.register_hook(lambda gradient: gradient - gradient.mean(0))
    return x


@on_ranks(2)
def test_a_pipelines_wrong_proofs_about_backward_are_caught(rank):
    injects = functools.partial(Around, lambda self, x: Injects.apply(x, x.square().mean()))
    with mock.patch.object(split, "backward_is_linear", lambda _: True):
        strategy = dict(pipeline=2, microbatches=2)
        _, alarms = alarms_during(lambda: assert_equals_ddp(rank, injects, loop(rows), [strategy]))
        assert [alarm.split()[0] for alarm in alarms] == ["middle"]
    prove = split._Splitter.prove

    def prove_forward_only(self):
        self.trace.custom_blocks = frozenset()
        return prove(self)

    with mock.patch.object(split._Splitter, "prove", prove_forward_only):
        model = autopar.compile(Around(_centres_its_gradient), dict(pipeline=2, microbatches=4))
        with pytest.raises(autopar.Error, match="set microbatches=2"):
            model(**models.features(0, rank))


def _assert_raises_late(model, change, strategy=None, rank=0, **options):
    """Change something after three calls. The sixteenth raises, before it computes anything."""
    model = autopar.compile(model, strategy or {}, **options)
    for step in range(15):
        if step == 3:
            change()
        model(**models.features(step, rank)).backward()
    with pytest.raises(autopar.Error, match=r"In call 16 .* no longer equals .* in doubt from call 2 on"):
        model(**models.features(15, rank))


@pytest.mark.parametrize("strategy", [dict(zero=3), dict(pipeline=2)], ids=str)
@on_ranks(2)
def test_without_guards_a_later_validation_raises_on_every_rank(rank, strategy):
    model = Around(lambda self, x: x * self.factor)
    model.middle.factor = 1.0
    with mock.patch.object(Capture, "changes", lambda _: []):
        _assert_raises_late(model, lambda: setattr(model.middle, "factor", 1.0 + rank / 100), strategy, rank)


class Scales(torch.autograd.Function):
    factor = 1.0
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: gradient * Scales.factor)


@pytest.mark.parametrize("what", ["a loss", "a backward", "a file"])
@on_ranks(1)
def test_state_that_guards_miss_raises_later(rank, what, tmp_path):
    if what == "a file":
        (path := tmp_path / "factor").write_text("1.0")
        return _assert_raises_late(Around(lambda self, x: x * float(path.read_text())), lambda: path.write_text("2"))
    with mock.patch.object(Capture, "changes", lambda _: []):
        if what == "a backward":
            return _assert_raises_late(Around(lambda self, x: Scales.apply(x)), lambda: setattr(Scales, "factor", 2.0))
        criterion = nn.HuberLoss(delta=2.0)
        options = dict(loss_fn=lambda output, batch: criterion(output, batch["x"].sum() * 0 + 1.5))
        _assert_raises_late(Around(lambda self, x: x), lambda: setattr(criterion, "delta", 0.1), **options)


@on_ranks(1)
def test_state_that_changes_in_each_run_is_not_taken_for_rounding(rank):
    count = hidden_counter()
    model = autopar.compile(Around(lambda self, x: x * count()), {})
    _, alarms = alarms_during(lambda: model(**rows(0, rank)))
    assert [alarm.split()[0] for alarm in alarms] == ["middle"]


@on_ranks(1)
def test_an_output_that_the_script_begins_to_use_is_validated_in_the_next_call(rank):
    class Returns(Around):
        def forward(self, x):
            hidden = self.first(x)
            return self.last(hidden).square().mean(), hidden

    def doubling(graph):
        for tangent in graph.find_nodes(op="placeholder"):
            if str(tangent.meta["value"].key).startswith("tangent") and tangent.meta["val"].ndim:
                (user,) = tangent.users
                with graph.inserting_before(user):
                    user.replace_input_with(tangent, add_node(graph, torch.ops.aten.mul.Tensor, tangent, 2, like=user))

    model = autopar.compile(Returns(None), dict(passes=[plugin(doubling)]))
    model(**rows(0, rank))[0].backward()
    model(**rows(0, rank))[1].sum().backward()
    with pytest.raises(autopar.ValidationError, match=r"In call 3 .* from call 1 on"):
        model(**rows(0, rank))
