"""Whose code a function is, which decides how closely its state is guarded, and which names it uses."""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import itertools
import sys
import sysconfig
import types
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

#: Traced code may find functions of ours under these names, among its globals.
SHADOWED = ("isinstance", "getattr", "hasattr", "range")

_FRAMEWORK = {"torch", "torchgen", "functorch", "sympy", "mpmath", "numpy", "typing_extensions", "autopar"}
_FAMILIAR = {"transformers", "peft", "accelerate", "huggingface_hub", "triton"}


class Author(Enum):
    """Whose code a Python module is, which decides how closely its state is guarded."""

    FRAMEWORK = auto()  # Python, torch and what runs under a trace: no part of the model
    FAMILIAR = auto()  # libraries whose globals are caches and registries: only their replacement counts
    INSTALLED = auto()  # guarded as far as its code runs
    USER = auto()  # also guarded where its code does not run, or runs eagerly


@functools.cache
def author_of(module: str | None) -> Author:
    """The author of a Python module. Torch and its like are known by name, wherever they are installed."""
    package = str(module).partition(".")[0]
    if package in _FRAMEWORK:
        return Author.FRAMEWORK
    if package in _FAMILIAR:
        return Author.FAMILIAR
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    if package in sys.stdlib_module_names and (not file or _is_pythons(Path(file))):
        return Author.FRAMEWORK
    if file and package != "__main__" and _is_installed(Path(file)):
        return Author.INSTALLED
    return Author.USER


def _is_pythons(file: Path) -> bool:
    return file.suffix != ".py" or file.is_relative_to(sysconfig.get_path("stdlib"))


def _is_installed(file: Path) -> bool:
    folder = file.parent.parent if file.stem == "__init__" else file.parent
    return any(folder.glob("*.dist-info"))


class Names(NamedTuple):
    """What a function's code mentions, that of the functions inside it included."""

    globals: tuple[str, ...]  # without the names of attributes: `output.loss` does not read the script's `loss`
    attributes: frozenset[str]  # and strings, which `getattr` may be given
    optional: frozenset[str]  # the strings, if it asks for attributes that may not exist
    imports: tuple[str, ...]
    #: Whether it may tell a symbolic size from a number other than through `isinstance`.
    asks_for_int: bool
    #: Whether it may tell a fake tensor from a real one by its exact class.
    asks_for_tensor: bool
    #: Whether it may read or clear the `.grad` of a tensor.
    asks_for_gradient: bool


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """Read a function's names from its bytecode."""
    steps = list(dis.get_instructions(code))
    inner = [names_in(constant) for constant in code.co_consts if inspect.iscode(constant)]
    used = [step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))]
    flat = (item for constant in code.co_consts for item in (constant if type(constant) is tuple else [constant]))
    strings = {item for item in flat if isinstance(item, str) and item.isidentifier()}
    matches = "type" in used or any(step.opname == "MATCH_CLASS" for step in steps)
    imports = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    if {"modules", "import_module", "__import__"}.intersection(code.co_names):
        imports += [item for item in code.co_consts if isinstance(item, str) and item in sys.modules]
    return Names(
        globals=tuple(dict.fromkeys([*used, *(name for names in inner for name in names.globals)])),
        attributes=frozenset({*code.co_names, *code.co_freevars, *strings}).union(
            *(names.attributes for names in inner)
        ),
        optional=frozenset(strings if {"getattr", "hasattr"}.intersection(used) else ()),
        imports=tuple(imports),
        asks_for_int=matches and any(_compares_with_int(*pair) for pair in itertools.pairwise(steps)),
        asks_for_tensor=("type" in used or "__class__" in code.co_names) and _compares_with_tensor(steps),
        asks_for_gradient="zero_grad" in code.co_names
        or any(_is_gradient(*pair) for pair in itertools.pairwise(steps)),
    )


def _is_gradient(owner: dis.Instruction, step: dis.Instruction) -> bool:
    """Whether this is the attribute `grad`, and not one of torch's functions of that name."""
    return step.opname.endswith("_ATTR") and step.argval == "grad" and owner.argval not in ("autograd", "func", "nn")


def _compares_with_int(step: dis.Instruction, following: dis.Instruction) -> bool:
    """Whether this loads the class `int` for another purpose than to call it."""
    is_called = "NULL" in step.argrepr or following.opname == "PUSH_NULL"
    return step.opname == "LOAD_GLOBAL" and step.argval == "int" and not is_called


def _compares_with_tensor(steps: list[dis.Instruction]) -> bool:
    """Whether the class of tensors or of parameters is compared with something, alone or at the end of a tuple."""
    steps = [step for step in steps if step.opname != "BUILD_TUPLE"]
    return any(
        step.opname in ("LOAD_GLOBAL", "LOAD_ATTR")
        and step.argval in ("Tensor", "Parameter")
        and following.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
        for step, following in itertools.pairwise(steps)
    )


def is_builtin(name: str) -> bool:
    """Whether a global that its module lacks is one of Python's own."""
    return type(vars(builtins).get(name)) in (type, types.BuiltinFunctionType)
