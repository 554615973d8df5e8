"""Sizes and times, as people type and read them."""

import re

MIB = 2**20
_PREFIXES = "kmgt"


def parse_bytes(text: str) -> int:
    """Read `80GiB`, `1.5 gb` or `4096`. KB, MB, GB and TB are decimal; K, M, G, T and KiB to TiB are binary."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:e\+?\d{1,2})?) *(?:([kmgt])(i?b?)|b|bytes)?", text.strip().lower())
    if match is None or float(match[1]) > 1e200:
        raise ValueError(f"{text!r} is not a size such as 80GiB")
    number, prefix, suffix = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(float(number) * (1000 if suffix == "b" else 1024) ** power)


def format_bytes(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{count / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB" if power else f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
