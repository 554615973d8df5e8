"""`autopar checkpoint`: inspect, verify or export a checkpoint, in one process and with no model."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.hub

from ..checkpoint.exporting import export_checkpoint, exported
from ..checkpoint.manifest import Section
from ..checkpoint.sources import Checkpoint
from ..strategy.units import format_bytes

_SHOWN_CHARACTERS = 100


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "inspect, verify or export a checkpoint"
    parser = subparsers.add_parser("checkpoint", help=summary, description=f"{summary.capitalize()}, in one process.")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add(action: Any, name: str, text: str) -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=text, description=f"{text.capitalize()}.")
        parser.add_argument("path", type=Path, metavar="CHECKPOINT", help="a directory that autopar.save wrote")
        parser.set_defaults(run=run, action=action)
        return parser

    inspect = add(_inspect, "inspect", "say what it holds")
    inspect.add_argument("--tensors", action="store_true", help="list every tensor too")
    inspect.add_argument("--json", action="store_true", help="print JSON, with every tensor")
    add(_verify, "verify", "check every byte against its checksum")
    export = add(_export, "export", "write its whole weights as safetensors")
    export.add_argument("out", type=Path, metavar="OUT", help="a directory, or a file that ends in .safetensors")


def run(args: argparse.Namespace) -> int:
    with contextlib.closing(Checkpoint(args.path)) as checkpoint:
        args.action(checkpoint, args)
    return 0


def _progress(total: int) -> Any:
    """A progress bar over `total` bytes: tqdm's where that is installed, and torch's percentage elsewhere."""
    return torch.hub.tqdm(total=total, unit="B", unit_scale=True, disable=not sys.stderr.isatty())


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _inspect(checkpoint: Checkpoint, args: argparse.Namespace) -> None:
    manifest = checkpoint.manifest
    weights = [checkpoint.specs[key] for key in set(manifest.weights.values())]
    extra = checkpoint.section(Section.EXTRA, 0, torch.device("cpu"))
    facts: dict[str, Any] = {
        "version": manifest.version,
        "ranks": len(manifest.files),
        "bytes": sum(seal.size for seal in manifest.files),
        "strategy": manifest.strategy,
        "weights": len(weights),
        "elements": sum(spec.numel for spec in weights),
        "optimizers": [optimizer.kind for optimizer in manifest.optimizers],
        "extra": {
            str(key): " ".join(repr(value).split())[:_SHOWN_CHARACTERS]
            for key, value in (extra if isinstance(extra, dict) else {} if extra is None else {"": extra}).items()
        },
        "tensors": {key: spec.to_json() for key, spec in checkpoint.specs.items()},
    }
    if args.json:
        print(json.dumps(facts))
        return
    layout = ", ".join(f"{key}={value}" for key, value in (manifest.strategy or {}).items()) or "default strategy"
    size = format_bytes(sum(spec.nbytes for spec in weights))
    rows = [
        ("format", f"version {manifest.version}, {format_bytes(facts['bytes'])}"),
        ("ranks", f"{facts['ranks']} ({'not compiled' if manifest.strategy is None else layout})"),
        ("model", f"{len(weights)} tensors, {facts['elements']:,} elements, {size}"),
        *(("optimizer", f"{o.kind}, state for {len(o.state)} parameters") for o in manifest.optimizers),
        *(("extra", f"{key} = {text}" if key else text) for key, text in facts["extra"].items()),
    ]
    if any(manifest.owners[Section.EXTRA]):
        rows.append(("", "(rank 0's; other ranks saved other values)"))
    if args.tensors:
        rows += [("tensor", f"{key} {spec['dtype']} {spec['shape']}") for key, spec in facts["tensors"].items()]
    for label, text in rows:
        print(f"{label:10} {_printable(text)}")


def _verify(checkpoint: Checkpoint, args: argparse.Namespace) -> None:
    total = sum(seal.size for seal in checkpoint.manifest.files)
    with _progress(total) as bar:
        checkpoint.verify(bar.update)
    print(f"{args.path} is intact: all checksums hold over {format_bytes(total)}.")


def _export(checkpoint: Checkpoint, args: argparse.Namespace) -> None:
    sizes = [checkpoint.specs[key].nbytes for key in exported(checkpoint).values()]
    with _progress(sum(sizes)) as bar:
        export_checkpoint(checkpoint, args.out, bar.update)
    print(f"Wrote {len(sizes)} tensors, {format_bytes(sum(sizes))}, to {args.out}.")
