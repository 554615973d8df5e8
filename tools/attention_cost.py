"""Race a step under long padded and packed masks against the plain model's, in one process, as ratios.

  tools/attention_cost.py [--length 4096]

The two take turns, and each time is a median. Memory is the peak of live bytes in a step, beyond those before it.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
import transformers
from benchmark.probes import Memory

import autopar

ROUNDS = 3


def batches(length: int) -> dict[str, dict[str, torch.Tensor]]:
    tokens = torch.randint(512, (2, length), generator=torch.Generator().manual_seed(0))
    ones = torch.ones_like(tokens)
    padded = ones.clone()
    padded[0, length // 2 :] = 0
    positions = torch.arange(length).remainder(length // 8).expand(2, -1)
    masks = {"all ones": {"attention_mask": ones}, "one row half padding": {"attention_mask": padded}}
    masks["8 documents in a row"] = {"position_ids": positions}
    return {name: {"input_ids": tokens, "labels": tokens} | mask for name, mask in masks.items()}


def seconds(step: Callable[[], None]) -> float:
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=4096)
    length = parser.parse_args().length
    torch.set_num_threads(1)
    sizes = dict(hidden_size=256, intermediate_size=704, num_hidden_layers=2, num_attention_heads=4, vocab_size=512)
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
    models = (plain, autopar.compile(copy.deepcopy(plain), {}))
    for name, batch in batches(length).items():
        steps = [lambda model=model, batch=batch: model(**batch).loss.backward() for model in models]
        times = [[seconds(step) for step in steps] for _ in range(1 + ROUNDS)][1:]
        theirs, ours = map(statistics.median, zip(*times))
        peaks = [Memory().peak_bytes(step) for step in steps]
        print(f"{name}: {theirs / ours:.2f}x the speed, {peaks[1] / peaks[0]:.2f}x the memory", flush=True)


if __name__ == "__main__":
    main()
