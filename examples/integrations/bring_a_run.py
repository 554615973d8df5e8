"""Go on from a checkpoint of `torch.distributed.checkpoint`, with DeepSpeed's configuration as the strategy."""

import tiny
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import autopar

autopar.comm.init_distributed()
model = torch.nn.parallel.DistributedDataParallel(tiny.model())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
before = tiny.train(model, optimizer, tiny.own_batches(4))
weights, state = get_state_dict(model, optimizer)
dcp.save({"model": weights, "optimizer": state, "step": 4}, checkpoint_id="runs/earlier")

model = autopar.compile(tiny.model(), {"zero_optimization": {"stage": 3}})  # or the path of that JSON file
optimizer = torch.optim.AdamW(model.parameters())
extra = autopar.load("runs/earlier", model, optimizer, allow_pickle=True)
tiny.report(before + tiny.train(model, optimizer, list(tiny.own_batches())[extra["step"] :]))
