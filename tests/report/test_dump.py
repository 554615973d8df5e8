"""The dump's files, and its page in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import autopar
from autopar import ir
from autopar.cost.step import predict
from autopar.passes.registry import BUILT_IN, LOWERING
from autopar.report.dump import dumps_to
from autopar.report.folder import MAX_PLANS
from tests import ranks
from tests.passes.support import Tiny, batch, captured, compiler_for, plugin, tiny_plan
from tests.pipeline import zoo

STAGES = [f"{number:02}-{name}.txt" for number, name in enumerate(("capture", *BUILT_IN))]
UNLOWERED = STAGES[: -len(LOWERING)]
OTHERS = ["graph.dot", "index.html", "regions.txt", "timings.txt", "trace.json"]
NASTY = '<script>document["title"]="ran"</script><img src=x>&amp;\\'


def dump(folder, **fields):
    return autopar.plan(Tiny(), fields, batch(), 4, dump=folder)


def files(folder):
    return {path.name: path.read_text() for path in sorted(Path(folder).glob("[!.]*")) if path.is_file()}


def stage(found, name):
    return found[STAGES[1 + BUILT_IN.index(name)]]


def scale(plan):
    for node in (node for graph in plan.graphs() for node in ir.gradients(graph).values()):
        ir.apply_to(node, lambda gradient: gradient * 1)


def test_a_dump_has_a_file_for_each_pass_and_the_predicted_step(tmp_path):
    plan = dump(tmp_path, zero=3, param_bucket_mb=0)
    found = files(tmp_path)
    assert list(found) == STAGES + OTHERS
    assert [line.split()[-1] for line in found["timings.txt"].splitlines()[1:]] == list(BUILT_IN)
    assert "aten.tanh.default(" in found[STAGES[0]] and "aten.tanh.default(" in found["regions.txt"]
    before, last = stage(found, "overlap"), stage(found, "plan_memory")
    assert "free(" in last and "free(" not in before and "getitem" not in last and last.endswith(str(plan))
    assert "    weight[layers.1.0.weight] = wait(handle[layers.1.0.weight])\n" in last
    assert last.count("start(") == sum(len(ir.calls(graph, ir.ops.start)) for graph in plan.graphs())
    events = [event for event in json.loads(found["trace.json"])["traceEvents"] if event["ph"] == "X"]
    assert max(e["ts"] + e["dur"] for e in events) == pytest.approx(predict(plan).step_seconds * 1e6)
    drawn = set(re.findall(r"(n\d+_\d+) \[label", found["graph.dot"]))
    assert drawn == {end for edge in re.findall(r"(\w+) -> (\w+)", found["graph.dot"]) for end in edge}


def test_a_dump_shows_what_each_lowering_pass_makes_of_the_regions(tmp_path):
    fields = dict(pipeline=2, microbatches=2, schedule="1F1B")
    plan = autopar.plan(zoo.Tokens(2), fields, zoo.tokens(0, 0), 2, dump=tmp_path)
    found = files(tmp_path)
    assert "region.head_backward without pending[embedding.weight]:" in stage(found, "specialize_regions")
    assert "addmm_." not in stage(found, "fuse_kernels") and "addmm_." in stage(found, "accumulate_in_place")
    assert "tanh_." not in stage(found, "accumulate_in_place") and "tanh_." in stage(found, "reuse_memory")
    assert "start(send(pipeline[0, 1]), bundle[0F0], stream=link0)  # float32[5, 6, 8]" in str(plan)
    dump(tmp_path, backend="inductor")
    found = files(tmp_path)
    assert "fused(" not in stage(found, "specialize_regions") and "fused([t addmm tanh]" in stage(found, "fuse_kernels")


def test_two_dumps_of_one_plan_are_equal_but_for_timings(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_DUMP", str(tmp_path / "second"))
    with plugin(scale):
        for folder in (tmp_path / "first", None):
            dump(folder, zero=2, partition="use_order", passes=["plugin"])
    first, second = files(tmp_path / "first"), files(tmp_path / "second")
    assert {name for name in first if first[name] != second[name]} <= {"timings.txt", "index.html"}


def test_unknown_ops_and_several_programs_print():
    def send(peer, value): ...

    plan = tiny_plan()
    plan.programs.append(plan.programs[0].copy())
    node = ir.gradients(plan.programs[1].backward)["spare"]
    with node.graph.inserting_after(node):
        node.graph.call_function(send, (3, node), {"tag": "x"})
    first, second = str(plan).split("pipeline rank 1, backward:")
    assert "pipeline rank 0, backward:" in first and "    send(3, gradient_part[spare], tag='x')\n" in second


def test_a_failed_pass_leaves_its_input_and_a_wrong_one_its_output(tmp_path):
    def drop_frees(plan):
        for node in ir.calls(plan.programs[0].backward, ir.ops.free):
            node.graph.erase_node(node)

    def half_done(plan):
        drop_frees(plan)
        raise ValueError(NASTY)

    with plugin(half_done, after="plan_memory"), pytest.raises(autopar.PassError) as caught:
        dump(tmp_path, passes=["plugin"])
    found = files(tmp_path)
    assert (
        list(found) == [*UNLOWERED, "error.txt", "index.html", "timings.txt"]
        and str(tmp_path) in caught.value.__notes__[0]
    )
    assert "free(" in found[UNLOWERED[-1]].split("backward:")[1].split("refresh:")[0]
    assert NASTY in found["error.txt"] and "<script" not in found["index.html"]

    with plugin(drop_frees, after="plan_memory"), pytest.raises(autopar.VerificationError):
        dump(tmp_path, passes=["plugin"])
    found = files(tmp_path)
    assert "free(" not in found[f"{len(UNLOWERED)}-plugin.txt"].split("backward:")[1].split("refresh:")[0]
    assert "no buffer leaks" in found["error.txt"]


def test_later_plans_are_bounded_and_the_next_dump_clears_only_its_own_files(tmp_path):
    settings, trace = captured()
    with plugin(scale):
        compiler = compiler_for(settings, passes=["plugin"])
    compiler.instruments += dumps_to(tmp_path)
    compiler.plan(trace, compiler.own_order(trace))
    first = files(tmp_path)
    for _ in range(MAX_PLANS + 1):
        compiler.plan(trace, compiler.own_order(trace), accumulates=True)
    assert files(tmp_path) == first and len(list(tmp_path.glob("plan-*"))) == MAX_PLANS
    assert list(files(tmp_path / "plan-latest")) == list(first)

    dump(tmp_path)  # a second model, while the first is in use
    assert files(tmp_path) == first and list(files(tmp_path / "model-2")) == STAGES + OTHERS

    compiler.instruments.pop().close()
    shutil.copy(tmp_path / "01-cast.txt", tmp_path / "cast.txt")
    (tmp_path / "plan-2" / "99-notes.txt").write_text("mine")
    dump(tmp_path)
    assert set(files(tmp_path)) == {*STAGES, *OTHERS, "cast.txt"}
    assert [path.name for path in tmp_path.glob("plan-*/*")] == ["99-notes.txt"]


def test_a_file_in_the_way_is_kept(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(autopar.UsageError, match="would replace your file"):
        dump(tmp_path)
    with pytest.raises(autopar.UsageError, match="Cannot dump to"):
        dump(tmp_path / "index.html")
    with pytest.raises(autopar.UsageError, match="path of a folder"):
        dump(True)
    assert files(tmp_path) == {"index.html": "mine"}


def _train(rank, world_size, folder):
    model = autopar.compile(Tiny(), dict(zero=3), dump=folder)
    model(batch()[: 2 + rank]).backward()
    with torch.no_grad():
        model(batch()[:1].expand(5, 8))
    model(batch()[:1].expand(7, 8)).backward()


def test_each_rank_dumps_its_own_plans(tmp_path):
    ranks.run(2, _train, tmp_path)
    for rank, folder in enumerate((tmp_path, tmp_path / "rank-1")):
        assert list(files(folder)) == STAGES + OTHERS and f"float32[{2 + rank}, 8]" in files(folder)[STAGES[0]]
        assert "backward:" not in files(folder / "plan-2")[STAGES[-1]]
        assert "backward:" in files(folder / "plan-3")[STAGES[-1]]


PROBE = """<iframe src="index.html" width="1250" height="900" onload="
  const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const sections = all('details'), last = sections.find(s => s.textContent.includes('plan_memory')),
    folded = last.offsetHeight;
  last.querySelector('summary').click();
  document.querySelector('pre').textContent = JSON.stringify({
    title: page.title, foreign: all('script, img, link, [src], [href]').length,
    passes: all('summary b').map(name => name.textContent), opens: last.offsetHeight > folded,
    added: [...last.querySelectorAll('ins')].map(line => line.textContent),
    spans: all('#timeline g').filter(g => g.getBoundingClientRect().width > 0).map(g => g.firstChild.textContent),
    memory: page.querySelector('#memory polygon').getBoundingClientRect().height})"></iframe><pre></pre>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_works_in_a_browser_and_names_stay_text(tmp_path):
    model = Tiny()
    model.layers = nn.Sequential()
    for name in (NASTY, "two\nlines"):
        model.layers.add_module(name, nn.Linear(8, 8))
    plan = autopar.plan(model, dict(zero=3, param_bucket_mb=0), batch(), 4, dump=tmp_path)
    found = files(tmp_path)
    assert NASTY in found[STAGES[-1]] and "two\\nlines" in found[STAGES[-1]]
    assert any(NASTY in event["name"] for event in json.loads(found["trace.json"])["traceEvents"])
    assert "script" not in re.sub(r'"(?:[^"\\]|\\.)*"', "", found["graph.dot"])

    (tmp_path / "probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    done = subprocess.run([*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=90)
    seen = json.loads(html.unescape(re.search(r"<pre>(.*)</pre>", done.stdout, re.S)[1]))
    assert seen["title"].startswith("autopar") and seen["foreign"] == 0 and seen["opens"] and seen["memory"] > 50
    assert seen["passes"] == [name.removesuffix(".txt").replace("-", " ") for name in STAGES]
    assert any("free(" in line and NASTY in line for line in seen["added"])
    assert len(seen["spans"]) == len(predict(plan).spans) and any(NASTY in name for name in seen["spans"])
