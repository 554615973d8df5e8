"""torch's `parallelize_module` on a Llama, with a plan written by hand. All ranks form one group."""

from contextlib import nullcontext

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from . import BenchmarkError
from .trainers import Trainer

LAYERS = "model.layers.*"
COLUMNS = (f"{LAYERS}.self_attn.[qkv]_proj", f"{LAYERS}.mlp.gate_proj", f"{LAYERS}.mlp.up_proj")
ROWS = (f"{LAYERS}.self_attn.o_proj", f"{LAYERS}.mlp.down_proj")
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def plain_plan() -> dict[str, ParallelStyle]:
    """Split projections by columns, then by rows, and gather the logits."""
    return {
        EMBEDDING: RowwiseParallel(input_layouts=Replicate()),
        **{name: ColwiseParallel() for name in COLUMNS},
        **{name: RowwiseParallel() for name in ROWS},
        HEAD: ColwiseParallel(output_layouts=Replicate()),
    }


def shared_plan() -> dict[str, ParallelStyle]:
    """Reduce once for all the projections that read one input, and leave the logits split for `loss_parallel`."""
    return plain_plan() | _whole_inputs(Replicate()) | {HEAD: ColwiseParallel(use_local_output=False)}


def sequence_plan() -> dict[str, ParallelStyle]:
    """Extend the shared plan by splitting the norms and the residual stream along the sequence."""
    # The stream stays a DTensor, because the model reads the sequence's length from its shape.
    split = {"output_layouts": Shard(1), "use_local_output": False}
    return {
        **shared_plan(),
        **_whole_inputs(Shard(1)),
        EMBEDDING: RowwiseParallel(input_layouts=Replicate(), **split),
        **{name: RowwiseParallel(**split) for name in ROWS},
        **{name: SequenceParallel() for name in (f"{LAYERS}.*_layernorm", "model.norm")},
    }


def _whole_inputs(arriving: Replicate | Shard) -> dict[str, ParallelStyle]:
    """Replicate the input of attention and of the MLP as they begin, so that its gradient is reduced there."""
    return {
        f"{LAYERS}.self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": arriving}, desired_input_kwarg_layouts={"hidden_states": Replicate()}
        ),
        f"{LAYERS}.mlp": PrepareModuleInput(input_layouts=arriving, desired_input_layouts=Replicate()),
    }


PLANS = {"plain": plain_plan, "shared": shared_plan, "sp": sequence_plan}


class TorchTp(Trainer):
    def distribute(self, model: torch.nn.Module, plan: str) -> torch.nn.Module:
        if self.workload.family != "llama" or self.workload.clips:
            raise BenchmarkError("torch-tp has plans only for Llama, and does not clip. Choose another workload.")
        self.sharing = self.rank.world_size
        self.loss_context = nullcontext if plan == "plain" else loss_parallel
        mesh = init_device_mesh(torch.device(self.rank.device).type, (self.rank.world_size,))
        return parallelize_module(model, mesh, PLANS[plan]())

    def parameter_groups(self) -> list[list[torch.nn.Parameter]]:
        """Keep DTensors apart from plain tensors, as a fused kernel refuses a mix."""
        split = [parameter for parameter in self.model.parameters() if isinstance(parameter, DTensor)]
        whole = [parameter for parameter in self.model.parameters() if not isinstance(parameter, DTensor)]
        return [split, whole] if whole else [split]

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        with self.loss_context():
            return super().forward(batch)

    def backward(self, loss: torch.Tensor) -> None:
        with self.loss_context():
            loss.backward()
