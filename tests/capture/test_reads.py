"""State that traced code reads and the script changes, however it is reached. The oracle is the plain model."""

import builtins
import contextvars
import dataclasses
import functools
import importlib
import multiprocessing
import os
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopar
from autopar.capture.guards.authors import Author, author_of
from autopar.capture.guards.snapshot import SMALL
from tests.capture.support import Around, captured, eager_modules
from tests.oracle import assert_close
from tests.ranks import on_ranks


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


def _ways_to_hold_a_number():
    """For each way, a function that reads the number and one that writes it."""
    slotted, local, tensor, table = Slotted(), threading.local(), torch.ones(()), {}
    variable, shared, large = contextvars.ContextVar("scale"), multiprocessing.RawValue("d"), [1.0] * (SMALL + 1)
    loss, proxy, leaf = nn.Dropout(), types.MappingProxyType(hidden := {}), types.SimpleNamespace()
    deep = functools.reduce(lambda inner, _: types.SimpleNamespace(inner=inner), range(12), leaf)

    def from_the_depth(config=deep):
        while hasattr(config, "inner"):
            config = config.inner
        return config.value

    return {
        "slots": (lambda: slotted.value, lambda x: setattr(slotted, "value", x)),
        "a thread's own": (lambda: local.value, lambda x: setattr(local, "value", x)),
        "item": (lambda: tensor.item(), tensor.fill_),
        "tolist": (lambda: tensor.tolist(), tensor.fill_),
        "item of a product": (lambda: float(tensor * torch.tensor(2.0)), tensor.fill_),
        "a default": (lambda table=table: table["value"], lambda x: table.update(value=x)),
        "a context variable": (lambda: variable.get(), variable.set),
        "shared memory": (lambda: shared.value, lambda x: setattr(shared, "value", x)),
        "a large list": (lambda: large[-1], lambda x: large.__setitem__(-1, x)),
        "another module": (lambda: loss.p, lambda x: setattr(loss, "p", x)),
        "a read-only view": (lambda: proxy["value"], lambda x: hidden.update(value=x)),
        "a deep config": (from_the_depth, lambda x: setattr(leaf, "value", x)),
        "the environment": (lambda: float(os.getenv("SCALE")), lambda x: os.environ.update(SCALE=str(x))),
    }


@on_ranks(1)
def test_a_change_is_noticed_wherever_the_value_lies(rank):
    for name, (read, write) in _ways_to_hold_a_number().items():

        def function(self, x, read=read):
            return x * read()

        function.__name__ = name
        assert not eager_modules(function, lambda _, step, write=write: write(1.0 + step), lengths=(5, 5)), name


@on_ranks(1)
def test_an_installed_librarys_state_is_guarded(rank, tmp_path):
    (tmp_path / "knobs-1.0.dist-info").mkdir()
    (tmp_path / "knobs.py").write_text(
        "scale, calls, cache, history = 1.0, 0, {}, []\n"
        "def logged(x):\n    history.append('call')\n    return x * len(history)\n"
        "def scaled(x): return x * scale * cache.setdefault('factor', 2)\n"
        "def counted(x):\n    global calls\n    calls += 1\n    return x * calls\n"
    )
    sys.path.append(str(tmp_path))
    library = importlib.import_module("knobs")
    assert author_of("knobs") is Author.INSTALLED

    def calls_it(self, x):
        import knobs

        return knobs.scaled(x)

    def reads_it(self, x):
        from knobs import scale

        return x * scale * getattr(library, "later", 1)

    def change(model, step):
        library.scale, library.calls = 1.0 + min(step, 1), step
        library.cache.clear() if step == 0 else None
        vars(library).update(later=3) if step == 2 else vars(library).pop("later", None)

    assert not eager_modules(calls_it, change, lengths=(5, 5))
    assert not eager_modules(reads_it, change, lengths=(5, 5, 5))
    counts = eager_modules(lambda _, x: library.counted(x), lambda _, step: step or setattr(library, "calls", 0))
    assert counts == {"middle"}
    logs = eager_modules(lambda _, x: library.logged(x), lambda _, step: step or library.history.clear())
    assert logs == {"middle"}


