"""A sharded parameter reads, edits and converts as a plain one does, or says why it cannot."""

import copy
import io
import weakref

import pytest
import torch
from safetensors.torch import save
from torch import nn

from autopar import UsageError
from autopar.ir.placement import Layout, Mesh, Placements, Shard
from autopar.runtime.sharded import ShardedTensor, UnshardedCopy, convert
from tests.ranks import run

from .sharded_models import (
    Weights,
    WorldShardGroup,
    assert_part,
    assert_same,
    give_gradients,
    pair,
    run_placed,
    shard,
)


def assign(parameter, value):
    parameter.data = value


def subtract(parameter):
    parameter.data -= 0.25


def swap_and_restore(model):
    kept = model.tall.data
    model.tall.data = torch.zeros(7, 4)
    model.tall.data = kept


SILENT_EDITS = [
    lambda m: [p.data.mul_(0.5) for p in m.parameters()],
    lambda m: [subtract(p) for p in m.parameters()],
    lambda m: [assign(p, torch.randn(p.shape)) for p in m.parameters()],
    lambda m: m.load_state_dict(Weights(seed=1).state_dict()),
    lambda m: m.tall.data[5].zero_(),
    lambda m: m.tall[:, 1:3].T.add_(torch.arange(7.0)),
    lambda m: m.tall.add_(torch.arange(4.0)).mul_(torch.arange(7.0)[:, None]),
    lambda m: m.tall.__setitem__(torch.tensor([0, 6]), 3.0),
    lambda m: m.cube.view(-1)[5:17].normal_(),
    lambda m: m.wide.chunk(2)[1].fill_(2),
    lambda m: m.scalar.view(1).clamp_(min=4),
    lambda m: [nn.init.normal_(p) for p in m.parameters()],
    lambda m: [nn.init.uniform_(p) for p in m.parameters()],
    lambda m: [nn.init.kaiming_uniform_(m.tall), nn.init.xavier_normal_(m.cube), nn.init.ones_(m.vector)],
]
OTHER_EDITS = [
    lambda m: [nn.init.trunc_normal_(p, a=-0.5, b=1.0) for p in m.parameters()],
    lambda m: nn.init.trunc_normal_(m.tall, a=0.5, b=1.0),
    lambda m: [nn.init.orthogonal_(m.tall), nn.init.eye_(m.wide), nn.init.dirac_(m.cube)],
    lambda m: nn.init.sparse_(m.tall, 0.3),
    lambda m: m.tall[0].copy_(m.tall[6]),
    lambda m: m.tall.mul_(m.row).add_(m.scalar),
    lambda m: m.tall.cumsum_(0),
    lambda m: torch._foreach_mul_([m.tall[1], m.vector], [m.row[0], torch.arange(5.0)]),
    lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
    lambda m: m.load_state_dict(copy.deepcopy(m.state_dict())),
    swap_and_restore,
]


@torch.no_grad()
def _edits(placement):
    for replica in (False, True):
        plain, sharded = models = pair(placement, replica=replica)
        for index, edit in enumerate(SILENT_EDITS + OTHER_EDITS):
            writes = sum(p.unsharded_copy.writes for p in sharded.parameters())
            for model in models:
                torch.manual_seed(index)
                edit(model)
            assert_same(plain, sharded, f"edit {index}")
            assert sum(p.unsharded_copy.writes for p in sharded.parameters()) > writes
            if index < len(SILENT_EDITS):
                assert sharded.tall.shard_group.collectives == 0, index
                assert all(p.unsharded_copy.stale != replica for p in sharded.parameters())

    with torch.device("meta"):
        empty = nn.Sequential(nn.Embedding(7, 4, padding_idx=5), nn.Linear(4, 1))
    models = nn.Sequential(nn.Embedding(7, 4, padding_idx=5), nn.Linear(4, 1)), shard(empty, placement)
    for model in models:
        torch.manual_seed(0)
        for layer in model:
            layer.reset_parameters()
    assert_same(*models, "built on meta")


def test_edits_and_initialisers_equal_plain_ones():
    run_placed(3, _edits)


READS = [
    lambda m: m.scalar.item(),
    lambda m: m.tall.tolist(),
    lambda m: m.tall[5, 2].item(),
    lambda m: float(f"{m.scalar.detach():.3f}"),
    lambda m: m.tall.T @ m.tall,
    lambda m: m.tall.reshape(2, -1).sum(0),
    lambda m: m.tall.view(torch.int32).flatten()[3:9] + 1,
    lambda m: [m.tall.sum(), m.row.mean(), m.tall.min(), m.scalar.max(), m.tall.norm(), m.tall.std(), m.tall.argmax()],
    lambda m: nn.utils.parameters_to_vector(m.parameters()),
    lambda m: nn.functional.linear(torch.ones(2, 4) * torch.distributed.get_rank(), m.tall),
    lambda m: m.tall * torch.full((7, 4), torch.distributed.get_rank()),
    lambda m: m.tall * torch.tensor(torch.distributed.get_rank()),
]
READS_OF_RESULTS = [
    lambda m: m.tall.to(torch.float64).cpu(),
    lambda m: m.tall.bfloat16().norm(),
    lambda m: [(m.tall > 1).any(), (m.tall > 1).all(), (m.tall > 1).sum(), m.scalar.isfinite().all()],
]


