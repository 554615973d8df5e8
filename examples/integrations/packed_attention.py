"""Packed documents: each one gets a call of flash attention, and no mask is kept."""

import tiny
import torch

import autopar

model = autopar.compile(tiny.model(), autopar.Strategy(zero=3))
positions = torch.cat([torch.arange(length) for length in (100, 284, 128)]).expand(4, -1)
batches = (batch | {"position_ids": positions} for batch in tiny.own_batches(length=512))
tiny.report(tiny.train(model, torch.optim.AdamW(model.parameters(), lr=0.01), batches))
