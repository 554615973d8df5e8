"""Plugins: how they are named, found, ordered and run."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import autopar
from autopar import ir
from autopar.cli import main
from autopar.passes import pass_order
from autopar.passes.registry import BUILT_IN, LOWERING
from tests import oracle, ranks
from tests.eager.support import Stack, in_order
from tests.models import features
from tests.passes.support import Tiny, batch, captured, compiler_for, plugin, scratch_registry, tiny_plan

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _scratch():
    with scratch_registry():
        yield


def register(name, **order):
    autopar.register_pass(name, **order)(lambda plan: None)


def order_of(*names):
    return [step.name for step in pass_order(names)]


def offer(folder, module, source, name=None):
    """Lay out a module as an installed package that offers a pass."""
    (folder / f"{module}.py").write_text(source)
    info = folder / f"{module}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[autopar.passes]\n{name or module} = {module}\n")


def registering(name):
    return f"import autopar\nautopar.register_pass({name!r})(lambda plan: None)\n"


def test_a_plugin_runs_next_to_its_anchor_and_only_if_named():
    register("early", after="cast")
    register("tight", before="bucket_gradients")
    register("loose")
    register("follower", after=["early", "unused"])
    register("last", after="plan_memory")
    register("unused")
    assert order_of() == list(BUILT_IN)
    found = " ".join(order_of("last", "follower", "loose", "tight", "early"))
    assert "cast early follower" in found and "tight bucket_gradients" in found and "unused" not in found
    assert found.endswith(" ".join(["loose plan_memory last", *LOWERING]))


def test_no_plugin_comes_among_the_lowering_passes():
    with scratch_registry(), pytest.raises(autopar.PassError, match=r"'reuse_memory'.*after='plan_memory'"):
        register("late", after="reuse_memory")
        order_of("late")


@settings(max_examples=100)
@given(st.data())
def test_any_constraints_that_can_be_met_are_met(data):
    names, witness = list("abcd"), [name for name in BUILT_IN if name not in LOWERING]
    for name in names:
        witness.insert(data.draw(st.integers(0, len(witness))), name)
    constraints = {}
    with scratch_registry():
        for name in names:
            others = data.draw(st.sets(st.sampled_from(witness), max_size=3)) - {name}
            after = {other for other in others if witness.index(other) < witness.index(name)}
            constraints[name] = after, others - after
            register(name, after=after, before=others - after)
        found = order_of(*data.draw(st.permutations(names)))
    assert sorted(found) == sorted([*witness, *LOWERING])
    assert [name for name in found if name in BUILT_IN] == list(BUILT_IN)
    for name, (after, before) in constraints.items():
        assert after <= set(found[: found.index(name)]) and before <= set(found[found.index(name) :])


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: (register("compress"), order_of("compres")), "no pass named 'compres'. Did you mean 'compress'"),
        (lambda: (register("a", after="overlop"), order_of("a")), "against 'overlop'.*Did you mean 'overlap'"),
        (lambda: (register("a"), register("a")), "'a' is already registered, by tests.passes.test_plugins"),
        (lambda: register("overlap"), "already registered"),
        (lambda: order_of("overlap"), "built in"),
        (lambda: (register("a", after="b"), register("b", after="a"), order_of("a", "b")), "cycle: . before . before"),
        (lambda: (register("a", after="overlap", before="cast"), order_of("a")), "cycle: .*overlap before a before"),
        (lambda: (register("a", after="a"), order_of("a")), "cycle: a before a"),
        (lambda: register("../a"), "A pass's name"),
        (lambda: autopar.register_pass(lambda plan: None), "Write @autopar.register_pass"),
        (lambda: register("a", after=len), "take the name of a pass"),
    ],
)
def test_a_mistake_in_naming_or_ordering_is_explained(act, message):
    with pytest.raises(autopar.PassError, match=message):
        act()


def test_a_notebook_may_define_its_pass_again(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    for _ in range(2):
        latest = eval("lambda plan: None", {"__name__": "__main__"})
        autopar.register_pass("mine")(latest)
    assert pass_order(["mine"])[BUILT_IN.index("plan_memory")].rewrite is latest


def test_installed_plugins_are_imported_only_when_named_and_their_faults_explained(tmp_path, monkeypatch, capsys):
    offer(tmp_path, "sound", registering("sound"))
    offer(tmp_path, "broken", registering("broken") + "import no_such_dependency")
    offer(tmp_path, "silent", "")
    offer(tmp_path, "taken", registering("taken"))
    offer(tmp_path, "twin_one", registering("twin"), "twin")
    offer(tmp_path, "twin_two", registering("twin"), "twin")
    monkeypatch.syspath_prepend(tmp_path)
    register("taken")
    assert "sound" in order_of("sound") and "silent" not in sys.modules
    faults = {
        "broken": "failed to import from broken: ModuleNotFoundError.*no_such_dependency",
        "silent": "does not register it",
        "taken": "already registered",
        "twin": "Both twin_one and twin_two",
    }
    for name, message in [*faults.items()] * 2:
        with pytest.raises(autopar.PassError, match=message):
            order_of(name)

    assert main(["passes", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [step["name"] for step in listed["passes"]] == list(BUILT_IN)
    assert "sound" in listed["available"] and listed["broken"].keys() == faults.keys()
    assert main(["passes", "--passes", "sound"]) == 0
    assert "(plugin)" in capsys.readouterr().out.splitlines()[BUILT_IN.index("plan_memory")]
    assert main(["passes", "--passes", "sond"]) == 1
    assert "Did you mean 'sound'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "naive",
    [
        lambda plan: [ir.gradients(graph) for graph in plan.graphs()],
        lambda plan: plan.trace.graph,
        lambda plan: ir.reductions(plan.programs[0].backward),
        lambda plan: next(node for graph in plan.graphs() for node in ir.calls(graph, ir.ops.run)),
    ],
)
def test_a_plugin_need_not_know_of_the_plan_that_places_parameters(naive):
    settings, trace = captured()
    finished = []
    with plugin(lambda plan: (naive(plan), finished.append(plan.trace), None)[-1]):
        compiler = compiler_for(settings, passes=["plugin"])
        assert compiler.placement().programs[0].refresh
        compiler.plan(trace, compiler.own_order(trace))
    assert finished[-1] is not None


def test_a_plugin_that_fails_or_returns_a_plan_is_named():
    with plugin(lambda plan: 1 / 0), pytest.raises(autopar.PassError, match="'plugin' raised ZeroDivisionError"):
        tiny_plan(passes=["plugin"])
    with plugin(ir.Plan.copy), pytest.raises(autopar.PassError, match="'plugin' returned a value"):
        tiny_plan(passes=["plugin"])


def test_a_plugin_rewrites_a_trace_of_its_own():
    def negate_output(plan):
        graph = plan.trace.graph
        mean = graph.find_nodes(op="call_function", target=torch.ops.aten.mean.default)[0]
        with graph.inserting_after(mean):
            negated = ir.add_node(graph, torch.ops.aten.neg.default, mean, like=mean)
        mean.replace_all_uses_with(negated, lambda user: user is not negated)

    with plugin(negate_output, before="form_regions"):
        for passes in (["plugin"], ["plugin"], []):
            regions = tiny_plan(passes=passes).programs[0].regions
            assert sum(node.target is torch.ops.aten.neg.default for r in regions for node in r.body.nodes) == len(
                passes
            )


def own_by(plan, owner):
    spare = plan.parameters["spare"]
    plan.parameters["spare"] = replace(spare, state=ir.Placements(shard=ir.Owned((owner,))))


def test_a_plugin_may_not_move_a_parameter_for_one_call():
    settings, trace = captured()
    with plugin(lambda plan: own_by(plan, bool(plan.trace)), after="shard_optimizer_states"):
        compiler = compiler_for(settings, passes=["plugin"])
        compiler.placement()
        with pytest.raises(autopar.PassError, match="places spare differently"):
            compiler.plan(trace, compiler.own_order(trace))


def shrink(plan, choose):
    for node in (node for graph in plan.graphs() for node in choose(graph)):
        ir.change_collective(plan, node, dtype=torch.bfloat16)


def _disagree(rank, world_size, folder):
    def evaluates(plan):
        return plan.programs[0].forward and not plan.programs[0].backward

    sys.path.insert(0, folder)
    cases = {
        "reductions": (0, lambda plan: shrink(plan, ir.reductions) if rank else None, None),
        "gathers": (3, lambda plan: shrink(plan, ir.gathers) if rank else None, None),
        "later_gathers": (3, lambda plan: shrink(plan, ir.gathers) if rank and evaluates(plan) else None, None),
        "refreshes": (1, lambda plan: shrink(plan, ir.gathers) if rank else None, None),
        "owners": (3, lambda plan: own_by(plan, rank), "shard_optimizer_states"),
        "half_broken": (1, None, None),
    }
    errors = {}
    for name, (zero, rewrite, after) in cases.items():
        if rewrite:
            autopar.register_pass(name, after=after)(rewrite)
        with pytest.raises(autopar.Error) as caught:
            model = autopar.compile(Tiny(), dict(zero=zero, passes=[name], timeout=60))
            assert name != "half_broken", "compile did not refuse it"
            model(batch(rank)).backward()
            with torch.no_grad():
                model(batch(rank))
        errors[name] = str(caught.value)
    return errors


def test_a_plugin_that_differs_between_ranks_is_an_error_on_all_of_them(tmp_path):
    offer(tmp_path, "half_broken", "import os\nassert os.environ['RANK'] == '0'\n" + registering("half_broken"))
    for errors in ranks.run(2, _disagree, str(tmp_path), timeout=50):
        assert "'half_broken' failed to import" in errors.pop("half_broken")
        assert "placements after the passes['spare']" in errors.pop("owners")
        for name, message in errors.items():
            assert f"after the passes {name}" in message and "must be the same on all" in message


def _train_compressed(rank, world_size, target):
    sys.path.insert(0, target)
    make, batches = lambda: Tiny(128), lambda step, rank: dict(x=batch(10 * step + rank, 128))
    torch.manual_seed(0)
    plain = make()
    for other in range(world_size):
        (plain(**batches(0, other)) / world_size).backward()
    torch.manual_seed(0)
    model = autopar.compile(make(), dict(zero=0, passes=["compress_gradients"]))
    model(**batches(0, rank)).backward()
    pairs = zip(model.named_parameters(), plain.parameters())
    errors = {n: float((p.grad - q.grad).norm() / q.grad.norm()) for (n, p), q in pairs if q.grad is not None}

    torch.manual_seed(0)
    model = autopar.compile(make(), dict(zero=2, passes=["compress_gradients"]))
    expected, _ = oracle.train_plain(make, batches, world_size)
    oracle.assert_close(oracle.train(model, batches, rank), expected[rank])
    return errors


@pytest.mark.slow
def test_the_example_plugin_installs_and_trains(tmp_path):
    source = shutil.copytree(ROOT / "examples" / "compress_gradients", tmp_path / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", source], check=True
    )
    for errors in ranks.run(2, _train_compressed, str(tmp_path / "site")):
        assert errors.pop("layers.1.0.bias") < 1e-6
        assert len(errors) == 2 and all(1e-4 < error < 2**-7 for error in errors.values())


def test_the_manual_shows_the_example_and_every_pass_and_name():
    manual = (ROOT / "docs" / "passes.md").read_text()
    assert (ROOT / "examples" / "compress_gradients" / "compress_gradients.py").read_text() in manual
    assert [name for name in (*BUILT_IN, *ir.__all__) if f"`{name}" not in manual] == []


def _halve(plan):
    for graph in plan.graphs():
        for node in ir.gradients(graph).values():
            ir.apply_to(node, lambda gradient: gradient / 2)


@ranks.on_ranks(2)
def test_a_function_of_the_gradients_is_applied_once_in_a_pipeline(rank):
    autopar.register_pass("halve", after="insert_collectives")(_halve)

    def norm(accumulates, scale=1, **strategy):
        torch.manual_seed(0)
        model = autopar.compile(Stack(in_order, 2), strategy)
        if accumulates:
            with model.no_sync():
                model(**features(1, rank)).backward()
        (model(**features(0, rank)) * scale).backward()
        return autopar.clip_grad_norm_(model, 1e9)

    pipeline = dict(pipeline=2, schedule="1F1B", microbatches=4, passes=["halve"])
    for accumulates in (False, True):
        oracle.assert_close(norm(accumulates, **pipeline), norm(accumulates, zero=0) / 2)
    with pytest.raises(autopar.UsageError, match="a pass's function"):
        norm(False, scale=2, **pipeline)
