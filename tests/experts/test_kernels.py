"""The operators of routing take every pair to its expert and back, and the grouped product is torch's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autopar.ir.cuts import Cut, Segment
from autopar.kernels.products import grouped_mm
from autopar.kernels.routing import COUNT_ROUTES, INCOMING, OUTGOING, SENT, SPREAD_ROWS, SUM_ROWS


def trade(rows, lengths):
    """`lengths[a][b]` of the rows of rank `a` go to rank `b`."""
    pieces = [each.split(own) for each, own in zip(rows, lengths)]
    return [torch.cat(arriving) for arriving in zip(*pieces)]


@settings(max_examples=60)
@given(st.lists(st.integers(0, 7), min_size=2, max_size=4), st.integers(0, 5), st.integers(1, 3), st.integers(1, 2))
def test_each_pair_reaches_its_expert_once_and_comes_back(tokens, more, picks, chunks):
    torch.manual_seed(0)
    members, experts = len(tokens), max(len(tokens) + more, picks)
    cut = Cut.of([Segment(1, experts, 1)], members)
    picked = [torch.rand(count, experts).topk(picks).indices for count in tokens]
    values = [torch.randn(count, dtype=torch.float64) for count in tokens]
    own = [COUNT_ROUTES(each, experts, members, chunks) for each in picked]
    counts = [torch.stack([own[me], torch.stack([other[me] for other in own])]) for me in range(members)]
    sums, singles = [[] for _ in tokens], [[] for _ in tokens]
    for chunk in range(chunks):
        lengths = [each[SENT, :, chunk, 0].tolist() for each in counts]
        leaving = [OUTGOING(*each, experts, chunk) for each in zip(picked, counts)]
        for (sent, *_), own_lengths in zip(leaving, lengths):
            assert all(len(part.unique()) == len(part) for part in sent.split(own_lengths))
        arrived = trade([each[routes[0]] for each, routes in zip(values, leaving)], lengths)
        by_token, by_pair = [], []
        for me, slots in enumerate(trade([routes[1] for routes in leaving], lengths)):
            (held,) = cut.runs(me)
            places, rows, local, ends, on_host, order, starts = INCOMING(slots, counts[me], len(held), chunk)
            assert ends.tolist() == on_host.tolist() == torch.bincount(local, minlength=len(held)).cumsum(0).tolist()
            assert local.tolist() == sorted(local.tolist())
            results = arrived[me][rows] * (1 + held.start + local)
            by_token.append(SUM_ROWS(results, order, starts))
            by_pair.append(SPREAD_ROWS(results, places, starts, picks))
        for found, rows in ((sums, by_token), (singles, by_pair)):
            for me, back in enumerate(trade(rows, list(zip(*lengths)))):
                found[me].append(SUM_ROWS(back, *leaving[me][2:]))
    for me in range(members):
        expected = values[me][:, None] * (1 + picked[me])
        torch.testing.assert_close((torch.cat(singles[me]), torch.cat(sums[me])), (expected, expected.sum(1)))


@pytest.mark.parametrize("ends", [[2, 2, 7], [0, 0, 0], [1, 3, 5]])
def test_the_grouped_product_and_its_gradients(ends):
    rows, matrices = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((7, 3), (3, 3, 5)))
    offsets = torch.tensor(ends, dtype=torch.int32)
    groups = torch.searchsorted(offsets, torch.arange(ends[-1], dtype=torch.int32), right=True)
    expected = torch.einsum("ri,rio->ro", rows[: ends[-1]], matrices[groups])
    expected = torch.cat([expected, torch.zeros(7 - ends[-1], 5)])
    torch.testing.assert_close(grouped_mm(rows, matrices, offsets), expected)
    torch.testing.assert_close(grouped_mm(matrices.mT, rows.T, offsets), expected.T)
    assert torch.autograd.gradcheck(lambda *operands: grouped_mm(*operands, offsets), (rows, matrices))
