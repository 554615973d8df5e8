"""What one rank brings to a save, and which part of it that rank writes. Nothing here needs another rank."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import heapq
import itertools
import json
import mmap
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import CheckpointError
from ..ir.cuts import Split
from ..ir.placement import AXES, Axis, Layout, Mesh, Placements, Shard
from ..runtime.engine import Engine
from ..runtime.sharded import ShardedTensor
from . import pretrained
from .grid import Grid
from .group import listed
from .manifest import Manifest, SavedOptimizer, Section, Stored
from .state import ModelState, Optimizers, as_list, innermost, random_state
from .tensorfile import DTYPE_NAMES, Spec, chunks_of, tensor_of
from .values import Where, describe, encode

_ALIGNMENT = 64


def digest(chunks: Iterable[bytes | memoryview]) -> str:
    total = hashlib.sha256()
    for chunk in chunks:
        total.update(chunk)
    return total.hexdigest()[:32]


def check_storable(tensor: Tensor, where: Where) -> None:
    ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ or isinstance(tensor, ShardedTensor)
    if not ordinary or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise CheckpointError(
            f"{describe(where)} is not a dense tensor with memory of its own ({type(tensor).__name__}, "
            f"{tensor.layout}, on {tensor.device}). Store a dense copy of it."
        )
    if tensor.dtype not in DTYPE_NAMES:
        raise CheckpointError(f"{describe(where)} is {tensor.dtype}, which safetensors lacks. Store another dtype.")


@dataclass
class SavePlan:
    """The tensors that this rank may write in a save, and the manifest that describes the checkpoint."""

    manifest: Manifest  # so far without its folder, files and owners
    facts: list[str]  # what must be the same on all ranks
    parts: dict[str, Tensor]  # this rank's share of the tensors that the ranks have in common
    sections: dict[Section, dict[str, Tensor]]
    runs: dict[str, tuple[int, list[int]]]  # for parts with cells side by side: the dimension, and each cell's length

    @staticmethod
    def of(model: nn.Module, engine: Engine | None, optimizers: Optimizers, extra: Any) -> SavePlan:
        state, common = ModelState.of(model, engine), _Tensors()
        if state.left_out:
            warnings.warn(
                f"These frozen, quantised weights are left out of the checkpoint: {listed(state.left_out, 3)}. To "
                f"resume, build the model from the same base weights.",
                stacklevel=1,
            )
        keys: dict[int, str] = {}
        for name, tensor in state.weights.items():
            if id(tensor) not in keys:
                keys[id(tensor)] = common.keep(tensor, ("model", name))
        others = {name: encode(value, ("model", name), common.keep) for name, value in state.others.items()}
        saved = [_optimizer(one, index, state, common) for index, one in enumerate(as_list(optimizers))]
        own = {Section.RANDOM: random_state(state.device), Section.EXTRA: extra, Section.BUFFERS: state.buffers}
        sections = {section: _section(section, value, common) for section, value in own.items()}

        mesh, rank = (engine.comm_context.mesh, engine.comm_context.rank) if engine else (Mesh(), 0)
        layouts = {
            key: tensor.placed if isinstance(tensor, ShardedTensor) else Layout(mesh, Placements(), tuple(tensor.shape))
            for key, tensor in common.items()
        }
        if engine is None and any(layout.mesh != mesh for layout in layouts.values()):
            raise CheckpointError("These tensors are sharded. Pass the whole model that autopar.compile returned.")
        stored = _assign(common, layouts, {keys[id(buffer)] for buffer in state.buffers.values()})
        manifest = Manifest(
            shards="",
            files=[],
            strategy=engine.strategy.to_dict() if engine else None,
            tensors=stored,
            weights={name: keys[id(tensor)] for name, tensor in state.weights.items()},
            module_state=others,
            optimizers=saved,
            owners={},
            configs=pretrained.configs(model),
            retied=pretrained.retied(model, state.weights),
        )
        facts = [
            f"{key} {t.spec.shape} {t.spec.dtype} from rank {t.rank} in parts of {layouts[key].local_shape(t.rank)}"
            for key, t in stored.items()
        ]
        parts = dict(_parts(common, stored, rank))
        runs_of = functools.cache(_side_by_side)
        runs = {key: found for key in parts if (found := runs_of(layouts[key], rank))}
        return SavePlan(manifest, sorted(facts), parts, sections, runs)

    def spec_in_file(self, key: str, tensor: Tensor) -> Spec:
        """Return the dtype and shape that a file gives a tensor. It is flat if its elements change their order."""
        return Spec(tensor.dtype, (tensor.numel(),)) if key in self.runs else Spec.of(tensor)

    def chunks_in_file(self, key: str, tensor: Tensor) -> Iterator[memoryview]:
        """Yield a tensor's bytes, one cell after the other."""
        if key in self.runs:
            dim, lengths = self.runs[key]
            cells = tensor.detach().cpu().split(lengths, dim)
            tensor = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
            for cell, room in zip(cells, tensor.split([cell.numel() for cell in cells])):
                room.view(cell.shape).copy_(cell)
        return chunks_of(tensor)

    def detach(self) -> None:
        """Copy the tensors to host memory, so that training can go on."""
        slots = [(tensors, key) for tensors in (self.parts, *self.sections.values()) for key in tensors]
        sizes = [-(-tensors[key].nbytes // _ALIGNMENT) * _ALIGNMENT for tensors, key in slots]
        # Touching new memory costs several times what the copy does, unless it comes in huge pages.
        memory = mmap.mmap(-1, sum(sizes), access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        for (tensors, key), room in zip(slots, torch.frombuffer(memory, dtype=torch.uint8).split(sizes)):
            tensor = tensors[key].detach()
            tensors[key] = room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def digests(self) -> list[str]:
        def chunks(tensors: dict[str, Tensor]) -> Iterator[bytes | memoryview]:
            for key, tensor in tensors.items():
                yield f"{key}{Spec.of(tensor)}".encode()
                yield from chunks_of(tensor)

        return [digest(chunks(self.sections[section])) for section in Section]


class _Tensors(dict[str, Tensor]):
    def keep(self, tensor: Tensor, where: Where) -> str:
        check_storable(tensor, where)
        key = "/".join(map(str, where))
        while key in self:  # the keys 1 and "1" give the same name
            key += "'"
        self[key] = tensor
        return key


def _section(section: Section, value: Any, common: _Tensors) -> dict[str, Tensor]:
    own = _Tensors()

    def keep(tensor: Tensor, where: Where) -> str:
        return (common if isinstance(tensor, ShardedTensor) else own).keep(tensor, where)

    tree = encode(value, (section.value,), keep)
    return own | {f"{section}.json": tensor_of(json.dumps(tree, separators=(",", ":")).encode())}


def _optimizer(optimizer: Optimizer, index: int, model: ModelState, common: _Tensors) -> SavedOptimizer:
    named, entries = model.groups_of(optimizer), dict(optimizer.state_dict())
    groups, state, label = entries.pop("param_groups"), entries.pop("state"), ("optimizer", index)
    names = {number: name for group, own in zip(groups, named) for number, name in zip(group["params"], own)}
    options = [{key: item for key, item in group.items() if key not in ("params", "param_names")} for group in groups]
    entries["state"] = {key: value for key, value in state.items() if key not in names}
    return SavedOptimizer(
        kind=type(innermost(optimizer)).__name__,
        groups=[(list(own), encode(options[n], (*label, "group", n), common.keep)) for n, own in enumerate(named)],
        state={name: encode(state[n], (*label, name), common.keep) for n, name in names.items() if state.get(n)},
        rest=encode(entries, label, common.keep),
    )


def _assign(tensors: _Tensors, layouts: dict[str, Layout], buffers: set[str]) -> dict[str, Stored]:
    """Give each tensor to one of the ranks, or groups of ranks, that hold all of it: the one with least to write."""

    @functools.cache
    def heap_of(ranks: tuple[int, ...]) -> list[tuple[int, int]]:
        return [(0, rank) for rank in ranks]

    @functools.cache
    def writers(mesh: Mesh, placements: Placements) -> list[tuple[int, int]]:
        axes, layout = _cutting_axes(placements), Layout(mesh, placements, ())
        firsts = (rank for rank in range(mesh.world_size) if not any(mesh.coordinate(rank, axis) for axis in axes))
        return heap_of(tuple(filter(layout.holds, firsts)))

    @functools.cache
    def grid_of(layout: Layout) -> Grid:
        mesh, (_, first) = layout.mesh, writers(layout.mesh, layout.placements)[0]
        offsets = map(sum, itertools.product(*(mesh.group(0, axis) for axis in _cutting_axes(layout.placements))))
        boxes = {box: offset for offset in offsets for box, _ in layout.boxes(first + offset)}
        return Grid.of_boxes(layout.shape, boxes) if layout.shape else Grid((), (0,))

    stored = {}
    for key in sorted(tensors, key=lambda key: (-tensors[key].numel(), key)):
        spec, layout, rank = Spec.of(tensors[key]), layouts[key], 0
        if key not in buffers:  # those may differ, and rank 0's are the model's
            load, rank = (heap := writers(layout.mesh, layout.placements))[0]
            heapq.heapreplace(heap, (load + spec.nbytes, rank))
        stored[key] = Stored(spec, rank, grid_of(layout))
    return {key: stored[key] for key in tensors}


def _cutting_axes(placements: Placements) -> list[Axis]:
    return [axis for axis in AXES if isinstance(placements.on(axis), Shard | Split)]


def _side_by_side(layout: Layout, rank: int) -> tuple[int, list[int]] | None:
    """Return the dimension along which a part's cells lie, and their lengths, unless memory has them in order."""
    if not layout.split or not (dim := layout.split.dim):
        return None
    lengths = [len(box[dim]) for box, _ in layout.boxes(rank)]
    return (dim, lengths) if lengths[1:] else None


def _parts(tensors: _Tensors, stored: dict[str, Stored], rank: int) -> Iterator[tuple[str, Tensor]]:
    for key, tensor in tensors.items():
        entry = stored[key]
        if rank - entry.rank in entry.grid.elements:
            yield key, tensor.settled() if isinstance(tensor, ShardedTensor) else tensor
