import collections
import copy
import functools
import gc
import itertools
import weakref

import pytest
import sympy
import torch
from torch.utils.flop_counter import FlopCounterMode

import autopar
from autopar.cost.regions import region_work
from autopar.cost.step import predict
from autopar.ir import collective_of, gathers
from tests import models, ranks
from tests.cost.stack import Stack, meta_stack, rows
from tools.benchmark.footprint import Training

WEIGHTS = 4 * 2 * 64 * 256 * 4  # the bytes of the default stack


def explained(strategy, world_size=4, count=32, **options):
    return autopar.explain(autopar.plan(meta_stack(), strategy, rows(count), world_size, **options))


def test_flops_are_an_expression_that_agrees_with_torch_s_counter():
    plan = autopar.plan(Stack(), {}, torch.zeros(5, 64), 2, symbolic=True)
    flops = sympy.sympify(sum(region_work(region).float32_flops for region in plan.programs[0].regions))
    (batch,) = flops.free_symbols
    for count in (3, 200):
        with FlopCounterMode(display=False) as counter:
            Stack()(torch.zeros(count, 64)).backward()
        assert flops.subs(batch, count) == counter.get_total_flops()


def test_a_symbolic_plan_at_other_sizes_costs_what_a_plan_for_them_does():
    def plan(batch, length, symbolic):
        example = torch.empty(batch, length, 64, device="meta")
        return autopar.plan(meta_stack(2), {"zero": 3}, example, 2, symbolic=symbolic)

    small = plan(2, 5, symbolic=True)
    scaled, direct = autopar.explain(small, sizes={"batch": 12, "length": 60}), autopar.explain(plan(12, 60, False))
    assert scaled.peak_bytes == direct.peak_bytes > 3 * autopar.explain(small).peak_bytes
    assert scaled.step_seconds == pytest.approx(direct.step_seconds, rel=0.01)


@pytest.mark.parametrize(
    ("zero", "weights", "state", "sent"), [(0, 1, 2, 1.5), (1, 1, 0.5, 1.5), (3, 0.25, 0.5, 63 / 32)]
)
def test_state_and_traffic_follow_the_zero_paper(zero, weights, state, sent):
    report = explained({"zero": zero})  # ZeRO-3's backward gathers neither the last layer nor the first weight
    assert (report.memory.weights, report.memory.optimizer) == (weights * WEIGHTS, state * WEIGHTS)
    assert report.wire_bytes == sent * WEIGHTS
    assert report.peak_bytes == sum(report.memory)


def test_the_timeline_adds_up_and_overlap_hides_communication():
    plans = [
        autopar.plan(meta_stack(8, 4096), {"zero": 3, "overlap": overlap}, rows(8192, 4096), 64, hardware="h100")
        for overlap in (True, False)
    ]
    hidden, exposed = map(predict, plans)
    assert hidden.exposed_seconds < exposed.exposed_seconds / 4
    assert hidden.computation_seconds == pytest.approx(exposed.computation_seconds)
    assert predict(plans[0], "h100-ethernet").step_seconds > hidden.step_seconds
    assert {span.track for span in hidden.spans} == {"compute", "param0", "grad0"}
    for track in ("compute", "param0", "grad0"):
        spans = [span for span in hidden.spans if span.track == track]
        assert all(a.start + a.seconds <= b.start + 1e-12 for a, b in itertools.pairwise(spans))
    assert max(span.start + span.seconds for span in hidden.spans) == pytest.approx(hidden.step_seconds)
    curve = [size for _, size in hidden.memory_curve]
    assert max(curve) == hidden.peak_bytes <= hidden.peak_bound
    assert curve[-1] - curve[0] == 8192 * 4096 * 4  # all is freed again but the batch


@pytest.mark.parametrize("zero", range(4))
def test_without_overlap_every_byte_s_time_is_exposed(zero):
    plan = autopar.plan(meta_stack(8, 4096), {"zero": zero, "overlap": False}, rows(65536, 4096), 8, hardware="h100")
    found = predict(plan)
    assert found.exposed_seconds >= found.wire_bytes / found.hardware.intra.bandwidth > 0


def test_spare_memory_keeps_weights_gathered_and_too_little_is_refused():
    def plan(limit):
        fields = {"zero": 3, "memory_limit": limit, "recompute": "none", "grad_bucket_mb": 0, "param_bucket_mb": 0}
        return autopar.plan(meta_stack(12), fields, rows(512), 4)

    def gathered_again(plan):
        return sum(collective_of(node).nbytes for node in gathers(plan.programs[0].backward))

    least = predict(plan(None)).peak_bound
    plans = [plan(least + extra) for extra in (0, WEIGHTS, 10 * WEIGHTS)]
    again = list(map(gathered_again, plans))
    assert again[0] > again[1] > again[2] == 0
    assert all(predict(each).peak_bound <= each.strategy.memory_limit for each in plans)
    with pytest.raises(autopar.StrategyError, match=f"{least:,} bytes"):
        plan(least - 1)


