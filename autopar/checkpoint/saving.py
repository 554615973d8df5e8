"""`save`: check that the ranks hold the same tensors, write each rank's file, and commit the manifest."""

from __future__ import annotations

import dataclasses
import multiprocessing.util
import threading
import warnings
from concurrent.futures import Future
from itertools import chain
from typing import Any, Literal, overload

from torch import nn

from ..distributed.control.plane import ControlPlane
from ..errors import CheckpointError
from ..torch_compat.dynamo import unwrapped
from . import tensorfile
from .directory import NOT_SHARED, Replacement
from .group import CheckpointGroup, PathLike, engine_of, listed, require_values
from .manifest import Section, rank_file
from .snapshot import SavePlan, digest
from .state import Optimizers
from .tensorfile import FileChecksum


@overload
def save(
    path: PathLike, model: nn.Module, optimizer: Optimizers = None, extra: Any = None, *, wait: Literal[True] = True
) -> None: ...


@overload
def save(
    path: PathLike, model: nn.Module, optimizer: Optimizers = None, extra: Any = None, *, wait: Literal[False]
) -> Future[None]: ...


def save(
    path: PathLike, model: nn.Module, optimizer: Optimizers = None, extra: Any = None, *, wait: bool = True
) -> Future[None] | None:
    """Write a checkpoint to the directory `path`, replacing the one there at once or not at all. Every rank calls this.

    `optimizer` may be a list of them. `extra` is any nesting of plain values, tensors and arrays, and may differ
    between ranks. With `wait=False` the state is copied and written in the background: `result()` of the returned
    future waits for that, and raises if it failed.
    """
    model = unwrapped(model)
    engine = engine_of(model)
    checkpoint_group = CheckpointGroup.of(engine, "autopar.save" if wait else "autopar.save(wait=False)", path)
    finish_background_saves()
    require_values(model)

    def take() -> SavePlan:
        if engine:
            engine.steps.refuse_unfinished()
        snapshot = SavePlan.of(model, engine, optimizer, extra)
        if not wait:
            snapshot.detach()
        return snapshot

    snapshot = checkpoint_group.each(take)
    _agree(checkpoint_group, snapshot.facts)
    if engine:
        engine.weights.edits.compare("autopar.save")
    if wait:
        _store(checkpoint_group, snapshot)
        return None
    # Training goes on using the model's control plane, whose calls must come in one order on all ranks.
    control = ControlPlane(engine.strategy.timeout, members=engine.control.members) if engine else None
    own = dataclasses.replace(checkpoint_group, control=control)
    thread = _BackgroundSave(own, snapshot)
    thread.start()
    return thread.future


def finish_background_saves() -> None:
    """Wait for this process's background saves.

    Saves then land in order, a load sees the latest, and only one snapshot takes memory.
    """
    for thread in threading.enumerate():
        if isinstance(thread, _BackgroundSave) and thread is not threading.current_thread():
            thread.join()


class _BackgroundSave(threading.Thread):
    """The thread that writes a checkpoint. A process that ends first waits for it, and so still gets its checkpoint."""

    def __init__(self, checkpoint_group: CheckpointGroup, snapshot: SavePlan) -> None:
        super().__init__(name="autopar-save", daemon=False)
        self._checkpoint_group, self._snapshot = checkpoint_group, snapshot
        self.future: Future[None] = Future()
        self.future.set_running_or_notify_cancel()
        # A child of multiprocessing runs its exit hooks, which close the control planes, before it waits for threads.
        self._exit_hook = multiprocessing.util.Finalize(None, finish_background_saves, exitpriority=2)

    def run(self) -> None:
        try:
            try:
                _store(self._checkpoint_group, self._snapshot)
            finally:
                del self._snapshot
                if self._checkpoint_group.control:
                    self._checkpoint_group.control.close()
        except Exception as error:
            self.future.set_exception(error)
            if not self._checkpoint_group.rank:  # the script may never ask the future
                warnings.warn(f"The background save to {self._checkpoint_group.path} failed. {error}", stacklevel=1)
        else:
            self.future.set_result(None)
        finally:
            self._exit_hook.cancel()


def _agree(checkpoint_group: CheckpointGroup, facts: list[str]) -> None:
    digests = checkpoint_group.gather(lambda: digest(fact.encode() for fact in facts))
    if odd := next((rank for rank, found in enumerate(digests) if found != digests[0]), None):
        lists = checkpoint_group.gather(lambda: facts if checkpoint_group.rank in (0, odd) else None)
        # One tensor more or less also changes who writes the others, which is not worth reporting.
        first, other = ({fact.rpartition(" from rank ")[0] for fact in lists[rank]} for rank in (0, odd))
        if first == other:
            first, other = set(lists[0]), set(lists[odd])
        raise CheckpointError(
            f"Ranks 0 and {odd} do not have the same tensors to save.\n"
            f"Only on rank 0: {listed(sorted(first - other), 6) or 'none'}.\n"
            f"Only on rank {odd}: {listed(sorted(other - first), 6) or 'none'}.\n"
            "Pass the same model and optimizer on every rank. What differs between ranks goes in extra=."
        )


def _store(checkpoint_group: CheckpointGroup, snapshot: SavePlan) -> None:
    owners: dict[Section, list[int]] = {}
    for section, digests in zip(Section, zip(*checkpoint_group.gather(snapshot.digests))):
        firsts: dict[str, int] = {}
        owners[section] = [firsts.setdefault(found, rank) for rank, found in enumerate(digests)]
    replacement = Replacement(checkpoint_group.path)
    try:
        shards = checkpoint_group.first(replacement.begin)
        files = [
            FileChecksum(*seal)
            for seal in checkpoint_group.gather(lambda: _write(checkpoint_group, shards, snapshot, owners))
        ]
        manifest = dataclasses.replace(snapshot.manifest, shards=shards, files=files, owners=owners)
        checkpoint_group.first(lambda: replacement.commit(manifest))
        checkpoint_group.first(replacement.end)  # before any rank returns, and perhaps moves the directory
    finally:
        replacement.end()


def _write(
    checkpoint_group: CheckpointGroup, shards: str, snapshot: SavePlan, owners: dict[Section, list[int]]
) -> FileChecksum:
    tensors = dict(snapshot.parts)
    for section, owner in owners.items():
        if owner[checkpoint_group.rank] == checkpoint_group.rank and (
            checkpoint_group.rank or section is not Section.BUFFERS
        ):  # rank 0's are in `parts`
            tensors |= snapshot.sections[section]
    if not (checkpoint_group.path / shards).is_dir():
        raise CheckpointError(
            f"This rank cannot see {checkpoint_group.path / shards}, which rank 0 has made. {NOT_SHARED}"
        )
    specs = tensorfile.aligned({key: snapshot.spec_in_file(key, tensor) for key, tensor in tensors.items()})
    chunks = chain.from_iterable(snapshot.chunks_in_file(key, tensors[key]) for key in specs)
    return tensorfile.write(
        checkpoint_group.path / shards / rank_file(checkpoint_group.rank), specs, chunks, checksums=True
    )
