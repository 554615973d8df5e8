import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autopar.ir import Axis, Mesh, Owned, Partial, Placements, Replicate, Shard
from autopar.ir.boxes import boxes_of_run, slices, whole_box
from autopar.ir.placement import Layout
from autopar.ir.redistribute import steps_between

meshes = st.builds(Mesh, st.integers(1, 3), st.integers(1, 3), st.integers(1, 5))
shapes = st.lists(st.integers(0, 7), max_size=3).map(tuple)


@st.composite
def layouts(draw):
    mesh = draw(meshes)
    stages = st.sets(st.integers(0, mesh.pipeline - 1), min_size=1).map(lambda held: Owned(tuple(sorted(held))))
    owners = st.integers(0, mesh.shard - 1).map(lambda owner: Owned((owner,)))
    pipeline, shard = (
        draw(st.just(Replicate()) | stages),
        draw(st.sampled_from([Replicate(), Shard(), Shard(1), Shard(-1)]) | owners),
    )
    return Layout(mesh, Placements(pipeline=pipeline, shard=shard), draw(shapes))


@given(layouts())
def test_the_primary_ranks_of_each_replica_hold_every_element_once(layout):
    mesh, elements = layout.mesh, list(range(math.prod(layout.shape)))
    for replica in range(mesh.replica):
        ranks = [rank for rank in range(mesh.world_size) if mesh.coordinate(rank, Axis.REPLICA) == replica]
        assert [e for rank in ranks if layout.is_primary(rank) for e in elements[layout.elements(rank)]] == elements
        assert all(math.prod(layout.local_shape(rank)) == len(elements[layout.elements(rank)]) for rank in ranks)


@given(layouts())
def test_a_ranks_part_is_one_run_of_the_packed_tensor(layout):
    whole = torch.arange(math.prod(layout.shape)).view(layout.shape)
    packed = layout.packed(whole)
    assert torch.equal(layout.unpacked(packed, layout.shape), whole)
    for rank in range(layout.mesh.world_size):
        run = packed[layout.elements(rank)]
        assert torch.equal(layout.unpacked(run, layout.local_shape(rank)), layout.part(whole, rank))


@given(meshes, shapes, st.lists(st.none() | st.integers(0, 2), min_size=3, max_size=3))
def test_any_axes_cut_any_dimensions_into_boxes_that_cover_the_tensor_evenly(mesh, shape, dims):
    layout = Layout(mesh, Placements(*(Replicate() if dim is None else Shard(dim) for dim in dims)), shape)
    counts = torch.zeros(shape or (1,))
    for rank in range(mesh.world_size):
        assert layout.part(counts, rank).add_(1).shape == layout.local_shape(rank)
    assert (counts == math.prod(size for size, dim in zip(mesh, dims) if dim is None)).all()


@pytest.mark.parametrize("axis", Axis)
def test_the_steps_between_placements_do_not_depend_on_the_axis_but_for_their_scale(axis):
    mesh, on = Mesh(2, 3, 4), Placements().having
    changes = [(Shard(1), Replicate()), (Owned((1,)), Replicate())]
    changes += [(Partial(), target) for target in (Shard(), Replicate(), Owned((1,)))]
    steps = [step for ends in changes for step in steps_between(mesh, *(on(axis, end) for end in ends))]
    assert [step.kind for step in steps] == ["all_gather", "broadcast", "reduce_scatter", "all_reduce", "reduce"]
    assert {step.axis for step in steps} == {axis}
    assert {step.divisor for step in steps[2:]} == {1 if axis is Axis.PIPELINE else mesh.size(axis)}


@given(shapes, st.data())
def test_any_run_of_elements_is_a_few_boxes(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.integers(0, whole.numel())) for _ in range(2))
    boxes = list(boxes_of_run(shape, start, stop))
    picked = [whole[slices(box, whole_box(shape))].flatten().tolist() for box in boxes]
    assert [element for part in picked for element in part] == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@given(st.integers(1, 40), st.integers(1, 9))
def test_rows_are_cut_as_torch_chunk_cuts(rows, ranks):
    layout = Layout(Mesh(shard=ranks), Placements(shard=Shard()), (rows, 2))
    chunks = [chunk.tolist() for chunk in torch.arange(rows).chunk(ranks)]
    assert [list(layout.indices(rank)) for rank in range(ranks)] == chunks + [[]] * (ranks - len(chunks))


@given(meshes)
def test_groups_are_the_lines_of_a_grid_of_ranks(mesh):
    grid = torch.arange(mesh.world_size).view(*mesh)
    for dim, axis in enumerate(Axis):
        for line in grid.movedim(dim, -1).reshape(-1, mesh[dim]).tolist():
            assert [mesh.group(rank, axis) for rank in line] == [tuple(line)] * len(line)
            assert [mesh.coordinate(rank, axis) for rank in line] == list(range(len(line)))
