"""A loop of Accelerate's under ZeRO-3, with accumulation, clipping, mixed precision and a checkpoint."""

import tiny
import torch

import autopar
from autopar.integrations.accelerate import Accelerator  # instead of accelerate.Accelerator

strategy = autopar.Strategy(zero=3)
accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2, strategy=strategy)
model = tiny.model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(tiny.rows(), 2))

losses = []
for batch in loader:
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
accelerator.save_state("runs/accelerate")
tiny.report(losses)
