"""Small mixtures of experts: those of transformers, and some written by hand."""

import dataclasses

import torch
from torch import nn
from torch.nn import functional

import autopar
from autopar.cost.hardware import Link, default_hardware
from autopar.strategy.options import sharers_of
from tests import models
from tests.tensor.layers import decoder

WIDTH, INNER = 16, 24
#: For this, even a tiny model's tokens travel in chunks where they can.
SLOW_LINK = dataclasses.replace(default_hardware(), intra=Link(1e3, 0), inter=Link(1e3, 0))

_BALANCED = dict(output_router_logits=True, router_aux_loss_coef=0.1)
_LATENT = dict(kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8, head_dim=4)
FAMILIES = {
    "mixtral": dict(num_local_experts=4, intermediate_size=16, **_BALANCED),
    "qwen3_moe": dict(num_experts=6, num_experts_per_tok=3, moe_intermediate_size=16, **_BALANCED),
    "deepseek_v3": dict(
        n_routed_experts=8, num_experts_per_tok=3, n_group=2, topk_group=1, first_k_dense_replace=0,
        moe_intermediate_size=16, num_key_value_heads=4, **_LATENT,
    ),
    "gpt_oss": dict(num_local_experts=5, num_experts_per_tok=2, intermediate_size=16, sliding_window=4, **_BALANCED),
}  # fmt: skip


def family(name, **more):
    """Its weights are larger than usual, so that every gradient shows."""
    return decoder(name, **FAMILIES[name] | dict(initializer_range=0.2) | more)


class Experts(nn.Module):
    """Sorts its tokens, and adds the weighted rows back."""

    def __init__(self, experts=4, picks=2, shared=False):
        super().__init__()
        self.picks, self.router = picks, nn.Linear(WIDTH, experts)
        self.up = nn.Parameter(torch.randn(experts, WIDTH, INNER) / 4)
        self.down = nn.Parameter(torch.randn(experts, INNER, WIDTH) / 4)
        self.shared = nn.Sequential(nn.Linear(WIDTH, INNER), nn.SiLU(), nn.Linear(INNER, WIDTH)) if shared else None

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, picked = self.router(tokens).softmax(-1).topk(self.picks)
        routed = self.mix(tokens, weights, picked).view_as(x)
        return routed + self.shared(x) if self.shared else routed

    def ends(self, picked):
        return torch.bincount(picked.flatten(), minlength=self.up.shape[0]).cumsum(0, dtype=torch.int32)

    def multiply(self, rows, ends):
        return torch._grouped_mm(functional.silu(torch._grouped_mm(rows, self.up, ends)), self.down, ends)

    def mix(self, x, weights, picked):
        order = picked.flatten().argsort()
        rows = self.multiply(x[order // self.picks], self.ends(picked))
        return torch.zeros_like(x).index_add(0, order // self.picks, rows * weights.flatten()[order, None])


class Gathering(Experts):
    """Gathers and scatters with expanded indices, and weighs the rows before the experts."""

    def mix(self, x, weights, picked):
        order = picked.flatten().argsort(stable=True)
        index = (order // self.picks).unsqueeze(1).expand(-1, WIDTH)
        rows = x.gather(0, index) * weights.flatten()[order].unsqueeze(1)
        return x.scatter_add(0, index, self.multiply(rows, self.ends(picked)))


class Unsorting(Experts):
    """Repeats its tokens, counts by comparing, and sorts back."""

    def mix(self, x, weights, picked):
        order = picked.flatten().argsort()
        counts = (picked.reshape(-1, 1) == torch.arange(self.up.shape[0], device=x.device)).sum(0)
        rows = self.multiply(x.repeat_interleave(self.picks, 0)[order], counts.cumsum(0).int())
        return (rows[order.argsort()].unflatten(0, (-1, self.picks)) * weights[..., None]).sum(1)


class Shuffling(Experts):
    """Renumbers its experts, so that nothing proves how the rows are sorted."""

    def mix(self, x, weights, picked):
        experts, order = ((picked + 1) % self.up.shape[0]).flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(self.up.shape[0], device=x.device), right=True, out_int32=True)
        rows = self.multiply(x[order // self.picks], ends)
        return torch.zeros_like(x).index_add(0, order // self.picks, rows * weights.flatten()[order, None])


class Mixing(Experts):
    """Takes a mean over all its rank's rows, between the products."""

    def multiply(self, rows, ends):
        inner = torch._grouped_mm(rows, self.up, ends)
        return torch._grouped_mm((inner - inner.mean(0)).tanh(), self.down, ends)


class Transposed(Experts):
    """Holds its matrices as `nn.Linear` would."""

    def multiply(self, rows, ends):
        return torch._grouped_mm(torch._grouped_mm(rows, self.down.mT, ends).tanh(), self.up.transpose(1, 2), ends)


class Lopsided(Experts):
    """Sends every token to its first experts."""

    def __init__(self, *args):
        super().__init__(*args)
        self.router.bias.data[: self.picks] += 30


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x):
        picked, result = self.router(x).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if (picked == number).any():
                result[picked == number] = expert(x[picked == number])
        return result


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.dense = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))
        self.norm, self.experts = nn.LayerNorm(WIDTH), experts

    def forward(self, x):
        x = x + self.dense(x)
        return x + self.experts(self.norm(x))


class Mixture(nn.Module):
    """Quick to trace: a block for each layer of experts, and no attention."""

    def __init__(self, *layers):
        super().__init__()
        self.table, self.head = nn.Embedding(models.VOCABULARY, WIDTH), nn.Linear(WIDTH, models.VOCABULARY)
        self.blocks = nn.ModuleList(map(Block, layers or [Experts(), Experts()]))

    def forward(self, input_ids, labels):
        x = first = self.table(input_ids)
        for block in self.blocks:
            x = block(x)
        return dict(loss=functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten()), first=first)


def own_shapes(step, rank):
    """Batches whose shapes differ between ranks, and between steps."""
    return models.tokens(step, rank, rows=2 + (step + rank) % 2, length=(5, 9, 4)[(step + rank) % 3])


def fed(batches, strategy):
    """The batch of each rank, given that of each index."""
    return lambda step, rank: batches(step, rank // sharers_of(autopar.Strategy(**strategy)))
