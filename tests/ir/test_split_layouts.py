"""A split tensor's boxes and parts say the same as plain lists of indices."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from autopar.ir import Axis, Mesh, Owned, Placements, Replicate, Shard
from autopar.ir.boxes import slices, whole_box
from autopar.ir.cuts import Cut, Segment, Split
from autopar.ir.placement import Layout


@st.composite
def split_layouts(draw):
    mesh = Mesh(1, draw(st.integers(1, 2)), draw(st.integers(1, 3)), draw(st.integers(2, 3)))
    segment = st.builds(Segment, st.integers(1, 3), st.integers(1, 5), st.integers(1, 2))
    cut = Cut.of(draw(st.lists(segment, min_size=1, max_size=3)), mesh.tensor)
    shape = draw(st.lists(st.integers(1, 4), max_size=2))
    shape.insert(dim := draw(st.integers(0, len(shape))), cut.size)
    pipeline = draw(st.sampled_from([Replicate(), Owned((mesh.pipeline - 1,))]))
    shard = draw(st.sampled_from([Shard(), Shard(1), Shard(-1), Replicate(), Owned((mesh.shard - 1,))]))
    return Layout(mesh, Placements(pipeline=pipeline, shard=shard, tensor=Split(dim, cut)), tuple(shape))


@settings(max_examples=60)
@given(split_layouts())
def test_boxes_part_and_put_agree_and_the_primary_ranks_hold_every_element_once(layout):
    whole, (dim, cut) = torch.arange(1, 1 + math.prod(layout.shape)).view(layout.shape), layout.split
    total = torch.zeros_like(whole)
    for rank in range(layout.mesh.world_size):
        indices = [index for run in cut.runs(layout.mesh.coordinate(rank, Axis.TENSOR)) for index in run]
        member = whole.index_select(dim, torch.tensor(indices, dtype=torch.long))
        part = member[slices(layout.box(rank), whole_box(member.shape))]
        assert torch.equal(layout.part(whole, rank), part)
        by_boxes, by_put = torch.zeros_like(whole), torch.zeros_like(whole)
        for box, index in (boxes := list(layout.boxes(rank))):
            by_boxes[slices(box, whole_box(whole.shape))] += part[index]
        layout.put(by_put, rank, part)
        assert torch.equal(by_put, by_boxes)
        if len(boxes) == 1 and part.numel():
            assert layout.part(whole, rank).untyped_storage().data_ptr() == whole.data_ptr()
        total += by_put * layout.is_primary(rank)
    assert torch.equal(total, whole)


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


def test_thousands_of_runs_take_a_few_operators():
    split = Split(1, Cut.of([Segment(3000, 2, 1)], 2))
    layout = Layout(Mesh(shard=2, tensor=2), Placements(shard=Shard(1), tensor=split), (2, 6000))
    whole, copy = torch.arange(12000).view(2, 6000), torch.zeros(2, 6000, dtype=torch.long)
    with Counting() as counting:
        layout.put(copy, 3, part := layout.part(whole, 3))
    assert counting.calls < 30
    assert torch.equal(part, whole[:, 3001::2])
    assert torch.equal(copy[:, 3001::2], part)
