"""`load`: every rank checks all that it needs, and only then does any rank change anything."""

from __future__ import annotations

import contextlib
import copy
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..distributed.members import Members
from ..errors import CheckpointError
from ..runtime.engine import Engine
from ..runtime.model import forward_of
from ..runtime.sharded import ShardedTensor
from ..torch_compat.dynamo import unwrapped
from . import optimizers
from .dcp import METADATA, DcpLoad
from .group import CheckpointGroup, PathLike, engine_of, listed, report_misfits
from .manifest import MANIFEST, Section
from .pretrained import Pretrained, holds_weights
from .saving import finish_background_saves
from .selection import held_by_rank
from .sources import Checkpoint, TensorSource
from .state import ModelState, Optimizers, as_list, plain_name, random_state, set_random_state


def load(
    path: PathLike, model: nn.Module, optimizer: Optimizers = None, *, strict: bool = True, allow_pickle: bool = False
) -> Any:
    """Restore a checkpoint that was saved under any layout, and return its `extra`. Every rank calls this.

    `path` may also be a Hugging Face folder or a safetensors file. With `strict=False`, missing and unexpected keys
    are skipped with a warning. If the load fails, the model and the optimizer are as they were.

    With `allow_pickle=True` it may be a folder of `torch.distributed.checkpoint`. Reading one can run any code.
    """
    model = unwrapped(model)
    engine = engine_of(model)
    checkpoint_group = CheckpointGroup.of(engine, "autopar.load", path)
    finish_background_saves()
    with contextlib.ExitStack() as files, torch.inference_mode(False), torch.no_grad():

        def begin() -> _Load | DcpLoad:
            folder, state = checkpoint_group.path, ModelState.of(model, engine)
            if (folder / MANIFEST).exists() or holds_weights(folder) or not (folder / METADATA).exists():
                return _Load(files, folder, model, state, engine, optimizer)
            if not allow_pickle:
                raise CheckpointError(
                    f"{folder} is a checkpoint of torch.distributed.checkpoint. Its metadata is a pickle, and reading "
                    "that can run any code.\nIf you trust it, pass allow_pickle=True."
                )
            return DcpLoad(folder, state, as_list(optimizer))

        job = checkpoint_group.each(begin)
        if len(set(checkpoint_group.gather(job.identity))) > 1:
            raise CheckpointError(
                f"The ranks found different checkpoints (here: {checkpoint_group.path}). Give all the same path, and "
                "do not save to it meanwhile."
            )
        checkpoint_group.each(lambda: job.read(strict))
        with contextlib.ExitStack() as undo:
            checkpoint_group.each(lambda: job.install_state(undo))
            undo.pop_all()
        checkpoint_group.each(job.install_weights)
        if engine:
            engine.steps.unfinished.clear()
            forward_of(model).initialiser.note_values()
        if engine and not engine.unsharded:
            engine.refresh()  # so that a forward on one rank needs no other
    for note in job.notes if checkpoint_group.rank == 0 else ():
        warnings.warn(note, stacklevel=2)
    return job.extra


def _is_equal(own: Any, stored: Any) -> bool:
    """False only for tensors that differ."""
    return not (isinstance(own, Tensor) and isinstance(stored, Tensor)) or torch.equal(own.cpu(), stored.cpu())


