"""The contenders for a mixture of experts: DeepSpeed's AutoEP, and transformers' own expert parallelism."""

import tempfile

import torch

from .trainers import CastingTrainer, DeepSpeed, import_deepspeed
from .workloads import ADAMW


class AutoEp(DeepSpeed):
    """All ranks form one group."""

    def distribute(self, model: torch.nn.Module, stage: int, grouped: bool) -> torch.nn.Module:
        deepspeed = import_deepspeed()
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as by_kind

        experts = {"autoep_size": self.rank.world_size, "preset_model": self.workload.family, "use_grouped_mm": grouped}
        zero = {"stage": stage, "overlap_comm": self.rank.device != "cpu", "reduce_bucket_size": 2**22}
        config = self.common_config() | {"expert_parallel": {"enabled": True, **experts}, "zero_optimization": zero}

        def optimizer(_: object) -> torch.optim.Optimizer:  # made once the experts' parameters are replaced
            return torch.optim.AdamW(by_kind({"params": list(model.parameters()), "name": "all"}), **ADAMW)

        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


class TransformersEp(CastingTrainer):
    """Each rank has its own batch, and the dense weights are under FSDP2. It shards a model only while it loads one."""

    def distribute(self, model: torch.nn.Module) -> torch.nn.Module:
        from transformers import AutoModelForCausalLM
        from transformers.distributed import DistributedConfig
        from transformers.utils import logging

        logging.disable_progress_bar()
        config = DistributedConfig(fsdp_size=self.rank.world_size, ep_size=self.rank.world_size)
        with tempfile.TemporaryDirectory() as folder:
            folders = [folder]
            torch.distributed.broadcast_object_list(folders)
            model.save_pretrained(folders[0])
            torch.distributed.barrier()
            model = AutoModelForCausalLM.from_pretrained(folders[0], distributed_config=config).train()
            torch.distributed.barrier()
        return model

    def parameter_groups(self) -> list[list[torch.nn.Parameter]]:
        """A fused step takes the tensors of one mesh."""
        groups: dict[object, list[torch.nn.Parameter]] = {}
        for parameter in self.model.parameters():
            groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        return list(groups.values())
