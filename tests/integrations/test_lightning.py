"""The strategies for Lightning's `Trainer` and `Fabric`, against `strategy="ddp"`."""

import os
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import autopar
from autopar.runtime.model import find_forward
from tests import oracle, ranks
from tests.eager.support import Block, Stack, in_order

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.slow

from autopar.integrations import fabric as for_fabric  # noqa: E402
from autopar.integrations import lightning as for_trainer  # noqa: E402


class Base(lightning.LightningModule):
    def training_step(self, x):
        self.log("loss", loss := self.loss(x), sync_dist=True)
        return loss

    def validation_step(self, x):
        self.log("validation", self.loss(x), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = oracle.sgd(self.parameters())
        return [optimizer], [dict(scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), interval="step")]


class Wrapper(Base):
    def __init__(self):
        super().__init__()
        self.model = Stack(in_order, 2)

    def loss(self, x):
        return self.model(x)


class Autoencoder(Base):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Sequential(Block(), nn.BatchNorm1d(8)), Block()
        self.register_buffer("mean", torch.zeros(8))

    def loss(self, x):
        self.mean.lerp_(x.mean(0).float(), 0.5)
        return (self.decoder(self.encoder(x - self.mean)) - x).square().mean()


class Flat(Base):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 13), nn.Linear(13, 8)

    def forward(self, x):
        return self.second(self.first(x).tanh())

    def loss(self, x):
        return (self(x) - x).square().mean()


class WithoutForward(Flat):
    def loss(self, x):
        return (self.forward.__wrapped__(x) if find_forward(self) else self(x)).square().mean()


class Bare(Flat):
    def loss(self, x):
        return self.second(self.first(x).tanh()).square().mean()


class Skipping(Autoencoder):
    def training_step(self, x, index):
        return self.loss(x) if index % 2 == 0 else self.encoder(x).square().mean()


class Averaged(Autoencoder):
    def configure_callbacks(self):
        average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
        return lightning.pytorch.callbacks.WeightAveraging(multi_avg_fn=average)


def loader(count):
    return DataLoader(torch.randn(count, 8, generator=torch.Generator().manual_seed(count)), 3)


def as_torchrun_would():
    os.environ.update(TORCHELASTIC_RUN_ID="test", LOCAL_WORLD_SIZE="2", GROUP_RANK="0", OMP_NUM_THREADS="1")
    warnings.simplefilter("error", autopar.OpaqueWarning)
    warnings.filterwarnings("error", "This compiled model is wrapped")


def fit(module, strategy, folder, epochs, resume=None, **options):
    as_torchrun_would()
    torch.manual_seed(0)
    model, quiet = module(), dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    options |= dict(accumulate_grad_batches=2, gradient_clip_val=0.05, callbacks=[saving], max_epochs=epochs)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, **quiet, **options)
    trainer.fit(model, loader(34), loader(10), ckpt_path=resume)
    metrics, last = dict(trainer.callback_metrics), folder / f"epoch={epochs - 1}.ckpt"
    checkpoint = torch.load(last)
    tested = trainer.test(model, loader(10), ckpt_path=last, verbose=False)
    return model, (metrics, tested, checkpoint["state_dict"], checkpoint["optimizer_states"][0]["state"])


@pytest.mark.parametrize(
    ("module", "compiled"),
    [(Wrapper, ["model"]), (Autoencoder, ["encoder", "decoder"]), (Flat, [""]), (WithoutForward, [""])],
)
@ranks.on_ranks(2)
def test_a_trainer_equals_ddp_and_resumes_its_checkpoint(rank, tmp_path, module, compiled):
    _, expected = fit(module, "ddp", tmp_path / "ddp", 2)
    for zero in (1, 3):
        model, found = fit(module, for_trainer.AutoparStrategy(dict(zero=zero)), tmp_path / str(zero), 2)
        oracle.assert_close(found, expected, zero)
    assert [name for name, part in model.named_modules() if find_forward(part)] == compiled
    expected = fit(module, "ddp", tmp_path / "ddp again", 2, tmp_path / "ddp/epoch=0.ckpt")[1]
    resumed = fit(
        module, for_trainer.AutoparStrategy(dict(zero=3)), tmp_path / "again", 2, tmp_path / "ddp/epoch=0.ckpt"
    )
    oracle.assert_close(resumed[1], expected)


@pytest.mark.parametrize(("module", "stages"), [(Bare, [0]), (Skipping, [0, 1, 3]), (Averaged, [1])])
@ranks.on_ranks(2)
def test_steps_and_callbacks_that_go_around_a_part(rank, tmp_path, module, stages):
    _, expected = fit(module, "ddp_find_unused_parameters_true", tmp_path / "ddp", 2)
    for zero in stages:
        _, found = fit(module, for_trainer.AutoparStrategy(dict(zero=zero)), tmp_path / str(zero), 2)
        oracle.assert_close(found, expected, zero)


@ranks.on_ranks(2)
def test_a_trainers_mixed_precision_equals_ddp(rank, tmp_path):
    options = dict(precision="bf16-mixed", limit_train_batches=2)
    _, expected = fit(Wrapper, "ddp", tmp_path / "ddp", 1, **options)
    _, found = fit(Wrapper, for_trainer.AutoparStrategy(dict(zero=3)), tmp_path / "ours", 1, **options)
    oracle.assert_close(found[2:], expected[2:])


@pytest.mark.parametrize(("precision", "steps"), [("32-true", 3), ("bf16-mixed", 1)])
@ranks.on_ranks(2)
def test_fabric_equals_ddp_and_resumes(rank, tmp_path, precision, steps):
    def run(strategy, name, resume=None):
        as_torchrun_would()
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy, precision=precision)
        fabric.launch()
        torch.manual_seed(0)
        model = Stack(in_order, 2)
        model, optimizer = fabric.setup(model, oracle.sgd(model.parameters()))
        state, norms = dict(model=model, optimizer=optimizer, runs=0), []
        if resume:
            fabric.load(tmp_path / resume, state)
        for index, x in enumerate(fabric.setup_dataloaders(loader(12 * steps))):
            with fabric.no_backward_sync(model, enabled=index % 2 == 0):
                fabric.backward(model(x))
            if index % 2:
                norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.05))
                optimizer.step()
                optimizer.zero_grad()
        fabric.save(tmp_path / name, state | dict(runs=state["runs"] + 1))
        saved = torch.load(tmp_path / name)
        return norms, saved["model"], saved["optimizer"]["state"], saved["runs"]

    expected = run("ddp", "ddp")
    for zero in (1, 3):
        oracle.assert_close(run(for_fabric.AutoparFabricStrategy(dict(zero=zero)), "ours"), expected, zero)
    resumed = run(for_fabric.AutoparFabricStrategy(dict(zero=3)), "ours again", "ddp")
    oracle.assert_close(resumed, run("ddp", "ddp again", "ddp"))


def test_options_of_ddp_are_refused():
    for cls in (for_trainer.AutoparStrategy, for_fabric.AutoparFabricStrategy):
        cls({}, find_unused_parameters=True)
        with pytest.raises(autopar.UsageError, match="bucket_cap_mb is an option of DDP's"):
            cls({}, bucket_cap_mb=5)
