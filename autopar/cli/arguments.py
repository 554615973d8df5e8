"""The model, the example and the strategy, as the commands take them."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import Error, UsageError
from ..strategy.files import own_fields, read_fields
from ..strategy.options import CHOICES, MAX_RANKS, Strategy, from_fields, suggest

_EXAMPLE = "_autopar_example"  # the attribute in which a model carries the example that its factory returned
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MAX_TOKENS = 2**27


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds MODEL, --batch, --length, --world-size and --json."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="file.py:factory or module:factory, a function that returns the model or (model, example); "
        "or hf:NAME, a Hugging Face config by its name or folder, with no weights",
    )
    parser.add_argument("--batch", type=count, metavar="N", help="rows in one rank's batch (default: 2)")
    parser.add_argument("--length", type=count, metavar="N", help="tokens in a row (default: 128)")
    parser.add_argument("--world-size", "--ranks", type=count, default=2, metavar="N", help="ranks (default: 2)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_strategy_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds --strategy, and a flag for each field of `Strategy`."""
    group = parser.add_argument_group("strategy", "Flags override the file. docs/strategy.md describes each field.")
    group.add_argument("--strategy", type=Path, metavar="FILE", help="a strategy file, as `compile` takes it")
    for field in dataclasses.fields(Strategy):
        flag, options = "--" + field.name.replace("_", "-"), dict[str, Any](default=argparse.SUPPRESS)
        if field.default == ():
            options |= {"type": _names, "action": "extend", "metavar": "A,B"}
        elif isinstance(field.default, bool):
            options |= {"type": _value, "nargs": "?", "const": True, "metavar": "VALUE"}
            group.add_argument(f"--no-{flag[2:]}", dest=field.name, action="store_false", default=argparse.SUPPRESS)
        else:
            options |= {"type": _value, "metavar": "|".join(CHOICES.get(field.name, ["VALUE"]))}
        group.add_argument(
            flag, help=f"default: {field.default}" if field.default not in (None, ()) else None, **options
        )


def fields_from(args: argparse.Namespace) -> dict[str, Any]:
    """The fields that the file and the flags set."""
    flags = {field.name: getattr(args, field.name) for field in dataclasses.fields(Strategy) if field.name in args}
    if str(args.strategy).lower() == "auto":
        return {"auto": True} | flags
    written = own_fields(read_fields(args.strategy), str(args.strategy)) if args.strategy else {}
    return {**written, **flags}


def strategy_from(args: argparse.Namespace) -> Strategy:
    return from_fields(fields_from(args))


def count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MAX_RANKS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_RANKS}")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _value(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return _WORDS.get(text.lower(), text)


@dataclass(frozen=True)
class ModelFactory:
    """Builds the model that a command line names, in any process. Under `torch.device("meta")` it has no weights."""

    source: str  # "hf", a file's absolute path, or a module
    name: str
    folder: str  # where the command was given

    def __call__(self) -> nn.Module:
        if self.source == "hf":
            return _from_config(self.name)
        with _reported(f"Cannot import {self.source}"):
            factory = self._module()
        for part in self.name.split("."):
            if not hasattr(factory, part):
                raise UsageError(f"{self.source} has no {self.name!r}.{suggest(part, dir(factory))}")
            factory = getattr(factory, part)
        if isinstance(factory, nn.Module) or not callable(factory):
            raise UsageError(f"{self.name} is a {type(factory).__name__}. Name a function that builds the model.")
        with _reported(f"{self.name}() failed"):
            built = factory()
        model, example = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
        if not isinstance(model, nn.Module):
            raise UsageError(f"{self.name}() returned a {type(model).__name__}, not a model or (model, example).")
        if example is not None:
            vars(model)[_EXAMPLE] = example
        return model

    def _module(self) -> Any:
        is_file = self.source.endswith(".py")
        folder = os.path.dirname(self.source) if is_file else self.folder
        if folder not in sys.path:
            sys.path.insert(0, folder)  # as Python does for a script, so that its neighbours can be imported
        with torch.device("cpu"):  # what a module makes as it is imported outlasts this model
            if not is_file:
                return importlib.import_module(self.source)
            name = f"_autopar_model_{Path(self.source).stem}"
            spec: Any = importlib.util.spec_from_file_location(name, self.source)
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module


