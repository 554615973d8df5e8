"""A tiny Llama and its data, for the examples beside this file. Nothing is downloaded.

Each example runs on two CPU ranks, and writes to the folder `runs`:

    torchrun --standalone --nproc-per-node 2 examples/integrations/NAME.py
"""

import os

import torch
import transformers

WORDS = 32


def model() -> transformers.LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes))


def rows(count: int = 96, length: int = 16) -> list[dict[str, torch.Tensor]]:
    """Texts that count upwards, each from another word."""
    texts = [(torch.arange(length) + 7 * index) % WORDS for index in range(count)]
    return [{"input_ids": text, "labels": text} for text in texts]


def own_batches(count: int = 12, length: int = 16) -> torch.utils.data.DataLoader:
    """This rank's batches, of four rows each."""
    own = rows(4 * count * int(os.environ.get("WORLD_SIZE", 1)), length)[4 * count * rank() :][: 4 * count]
    return torch.utils.data.DataLoader(own, 4)


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batches) -> list[float]:
    """The ordinary loop. Returns its losses."""
    losses = []
    for batch in batches:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def report(losses: list[float]) -> None:
    if rank() == 0:
        print(f"loss {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
