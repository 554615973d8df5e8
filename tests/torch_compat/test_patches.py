"""Each patch of torch takes effect on this release, on one thread only, and only for its block."""

import contextlib
import copy
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from autopar.torch_compat import dynamo, interception, releases
from autopar.torch_compat.symbols import Symbols, expression_of
from autopar.torch_compat.tracing import FakeMode, faking, record
from tests.capture.support import Around, captured
from tests.ranks import on_ranks


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize(
    ("intercept", "action"),
    [
        (interception.module_calls, lambda module: module(torch.ones(2))),
        (interception.module_writes, lambda module: setattr(module, "value", 1)),
        (interception.module_reads, lambda module: module.training),
        (interception.list_conversions, lambda module: module.bias.tolist()),
        (interception.deep_copies, lambda _: copy.deepcopy(torch.ones(2))),
        (interception.compiling_questions, lambda _: torch.compiler.is_compiling()),
    ],
)
def test_an_interception_sees_this_thread_alone(intercept, action):
    module, threads = nn.Linear(2, 2), []

    def handle(original, *args, **kwargs):
        threads.append(threading.current_thread())
        return original(*args, **kwargs)

    with intercept(handle):
        action(module)
        count = len(threads)
        elsewhere(lambda: action(module))
    action(module)
    assert threads == [threading.current_thread()] * count and count


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_once_inside_its_region(reentrant):
    events = []

    @contextlib.contextmanager
    def region(options):
        events.append("region")
        yield

    def step():
        events.clear()
        x = torch.ones(2, requires_grad=True)
        checkpoint(lambda x: events.append("run") or x.sin(), x, use_reentrant=reentrant).sum().backward()
        return list(events)

    with interception.checkpoints(lambda: True, region):
        assert step() == ["region", "run"]
        assert elsewhere(step) == ["run", "run"]
    assert step() == ["run", "run"]


def test_transformers_is_told_that_it_is_compiled():
    from transformers.utils import is_torchdynamo_compiling

    found = captured(Around(lambda _, x: x.sin() if is_torchdynamo_compiling() else x), torch.ones(2, 4))
    assert "aten.sin" in str(found.trace.graph) and not is_torchdynamo_compiling()


def test_a_newer_release_warns_once(monkeypatch):
    assert releases.is_tested()
    monkeypatch.setattr(torch, "__version__", f"{releases.NEWEST[0]}.{releases.NEWEST[1] + 1}.0.dev1+cpu")
    releases.warn_if_untested.cache_clear()
    with pytest.warns(RuntimeWarning, match="autopar is tested on torch") as caught:
        for symbolic in (False, True):
            assert not captured(Around(lambda _, x: x), torch.ones(2, 4), symbolic).opaque
    assert sum("autopar is tested" in str(warning.message) for warning in caught) == 1


def test_a_fake_tensor_has_no_address():
    with faking(FakeMode(None)), pytest.raises(RuntimeError, match="data pointer"):
        torch.ones(2).data_ptr()


def test_detach_stays_in_a_trace():
    with faking(FakeMode(None)):
        graph = record(lambda operands: operands[0].detach(), [torch.ones(2)]).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [torch.ops.aten.detach.default]


def test_sealed_symbols_take_no_guard():
    symbols = Symbols()
    _, size = symbols.dimension("n", 5)
    assert size > 3 and len(symbols.conditions()) == 1
    symbols.seal()
    assert size == 5 and size < 9
    assert len(symbols.conditions()) == 1 and expression_of(size).is_Symbol


def test_a_loaders_thread_goes_on_undisturbed_during_a_trace():
    seen = []

    def load():
        x = torch.ones(2, requires_grad=True)
        torch.manual_seed(0)
        checkpoint(nn.Tanh(), x, use_reentrant=False).sum().backward()
        seen.append((torch.compiler.is_compiling(), x.grad.tolist(), random.random()))

    class Meanwhile:
        """Runs the loader in the middle of a trace, from code that the guards do not follow."""

        __module__ = "autopar.tests"

        def __init__(self, pool):
            self.__dict__["run"] = functools.partial(pool.submit, load)

    with ThreadPoolExecutor(1) as pool:
        random.seed(0)
        pool.submit(load).result()
        random.seed(0)
        meanwhile = Meanwhile(pool)
        found = captured(Around(lambda _, x: meanwhile.run().result() or x), torch.ones(2, 4))
    assert not found.opaque and seen[1:] == seen[:1]
    assert random.random() != seen[0][2]  # the loader's draw was not taken back


@on_ranks(1)
def test_each_collective_on_the_world_is_announced(rank):
    x, seen = torch.ones(2), []
    collectives = [
        lambda: dist.all_reduce(x),
        lambda: dist.broadcast(x, 0),
        lambda: dist.all_gather([x.clone()], x),
        lambda: dist.all_gather_into_tensor(x.clone(), x),
        lambda: dist.reduce_scatter_tensor(x.clone(), x),
        lambda: dist.all_to_all_single(x.clone(), x),
        dist.barrier,
    ]
    with interception.collectives(seen.append):
        for count, collective in enumerate(collectives, 1):
            collective()
            assert len(seen) == count
    dist.barrier()
    assert len(seen) == len(collectives)


@pytest.mark.parametrize("options", [{}, dict(fullgraph=True), dict(mode="max-autotune"), dict(backend="eager")])
def test_a_request_for_inductor_is_recognised_and_can_be_ignored(options):
    wrapper, in_place, by_forward = torch.compile(nn.Linear(2, 2), **options), nn.Linear(2, 2), nn.Linear(2, 2)
    in_place.compile(**options)
    by_forward.forward = torch.no_grad()(torch.compile(by_forward.forward, **options))
    for module in (wrapper, in_place, by_forward):
        assert dynamo.asks_for_inductor(module) == ("backend" not in options)
        with dynamo.ignoring_dynamo(), torch.profiler.profile() as profile:
            module(torch.ones(2))
        assert not any("Compiled" in event.name for event in profile.events())
    assert type(dynamo.unwrapped(wrapper)) is nn.Linear and not dynamo.asks_for_inductor(dynamo.unwrapped(wrapper))
