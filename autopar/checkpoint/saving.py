"""`save`: agree, write, commit."""

from __future__ import annotations

import dataclasses
import multiprocessing.util
import threading
import warnings
from concurrent.futures import Future
from itertools import chain
from typing import Any, Literal, overload

from torch import nn

from ..comm.watch import Watch
from ..errors import CheckpointError
from . import tensorfile
from .directory import NOT_SHARED, Replacement
from .manifest import Section, rank_file
from .snapshot import Snapshot, digest
from .state import Optimizers
from .team import PathLike, Team, engine_of, listed, require_values
from .tensorfile import Seal, Spec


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
    engine = engine_of(model)
    team = Team.of(engine, "autopar.save" if wait else "autopar.save(wait=False)", path)
    finish_background_saves()
    require_values(model)

    def take() -> Snapshot:
        if engine:
            engine.steps.refuse_unfinished()
        snapshot = Snapshot.of(model, engine, optimizer, extra)
        if not wait:
            snapshot.detach()
        return snapshot

    snapshot = team.each(take)
    _agree(team, snapshot.facts)
    if engine:
        engine.weights.edits.compare("autopar.save")
    if wait:
        _store(team, snapshot)
        return None
    # Training goes on using the model's watch, whose calls must come in one order on all ranks.
    own = dataclasses.replace(team, watch=Watch(engine.strategy.timeout) if engine else None)
    thread = _BackgroundSave(own, snapshot)
    thread.start()
    return thread.future


def finish_background_saves() -> None:
    """So that saves land in order, a load sees the latest, and only one snapshot takes memory."""
    for thread in threading.enumerate():
        if isinstance(thread, _BackgroundSave) and thread is not threading.current_thread():
            thread.join()


class _BackgroundSave(threading.Thread):
    """A process that ends first waits for it, and so still gets its checkpoint."""

    def __init__(self, team: Team, snapshot: Snapshot) -> None:
        super().__init__(name="autopar-save", daemon=False)
        self._team, self._snapshot = team, snapshot
        self.future: Future[None] = Future()
        self.future.set_running_or_notify_cancel()
        # A child of multiprocessing runs its exit hooks before it waits for threads, and those close the watches.
        self._exit_hook = multiprocessing.util.Finalize(None, finish_background_saves, exitpriority=2)

    def run(self) -> None:
        try:
            try:
                _store(self._team, self._snapshot)
            finally:
                del self._snapshot
                if self._team.watch:
                    self._team.watch.close()
        except Exception as error:
            self.future.set_exception(error)
            if not self._team.rank:  # the script may never ask the future
                warnings.warn(f"The background save to {self._team.path} failed. {error}", stacklevel=1)
        else:
            self.future.set_result(None)
        finally:
            self._exit_hook.cancel()


def _agree(team: Team, facts: list[str]) -> None:
    digests = team.gather(lambda: digest(fact.encode() for fact in facts))
    if odd := next((rank for rank, found in enumerate(digests) if found != digests[0]), None):
        lists = team.gather(lambda: facts if team.rank in (0, odd) else None)
        # One tensor more or less also changes who writes the others, which is no news.
        first, other = ({fact.rpartition(" from rank ")[0] for fact in lists[rank]} for rank in (0, odd))
        if first == other:
            first, other = set(lists[0]), set(lists[odd])
        raise CheckpointError(
            f"Ranks 0 and {odd} do not have the same tensors to save.\n"
            f"Only on rank 0: {listed(sorted(first - other), 6) or 'none'}.\n"
            f"Only on rank {odd}: {listed(sorted(other - first), 6) or 'none'}.\n"
            "Pass the same model and optimizer on every rank. What differs between ranks goes in extra=."
        )


def _store(team: Team, snapshot: Snapshot) -> None:
    owners: dict[Section, list[int]] = {}
    for section, digests in zip(Section, zip(*team.gather(snapshot.digests))):
        firsts: dict[str, int] = {}
        owners[section] = [firsts.setdefault(found, rank) for rank, found in enumerate(digests)]
    replacement = Replacement(team.path)
    try:
        shards = team.first(replacement.begin)
        files = [Seal(*seal) for seal in team.gather(lambda: _write(team, shards, snapshot, owners))]
        manifest = dataclasses.replace(snapshot.manifest, shards=shards, files=files, owners=owners)
        team.first(lambda: replacement.commit(manifest))
        team.first(replacement.end)  # before any rank returns, and perhaps moves the directory
    finally:
        replacement.end()


def _write(team: Team, shards: str, snapshot: Snapshot, owners: dict[Section, list[int]]) -> Seal:
    tensors = dict(snapshot.parts)
    for section, owner in owners.items():
        if owner[team.rank] == team.rank and (team.rank or section is not Section.BUFFERS):  # rank 0's are in `parts`
            tensors |= snapshot.sections[section]
    if not (team.path / shards).is_dir():
        raise CheckpointError(f"This rank cannot see {team.path / shards}, which rank 0 has made. {NOT_SHARED}")
    specs = tensorfile.aligned({key: Spec.of(tensor) for key, tensor in tensors.items()})
    chunks = chain.from_iterable(tensorfile.chunks_of(tensors[key]) for key in specs)
    return tensorfile.write(team.path / shards / rank_file(team.rank), specs, chunks, checksums=True)
