"""Fine-tune distilgpt2 on Python's own documentation, on two CPU ranks under ZeRO-3, then export it and sample it."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
import torch.distributed as dist
import transformers
from huggingface_hub import snapshot_download
from tqdm import tqdm

import autopar

MODEL = "distilbert/distilgpt2"
FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
RANKS, ROWS, LENGTH = 2, 2, 64
START = "spawn" if sys.platform == "win32" else "forkserver"
PROMPT = 'The "for" statement'


def download():
    print(f"Fetching {MODEL} (about 350 MB) from the Hugging Face Hub, unless it is in your cache.", flush=True)
    try:
        return snapshot_download(MODEL, allow_patterns=FILES)
    except OSError as error:
        sys.exit(
            f"Could not fetch {MODEL} ({type(error).__name__}). This machine seems to be offline.\n"
            f"A small model built from a config needs no download: make demo ARGS=--tiny"
        )


def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder) if folder else transformers.ByT5Tokenizer(extra_ids=0)


def model_of(folder):
    if folder:
        return transformers.AutoModelForCausalLM.from_pretrained(folder)
    sizes = dict(vocab_size=259, n_positions=LENGTH, n_embd=128, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=1)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def batches_of(tokenizer):
    """Shuffled rows of tokens, as [step, rank, row, position]."""
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    rows = ids[: len(ids) - len(ids) % (RANKS * ROWS * LENGTH)].view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].view(-1, RANKS, ROWS, LENGTH)


def mean_over_ranks(loss):
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total.item() / RANKS


@torch.no_grad()
def evaluate(model, ids):
    return mean_over_ranks(model.eval()(input_ids=ids, labels=ids).loss)


def train(model, batches, learning_rate, label):
    """An ordinary loop, the same for DDP and for autopar."""
    optimizer = torch.optim.AdamW(model.train().parameters(), learning_rate, fused=True)
    losses = []
    for ids in (bar := tqdm(batches, label, disable=dist.get_rank() > 0, unit="step")):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(mean_over_ranks(loss))
        bar.set_postfix(mean_loss=f"{statistics.mean(losses[-20:]):.2f}", refresh=False)


def peak_mib():
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def on_rank(rank, meeting, results, folder, batches, export_to):
    """Trains under autopar and exports, or with nowhere to export to, under DDP."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(max(1, min(8, os.cpu_count() // RANKS)))
    torch.manual_seed(rank)
    dist.init_process_group("gloo", Path(meeting).as_uri(), rank=rank, world_size=RANKS)
    model, learning_rate = model_of(folder), 1e-4 if folder else 2e-3
    held_out, batches = batches[:2, rank].flatten(0, 1), batches[2:, rank]
    if export_to:
        model = autopar.compile(model, autopar.Strategy(zero=3))  # the one line that differs
        before = evaluate(model, held_out)
        train(model, batches, learning_rate, "autopar, ZeRO-3")
        results.put((peak_mib(), before, evaluate(model, held_out)))
        autopar.export(export_to, model)
    else:
        train(torch.nn.parallel.DistributedDataParallel(model), batches[:2], learning_rate, "DDP, for its memory")
        results.put((peak_mib(),))
    dist.barrier()
    dist.destroy_process_group()


def launch(*args):
    """Fresh processes, so that each peak of memory is its own. Returns the result of the rank with the higher one."""
    results = multiprocessing.get_context(START).SimpleQueue()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (os.path.join(scratch, "meeting"), results, *args)
        torch.multiprocessing.start_processes(on_rank, arguments, RANKS, start_method=START)
    return max(results.get() for _ in range(RANKS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="train a small model from a config, with no download")
    parser.add_argument("--steps", type=int, help="default: 16, or 300 with --tiny")
    parser.add_argument("--output", default="demo-model", help="the folder to export to (default: %(default)s)")
    options = parser.parse_args()
    if options.steps is not None and options.steps < 2:
        parser.error("--steps must be at least 2")
    folder = None if options.tiny else download()
    tokenizer = tokenizer_of(folder)
    batches = batches_of(tokenizer)[: 2 + (options.steps or (300 if options.tiny else 16))]
    multiprocessing.set_forkserver_preload(["autopar", "transformers.models.gpt2.modeling_gpt2"])

    print(f"Training on pydoc_data.topics: {RANKS} ranks, each with {ROWS} x {LENGTH} tokens a step.", flush=True)
    memory, before, after = launch(folder, batches, options.output)
    (ddp_memory,) = launch(folder, batches, None)
    print(f"\nLoss on held-out text: {before:.2f} before, {after:.2f} after.")
    print(f"Peak resident memory of a rank: {memory:,.0f} MiB with autopar, {ddp_memory:,.0f} MiB with DDP.")

    tokenizer.save_pretrained(options.output)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.output)
    prompt = tokenizer(PROMPT, add_special_tokens=False, return_tensors="pt")
    torch.manual_seed(0)
    ids = model.generate(**prompt, max_new_tokens=40, do_sample=True, top_k=20, pad_token_id=tokenizer.eos_token_id)
    print(f"Exported to {options.output}, and opened again with from_pretrained. It writes:\n")
    print(f"    {tokenizer.decode(ids[0], skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
