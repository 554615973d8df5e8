"""Each rule of the table holds for the op that it describes."""

import collections
import contextlib
import itertools
import math
import random
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers.integrations.moe  # noqa: F401 (it registers its ops)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from autopar.analysis import einsums, rules
from autopar.capture.tracing.block_attention import block_attention, mask_blocks
from autopar.cost.regions import region_work
from autopar.kernels.attention import ATTENTION, ATTENTION_BACKWARD
from tests import models

from .cutting import check_cuts, node_for

aten = torch.ops.aten


def _node(op, *args):
    return node_for(op, args, {}, op(*args))


class Recorded(TorchDispatchMode):
    """Collects a node for each call of an op that has factors, unless two like it were seen before."""

    def __init__(self, seen):
        super().__init__()
        self.nodes, self.seen = [], seen

    def is_new(self, op, args, kwargs):
        def outline(value):
            if isinstance(value, torch.Tensor):
                return tuple(min(size, 2) for size in value.shape)
            return max(-3, min(value, 3)) if isinstance(value, int) else type(value)

        kind = op, *map(outline, pytree.tree_leaves((args, kwargs)))
        self.seen[kind] += 1
        return self.seen[kind] <= 2

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not rules.rule_for(op).einsum or op._schema.is_mutable:
            return result
        tensors = [leaf for leaf in pytree.tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        if all(tensor.layout is torch.strided for tensor in tensors) and self.is_new(op, args, kwargs):
            copies = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs, result))
            self.nodes.append(node_for(op, copies[0], copies[1] or {}, copies[2]))
        return result


SEEN = collections.Counter()


def _calls(function, *args, **kwargs):
    """The calls that a function and its backward make."""
    with Recorded(SEEN) as recorded, contextlib.suppress(RuntimeError):  # some have no derivative
        outputs = pytree.tree_leaves(function(*args, **kwargs))
        for output in outputs:
            if isinstance(output, torch.Tensor) and output.requires_grad:
                output.backward(torch.randn_like(output), retain_graph=True)
    return recorded.nodes


def _is_compound(op):
    """Whether it is made of many ops, which have samples of their own."""
    return op.name.startswith(("linalg", "fft", "masked.", "special", "signal")) or "svd" in op.name or "pca" in op.name


def _samples():
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if torch.float64 in op.supported_dtypes("cpu") and not op.name.startswith(("jiterator", "empty")):
            # `op.sample_inputs` would inspect the whole call stack for each sample.
            samples = list(itertools.islice(op.sample_inputs_func(op, "cpu", torch.float64, op.supports_autograd), 64))
            for sample in random.Random(0).sample(samples, min(len(samples), 3 if _is_compound(op) else 16)):
                yield _calls(op.op, sample.input, *sample.args, **sample.kwargs)


