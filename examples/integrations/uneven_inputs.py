"""Ranks with unequal numbers of batches, in a process group of their own."""

import tiny
import torch

import autopar

autopar.comm.init_distributed()
group = torch.distributed.new_group([0, 1])  # any further ranks are free for other work
if tiny.rank() in (0, 1):
    model = autopar.compile(tiny.model(), autopar.Strategy(zero=3), process_group=group)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with model.join():
        losses = tiny.train(model, optimizer, tiny.own_batches(12 if tiny.rank() == 0 else 7))
    tiny.report(losses)
