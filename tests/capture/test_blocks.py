"""Attention under padded and packed masks runs by blocks, without the mask."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import autopar
from autopar.capture.tracing.block_attention import MIN_LENGTH, block_attention, mask_blocks
from autopar.capture.tracing.blocks import find_blocks
from tests import models
from tests.oracle import assert_close, assert_equals_plain
from tests.ranks import on_ranks


def mask_of(documents, length, left=0, right=0, causal=True, window=None):
    position, owner = torch.arange(length), torch.bucketize(torch.arange(length), torch.tensor(documents), right=True)
    distance = position[:, None] - position
    mask = (owner[:, None] == owner) & (position >= left) & (position < length - right)
    return mask & ((distance >= 0) | (not causal)) & (distance < (window or length))


ROWS = st.fixed_dictionaries(
    dict(
        documents=st.sets(st.integers(0, 12), max_size=3).map(sorted),
        left=st.integers(0, 3),
        right=st.integers(0, 12),
        causal=st.booleans(),
        window=st.none() | st.integers(1, 12),
    )
)


@given(st.lists(ROWS, min_size=1, max_size=4))
def test_blocks_make_up_their_mask(rows):
    mask = torch.stack([mask_of(length=12, **row) for row in [*rows, rows[-1]]])
    covered = torch.zeros(mask.shape, dtype=torch.int64)
    for block in find_blocks(mask, 100):
        part = covered[block.rows, block.queries, block.keys]
        assert not block.is_causal or part.shape[1] == part.shape[2]
        part += torch.ones_like(part).tril() if block.is_causal else 1
    assert torch.equal(covered, mask.long())


def with_a_gap():
    mask = mask_of([], 256)
    mask[:, 5] = False
    return mask


@pytest.mark.parametrize(
    ("rows", "count"),
    [
        ([mask_of([], 256)] * 3, 1),
        ([mask_of([], 256)], 1),
        ([mask_of([], 256, right=9), mask_of([], 256), mask_of([], 256, left=7)], 4),
        ([mask_of([], 256, right=n, causal=False) for n in (0, 5, 256)], 2),
        ([mask_of([30, 31, 200], 256)], 4),
        ([mask_of([], 256, window=16)] * 3, -1),
        ([with_a_gap()] * 3, -1),
    ],
)
def test_results_and_gradients_are_those_under_the_mask(rows, count):
    mask, generator = torch.stack(rows)[:, None], torch.Generator().manual_seed(0)
    operands = [torch.randn(3, heads, 256, 8, generator=generator).requires_grad_() for heads in (4, 2, 2)]
    tangent = torch.randn(3, 4, 256, 8, generator=generator)
    table, rest = mask_blocks(mask)
    assert table[0, 0] == count and rest.untyped_storage().nbytes() == (mask.numel() if count < 0 else 1)
    expected = scaled_dot_product_attention(*operands, mask, scale=0.3, enable_gqa=True)
    found = block_attention(*operands, table, rest, 0.3, True)[0]
    assert_close(found, expected)
    gradients = torch.autograd.grad(expected, operands, tangent)
    for _ in range(2):  # the second backward finds no graphs, and attends again
        assert_close(torch.autograd.grad(found, operands, tangent, retain_graph=True), gradients)


def long_llama():
    return models.llama(max_position_embeddings=1024, use_cache=False)


def padded(step, rank):
    """All ones on rank 0's first step, and otherwise padded on the right. Every position has a label."""
    batch = models.tokens(step, rank, 2, MIN_LENGTH + 3 * step)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    batch["attention_mask"][0, MIN_LENGTH - 90 * (step + rank) :] = 0
    return batch


def packed(step, rank):
    lengths = [100 + 7 * step + rank, 300, MIN_LENGTH - 399]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return models.tokens(step, rank, 1, sum(lengths)) | dict(position_ids=positions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batches", "strategy"),
    [
        (padded, dict(zero=3)),
        pytest.param(packed, dict(zero=3, recompute="full"), marks=pytest.mark.slow),
    ],
)
@on_ranks(2)
def test_long_batches_train_as_a_plain_process_does_and_no_kernel_gets_a_mask(rank, batches, strategy):
    model = assert_equals_plain(rank, 2, long_llama, batches, [strategy])
    with torch.profiler.profile(record_shapes=True) as profile:
        model(**batches(2, rank)).loss.backward()
    events = [event for event in profile.events() if "flash_attention_for_cpu" in event.name]
    assert events and not any(shape[-1:] != [16] and len(shape) == 4 for e in events for shape in e.input_shapes)
    assert sum(event.name == "autopar::mask_blocks" for event in profile.events()) == 1
    assert len(autopar.explain(model).captures) == 2


@pytest.mark.slow
@on_ranks(1)
def test_autocast_inductor_and_evaluation_pass_their_validation(rank):
    model = autopar.compile(long_llama(), dict(backend="inductor"))
    with torch.autocast("cpu"):
        model(**padded(1, 0)).loss.backward()
    with torch.inference_mode():
        model(**packed(0, 0))
    assert sum("equal to eager code" in line for line in autopar.explain(model).validations) == 2
