"""`torch.compile` on the model's blocks sends their regions to Inductor. On the whole model, it sends all."""

import tiny
import torch

import autopar

model = tiny.model()
for block in model.model.layers:
    block.compile()
model = autopar.compile(model, autopar.Strategy(zero=3))
tiny.report(tiny.train(model, torch.optim.AdamW(model.parameters(), lr=0.01), tiny.own_batches()))
