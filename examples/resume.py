"""Survive a killed rank: torchrun starts the ranks again, and they go on from the last checkpoint.

    torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/resume.py runs/killed --kill-at 13
    torchrun --standalone --nproc-per-node 2 examples/resume.py runs/whole
    cmp runs/killed/model.safetensors runs/whole/model.safetensors

Both runs end with the same weights, bit for bit, although dropout is on and the batches are random. On SIGTERM the
ranks finish their step, save and stop, and the same command goes on from there.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
from torch import nn

import autopar
from autopar import comm

STEPS, SAVE_EVERY = 20, 5


def train(folder: Path, kill_at: int | None = None) -> None:
    comm.init_distributed()
    rank, device = comm.get_rank(), comm.local_device()
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1)).to(device)
    model = autopar.compile(model, autopar.Strategy(zero=3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=15)

    checkpoint, done = folder / "checkpoint", 0
    if (checkpoint / "autopar-checkpoint.json").exists():  # a save that was cut short leaves only the directory
        extra = autopar.load(checkpoint, model, optimizer)
        scheduler.load_state_dict(extra["scheduler"])
        done = extra["step"]
        if rank == 0:
            print(f"resumed after step {done}", flush=True)

    preemption = autopar.Preemption(model)  # SIGTERM, to any rank, no longer ends the process
    for step in range(done + 1, STEPS + 1):
        if step == kill_at and rank == comm.get_world_size() - 1 and not (folder / "killed").exists():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        x = torch.randn(32, 16, device=device)  # each rank's random state is part of the checkpoint
        loss = nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if (stop := preemption.requested()) or step % SAVE_EVERY == 0:
            autopar.save(checkpoint, model, optimizer, {"step": step, "scheduler": scheduler.state_dict()})
            if rank == 0:
                print(f"step {step}: loss {loss.item():.4f}, saved", flush=True)
        if stop:
            return
    autopar.export(folder, model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoint and the final weights")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="kill the last rank at this step, once")
    train(**vars(parser.parse_args()))
