"""What the cost model knows about a machine: presets from published figures, and files that calibration writes."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..errors import UsageError
from ..strategy.files import read_fields
from ..strategy.options import suggest
from ..strategy.units import parse_bytes

__all__ = ["PRESETS", "Hardware", "Link", "as_hardware", "default_hardware"]


@dataclass(frozen=True)
class Link:
    """One rank's connection to the others. Times are in seconds."""

    bandwidth: float  # bytes a second, in each direction
    latency: float  # of one hop
    message_seconds: float = 0  # what posting one message takes from computation
    byte_seconds: float = 0  # what each byte sent takes from it, where the same cores do both

    def __post_init__(self) -> None:
        _check_numbers(self)


@dataclass(frozen=True)
class Hardware:
    """One rank's device and links. Rates are those that kernels reach, not the peaks."""

    name: str
    device: str  # "cpu", or the accelerator's type
    memory: int  # bytes
    float32_flops: float  # a second, in matrix products and convolutions
    half_flops: float  # the same in bfloat16 and float16
    attention_share: float  # of those rates, in fused attention
    memory_bandwidth: float  # bytes read and written in a second
    update_bandwidth: float  # the same in a fused optimizer, which allocates nothing
    op_seconds: float  # the least that an op takes
    node_size: int
    intra: Link  # to the ranks of the same node
    inter: Link  # to the others
    exp_seconds: float = 0  # what an exponential or the like adds for each element
    communicator_memory: int = 2**29  # bytes that an accelerator's backend takes for each communicator; assumed
    host_link_bandwidth: float = 25e9  # bytes a second between an accelerator and host memory, in each direction
    host_update_bandwidth: float = 20e9  # bytes that an optimizer on the host reads and writes in a second; assumed

    def __post_init__(self) -> None:
        _check_numbers(self)
        if not re.fullmatch(r"[a-z0-9]+(:\d+)?", self.device):
            raise UsageError(f"device={self.device!r} must be a type of device, such as 'cpu' or 'cuda'.")
        if not self.name.isprintable():  # it is written into reports, and the comments of strategy files
            raise UsageError(f"name={self.name!r} must be one line of printable text.")

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(dataclasses.asdict(self), indent=2) + "\n", encoding="utf-8")


HardwareLike = Hardware | str | os.PathLike[str]
_EXTREME = 1e50  # longer times, or rates below its inverse, could add up to infinity


def _check_numbers(record: Link | Hardware) -> None:
    for field in dataclasses.fields(record):
        value, may_be_0 = getattr(record, field.name), field.name.endswith(("seconds", "latency", "_memory"))
        if field.type in ("int", "float"):
            number = type(value) is int or (field.type == "float" and isinstance(value, float))
            if not (number and value < math.inf and (value >= 0 if may_be_0 else value > 0)):
                kind = "a whole number" if field.type == "int" else "a number"
                raise UsageError(f"{field.name}={value!r} must be {kind}{', 0 or more' if may_be_0 else ' above 0'}.")
            if value > _EXTREME if may_be_0 else value < 1 / _EXTREME:
                raise UsageError(f"{field.name}={value!r} is beyond any machine. Figures are in bytes and seconds.")
        elif type(value).__name__ != field.type:
            raise UsageError(f"{field.name}={value!r} must be a {field.type}.")


# The shares of a published peak that large kernels and transfers are assumed to reach. They are not measurements.
_COMPUTE, _TRAFFIC = 0.7, 0.8