@on_ranks(1)
def test_what_a_library_sets_up_during_a_trace_stays(rank, tmp_path):
    (tmp_path / "lazy-1.0.dist-info").mkdir()
    (tmp_path / "lazy_backend.py").write_text("import lazy\nlazy.kernels['double'] = lambda x: x * 2\n")
    (tmp_path / "lazy.py").write_text(
        "kernels = {}\ndef run(x):\n    import lazy_backend\n    return kernels['double'](x)\n"
    )
    sys.path.append(str(tmp_path))
    library, x = importlib.import_module("lazy"), torch.ones(2, 4)
    assert not captured(Around(lambda _, x: library.run(x)), x).opaque
    assert library.run(1) == 2

    del sys.modules["lazy_backend"], library.kernels["double"]
    assert set(captured(Around(lambda _, x: library.run(x) * x.sum().item()), x).opaque) == {"middle"}
    assert library.run(1) == 2


@on_ranks(1)
def test_a_loss_module_and_a_module_among_the_arguments_are_guarded(rank):
    class Takes(nn.Linear):
        def forward(self, x, activation):
            return activation(super().forward(x))

    criterion, activation, x = nn.CrossEntropyLoss(), nn.LeakyReLU(), torch.randn(4, 6)
    plain, model = Takes(6, 6), Takes(6, 6)
    model.load_state_dict(plain.state_dict())
    autopar.compile(model, {}, loss_fn=lambda output, batch: criterion(output, batch[0].argmax(1)))
    changes = [
        (criterion, "label_smoothing", 0.5),
        (criterion, "weight", torch.arange(1.0, 7)),
        (activation, "negative_slope", 2),
    ]
    for change in [(criterion, "label_smoothing", 0.0), *changes]:
        setattr(*change)
        assert_close(model(x, activation), criterion(plain(x, activation), x.argmax(1)))


@on_ranks(1)
def test_attributes_of_tensors_are_seen_and_guarded(rank):
    def change(model, step):
        if step:
            model.middle.weight.scale = model.middle.mean.scale = 1.0 + step

    def function(self, x):
        return x * getattr(self.weight, "scale", 1.0) + getattr(self.mean, "scale", 0.0)

    assert not eager_modules(function, change, lengths=(5, 5, 5))
    assert eager_modules(function, change, lengths=(5, 5, 5), opaque=["middle"]) == {"middle"}

    class Tagged(nn.PReLU):
        def forward(self, x):
            return super().forward(x) * getattr(x, "tag", 1)

    model, x = autopar.compile(Tagged(), {}), torch.ones(())
    assert model(x) == 1
    for x.tag in (2, 3):
        assert model(x) == x.tag


@on_ranks(1)
def test_torchs_default_dtype_is_guarded(rank):
    def change(model, step):
        torch.set_default_dtype(torch.float32)
        model.register_forward_pre_hook(lambda *_: torch.set_default_dtype(torch.float16)) if step == 1 else None

    assert not eager_modules(lambda _, x: x * torch.full((), 1.0004), change, lengths=(5, 5))


@on_ranks(1)
def test_code_that_takes_another_path_on_fake_tensors_runs_eagerly(rank):
    def handles(self, x):
        try:
            largest = x.detach().abs().max().item()
        except RuntimeError:
            largest = 1.0
        return x / largest

    def launches(self, x):
        return x * (2 if x.data_ptr() else 1)

    def draws_a_whole_block(self, x):  # NumPy's generator ends at the position that it started from
        return x * torch.tensor(np.random.rand(312), dtype=torch.float32)[:4]

    def seeds(self, x, seed=torch.manual_seed):
        seed(3)
        return x * torch.rand(4)

    for function in (handles, launches, draws_a_whole_block, seeds):
        assert eager_modules(function, lambda _, step: step or (np.random.seed(0), np.random.rand())) == {"middle"}


def test_fresh_randomness_is_not_frozen():
    for draw in (lambda: np.random.default_rng().random(), lambda: random.Random().random()):
        found = captured(Around(lambda _, x, draw=draw: x * draw()), torch.ones(2, 4))
        assert set(found.opaque) == {"middle"}