def test_planning_leaves_the_model_as_it_was():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
    before, example, random = copy.deepcopy(model.state_dict()), torch.ones(3, 4), torch.get_rng_state()
    autopar.explain(autopar.plan(model, "auto", example, 2))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(type(p) is torch.nn.Parameter and p.grad is None for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), random)


def test_hierarchy_takes_its_node_size_from_the_hardware():
    assert autopar.plan(meta_stack(), {"hierarchical": True}, rows(2), 16, hardware="a100").node_size == 8


def test_the_report_names_opaque_regions():
    assert "layers.1 runs eagerly" in str(
        autopar.explain(autopar.plan(Stack(), {"opaque": ["layers.1"]}, torch.ones(2, 64), 2))
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: explained({}, world_size=0), "world_size=0"),
        (lambda: explained({}, world_size=2.0), "world_size=2.0"),
        (lambda: explained({}, hardware="h900"), "no hardware preset"),
        (lambda: autopar.plan(Stack(), {}, None, 2), "needs an example"),
        (lambda: autopar.explain(Stack()), "Stack is neither"),
        (lambda: autopar.explain(autopar.plan(meta_stack(), {}, rows(2), 2), sizes={"batch": 4}), "symbolic=True"),
        (lambda: autopar.explain(autopar.plan(meta_stack(), {}, rows(2), 2), optimizer="adam"), "'adamw'"),
    ],
)
def test_a_wrong_request_names_its_cause(call, message):
    with pytest.raises(autopar.UsageError, match=message):
        call()


def _compiled(index, strategy):
    llama = dict(hidden_size=256, intermediate_size=704, num_attention_heads=4, vocab_size=1024)
    return autopar.compile(models.gpt2(n_embd=256, vocab_size=1024) if index % 2 else models.llama(**llama), strategy)


def _footprints(rank, world_size, strategies):
    figures, trainings = [], []
    for case in enumerate(strategies):
        trainings.append(Training(functools.partial(_compiled, *case), models.tokens(0, rank, 3, 64)))
        report = autopar.explain(trainings[-1].model)
        assert "1. the first call" in str(report)
        figures.append((*trainings[-1].footprint(), report.wire_bytes, report.peak_bytes))
    return figures


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world_size", "strategies"),
    [
        (2, [{"zero": 0}, {"zero": 1}, {"zero": 2, "partition": "greedy_even"}, {"zero": 3, "recompute": "full"}]),
        (4, [{"zero": 3, "shard_degree": 2, "memory_limit": "1GiB"}]),
    ],
)
def test_real_runs_send_and_hold_what_was_predicted(world_size, strategies):
    for strategy, *by_rank in zip(strategies, *ranks.run(world_size, _footprints, strategies)):
        sent, peak, predicted_sent, predicted_peak = map(max, zip(*by_rank))
        assert predicted_sent == pytest.approx(sent, rel=0.02), strategy
        assert predicted_peak == pytest.approx(peak, rel=0.10), strategy


class _Deep(Stack):
    """Its weights outweigh its activations. Only the ends are trained."""

    def __init__(self):
        super().__init__(12, 256)
        self.layers[1:-1].requires_grad_(False)

    def forward(self, x):
        return _Output(super().forward(x))


_Output = collections.namedtuple("_Output", "loss")


def _real_peaks(rank, world_size, strategies):
    batch = dict(x=torch.ones(4, 256))
    builds = (functools.partial(autopar.compile, strategy=each, example=batch, hardware="cpu") for each in strategies)
    trainings = [Training(lambda: build(_Deep()), batch) for build in builds]  # noqa: B023
    return [(training.footprint()[1], autopar.explain(training.model).peak_bytes) for training in trainings]


@pytest.mark.slow
@pytest.mark.parametrize("fields", [dict(pipeline=2, zero=3, schedule="1F1B", microbatches=2), dict(zero=1)])
def test_a_limit_really_holds_for_a_pipeline_that_gathers_by_layer_and_for_the_search_s_choice(fields):
    fields |= dict(grad_bucket_mb=0, param_bucket_mb=0)
    limit = int(0.85 * predict(autopar.plan(_Deep(), fields, torch.ones(4, 256), 4)).peak_bound)
    limited = (fields if "pipeline" in fields else dict(auto=True)) | dict(memory_limit=limit)
    roomy, tight = (tuple(map(max, zip(*found))) for found in zip(*ranks.run(4, _real_peaks, [fields, limited])))
    assert tight[0] <= limit < roomy[0]
    for real, predicted in (roomy, tight):
        assert predicted == pytest.approx(real, rel=0.10)


def _logits_outlive_the_output(rank, world_size):
    model = autopar.compile(models.llama(), {})
    gc.disable()
    output = model(**models.tokens(0, rank))
    loss, logits = output.loss, weakref.ref(output.logits)
    del output
    return loss.requires_grad and logits() is not None


def test_outputs_that_the_script_drops_are_freed_without_the_garbage_collector():
    assert ranks.run(1, _logits_outlive_the_output) == [False]
