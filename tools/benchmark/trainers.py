"""Each contender's training step, set up as its own users would."""

import importlib
import logging
import sys
from types import ModuleType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .chunked import WithChunkedLoss
from .contenders import Contender
from .launch import Rank
from .workloads import ADAMW, Workload, blocks

MIB = 2**20


class Trainer:
    """The ordinary loop, in two halves so that a run can stop after a forward. As it stands, no communication."""

    sharing = 1  # how many consecutive ranks feed one batch, made of those that they would feed apart

    def __init__(self, model: torch.nn.Module, options: Any, workload: Workload, rank: Rank) -> None:
        self.workload, self.rank = workload, rank
        self.dtype = getattr(torch, workload.compute_dtype) if workload.compute_dtype else None
        if options.get("compile"):
            # By layer, which leaves the hooks of DDP, FSDP2 and DeepSpeed free to overlap communication.
            for block in blocks(model):
                block.compile()
            model.loss_function = torch.compile(model.loss_function)
        self.model = self.distribute(model, **{key: value for key, value in options.items() if key != "compile"})
        self.optimizer = self.make_optimizer()

    def distribute(self, model: torch.nn.Module) -> torch.nn.Module:
        return model

    def parameter_groups(self) -> list[list[torch.nn.Parameter]]:
        return [list(self.model.parameters())]

    def make_optimizer(self) -> torch.optim.Optimizer:
        groups = [{"params": group} for group in self.parameter_groups()]
        return torch.optim.AdamW(groups, **ADAMW | {"fused": self.workload.fused or None})

    def autocast(self) -> torch.autocast:
        return torch.autocast(torch.device(self.rank.device).type, self.dtype, enabled=self.dtype is not None)

    def batch(self, step: int) -> dict[str, torch.Tensor]:
        return self.workload.group_batch(step, self.rank.index, self.sharing, self.rank.device)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor | None:
        """Return this rank's loss, if it has one."""
        with self.autocast():
            return self.model(**batch).loss

    def update(self, loss: torch.Tensor) -> None:
        self.backward(loss)
        self.step()

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def step(self) -> None:
        if self.workload.clips:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def predicted_bubble(self) -> float | None:
        return None


class CastingTrainer(Trainer):
    """One that casts the weights itself, and so runs without autocast."""

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss


class Ddp(Trainer):
    def distribute(self, model: torch.nn.Module, bucket_mb: int, reads_back: bool = True) -> torch.nn.Module:
        # DDP reads the results of two collectives, where the null GPU has zeros: as it starts, and as it reorders its
        # buckets. It keeps their order if it has to look for unused parameters.
        blind = {} if reads_back else dict(init_sync=False, find_unused_parameters=True)
        return DistributedDataParallel(
            model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, broadcast_buffers=False, **blind
        )


class ZeroRedundancy(Ddp):
    def make_optimizer(self) -> torch.optim.Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        # Not overlap_with_ddp: it skips the first updates, so it does not train as the others do.
        parameters = self.model.parameters()
        return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW)


class Fsdp2(CastingTrainer):
    def distribute(
        self, model: torch.nn.Module, reshard: bool, prefetch: int, wrap_ends: bool, chunk: int, offload: bool
    ) -> torch.nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(torch.device(self.rank.device).type, (self.rank.world_size,))
        settings = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(param_dtype=self.dtype)}
        settings |= {"offload_policy": CPUOffloadPolicy()} if offload else {}
        if chunk:
            model = WithChunkedLoss(model, chunk)
        units, embedding, head = blocks(model), model.get_input_embeddings(), model.get_output_embeddings()
        if wrap_ends and embedding.weight is not head.weight:
            units = [embedding, *units, head]
        for unit in units:
            # Backward begins with the last unit, and does not read the embedding.
            keep = unit is units[-1] or unit is embedding
            fully_shard(unit, reshard_after_forward=reshard and not keep, **settings)
        fully_shard(model, reshard_after_forward=False, **settings)
        for index, unit in enumerate(units if prefetch else ()):
            unit.set_modules_to_forward_prefetch(units[index + 1 : index + 1 + prefetch])
            unit.set_modules_to_backward_prefetch(units[max(index - prefetch, 0) : index][::-1])
        return model


def import_deepspeed() -> ModuleType:
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # Its shared-memory collectives would go round the link that everybody else must cross.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    return deepspeed


