"""Cuts say the same as the lists of indices that they stand for."""

import itertools

import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st

from autopar.ir.cuts import Cut, Segment, joined

SEGMENTS = st.lists(st.builds(Segment, st.integers(1, 3), st.integers(3, 6), st.integers(1, 4)), min_size=1, max_size=3)
CUTS = st.builds(Cut.of, SEGMENTS, st.integers(2, 3))


def holders(cut):
    """For each index, the member that holds it."""
    held = sorted((index, member) for member in range(cut.members) for run in cut.runs(member) for index in run)
    assert [index for index, _ in held] == list(range(cut.size))
    return torch.tensor([member for _, member in held])


@given(SEGMENTS, st.integers(2, 3))
def test_each_member_gets_a_run_of_every_segments_units(segments, members):
    cut, expected = Cut.of(segments, members), []
    for outer, units, inner in segments:
        shares = torch.arange(units).tensor_split(members)
        expected += outer * [member for member, share in enumerate(shares) for _ in range(len(share) * inner)]
    assert holders(cut).tolist() == expected
    assert [cut.local_size(member) for member in range(members)] == [expected.count(each) for each in range(members)]


@given(CUTS, st.integers(1, 3), st.integers(1, 3))
def test_flattening_keeps_each_index_with_its_member(cut, before, after):
    if (flat := cut.around(before, after)) is None:
        assert before > 1 < len(cut.segments)
    else:
        assert holders(flat).equal(holders(cut)[None, :, None].expand(before, -1, after).flatten())
        assert flat.within(before, after) == cut


@given(CUTS, st.data())
def test_a_slice_keeps_each_index_with_its_member(cut, data):
    bounds = st.sampled_from([0, 1, *itertools.accumulate(segment.size for segment in cut.segments)])
    at = slice(data.draw(bounds), data.draw(bounds), data.draw(st.integers(1, 2)))
    if (part := cut.sliced(range(cut.size)[at])) is not None:
        assert holders(part).equal(holders(cut)[at])


@given(CUTS)
def test_slices_join_to_the_cut_that_they_came_from_only_if_none_is_missing(cut):
    ends = itertools.accumulate((segment.size for segment in cut.segments), initial=0)
    parts = {range(*pair): cut.sliced(range(*pair)) for pair in itertools.pairwise(ends)}
    assert joined(parts, cut.size) == cut
    assert joined(parts, cut.size + 1) is None


def test_heads_stay_split_beside_a_symbolic_batch():
    rows, heads = sympy.Symbol("rows", integer=True, positive=True), Cut.of([Segment(1, 4, 1)], 2)
    assert heads.around(rows, 1).within(rows, 1) == heads
    assert heads.around(rows, 1).within(1, 4) is None
    assert heads.around(rows, 1).within(2, 1) is None
