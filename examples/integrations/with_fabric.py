"""A loop of Fabric's under ZeRO-3."""

import lightning
import tiny
import torch

import autopar
from autopar.integrations.fabric import AutoparFabricStrategy

fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=AutoparFabricStrategy(autopar.Strategy(zero=3)))
fabric.launch()
model = tiny.model()
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))

losses = []
for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(tiny.rows(), 4)):
    loss = model(**batch).loss
    fabric.backward(loss)
    fabric.clip_gradients(model, optimizer, max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
fabric.save("runs/fabric.ckpt", {"model": model, "optimizer": optimizer})
tiny.report(losses)
