import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from autopar.ir import Axis, Mesh, Owned, Placements, Replicate, Shard
from autopar.ir.placement import Layout

meshes = st.builds(Mesh, st.integers(1, 3), st.integers(1, 3), st.integers(1, 5))
shapes = st.lists(st.integers(0, 7), max_size=3).map(tuple)


@st.composite
def layouts(draw):
    mesh = draw(meshes)
    stages = st.sets(st.integers(0, mesh.pipeline - 1), min_size=1).map(lambda held: Owned(tuple(sorted(held))))
    owners = st.integers(0, mesh.shard - 1).map(lambda owner: Owned((owner,)))
    pipeline, shard = draw(st.just(Replicate()) | stages), draw(st.sampled_from([Replicate(), Shard()]) | owners)
    return Layout(mesh, Placements(pipeline=pipeline, shard=shard), draw(shapes))


@given(layouts())
def test_the_primary_ranks_of_each_replica_hold_every_element_once(layout):
    mesh, elements = layout.mesh, list(range(math.prod(layout.shape)))
    for replica in range(mesh.replica):
        ranks = [rank for rank in range(mesh.world_size) if mesh.coordinate(rank, Axis.REPLICA) == replica]
        assert [e for rank in ranks if layout.is_primary(rank) for e in elements[layout.elements(rank)]] == elements
        assert all(math.prod(layout.local_shape(rank)) == len(elements[layout.elements(rank)]) for rank in ranks)


@given(st.integers(1, 40), st.integers(1, 9))
def test_rows_are_cut_as_torch_chunk_cuts(rows, ranks):
    layout = Layout(Mesh(shard=ranks), Placements(shard=Shard()), (rows, 2))
    chunks = [chunk.tolist() for chunk in torch.arange(rows).chunk(ranks)]
    assert [list(layout.rows(rank)) for rank in range(ranks)] == chunks + [[]] * (ranks - len(chunks))


@given(meshes)
def test_groups_are_the_lines_of_a_grid_of_ranks(mesh):
    grid = torch.arange(mesh.world_size).view(*mesh)
    for dim, axis in enumerate(Axis):
        for line in grid.movedim(dim, -1).reshape(-1, mesh[dim]).tolist():
            assert [mesh.group(rank, axis) for rank in line] == [tuple(line)] * len(line)
            assert [mesh.coordinate(rank, axis) for rank in line] == list(range(len(line)))