def _gpu(
    name: str, float32: float, half: float, attention: float, hbm: float, nvlink: float, nic: float, pcie: float
) -> Any:
    """Presets for a node of eight GPUs with 80 GB each, on each of three networks. Latencies are assumed."""
    intra = Link(_TRAFFIC * nvlink, 2e-6, 5e-6)
    networks = {
        "infiniband": Link(_TRAFFIC * nic, 5e-6, 5e-6),
        "ethernet": Link(_TRAFFIC * 100e9 / 8 / 8, 30e-6, 5e-6),  # one 100 Gbit/s port for the node
        "nvlink": intra,  # every GPU under one switch fabric
    }
    rates = (_COMPUTE * float32, _COMPUTE * half, attention / (_COMPUTE * half), _TRAFFIC * hbm, _TRAFFIC * hbm)
    presets = {
        f"{name}-{network}": Hardware(
            f"{name}-{network}", "cuda", 80 * 10**9, *rates, 4e-6, 8, intra, inter, host_link_bandwidth=_TRAFFIC * pcie
        )
        for network, inter in networks.items()
    }
    return {name: presets[f"{name}-infiniband"], **presets}


_LOOPBACK = Link(2e9, 1e-4, 5e-5, 4e-10)

PRESETS: dict[str, Hardware] = {
    # Peaks without sparsity, from NVIDIA's datasheets of the H100 SXM and the A100 80GB SXM. Network cards, one for
    # each GPU, from those of the DGX H100 and DGX A100. Attention from the FlashAttention-2 paper (Dao, 2023).
    **_gpu("h100", float32=67e12, half=989e12, attention=335e12, hbm=3.35e12, nvlink=450e9, nic=400e9 / 8, pcie=64e9),
    **_gpu(
        "a100", float32=19.5e12, half=312e12, attention=225e12, hbm=2.039e12, nvlink=300e9, nic=200e9 / 8, pcie=32e9
    ),
    # Round figures for one core of a server, with 10 Gbit/s between machines. Calibrate for better ones.
    "cpu": Hardware(
        "cpu", "cpu", 4 * 2**30, 80e9, 80e9, 0.5, 15e9, 20e9, 4e-6, 8, _LOOPBACK, replace(_LOOPBACK, bandwidth=1.1e9)
    ),
}


def default_hardware(device: torch.device | str = "cpu") -> Hardware:
    """The preset for a kind of device. It is the same on every rank, and asks the device nothing."""
    return PRESETS["cpu" if torch.device(device).type in ("cpu", "meta") else "h100"]


def as_hardware(hardware: HardwareLike) -> Hardware:
    """Return the `Hardware` given as itself, a preset's name, or the path of a file that `autopar calibrate` writes."""
    if isinstance(hardware, Hardware):
        return hardware
    if not isinstance(hardware, str | os.PathLike):
        raise UsageError(f"hardware is a preset's name or the path of a hardware file, not {hardware!r}.")
    name, path = os.fspath(hardware).strip().lower(), Path(hardware)
    if name in PRESETS:
        return PRESETS[name]
    if not path.suffix:
        raise UsageError(
            f"{os.fspath(hardware)!r} is no hardware preset.{suggest(name, PRESETS)} The presets are "
            f"{', '.join(PRESETS)}; `autopar calibrate` writes a file for this machine."
        )
    fields = read_fields(path, "hardware")
    try:
        for key in ("memory", "communicator_memory"):
            if isinstance(fields.get(key), str | float):
                fields[key] = parse_bytes(str(fields[key]))
        if isinstance(fields.get("device"), str):
            fields["device"] = fields["device"].strip().lower()
        fields |= {key: _build(Link, fields[key]) for key in ("intra", "inter") if isinstance(fields.get(key), dict)}
        return _build(Hardware, fields)
    except (UsageError, ValueError) as error:
        raise UsageError(f"Cannot read the hardware file {str(path)!r}: {error}") from None


def _build(record: Any, given: dict[str, Any]) -> Any:
    known = {field.name: field.default is dataclasses.MISSING for field in dataclasses.fields(record)}
    for name in given.keys() - known.keys():
        raise UsageError(f"{name!r} is not a field.{suggest(name, known)}")
    if missing := [name for name, needed in known.items() if needed and name not in given]:
        raise UsageError(f"it lacks {', '.join(missing)}.")
    return record(**given)
