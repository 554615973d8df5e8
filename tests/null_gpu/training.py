"""The training loop that the cases share."""

import torch

import autopar
from tests.null_gpu import log
from tests.oracle import adamw, loss_of
from tests.runtime.stack import Stack, batches

#: Tiny buckets give tiny models several of them.
SMALL = dict(grad_bucket_mb=0.0005, param_bucket_mb=0.0005)


def on_device(batch):
    return {name: tensor.to(autopar.comm.local_device()) for name, tensor in batch.items()}


def compiled(strategy, make=Stack, **options):
    """The script never sets a current device, so whatever falls back on device 0 shows."""
    torch.manual_seed(0)
    return autopar.compile(make().to(autopar.comm.local_device()), strategy, **options)


def step(model, optimizer, batch):
    loss_of(model(**batch)).backward()
    autopar.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()


def train(model, rank, batches=batches, step=step, first=1, steady=2, optimizer=None):
    """Take `first` steps, then `steady` ones in which the host may not wait. Returns the log of those."""
    optimizer = optimizer or adamw(model.parameters())
    data = [on_device(batches(index, rank)) for index in range(first + steady)]
    for batch in data[:first]:
        step(model, optimizer, batch)
    with log.without_host_syncs(autopar.explain(model).strategy) as events:
        for batch in data[first:]:
            step(model, optimizer, batch)
    return events


def nccl_calls(events):
    """The kinds of call that were made."""
    return {call["call"] for call in log.of_kind("nccl", events)}