@on_ranks(1)
def test_the_users_code_takes_its_eager_path_if_that_can_be_traced(rank):
    def differs(self, x):
        return x if torch.compiler.is_compiling() else x * 2

    def checks_only_eagerly(self, x):
        assert torch.compiler.is_compiling() or x.isfinite().all()
        return x

    assert not eager_modules(differs)
    assert not eager_modules(checks_only_eagerly)


@on_ranks(1)
def test_a_cached_function_keeps_no_fake_tensor(rank):
    ramp = functools.cache(lambda size: torch.arange(size) / size)
    assert not eager_modules(lambda _, x: x + ramp(4), lambda _, step: step or ramp.cache_clear())
    assert ramp(4).tolist() == [0, 0.25, 0.5, 0.75]


class Injected(torch.autograd.Function):
    """Gives a loss a gradient, at a scale that the script sets after forward."""

    scale = 1.0

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, tangent):
        return tangent, tangent.new_ones(()) * Injected.scale


@pytest.mark.parametrize("kind", [float, torch.tensor])
@on_ranks(1)
def test_backward_reads_state_as_it_is_when_it_runs(rank, kind):
    def before(model, step):
        Injected.scale = Injected.scale if step else kind(0.5)

    def between(model, step):
        Injected.scale = kind(2.0 + step)

    def function(self, x):
        return Injected.apply(x, x.square().mean())

    assert not eager_modules(function, before, between, lengths=(5, 5), zero=3)
    assert eager_modules(function, before, between, lengths=(5,) * 5) == {"middle"}
    with pytest.raises(autopar.UsageError, match=r"changed scale .* between forward and backward"):
        eager_modules(lambda self, x: function(self, x) * Injected.scale, before, between)


class Again(torch.autograd.Function):
    """A checkpoint that is not torch's."""

    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.state = x.detach(), torch.get_rng_state()
        return nn.functional.dropout(x, 0.5)

    @staticmethod
    def backward(ctx, tangent):
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.set_rng_state(ctx.state)
            x = ctx.x.requires_grad_()
            return torch.autograd.grad(nn.functional.dropout(x, 0.5), x, tangent)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(1)
def test_dropout_inside_a_checkpoint_keeps_its_mask(rank, reentrant):
    def block(x):
        return nn.functional.dropout(x.sin(), 0.5).sin()

    assert not eager_modules(lambda _, x: checkpoint(block, x, use_reentrant=reentrant))
    assert eager_modules(lambda _, x: Again.apply(x)) == {"middle"}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@on_ranks(1)
def test_a_reentrant_checkpoint_of_no_gradient_gives_its_weights_none(rank):
    def function(self, x):
        return x + checkpoint(lambda t: t * self.bias, x.detach(), use_reentrant=True)

    assert not eager_modules(function)


SCALE = 1.0


@on_ranks(1)
def test_names_that_the_code_does_not_show(rank):
    module = sys.modules["settings_of_a_test"] = types.ModuleType("settings_of_a_test")

    def default(scale=1.0):
        return scale

    def change(model, step):
        global SCALE
        SCALE = module.my_scale = 1.0 + step
        default.__defaults__ = (SCALE,)

    parts = ["my", "scale"]
    for read in (
        default,
        lambda: sys.modules["settings_of_a_test"].my_scale,
        lambda: getattr(module, "_".join(parts)),
        lambda: globals()["SCALE"],
        lambda: eval("SCALE"),
    ):
        eager_modules(lambda self, x, read=read: x * read(), before=change, lengths=(5, 5))
    assert eager_modules(lambda self, x: x * (2 if type(x) is torch.Tensor else 1)) == {"middle"}


@pytest.mark.skipif(sys.version_info < (3, 15), reason="frozendict is new in Python 3.15")
@on_ranks(1)
def test_a_list_inside_a_frozendict(rank):
    table = builtins.frozendict(scales=[1.0])

    def change(model, step):
        table["scales"][0] = 1.0 + step

    assert not eager_modules(lambda self, x: x * table["scales"][0], before=change, lengths=(5, 5))
