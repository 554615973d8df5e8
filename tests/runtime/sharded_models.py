"""A small model, and the same model with sharded parameters on real ranks."""

import torch
import torch.distributed as dist
from torch import nn

from autopar.ir.placement import Layout, Mesh, Owned, Placements, Shard
from autopar.runtime.sharded import ShardedTensor, UnshardedCopy, convert
from autopar.runtime.sharded.ledger import Ledger
from autopar.runtime.sharded.recent import RecentGathers
from tests.ranks import run

PLACEMENTS = {
    "rows": (Mesh(shard=3), lambda i: Placements(shard=Shard())),
    "columns": (Mesh(shard=3), lambda i: Placements(shard=Shard(-1 if i % 2 else 1))),
    "owners": (Mesh(shard=3), lambda i: Placements(shard=Owned((i % 2,)))),
    "stages": (Mesh(pipeline=3), lambda i: Placements(pipeline=Owned((0, 2) if i == 0 else (i % 3,)))),
    "stages of rows": (
        Mesh(pipeline=2, shard=2),
        lambda i: Placements(pipeline=Owned((0, 1) if i == 0 else (i % 2,)), shard=Shard()),
    ),
}


def _each_placement(rank, world_size, *checks):
    for placement, (mesh, _) in PLACEMENTS.items():
        for check in checks if mesh.world_size == world_size else ():
            try:
                check(placement)
            except Exception as error:
                error.add_note(f"placement: {placement}")
                raise


def run_placed(world_size, *checks):
    """Run each `check(placement)` for every placement on this many ranks, in one launch."""
    run(world_size, _each_placement, *checks)


class WorldShardGroup:
    device = torch.device("cpu")

    def __init__(self):
        self.rank, self.ranks, self.collectives = dist.get_rank(), tuple(range(dist.get_world_size())), 0
        self.ledger = Ledger(torch.device("cpu"), is_shared=True)
        self.recent = RecentGathers()

    def all_reduce(self, tensor, op):
        assert tensor.is_contiguous()
        self.collectives += 1
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()))

    def maximum(self, tensor, doing):
        self.all_reduce(tensor, "max")

    def average(self, tensor, subject=0):
        self.all_reduce(tensor, "sum")
        tensor /= len(self.ranks)

    def gather(self, local, layout):
        assert type(local) is torch.Tensor and local.is_contiguous()
        assert local.shape == layout.local_shape(self.rank)
        whole = local.new_zeros(layout.shape)
        if layout.is_primary(self.rank):
            part_of(whole, layout, self.rank).copy_(local)
        self.all_reduce(whole.view(-1).view(torch.uint8), "sum")
        return whole


class Weights(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        shapes = {"tall": (7, 4), "wide": (4, 5), "row": (1, 4), "vector": (5,), "scalar": (), "cube": (4, 2, 3)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape, generator=generator)))


def part_of(whole, layout, rank):
    return torch.atleast_1d(whole)[tuple(slice(indices.start, indices.stop) for indices in layout.box(rank))]


def shard(model, placement, *, replica=False):
    """With `replica`, each rank keeps the whole weights too, as under ZeRO 1 and 2."""
    mesh, place = PLACEMENTS[placement]
    shard_group = WorldShardGroup()
    for index, parameter in enumerate(model.parameters()):
        layout = Layout(mesh, place(index), tuple(parameter.shape))
        whole = torch.zeros(layout.shape) if parameter.is_meta else parameter.detach().clone()
        if replica:  # at an offset, as in a flat buffer
            whole = torch.cat([whole.new_zeros(3), whole.view(-1)])[3:].view(layout.shape)
        local = part_of(whole, layout, shard_group.rank)
        sharded = ShardedTensor(
            local if replica and not layout.dim else local.clone(memory_format=torch.contiguous_format),
            layout,
            shard_group,
            UnshardedCopy(whole if replica else None),
        )
        convert(parameter, sharded)
    return model


def pair(placement, **options):
    return Weights(), shard(Weights(), placement, **options)


def give_gradients(model, seed, scale=1.0):
    generator = torch.Generator().manual_seed(100 + seed)
    for parameter in model.parameters():
        gradient = torch.randn(parameter.shape, generator=generator) * scale
        if isinstance(parameter, ShardedTensor):
            local = part_of(gradient, parameter.placed, parameter.shard_group.rank).clone()
            gradient = ShardedTensor(local, parameter.placed, parameter.shard_group)
        parameter.grad = gradient


def assert_part(sharded, plain, note=""):
    """Each rank checks its own rows, so tied copies are all checked, and no operator under test is used."""
    assert type(sharded) is ShardedTensor, note
    expected = part_of(plain.detach().contiguous(), sharded.placed, sharded.shard_group.rank)
    torch.testing.assert_close(sharded.local, expected, equal_nan=True, msg=lambda text: f"{note}: {text}")
    if (
        sharded.unsharded_copy is not None
        and sharded.unsharded_copy.whole is not None
        and not sharded.unsharded_copy.stale
    ):
        torch.testing.assert_close(
            sharded.unsharded_copy.whole, plain.detach(), msg=lambda text: f"{note}, replica: {text}"
        )


def assert_same(plain, sharded, note="", *, gradients=False):
    for (name, expected), parameter in zip(plain.named_parameters(), sharded.parameters(), strict=True):
        assert_part(parameter, expected, f"{note} {name}")
        if gradients:
            assert_part(parameter.grad, expected.grad, f"{note} {name}.grad")
