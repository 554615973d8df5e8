"""Attention on a member's queries, tile by tile, gives what torch's gives on all of them."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from autopar.ir.deals import Deal, pieces_of
from autopar.kernels import tiles
from autopar.kernels.attention import ATTENTION, ATTENTION_BACKWARD
from autopar.kernels.recipes import MaskRecipe, recipe_text
from autopar.kernels.tiles import Limits, Shown, find_spans, tiles_of

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
CPU, AS_IT_IS = torch.device("cpu"), recipe_text([])


@seeded
@given(st.integers(0, 200), st.integers(1, 9))
def test_members_share_all_positions_and_the_causal_work(length, members):
    own = [[position for piece in pieces_of(length, members, each) for position in piece] for each in range(members)]
    assert sorted(itertools.chain(*own)) == list(range(length)) and all(each == sorted(each) for each in own)
    assert len(own[0]) == math.ceil(length / members) and min(map(len, own)) == length // members
    work = [sum(each) + len(each) for each in own]
    assert max(work) - min(work) <= (0 if length % (2 * members) == 0 else 2 * length)


@seeded
@given(st.integers(2, 60), st.integers(1, 5), st.data())
def test_a_window_leaves_each_member_its_own_positions(length, members, data):
    start = data.draw(st.integers(0, length))
    count = data.draw(st.integers(0, length - start))
    for member in range(members):
        own = [p - start for piece in pieces_of(length, members, member) for p in piece if start <= p < start + count]
        assert [index for run in Deal.of(length, members).window(start, count).runs(member) for index in run] == own


@st.composite
def masks(draw):
    """Two rows, each with any of documents, a window, padding on either side and holes."""
    length = draw(st.integers(2, 40))
    places, rows = torch.arange(length), []
    for _ in range(2):
        ends = torch.tensor(sorted(draw(st.lists(st.integers(0, length), max_size=3))), dtype=torch.int64)
        documents, distance = torch.bucketize(places, ends), places[:, None] - places
        shown = (documents[:, None] == documents) & (distance.abs() < draw(st.sampled_from([2, 9, 99])))
        shown &= (places >= draw(st.sampled_from([0, 0, 3]))) & (places < length - draw(st.sampled_from([0, 0, 5])))
        shown &= places != draw(st.sampled_from([-1, -1, 7]))
        rows.append(shown & (distance >= 0) if draw(st.booleans()) else shown)
    return torch.stack(rows)[:, None]


def in_parts(operands, gradient, mask, members):
    """Run each member's calls, for its own keys and for the others', and put their results together."""
    query, key, value = operands
    length, result, gradients = query.shape[2], torch.zeros_like(gradient), list(map(torch.zeros_like, operands))
    for member in range(members):
        own = [position for piece in pieces_of(length, members, member) for position in piece]
        mine, others = [each[:, :, own] for each in operands], (query[:, :, own], key, value)

        def shared(keys, member=member):
            return [mask], None, None, length, length, members, member, keys, AS_IT_IS, False, 0.0, None

        made = ATTENTION(*others, *ATTENTION(*mine, None, None, *shared("own")), *shared("others"))
        result[:, :, own] = made[0]
        for given_operands, keys, places in ((mine, "own", own), (others, "others", slice(None))):
            terms = ATTENTION_BACKWARD(gradient[:, :, own], *given_operands, *made, *shared(keys))
            for total, place, term in zip(gradients, (own, places, places), terms):
                total[:, :, place] += term
    return result, *gradients


@seeded
@given(masks(), st.integers(1, 4), st.sampled_from([None, -math.inf, torch.finfo(torch.float32).min, -3.0]))
def test_any_mask_gives_torchs_result(shown, members, hidden):
    torch.manual_seed(0)
    length, mask = shown.shape[-1], shown if hidden is None else torch.where(shown, 0.0, hidden)
    operands = [torch.randn(2, heads, length, 4, requires_grad=True) for heads in (4, 2, 2)]
    expected = scaled_dot_product_attention(*operands, mask, enable_gqa=True)
    gradient = torch.randn_like(expected)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(tiles, "HOST_LIMITS", Limits(2, 4, 100))
        found = in_parts(operands, gradient, mask, members)
    torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected, operands, gradient)))


def test_values_may_have_another_size_than_keys():
    operands = [torch.randn(1, 2, 9, size, requires_grad=True) for size in (6, 6, 3)]
    mask = torch.ones(1, 1, 9, 9, dtype=torch.bool).tril()
    expected = scaled_dot_product_attention(*operands, mask)
    with torch.no_grad():
        found = in_parts(operands, expected, mask, 2)
    torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected, operands, expected)))


def tiles_for(shown, piece):
    mask = MaskRecipe([shown[None, None]], AS_IT_IS, False)
    return list(tiles_of(find_spans(mask, [piece], len(shown), CPU), piece, (1, 1), tiles.HOST_LIMITS))


def test_long_documents_need_no_mask():
    documents = (torch.arange(1000) >= 700).int()
    found = tiles_for((documents[:, None] == documents).tril(), range(500, 1000))
    assert [tile[1:] for tile in found] == [
        (range(500, 700), range(500), Shown.ALL),
        (range(500, 700), range(500, 700), Shown.CAUSAL),
        (range(700, 1000), range(700, 1000), Shown.CAUSAL),
    ]


def test_the_work_for_a_window_grows_with_the_length_alone():
    found = tiles_for(torch.ones(2000, 2000, dtype=torch.bool).tril().triu(-99), range(1000, 2000))
    assert sum(len(tile.queries) * len(tile.keys) for tile in found) <= 1000 * (100 + tiles.HOST_LIMITS.masked_queries)
