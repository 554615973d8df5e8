"""The usual ways to save, and a moving average in a copy of the model."""

import copy

import tiny
import torch

import autopar

model = autopar.compile(tiny.model(), autopar.Strategy(zero=1))
optimizer, average = torch.optim.AdamW(model.parameters(), lr=0.01), copy.deepcopy(model)
tiny.report(tiny.train(model, optimizer, tiny.own_batches()))
with torch.no_grad():
    for mean, parameter in zip(average.parameters(), model.parameters()):
        mean.lerp_(parameter, 0.1)

state = autopar.state_dict(model, optimizer)  # on every rank, and under any strategy
if tiny.rank() == 0:
    model.save_pretrained("runs/saved")  # below zero=3, one rank has all the weights
    torch.save(model.state_dict(), "runs/weights.pt")
    torch.save(state | {"average": average.state_dict()}, "runs/everything.pt")