def _more_samples():
    """For the ops that torch's samples do not reach, or reach only with a batch of one."""

    def normal(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    for name in ("nearest", "nearest-exact"):
        for rank in (3, 4, 5):
            yield _calls(functional.interpolate, normal(*[3] * rank), scale_factor=2, mode=name)
    for name in ("bilinear", "bicubic"):
        yield _calls(functional.interpolate, normal(3, 2, 6, 6), size=4, mode=name, antialias=True)
    yield _calls(functional.grid_sample, normal(3, 2, 3, 3, 3), normal(3, 2, 2, 2, 3))
    yield _calls(functional.fold, normal(3, 8, 4), 3, 2)
    for pool in (functional.avg_pool3d, functional.max_pool3d):
        yield _calls(pool, normal(3, 2, 4, 4, 4), 2)
    yield _calls(functional.max_pool2d, normal(3, 2, 4, 4), 2)
    yield _calls(functional.pixel_shuffle, normal(3, 4, 2, 2), 2)
    yield _calls(functional.pixel_unshuffle, normal(3, 1, 4, 4), 2)
    yield _calls(functional.channel_shuffle, normal(3, 4, 2, 2), 2)
    blocks = mask_blocks(torch.ones(2, 1, 6, 6, dtype=torch.bool).tril())
    yield _calls(block_attention, normal(2, 3, 6, 4), normal(2, 3, 6, 4), normal(2, 3, 6, 4), *blocks, None, True)
    whole = [], None, None, 6, 6, 1, 0, "all", "", True, 0.0, None
    operands = [normal(2, heads, 6, 4).detach() for heads in (4, 2, 2)]
    yield _calls(ATTENTION, *operands, None, None, *whole)
    yield _calls(ATTENTION_BACKWARD, operands[0].sin(), *operands, *ATTENTION(*operands, None, None, *whole), *whole)
    ends = torch.tensor([2, 2, 5], dtype=torch.int32)
    yield _calls(torch.ops.transformers.grouped_mm_fallback, normal(5, 4), normal(3, 4, 6), ends)
    yield _calls(torch.native_dropout, normal(3, 4), 0.5, True)
    for op in (torch.empty_like, torch.rand_like):
        yield _calls(op, normal(3, 4))
    for mode in ("reflect", "replicate"):
        yield _calls(functional.pad, normal(3, 2, 4), (1, 2), mode)
    yield _calls(torch.unsafe_split_with_sizes, normal(3, 4), [1, 3], 1)
    yield _calls(aten.copy, normal(3, 4).detach(), normal(4).detach())
    yield _calls(aten.fill, normal(3, 4), 2.0)
    for op in (aten.zero, aten.uniform, aten.normal_functional):
        yield _calls(op, normal(3, 4))
    statistics = [normal(4).detach().abs() for _ in range(4)]
    for op in (aten._native_batch_norm_legit_no_training, aten._batch_norm_no_update):
        yield _calls(op, normal(3, 4, 2).detach(), *statistics, 0.1, 1e-5)


#: These run only on a GPU, or are made of other ops on a CPU.
UNREACHED = {
    "conj_physical",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "_fused_rms_norm",
    "_fused_rms_norm_backward",
    "reshape",
} | {name for name in rules.RULES if "scaled_dot_product" in name and "for_cpu" not in name}


@pytest.mark.slow
def test_parts_of_torchs_operator_samples_recombine_to_the_whole():
    torch.manual_seed(0)
    cuts, faults = collections.Counter(), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for nodes in itertools.chain(_more_samples(), _samples()):
            for node in nodes:
                try:
                    cuts[node.target.name().removeprefix("aten::").partition(".")[0]] += check_cuts(node)
                except Exception as error:
                    operands = torch.fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"].shape)
                    faults.setdefault(str(node.target), f"{operands}: {error!r}"[:400])
    assert not faults, "\n".join(f"{op} {fault}" for op, fault in faults.items())
    assert {name for name, rule in rules.RULES.items() if rule.einsum and not cuts[name]} <= UNREACHED


@pytest.mark.parametrize(("key_heads", "cuts"), [(1, 2), (2, 3), (6, 2)])
def test_attention_can_be_cut_by_rows_by_key_heads_and_within_their_groups(key_heads, cuts):
    query, key, value = (torch.randn(2, heads, 5, 4) for heads in (6, key_heads, key_heads))
    forward = _node(aten._scaled_dot_product_flash_attention_for_cpu.default, query, key, value)
    given = torch.randn_like(query), query, key, value, *forward.meta["val"], 0.0, False
    backward = _node(aten._scaled_dot_product_flash_attention_for_cpu_backward.default, *given)
    assert check_cuts(forward) == check_cuts(backward) == cuts


def test_a_wrong_rule_is_caught():
    x = torch.randn(4, 5, generator=models.seeded(0, 0))
    for node, einsum in [
        (_node(aten.renorm.default, x, 2, 1, 0.1), einsums.along),
        (_node(aten.mean.dim, x, [0]), einsums.total),
        (_node(aten.flip.default, x, [0]), einsums.elementwise),
    ]:
        wrong = replace(rules.Rule(), einsum=einsum)
        with mock.patch.object(rules, "rule_for", return_value=wrong), pytest.raises(AssertionError):
            check_cuts(node)


def test_the_table_names_ops_that_exist():
    assert [name for name in rules.RULES if "::" not in name and not hasattr(aten, name)] == []


@settings(max_examples=200)
@given(st.lists(st.sampled_from([1, 2, 2, 3, 5]), min_size=1, max_size=6), st.data())
def test_any_reshape_recombines_and_can_cut_a_first_dimension_that_it_keeps(primes, data):
    def shape(order):
        ends = sorted({0, len(order), *data.draw(st.sets(st.integers(0, len(order))))})
        return [math.prod(order[start:end]) for start, end in zip(ends, ends[1:])]  # noqa: RUF007

    old, new = shape(primes), shape(data.draw(st.permutations(primes)))
    cuts = check_cuts(_node(aten.view.default, torch.arange(math.prod(old)).view(old), new))
    assert cuts or math.gcd(old[0], new[0]) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_cost_the_flops_of_the_tokens_that_they_get(dtype):
    def flops(experts_per_token):
        model = models.mixtral(num_experts_per_tok=experts_per_token).to(dtype)
        ids = torch.zeros(2, 8, dtype=torch.long)
        plan = autopar.plan(model, dict(zero=0), dict(input_ids=ids, labels=ids), 1)
        works = [region_work(region) for region in plan.programs[0].regions]
        return model.config, sum(work.float32_flops + work.half_flops for work in works)

    (config, one), (_, two) = flops(1), flops(2)
    weights_of_an_expert = 3 * config.hidden_size * config.intermediate_size
    assert two - one == 6 * 2 * 8 * weights_of_an_expert * config.num_hidden_layers


def test_full_recomputation_drops_the_products_of_experts():
    def products_in_backward(recompute):
        ids = torch.zeros(2, 8, dtype=torch.long)
        plan = autopar.plan(models.mixtral(), dict(zero=0, recompute=recompute), dict(input_ids=ids, labels=ids), 1)
        products = [node for node in plan.trace.graph.nodes if str(node.target).endswith("mm_fallback.default")]
        return sum(node.meta["origin"].backward for node in products)

    assert products_in_backward("full") > products_in_backward("selective") == 0
