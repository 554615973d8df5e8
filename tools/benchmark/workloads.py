"""Models and data. Nothing is downloaded: weights and tokens come from fixed seeds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

ADAMW = {"lr": 3e-4, "weight_decay": 0.01, "fused": True}


@dataclass(frozen=True)
class Workload:
    name: str
    family: str  # a model type of transformers, or "linears"
    config: Mapping[str, Any]
    rows: int  # of a rank's batch
    length: int
    rank_gib: float  # room to leave for one rank, which decides whether contenders stay alive between rounds
    rounds: int = 5
    steps: int = 2
    compute_dtype: str | None = None
    clips: bool = False
    fused: bool = True  # or AdamW runs as torch chooses by default
    one_batch: bool = False  # all ranks feed the same

    @property
    def module(self) -> str:
        """What a fork server should preload."""
        if self.family == "linears":
            return "benchmark.linears"
        return f"transformers.models.{self.family}.modeling_{self.family}"

    @property
    def width(self) -> int:
        return self.config.get("hidden_size") or self.config.get("n_embd") or self.config["width"]

    @property
    def layers(self) -> int:
        return self.config.get("num_hidden_layers") or self.config.get("n_layer") or self.config["blocks"]

    @property
    def loss_tolerance(self) -> float:
        """Relative. Contenders sum in different orders, and in bf16 also round in different places."""
        return 1e-4 if self.compute_dtype is None else 1e-2

    def model(self, device: str = "cpu") -> "torch.nn.Module":
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        from .linears import Linears

        torch.manual_seed(0)
        if self.family == "linears":
            return Linears(**self.config).to(device)
        with torch.device(device):
            config = AutoConfig.for_model(self.family, use_cache=False, **self.config)
            model = AutoModelForCausalLM.from_config(config).train()
        model.loss_type = "ForCausalLM"  # GPT-2 names none, and warns as it falls back on this one
        return model

    def batch(self, step: int, rank: int, device: str = "cpu") -> dict[str, "torch.Tensor"]:
        """Tokens are skewed, as in text, so that the loss falls and a wrong update shows in it."""
        import torch

        seed = step * 4096 + (0 if self.one_batch else rank)
        uniform = torch.rand(self.rows, self.length, generator=torch.Generator().manual_seed(seed))
        tokens = (self.config["vocab_size"] ** uniform - 1).long().to(device)
        return {"input_ids": tokens, "labels": tokens.clone()}

    def group_batch(self, step: int, rank: int, sharing: int, device: str = "cpu") -> dict[str, "torch.Tensor"]:
        """Join the batches of the `sharing` consecutive ranks among which `rank` is."""
        import torch

        first = rank - rank % sharing
        batches = [self.batch(step, member, device) for member in range(first, first + sharing)]
        return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def blocks(model: "torch.nn.Module") -> list["torch.nn.Module"]:
    """The repeated layers, by which people wrap, compile and split a model."""
    return [module for module in model.modules() if type(module).__name__ in model._no_split_modules]


def _llama(layers: int, hidden: int, ffn: int, heads: int, vocabulary: int, **others: int) -> dict[str, int]:
    return dict(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=ffn,
        num_attention_heads=heads,
        vocab_size=vocabulary,
        **others,
    )


_GPT2 = dict(n_layer=10, n_embd=384, n_head=6, vocab_size=16384, n_positions=256, bos_token_id=0, eos_token_id=0)
_NO_DROPOUT = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
_LLAMA_1B = _llama(22, 2048, 5632, 32, 32000, num_key_value_heads=4)
_OFFLOADED = _LLAMA_1B | {"num_hidden_layers": 16}
_LLAMA_8B = _llama(32, 4096, 14336, 32, 128256, num_key_value_heads=8, max_position_embeddings=8192)
_LONG = _llama(4, 256, 704, 8, 8192, num_key_value_heads=2, max_position_embeddings=2**16)
_MIXTRAL = _llama(4, 256, 704, 8, 8192, num_key_value_heads=2, num_local_experts=8, num_experts_per_tok=2)
_NARROW = _llama(48, 64, 176, 4, 512)
_LINEARS = dict(vocab_size=64, width=32, blocks=150, depth=10)

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("reference", "llama", _llama(6, 512, 1408, 8, 8192), 4, 128, rank_gib=0.85),
        Workload("gpt2", "gpt2", _GPT2 | _NO_DROPOUT, 2, 256, rank_gib=0.9),
        Workload("large", "llama", _llama(20, 1024, 2816, 16, 8192), 4, 128, rank_gib=8, rounds=1, steps=1),
        Workload("vocabulary", "llama", _llama(2, 256, 704, 8, 32768, num_key_value_heads=2), 2, 1024, rank_gib=1.6),
        Workload("long", "llama", _LONG, 1, 4096, rank_gib=1.3, steps=1, one_batch=True),
        Workload("mixtral", "mixtral", _MIXTRAL, 8, 128, rank_gib=0.85),
        Workload("tiny", "llama", _llama(4, 64, 176, 4, 512), 4, 16, rank_gib=0.2, steps=4),
        Workload("llama-1b", "llama", _LLAMA_1B, 2, 2048, rank_gib=36, rounds=2, steps=3, compute_dtype="bfloat16"),
        Workload("offload", "llama", _OFFLOADED, 1, 2048, rank_gib=10, rounds=1, steps=1, compute_dtype="bfloat16"),
        Workload("llama-8b", "llama", _LLAMA_8B, 1, 8192, rank_gib=190, steps=3, compute_dtype="bfloat16", clips=True),
        Workload("narrow", "llama", _NARROW, 2, 16, rank_gib=0.3, steps=5),
        Workload("narrow-unfused", "llama", _NARROW, 2, 16, rank_gib=0.3, steps=5, fused=False),
        Workload("linears", "linears", _LINEARS, 2, 16, rank_gib=0.3, steps=5),
    )
}
