"""Strategies given as dicts, and as TOML, JSON or YAML files."""

import io
import json
import os
import tomllib
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import StrategyError
from .bounds import check_toml_keys, check_values
from .foreign import translate
from .options import Strategy, from_fields

MAX_FILE_BYTES = 2**20

StrategyLike = Strategy | Mapping[str, Any] | str | os.PathLike[str]


def as_strategy(strategy: StrategyLike) -> Strategy:
    if isinstance(strategy, Strategy):
        return strategy
    if isinstance(strategy, Mapping):
        return from_fields(own_fields(strategy, "This configuration"))
    if isinstance(strategy, str) and strategy.strip().lower() == "auto":
        return Strategy.auto()
    if isinstance(strategy, str | os.PathLike):
        return from_fields(own_fields(read_fields(Path(strategy)), str(strategy)))
    raise StrategyError(
        f"A strategy is a Strategy, a dict, 'auto' or the path of a TOML, JSON or YAML file, not {strategy!r}."
    )


def own_fields(settings: Mapping[str, Any], source: str) -> Mapping[str, Any]:
    """Return the fields of `Strategy` that settings stand for, which may be DeepSpeed's or Accelerate's."""
    if (translation := translate(settings, lambda name: read_fields(Path(name)))) is None:
        return settings
    strategy = from_fields(translation.fields)
    if left := str(translation):
        warnings.warn(f"{source} is read as {strategy}. These of its settings are not applied:\n{left}", stacklevel=4)
    return translation.fields


def read_fields(path: Path, kind: str = "strategy") -> dict[str, Any]:
    """The fields in a file. Keys ignore letter case, and may stand under one heading, named for the `kind`."""
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".json", ".yaml", ".yml"):
        raise StrategyError(f"{str(path)!r} is not a {kind} file: its name must end in .toml, .json or .yaml.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError("it is larger than the limit of 1 MiB")
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
        content = _parse(text, suffix)
        check_values(content)
        if not text.strip():  # as `autopar plan --auto > FILE` leaves it when nothing fits
            warnings.warn(f"{path} is empty, so it sets no field. Did the command that wrote it fail?", stacklevel=2)
        while isinstance(content, dict) and list(content := _fields(content.items())) == [kind]:
            content = content[kind]
        if not isinstance(content, dict):
            raise ValueError("it must hold a table of fields")
    except (OSError, ValueError, RecursionError) as error:
        raise StrategyError(f"Cannot read the {kind} file {str(path)!r}: {error}") from None
    return content


def _parse(text: str, suffix: str) -> Any:
    if suffix == ".json":
        return json.loads(text, object_pairs_hook=_fields)
    if suffix == ".toml":
        check_toml_keys(text)
        return tomllib.loads(text)
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            return _fields((str(key), value) for key, value in self.construct_pairs(node, deep))

    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):  # they can nest without bound
            raise ValueError("it refers to an anchor; write that value out")
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def _fields(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        name = key.strip().lower().replace("-", "_")
        if name in fields:
            raise ValueError(f"it sets {name} twice")
        fields[name] = value
    return fields