class _Load:
    """One rank's part of a load.

    Weights are read twice, to check them and then into place, so that no rank needs room for a second copy.
    """

    def __init__(
        self,
        files: contextlib.ExitStack,
        path: Path,
        model: nn.Module,
        state: ModelState,
        engine: Engine | None,
        optimizer: Optimizers,
    ) -> None:
        self.model, self.state, self.optimizers = model, state, as_list(optimizer)
        self._members = engine.control.members if engine else Members()
        foreign = holds_weights(path) and not (path / MANIFEST).exists()
        self.source: TensorSource = Pretrained(path) if foreign else Checkpoint(path)
        files.callback(self.source.close)
        if isinstance(self.source, Checkpoint) and any(plain_name(name) != name for name in self.source.weights):
            self.state = ModelState.of(model, engine, rename=str)  # an earlier release stored the names as they were
        if isinstance(self.source, Pretrained):
            self.source.match(model, self.state.weights)
        self.extra: Any = None
        self.notes: list[str] = []
        self._targets: list[tuple[Tensor, list[str]]] = []  # with the keys that are stored for its names
        self._others: dict[str, Any] = {}
        self._state_dicts: list[Any] = []
        self._buffers: dict[str, Tensor] = {}
        self._random: Any = None

    def identity(self) -> str:
        return self.source.manifest.shards if isinstance(self.source, Checkpoint) else ""

    def read(self, strict: bool) -> None:
        source = self.source
        self._report(self._match(), strict)
        for tensor, keys in self._targets:
            if len(keys) > 1 and len({self._crc(key, tensor) for key in keys}) > 1:
                self._report([f"The model ties {listed(keys)}, but their stored values differ."], strict)
            elif isinstance(source, Checkpoint):
                source.check(keys[0], held_by_rank(tensor))
        for name in self.state.others.keys() & source.weights.keys():
            self._others[name] = source.tensor(source.weights[name])
        if isinstance(source, Checkpoint):
            self._read_state(source)

    def _match(self) -> list[str]:
        source, state = self.source, self.state
        manifest = source.manifest if isinstance(source, Checkpoint) else None
        stored = [*source.weights, *(manifest.module_state if manifest else ())]
        tied: dict[int, list[str]] = {}
        for name, tensor in state.weights.items():
            tied.setdefault(id(tensor), []).append(name)
        missing, misshapen = sorted(state.others.keys() - set(stored)), []
        for names in tied.values():
            tensor = state.weights[names[0]]
            if keys := list(dict.fromkeys(source.weights[name] for name in names if name in source.weights)):
                self._targets.append((tensor, keys))
            else:
                missing += names
            for shape in {source.specs[key].shape for key in keys} - {tuple(tensor.shape)}:
                misshapen.append(f"{names[0]} (stored {shape}, here {tuple(tensor.shape)})")
        if misshapen:
            raise CheckpointError(
                f"{source.path} does not fit the model. Shapes differ: {listed(misshapen)}.\n"
                "Build the model with the sizes that it was saved with."
            )
        unexpected = [name for name in stored if name not in state.weights and name not in state.others]
        problems = [f"{k} keys: {listed(n, 50)}." for k, n in (("Missing", missing), ("Unexpected", unexpected)) if n]
        saved = manifest.optimizers if manifest else []
        if self.optimizers and len(saved) != len(self.optimizers):
            problems.append(f"It holds the state of {len(saved)} optimizers, and {len(self.optimizers)} were given.")
        for one, optimizer in zip(saved, self.optimizers):
            problems += optimizers.mismatches(one, optimizer, state)
        return problems

    def _report(self, problems: list[str], strict: bool) -> None:
        self.notes += report_misfits(self.source.path, problems, strict)

    def _crc(self, key: str, tensor: Tensor) -> int:
        crc = 0
        for block in self.source.chunks(key, held_by_rank(tensor)):
            crc = zlib.crc32(block, crc)
        return crc

    def _read_state(self, source: Checkpoint) -> None:
        manifest, state = source.manifest, self.state
        for name in state.others.keys() & manifest.module_state.keys():
            self._others[name] = source.value(manifest.module_state[name], lambda key, _: source.tensor(key))
        for saved, optimizer in zip(manifest.optimizers, self.optimizers):
            self._state_dicts.append(optimizers.read_state_dict(source, saved, optimizer, state))
        # The job's ranks, not the checkpoint group's: each rank may load a plain model, and compile it afterwards.
        rank, size = (self._members.rank, self._members.size) if dist.is_initialized() else (0, 1)
        if size == len(manifest.files):
            self._random = source.section(Section.RANDOM, rank, torch.device("cpu"))
            self._buffers = source.section(Section.BUFFERS, rank, state.device)
        else:
            rank = 0
            if any(manifest.owners[Section.EXTRA]):
                self.notes.append(
                    f"The {len(manifest.files)} ranks that saved {source.path} had different values of extra. "
                    f"As there are now {size}, each gets that of rank 0."
                )
        self.extra = source.section(Section.EXTRA, rank, state.device)

    def install_state(self, undo: contextlib.ExitStack) -> None:
        """Install the modules' extra state, the optimizers' state and the random state, noting how to `undo` each.

        These steps run others' code, which may refuse what it is given.
        """
        if self._others:
            others = {self.state.own_names[name]: value for name, value in self._others.items()}
            before = copy.deepcopy(dict(zip(others, map(self.state.others.get, self._others))))
            undo.callback(self.model.load_state_dict, before, strict=False)
            refused = self.model.load_state_dict(others, strict=False).unexpected_keys
            if stale := [name for name in refused if not _is_equal(before.get(name), others.get(name))]:
                raise CheckpointError(
                    f"The model saves {listed(stale, 3)} and cannot load them, and the stored values are others. If "
                    "they are the scales of quantised weights, build the model from the same base weights."
                )
        for state_dict, optimizer in zip(self._state_dicts, self.optimizers):
            assert isinstance(self.source, Checkpoint)
            undo.callback(optimizers.undoing(optimizer))
            optimizers.install(self.source, state_dict, optimizer, self.state)
        if self._random is not None:
            undo.callback(set_random_state, random_state(self.state.device), self.state.device)
            set_random_state(self._random, self.state.device)

    def install_weights(self) -> None:
        try:
            for tensor, keys in self._targets:
                with torch.inference_mode(tensor.is_inference()):
                    self._install(tensor, keys[0])
        except (OSError, CheckpointError) as error:
            raise CheckpointError(
                f"{self.source.path} passed its checks, and then could not be read. The model is now partly loaded: "
                f"load it again before using it.\n{error}"
            ) from error
        for name, value in self._buffers.items():
            if (buffer := self.state.weights.get(name)) is not None and buffer.shape == value.shape:
                buffer.data.copy_(value)

    def _install(self, tensor: Tensor, key: str) -> None:
        if isinstance(tensor, ShardedTensor):
            if (local := tensor.to_overwrite()).numel():
                self.source.fill(key, held_by_rank(tensor), local if tensor.dim() else local[0])
        else:
            self.source.fill(key, held_by_rank(tensor), tensor)
        torch.autograd.graph.increment_version(tensor)
