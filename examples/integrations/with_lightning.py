"""Lightning's `Trainer` under ZeRO-3. Its checkpoints are Lightning's ordinary files."""

import lightning
import tiny
import torch

import autopar
from autopar.integrations.lightning import AutoparStrategy


class Language(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model, self.losses = tiny.model(), []

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


strategy = AutoparStrategy(autopar.Strategy(zero=3))  # instead of "ddp"
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, gradient_clip_val=1, default_root_dir="runs"
)
trainer.fit(module := Language(), torch.utils.data.DataLoader(tiny.rows(), 4))
tiny.report(module.losses)