def model_factory(args: argparse.Namespace) -> ModelFactory:
    """A picklable function of no arguments that builds the model."""
    source, _, name = args.model.partition(":") if args.model.startswith("hf:") else args.model.rpartition(":")
    if not source or not name:
        raise UsageError(f"{args.model!r} names no model. Write file.py:factory, module:factory or hf:NAME.")
    if source.endswith(".py"):
        if not os.path.isfile(source):
            raise UsageError(f"There is no file {source}.")
        source = os.path.abspath(source)
    elif source == "hf" and os.path.exists(name):
        name = os.path.abspath(name)
    return ModelFactory(source, name, os.getcwd())


def example_for(args: argparse.Namespace, model: nn.Module) -> Any:
    """The example that the model's factory returned, or for a Hugging Face model a seeded batch with labels."""
    if (example := vars(model).pop(_EXAMPLE, None)) is not None:
        if args.batch or args.length:
            raise UsageError("--batch and --length have no effect, since the factory returns an example.")
        return example
    config: Any = getattr(model, "config", None)
    rows, generator = args.batch or 2, torch.Generator().manual_seed(0)
    if getattr(model, "main_input_name", None) == "pixel_values":
        if args.length:
            raise UsageError("--length has no effect on a model of images.")
        size = getattr(config, "image_size", 224)
        shape = (rows, config.num_channels, *(size if isinstance(size, list | tuple) else (size, size)))
        labels = torch.randint(config.num_labels, (rows,), generator=generator)
        return {"pixel_values": torch.randn(shape, generator=generator), "labels": labels}
    if getattr(model, "main_input_name", None) != "input_ids":
        raise UsageError(
            f"autopar cannot make up a batch for {args.model}. Use a factory that returns (model, example)."
        )
    config = config.get_text_config()
    length = args.length or min(128, getattr(config, "max_position_embeddings", 128))
    if rows * length > _MAX_TOKENS:
        raise UsageError(f"A batch of {rows} x {length} tokens is over the limit of {_MAX_TOKENS:,} for one rank.")
    tokens = torch.randint(config.vocab_size, (rows, length), generator=generator)
    classifies = type(model).__name__.endswith("ForSequenceClassification")
    labels = torch.randint(config.num_labels, (rows,), generator=generator) if classifies else tokens.clone()
    return {"input_ids": tokens, "labels": labels}


def _from_config(name: str) -> nn.Module:
    """Build a Hugging Face model from its config, in training mode and with float32 weights for an optimizer."""
    try:
        with torch.device("cpu"):
            import transformers
    except ImportError:
        raise UsageError("hf: models need transformers. Install autopar's `hf` extra.") from None
    with _reported(f"Cannot build hf:{name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.use_cache = False
        heads = (
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
            transformers.MODEL_FOR_MASKED_LM_MAPPING,
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
        )
        classes = [getattr(transformers, c, None) for c in config.architectures or () if not c.endswith("Model")]
        classes += [head[type(config)] for head in heads if type(config) in head]
        for cls in filter(None, classes):
            return (cls[0] if isinstance(cls, tuple) else cls)(config).float().train()
    raise UsageError(f"hf:{name} has no head that computes a loss. Use a factory that returns (model, example).")


@contextlib.contextmanager
def _reported(what: str) -> Iterator[None]:
    """Turn a failure of other people's code in this block into a one-line `UsageError`: it is the user's to mend."""
    try:
        yield
    except Error:
        raise
    except (Exception, SystemExit) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise UsageError(f"{what}: {type(error).__name__}: {first_line}") from error