class DeepSpeed(CastingTrainer):
    def distribute(
        self, model: torch.nn.Module, stage: int, bucket_mb: int, leaves: bool, reuse: bool
    ) -> torch.nn.Module:
        deepspeed = import_deepspeed()
        if stage == 3 and leaves:
            deepspeed.utils.set_z3_leaf_modules(model, [type(blocks(model)[0])])
        elements = bucket_mb * MIB // (self.dtype or torch.float32).itemsize
        config = self.common_config() | {
            "zero_optimization": {
                "stage": stage,
                "overlap_comm": self.rank.device != "cpu",  # it overlaps by streams, which its CPU build lacks
                "reduce_bucket_size": elements,
                "stage3_prefetch_bucket_size": elements,
                # Its default keeps up to a billion weights from forward to backward: faster, and larger.
                "stage3_max_reuse_distance": 10**9 if reuse else 0,
            },
        }
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def common_config(self) -> dict[str, Any]:
        return {
            "train_micro_batch_size_per_gpu": self.sharing * self.workload.rows,
            "gradient_clipping": float(self.workload.clips),
            "bf16": {"enabled": self.dtype is torch.bfloat16},
        }

    def make_optimizer(self) -> torch.optim.Optimizer:
        return self.model.optimizer

    def backward(self, loss: torch.Tensor) -> None:
        self.model.backward(loss)

    def step(self) -> None:
        self.model.step()


class AutoTp(DeepSpeed):
    """DeepSpeed's tensor parallelism, with all ranks in one group."""

    def distribute(self, model: torch.nn.Module, loss: str, overlap: bool) -> torch.nn.Module:
        self.sharing = self.rank.world_size
        settings = {
            "autotp_size": self.rank.world_size,
            "tp_overlap_comm": overlap,  # of an input's all-reduce with the weight's gradient
            "vocab_parallel_embedding": loss != "plain",
            "vocab_parallel_lm_head": loss != "plain",
            "vocab_parallel_ce_backend": "fused_linear" if loss == "fused" else "torch",
        }
        return import_deepspeed().initialize(
            model=model,
            optimizer=lambda _: torch.optim.AdamW(model.parameters(), **ADAMW),  # made once the weights are split
            config=self.common_config() | {"tensor_parallel": settings},
        )[0]


class Autopar(CastingTrainer):
    def distribute(self, model: torch.nn.Module, **fields: Any) -> torch.nn.Module:
        import autopar

        if self.workload.compute_dtype:
            fields.setdefault("compute_dtype", self.workload.compute_dtype)
        if fields.pop("auto", False):
            return self._choose(model, fields)
        self.pipelined = fields.get("pipeline", 1) > 1
        strategy = autopar.Strategy(**fields)
        if strategy.shared_batch and not self.workload.one_batch:
            _, batches = autopar.data_parallel(strategy)
            self.sharing = self.rank.world_size // batches
        example = {"example": self.batch(0)} if self.pipelined or strategy.tensor * strategy.expert > 1 else {}
        return autopar.compile(model, strategy, **example)

    def _choose(self, model: torch.nn.Module, pinned: dict[str, Any]) -> torch.nn.Module:
        import autopar

        model = autopar.compile(model, autopar.Strategy.auto(**pinned), example=self.batch(0))
        chosen = autopar.explain(model).strategy
        self.pipelined = chosen.pipeline > 1
        if self.rank.index == 0:
            print(f"{autopar.Strategy.auto(**pinned)!r} chose {chosen!r}", file=sys.stderr)
        return model

    def predicted_bubble(self) -> float | None:
        import autopar

        return float(autopar.explain(self.model).bubble) if self.pipelined else None


def make_trainer(contender: Contender, model: torch.nn.Module, workload: Workload, rank: Rank) -> Trainer:
    if contender.kind == "pipelining":
        from .pipelining import Pipelining

        return Pipelining(model, contender.options, workload, rank)
    if contender.kind == "torch-tp":
        from .tensor_parallel import TorchTp

        return TorchTp(model, contender.options, workload, rank)
    if contender.kind in ("one-rank", "ulysses"):
        from .context_parallel import OneRank, Ulysses

        return (Ulysses if contender.kind == "ulysses" else OneRank)(model, contender.options, workload, rank)
    if contender.kind in ("autoep", "transformers-ep"):
        from .expert_parallel import AutoEp, TransformersEp

        return (AutoEp if contender.kind == "autoep" else TransformersEp)(model, contender.options, workload, rank)
    kinds = {
        "alone": Trainer,
        "ddp": Ddp,
        "zero-redundancy": ZeroRedundancy,
        "fsdp2": Fsdp2,
        "deepspeed": DeepSpeed,
        "autotp": AutoTp,
        "autopar": Autopar,
    }
    return kinds[contender.kind](model, contender.options, workload, rank)
