"""`export`: whole weights as safetensors, one tensor at a time."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from torch import Tensor, nn

from ..errors import CheckpointError
from ..ir.boxes import whole_box
from ..runtime.sharded import ShardedTensor
from ..torch_compat.dynamo import unwrapped
from . import pretrained, tensorfile
from .directory import make_directory, sync_directory, write_synced
from .group import CheckpointGroup, PathLike, engine_of, listed, require_values
from .snapshot import check_storable
from .sources import Checkpoint
from .state import ModelState
from .tensorfile import Spec


def export(path: PathLike, model: nn.Module) -> None:
    """Write the whole weights to `path/model.safetensors`, with a Hugging Face model's configuration beside them.

    Every rank calls this, and rank 0 writes. A path that ends in `.safetensors` names the one file to write.
    """
    model = unwrapped(model)
    engine = engine_of(model)
    checkpoint_group = CheckpointGroup.of(engine, "autopar.export", path)
    require_values(model)

    def collect() -> dict[str, Tensor]:
        if engine:
            engine.steps.refuse_unfinished()
        state = ModelState.of(model, engine)
        if state.left_out:
            raise CheckpointError(
                f"Safetensors cannot hold these quantised weights: {listed(state.left_out, 3)}.\n"
                "Save the adapters with save_pretrained, or everything with torch.save(autopar.state_dict(model))."
            )
        _refuse_objects([name for name, value in state.others.items() if not isinstance(value, Tensor)])
        retied = pretrained.retied(model, state.weights)
        tensors = {name: tensor for name, tensor in (state.weights | state.others).items() if name not in retied}
        for name, tensor in tensors.items():
            check_storable(tensor, (name,))
        return tensors

    tensors = checkpoint_group.each(collect)
    specs = tensorfile.aligned({name: Spec.of(tensor) for name, tensor in tensors.items()})

    def write() -> None:
        # One replica has it all, but a gather begins with a header among all ranks.
        wholes = (t.whole() if isinstance(t := tensors[name], ShardedTensor) else t for name in specs)
        try:
            if checkpoint_group.rank == 0:
                chunks = chain.from_iterable(map(tensorfile.chunks_of, wholes))
                _publish(checkpoint_group.path, specs, chunks, pretrained.configs(model))
        finally:
            for _ in wholes:  # the others wait in these gathers, even if rank 0 cannot write
                pass

    checkpoint_group.each(write)


def exported(source: Checkpoint) -> dict[str, str]:
    """The key of each tensor that an export of this checkpoint holds."""
    others = source.manifest.module_state
    keys = {name: tree["tensor"][0] for name, tree in others.items() if isinstance(tree, dict) and "tensor" in tree}
    _refuse_objects([name for name in others if name not in keys])
    return {name: key for name, key in source.weights.items() if name not in source.manifest.retied} | keys


def export_checkpoint(source: Checkpoint, path: Path, advance: Callable[[int], object]) -> None:
    """Write from a checkpoint, with no model, what `export` would have written."""
    keys = exported(source)
    specs = tensorfile.aligned({name: source.specs[key] for name, key in keys.items()})

    def chunks() -> Iterator[memoryview]:
        for name in specs:
            for block in source.chunks(keys[name], whole_box(specs[name].shape)):
                yield block
                advance(len(block))

    _publish(path, specs, chunks(), source.manifest.configs)


def _refuse_objects(names: list[str]) -> None:
    if names:
        raise CheckpointError(
            f"Safetensors holds only tensors, and these entries of the state_dict are not: {listed(names)}.\n"
            "Make get_extra_state return a tensor, or use autopar.save."
        )


def _publish(path: Path, specs: Mapping[str, Spec], chunks: Iterable[memoryview], configs: Mapping[str, str]) -> None:
    """Write the weights and the configuration files. No file replaces another until all are written."""
    folder, weights = path, pretrained.WEIGHTS
    if path.suffix.lower() == ".safetensors":
        folder, weights, configs = path.parent, path.name, {}
    make_directory(folder)
    drafts = {name: folder / f".{name}.{secrets.token_hex(4)}.partial" for name in (*configs, weights)}
    try:
        tensorfile.write(drafts[weights], specs, chunks, checksums=False)
        for name, text in configs.items():
            write_synced(drafts[name], text.encode())
        for name, draft in drafts.items():
            os.replace(draft, folder / name)
        sync_directory(folder)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
