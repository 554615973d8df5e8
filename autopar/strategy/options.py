"""`Strategy` and the rules that its fields obey."""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from ..errors import StrategyError
from .units import parse_bytes

MAX_STREAMS = 16
MAX_RANKS = 2**20
MAX_MICROBATCHES = 4096
MAX_TENSOR = 256
MAX_CONTEXT = 1024
MAX_EXPERT = 1024
MAX_ACCUMULATION = 2**16
#: The fields that split layers among ranks which keep their own batches.
GROUPS = ("tensor", "expert")
#: The fields that an automatic strategy takes as "auto".
_LEFT_TO_THE_SEARCH = {"pipeline", "shared_batch", "recompute", *GROUPS}

CHOICES = {
    "partition": ("rows", "greedy_even", "use_order"),
    "recompute": ("auto", "none", "selective", "full"),
    "backend": ("eager", "inductor"),
    "context_exchange": ("auto", "keys", "heads"),
    "assumed_optimizer": ("adamw", "adamw-foreach", "sgd", "sgd-momentum"),
}
OFFLOADS = ("optimizer", "weights", "activations")
DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
}
_INTEGERS = {
    "zero": (0, 3),
    "shard_degree": (2, MAX_RANKS),
    "prefetch": (0, 1024),
    "grad_streams": (1, MAX_STREAMS),
    "param_streams": (1, MAX_STREAMS),
    "tensor": (1, MAX_TENSOR),
    "context": (1, MAX_CONTEXT),
    "expert": (1, MAX_EXPERT),
    "pipeline": (1, MAX_RANKS),
    "microbatches": (1, MAX_MICROBATCHES),
    "stages_per_rank": (1, 64),
    "assumed_accumulation": (1, MAX_ACCUMULATION),
}


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, if one is near."""
    near = difflib.get_close_matches(str(word).lower(), list(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


@dataclass(frozen=True, kw_only=True, repr=False)
class Strategy:
    """How to spread training over ranks. `docs/strategy.md` describes each field."""

    zero: int = 1
    shard_degree: int | None = None
    partition: str = "rows"
    grad_bucket_mb: float = 8
    param_bucket_mb: float = 8
    overlap: bool = True
    prefetch: int = 1
    grad_streams: int = 1
    param_streams: int = 1
    hierarchical: bool | int = False
    compute_dtype: torch.dtype | str | None = None
    reduce_dtype: torch.dtype | str | None = None
    recompute: str = "auto"
    recompute_layers: Sequence[str] = ()
    memory_limit: int | str | None = None
    offload: Sequence[str] = ()
    tensor: int = 1
    shared_batch: bool = False
    context: int = 1
    context_exchange: str = "auto"
    expert: int = 1
    pipeline: int = 1
    schedule: str | os.PathLike[str] | None = None
    microbatches: int | None = None
    stages_per_rank: int | None = None
    cuts: Sequence[str] = ()
    outputs: Sequence[str] = ()
    opaque: Sequence[str] = ()
    backend: str = "eager"
    passes: Sequence[str] = ()
    timeout: float = 600
    validate: bool = True
    assumed_optimizer: str = "adamw"
    assumed_accumulation: int = 1

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _normalise(field.name, value))
        if self.context > 1:
            object.__setattr__(self, "shared_batch", True)
        self._refuse_idle_options()

    @staticmethod
    def auto(**fixed: Any) -> Strategy:
        """The fastest strategy with these fields that fits.

        What restricts a script counts only if its field is `"auto"`: `pipeline`, `shared_batch`, `tensor` and `expert`.
        The last two also count if nothing else fits.
        """
        return from_fields({"auto": True, **fixed})

    def _refuse_idle_options(self) -> None:
        for what, least, stages in (("weights", 3, "3"), ("optimizer", 1, "1, 2 or 3")):
            if what in self.offload and self.zero < least:
                raise StrategyError(f"To offload the {what}, set zero={stages}. It works on one rank too.")
        needs = (
            (self.zero >= 1, "zero=1, 2 or 3", ("shard_degree", "partition", "param_bucket_mb", "param_streams")),
            (self.zero == 3, "zero=3", ("prefetch",)),
            (recomputes_layers(self), "recompute='selective' or 'full'", ("recompute_layers",)),
            (self.overlap, "overlap=True", ("grad_streams", "param_streams", "prefetch")),
            (self.tensor > 1 or self.context > 1, "tensor=2 or more", ("shared_batch",)),
            (self.context > 1, "context=2 or more", ("context_exchange",)),
            (self.pipeline > 1, "pipeline=2 or more", ("schedule", "microbatches", "stages_per_rank", "cuts")),
        )
        given = self.to_dict()
        for met, requirement, names in needs:
            for name in names:
                if not met and name in given:
                    raise StrategyError(
                        f"{name}={given[name]!r} has no effect without {requirement}. Set that, or leave {name} out."
                    )

    def to_dict(self) -> dict[str, Any]:
        """The fields that differ from their defaults, as JSON or TOML can hold them."""
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if getattr(self, f.name) != f.default}
        if self.context > 1:  # which implies it
            del values["shared_batch"]
        return {name: _plain(value) for name, value in values.items()}

    def __repr__(self) -> str:
        return f"Strategy({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


@dataclass(frozen=True, kw_only=True, repr=False)
class AutoStrategy(Strategy):
    """What `Strategy.auto` returns. The fields that are not pinned show their defaults until a search replaces it."""

    pinned: frozenset[str] = frozenset()
    any_pipeline: bool = False
    any_sharing: bool = False
    any_degree: frozenset[str] = frozenset()  # those of `GROUPS` that are "auto"

    def __post_init__(self) -> None:
        """Normalise the pinned fields, and refuse those that would be idle whatever the search chose."""
        fixed: dict[str, Any] = {name: getattr(self, name) for name in self.pinned}
        widest = {"zero": 3, "recompute": "full", "pipeline": 2 if self.any_pipeline else 1}
        if self.any_sharing:
            widest["context"] = 2
        elif fixed.get("shared_batch") is True and not self.pinned & {"tensor", "context"}:
            raise StrategyError(
                "shared_batch=True does not say how many ranks share a batch. Pin tensor or context too, or let the "
                "search decide with shared_batch='auto'."
            )
        example = from_fields(widest | fixed)
        for name in fixed:
            object.__setattr__(self, name, getattr(example, name))
        object.__setattr__(self, "shared_batch", self.any_sharing or example.shared_batch)

    @property
    def outputs_wait_for_pipeline(self) -> bool:
        """Whether `outputs` only says what a pipeline must return, so that without one a call returns all."""
        return self.any_pipeline and not self.shared_batch

    def fixed(self) -> dict[str, Any]:
        return {name: _plain(getattr(self, name)) for name in sorted(self.pinned)}

    def to_dict(self) -> dict[str, Any]:
        allowed = {"pipeline": self.any_pipeline, "shared_batch": self.any_sharing}
        allowed |= {name: name in self.any_degree for name in GROUPS}
        return {"auto": True, **self.fixed(), **{name: "auto" for name in allowed if allowed[name]}}

    def __repr__(self) -> str:
        return f"Strategy.auto({', '.join(f'{k}={v!r}' for k, v in self.to_dict().items() if k != 'auto')})"


def recomputes_layers(strategy: Strategy) -> bool:
    """Whether backward runs layers again from their inputs, whatever that costs."""
    return strategy.recompute in ("selective", "full")


def sharers_of(strategy: Strategy) -> int:
    """The number of consecutive ranks that feed one batch."""
    if isinstance(strategy, AutoStrategy) and strategy.any_sharing:
        raise StrategyError(
            "With shared_batch='auto', which ranks share a batch is known only after the search. Compile the model "
            "first, and give that to autopar.data_parallel; or have `autopar plan --auto` write the strategy out."
        )
    return strategy.tensor * strategy.context if strategy.shared_batch else 1


def offloads_state(strategy: Strategy) -> bool:
    """Whether updates run in host memory. They run where the weights are, so offloading those implies it."""
    return "optimizer" in strategy.offload or "weights" in strategy.offload


def from_fields(fields: Mapping[str, Any]) -> Strategy:
    """Make a strategy from its fields.

    With `auto = true` among them, the others are pinned and the rest is searched.
    """
    known, fields = [field.name for field in dataclasses.fields(Strategy)], dict(fields)
    if not isinstance(auto := fields.pop("auto", False), bool):
        raise StrategyError(f"auto={auto!r} is not allowed: auto must be True or False.")
    for name in fields:
        if name not in known:
            hint = suggest(name, known) or f" The fields are {', '.join(known)}."
            raise StrategyError(f"{name!r:.200} is not a field of Strategy.{hint}")
    if not auto:
        return Strategy(**fields)
    left = {name for name, value in fields.items() if str(value).strip().lower() == "auto"}
    left &= _LEFT_TO_THE_SEARCH
    fields = {name: value for name, value in fields.items() if name not in left}
    return AutoStrategy(
        **fields,
        pinned=frozenset(fields),
        any_pipeline="pipeline" in left,
        any_sharing="shared_batch" in left,
        any_degree=frozenset(left.intersection(GROUPS)),
    )


def _plain(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return list(value) if isinstance(value, tuple) else value


def _normalise(name: str, value: Any) -> Any:
    """The field's value in its one stored form."""

    def refuse(allowed: str) -> NoReturn:
        raise StrategyError(f"{name}={value!r:.200} is not allowed: {name} must be {allowed}")

    word = value.strip().lower() if isinstance(value, str) else None
    whole = type(value) is int
    number = whole or (isinstance(value, float) and math.isfinite(value))
    if name in CHOICES:
        if word not in CHOICES[name]:
            refuse(f"one of {', '.join(map(repr, CHOICES[name]))}.{suggest(value, CHOICES[name])}")
        return word
    if name in _INTEGERS:
        low, high = _INTEGERS[name]
        if word == "auto":
            allowing = "shared_batch" if name == "context" else name
            asked = f"{allowing}='auto'" if allowing in _LEFT_TO_THE_SEARCH else ""
            refuse(f"a number. To search it, use Strategy.auto({asked}), or --auto.")
        if not (whole and low <= value <= high):
            refuse("0, 1, 2 or 3." if name == "zero" else f"a whole number from {low} to {high}.")
    elif name.endswith("_dtype"):
        dtype = DTYPES.get(word.removeprefix("torch.")) if word else value
        if dtype not in DTYPES.values():
            refuse("'float32', 'bfloat16', 'float16' or None.")
        return dtype
    elif name.endswith("_mb"):
        if not (number and value >= 0):
            refuse("a number of MiB, or 0 for one tensor in each bucket.")
    elif name == "timeout":
        if not (number and 0 < value <= 10**7):
            refuse("a number of seconds above 0 and at most 10,000,000.")
    elif name in ("overlap", "validate", "shared_batch"):
        if not isinstance(value, bool):
            searched = " To search it, use Strategy.auto() or --auto." * (name == "shared_batch" and word == "auto")
            refuse(f"True or False.{searched}")
    elif name == "hierarchical":
        if not (isinstance(value, bool) or (whole and value >= 2)):
            refuse("False, True (nodes as the launcher reports them) or the number of ranks in a node, 2 or more.")
    elif name == "memory_limit":
        try:
            size = parse_bytes(str(value))
        except ValueError:
            size = 0
        if size <= 0:
            refuse("a number of bytes above 0, or a size such as '80GiB'.")
        return size
    elif name == "schedule":
        if not isinstance(value, str | os.PathLike) or "\0" in os.fspath(value):
            refuse("a schedule's name or the path of a CSV file.")
        return os.fspath(value)
    elif name == "offload":
        words = [str(item).strip().lower() for item in value] if isinstance(value, list | tuple) else [value]
        if not isinstance(value, list | tuple) or not set(words) <= set(OFFLOADS):
            unknown = next((word for word in words if word not in OFFLOADS), value)
            hint = f" Write [{value!r}]." if word in OFFLOADS else suggest(unknown, OFFLOADS)
            refuse(f"a list of any of {', '.join(map(repr, OFFLOADS))}.{hint}")
        return tuple(what for what in OFFLOADS if what in words)
    else:
        if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
            refuse("a list of names.")
        if len(set(value)) < len(value):
            refuse("a list of names, none of them twice.")
        return tuple(value)
    return value
