"""Holds the modules that run eagerly inside a stage to what a pipeline can reproduce."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import nn

from ...capture.snapshot import Snapshot
from ...capture.subject import Subject, within
from ...torch_compat.modules import WEIGHT_CACHES


class EagerModules:
    """Made before a step. Such a module runs on one rank for all batches, so state that it changes is not DDP's."""

    def __init__(self, model: nn.Module, paths: Collection[str]) -> None:
        named = model.named_modules() if paths else ()
        modules = {path: module for path, module in named if any(within(path, top) for top in paths)}
        self._snapshot = Snapshot(modules, Subject.skip)
        self._buffers = {
            name: (buffer, buffer.clone())
            for path, module in modules.items()
            for name, buffer in module.named_buffers(path, recurse=False)
        }

    def complaint(self, escaped: bool) -> str | None:
        sources = [min(change.sources) for change in self._snapshot.changes()]
        changed = [str(source) for source in sources if source.attribute not in WEIGHT_CACHES]
        changed += [name for name, (buffer, before) in self._buffers.items() if not torch.equal(buffer, before)]
        if not changed and not escaped:
            return None
        return (
            f"Forward changes {changed[0] if changed else 'an attribute'} in a module that runs eagerly. In a pipeline "
            f"that module sees every rank's batch, so its state would not be DDP's. Return that value from forward, "
            f"keep it in the training loop, or leave pipeline out."
        )