def _reads(placement):
    for replica in (False, True):
        plain, sharded = pair(placement, replica=replica)
        for reads in (READS, READS_OF_RESULTS):
            for mode in (torch.no_grad, torch.inference_mode):
                for read in reads:
                    with mode():
                        torch.testing.assert_close(read(sharded), read(plain))
            assert not (replica and reads is READS) or sharded.tall.shard_group.collectives == 0
        for expected, parameter in zip(plain.parameters(), sharded.parameters()):
            assert torch.equal(parameter, expected) and torch.allclose(expected, parameter)
            assert type(parameter.whole()) is torch.Tensor
            torch.testing.assert_close(parameter, expected)
        torch.testing.assert_close(sharded.state_dict(), plain.state_dict())
        plain.tall.data[6, 3] += 1
        assert not torch.equal(sharded.tall, plain.tall) and not torch.allclose(sharded.tall, plain.tall)
        with pytest.raises(AssertionError, match="Mismatched elements: 1 / 28"):
            torch.testing.assert_close(sharded.tall, plain.tall)
        plain.load_state_dict(sharded.state_dict())
        assert_same(plain, sharded)


def test_reads_give_the_whole_result():
    run_placed(3, _reads)


def test_edits_and_reads_on_stages_of_rows():
    run_placed(4, _edits, _reads)


def _refusals(rank, world_size, folder):
    from transformers import GPT2Config, GPT2LMHeadModel  # loaded by the ranks alone

    plain, sharded = pair("rows")
    language_model = shard(
        GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)), "rows"
    )
    for export in (
        lambda: language_model.save_pretrained(folder / str(rank)) if rank == 0 else save(sharded.state_dict()),
        lambda: torch.save(sharded.state_dict(), io.BytesIO()),
        lambda: torch.save(sharded.tall[0], io.BytesIO()),
        lambda: save(sharded.state_dict()),
        lambda: sharded.tall.detach().cpu().numpy(),
        lambda: sharded.tall.data_ptr(),
        lambda: sharded.tall.untyped_storage(),
    ):
        with pytest.raises(UsageError, match=r"autopar.unsharded.*autopar.save"):
            export()
    for change in (sharded.double, lambda: assign(sharded.tall, torch.ones(2)), sharded.tall.data.t_):
        with pytest.raises(UsageError, match=r"before `autopar.compile`"):
            change()
    sharded.to("cpu").float()
    assert "shape=(7, 4)" in repr(sharded.tall) and "shape=(4,)" in f"{sharded.tall[0]}"
    assert_same(plain, sharded)
    assert sharded.tall.shard_group.collectives == sharded.tall.unsharded_copy.writes == 0


def test_uses_that_would_be_wrong_are_refused_without_communication(tmp_path):
    run(3, _refusals, tmp_path)


def _unsharded_copy(rank, world_size):
    model = pair("owners", replica=True)[1]
    parameter, unsharded_copy, settled = model.tall, model.tall.unsharded_copy, []
    assert (
        parameter.data.unsharded_copy is parameter.detach().unsharded_copy is unsharded_copy
        and parameter.clone().unsharded_copy is None
    )
    give_gradients(model, 0)
    optimizer = torch.optim.AdamW([parameter], fused=True)
    for use in (parameter.whole, parameter.norm, parameter.clone, parameter.data[0].zero_, optimizer.step):
        unsharded_copy.settle = lambda use=use: settled.append(use)
        use()
        assert use in settled
    assert unsharded_copy.stale and not unsharded_copy.zeroed and unsharded_copy.writes == 2

    for foreach in (False, True):
        give_gradients(model, 0)
        marker = parameter.grad.unsharded_copy = UnshardedCopy()
        torch.optim.SGD([parameter], foreach=foreach).zero_grad(set_to_none=False)
        assert marker.zeroed and marker.stale and marker.writes == 1 and not parameter.grad.local.any()
        parameter.grad.add_(1)
        assert not marker.zeroed
    optimizer.zero_grad()
    assert parameter.grad is None


def test_the_mirror_sees_every_use_on_holders_and_others():
    run(3, _unsharded_copy)


def _conversion(rank, world_size):
    plain, model, seen = Weights(), Weights(), []
    parameter = model.tall
    parameter.note, reference = "kept", weakref.ref(parameter)
    handle = parameter.register_hook(lambda gradient: seen.append("gradient"))
    parameter.register_post_accumulate_grad_hook(lambda _: seen.append("accumulated"))
    model.row.requires_grad_(False)
    give_gradients(model, 0), give_gradients(plain, 0)
    shard(model, "rows")
    assert model.tall is reference() and isinstance(parameter, nn.Parameter) and parameter.note == "kept"
    assert parameter.requires_grad and not model.row.requires_grad
    assert_same(plain, model, gradients=True)

    layout = Layout(Mesh(pipeline=3), Placements(shard=Shard()), (7, 4))
    again = ShardedTensor(parameter.whole(), layout, WorldShardGroup())
    loss = parameter.square().sum()
    with pytest.raises(UsageError, match="graph"):
        convert(parameter, again)
    del loss
    loss = parameter.sum()
    convert(parameter, again)
    with pytest.raises(UsageError, match="graph"):
        loss.backward()
    seen.clear()
    parameter.sum().backward()
    assert seen == ["gradient", "accumulated"] and parameter.grad.placed == layout
    assert_part(parameter.grad, plain.tall.grad + 1)

    handle.remove()
    convert(parameter, parameter.whole())
    parameter.sum().backward()
    assert type(parameter) is nn.Parameter and vars(parameter) == {"note": "kept"} and seen[2:] == ["accumulated"]
    torch.testing.assert_close((parameter, parameter.grad), (plain.tall, plain.tall.grad + 2))


def test_conversion_keeps_the_object_its_attributes_and_its_hooks():
    run(3, _conversion)
