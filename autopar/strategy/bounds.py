"""Limits on a parsed or unparsed file, past which Python itself would overflow or never end."""

import re
import sys
from typing import Any

_DEEPEST = 100
_STRINGS_AND_COMMENTS = re.compile(r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#.*""")


def check_toml_keys(text: str) -> None:
    """Refuse a dotted key of very many parts, which takes tomllib quadratic time and memory."""
    for number, line in enumerate(_STRINGS_AND_COMMENTS.sub("", text).split("\n"), 1):
        if line.count(".") > _DEEPEST:
            raise ValueError(f"line {number} has a key of more than {_DEEPEST} parts")


def check_values(value: Any, name: str = "it", depth: int = 0) -> None:
    """Refuse deep nesting, and whole numbers that no float can hold."""
    if depth > _DEEPEST:
        raise ValueError(f"{name} is nested more than {_DEEPEST} deep")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} holds a number of more than 300 digits")
    if isinstance(value, dict):
        for key, item in value.items():
            check_values(item, key[:60], depth + 1)
    elif isinstance(value, list):
        for item in value:
            check_values(item, name, depth + 1)
