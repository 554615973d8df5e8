"""Reads a module's constructor to find out how it sets initial values, as far as its code shows.

A meta tensor has no values, and counts only some writes to it. What it does not count can only be read in the code.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType

from torch import Tensor, nn

from ..capture.guards.places import Cell
from ..capture.state import Slot
from ..torch_compat.modules import own_initialiser

_LIBRARIES = ("torch", "transformers", "peft")  # their initialisers repeat what their constructors do
_BY_TRANSFORMERS = {"post_init", "init_weights", "initialize_weights", "_init_weights"}
_IN_PLACE = {name for name in (*dir(nn.init), *dir(Tensor)) if name.endswith("_") and not name.startswith("_")} - {
    "requires_grad_",
    "share_memory_",
    "detach_",
}
_SKIPPED_ON_META = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}


@dataclass(frozen=True)
class Constructor:
    """The code that builds one class of module, apart from the initialisers that `compile` runs again."""

    #: The methods that initialise it, in order. None is `reset_parameters`; a name is given to `Module.apply`.
    steps: tuple[str | None, ...] = (None,)
    #: Every global and attribute that the rest of the code names.
    names: frozenset[str] = frozenset()
    #: The paths of the tensors that it assigns to a second place.
    tie_sources: frozenset[str] = frozenset()
    of_library: bool = False
    #: Whether it hands its layers to a function that its code does not name, such as an argument.
    delegates: bool = False
    #: Whether its `reset_parameters` was written for the meta device, to stand in for a constructor that skips it.
    resets_later: bool = False

    @property
    def writes(self) -> bool:
        return bool(self.names & _IN_PLACE)

    @property
    def writes_uncounted(self) -> bool:
        through_data = "data" in self.names and (self.writes or bool(self.names & {"weight", "bias"}))
        return self.delegates or through_data or bool(self.names & _SKIPPED_ON_META)

    def may_replace(self, layer: nn.Module) -> bool:
        """Whether it may have given a layer another tensor than the one that the layer made."""
        pretrained = isinstance(layer, nn.Embedding | nn.EmbeddingBag) and "from_pretrained" in self.names
        return pretrained or "Parameter" in self.names


def is_transformers_model(cls: type) -> bool:
    return hasattr(cls, "initialize_weights") and hasattr(cls, "_init_weights")


def constructor_of(cls: type[nn.Module]) -> Constructor:
    statements, reset = _statements(cls.__init__), own_initialiser(cls)
    ties = frozenset(_tie_sources(statements))
    repeated = {"reset_parameters", "_reset_parameters"} | (_BY_TRANSFORMERS if is_transformers_model(cls) else set())
    if _of_library(cls):
        return Constructor(names=_names(cls, repeated, _LIBRARIES[:1]), of_library=True)
    if reset and not _of_library(reset) and reset.__name__ not in _names(cls, repeated, _LIBRARIES):
        return Constructor(tie_sources=ties, resets_later=True)
    steps = (None,) if is_transformers_model(cls) else _steps(cls, statements)
    names = _names(cls, repeated | set(filter(None, steps)), _LIBRARIES)
    return Constructor(steps, names, ties, delegates=_delegates(cls.__init__, statements))


def _of_library(thing: object, libraries: tuple[str, ...] = _LIBRARIES) -> bool:
    module = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return (module or "").partition(".")[0] in libraries


def _names(cls: type, unread: set[str], libraries: tuple[str, ...]) -> frozenset[str]:
    """The names in the constructors of a class and its bases, and in the functions that those name in turn."""
    names, seen = set[str](), set[FunctionType]()
    pending = [vars(base).get("__init__") for base in cls.__mro__]
    while pending:
        function = pending.pop()
        function = inspect.unwrap(function) if isinstance(function, FunctionType | staticmethod) else None
        if not isinstance(function, FunctionType) or function in seen or _of_library(function, libraries):
            continue
        seen.add(function)
        names |= (own := set(_code_names(function.__code__)))
        pending += (Slot(Cell(cell), "").get() for cell in function.__closure__ or ())
        modules = [value for name in own if isinstance(value := function.__globals__.get(name), ModuleType)]
        scopes = [function.__globals__, *map(vars, cls.__mro__), *map(vars, modules)]
        pending += (scope.get(name) for scope in scopes for name in own - unread)
    return frozenset(names)


def _code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_names(constant)


@functools.lru_cache(256)
def _statements(function: FunctionType) -> list[ast.stmt]:
    """A method's body, with its first argument named `self`. Nothing if it is a library's, or has no source."""
    if _of_library(function):
        return []
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return []
    if not isinstance(definition, ast.FunctionDef):
        return []
    first = [argument.arg for argument in (*definition.args.posonlyargs, *definition.args.args)][:1]
    for node in ast.walk(definition):
        if isinstance(node, ast.Name) and node.id in first:
            node.id = "self"
    return definition.body


def _steps(cls: type, statements: list[ast.stmt]) -> tuple[str | None, ...]:
    """Find each unconditional `self.apply(self.method)` after which the constructor makes no more modules."""
    steps: list[str | None] = []
    for statement in statements:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("self"), "apply"), [ast.Attribute(ast.Name("self"), name)])):
                steps += (
                    [name] if isinstance(inspect.getattr_static(cls, name, None), FunctionType | staticmethod) else []
                )
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("self"), "reset_parameters" | "_reset_parameters"))):
                steps.append(None)
            case _ if any(map(_may_add_a_module, ast.walk(statement))):
                steps = [step for step in steps if step is None]
    return tuple(steps) if None in steps else (None, *steps)


def _may_add_a_module(node: ast.AST) -> bool:
    match node:
        case ast.Assign([ast.Attribute() | ast.Subscript()], ast.Call()) | ast.AnnAssign(value=ast.Call()):
            return True
        case ast.Call(ast.Attribute(attr="add_module" | "append" | "extend" | "insert") | ast.Name("setattr")):
            return True
    return False


def _delegates(function: Callable[..., object], statements: list[ast.stmt]) -> bool:
    """Whether a statement gives a part of `self` to a function that is a variable or comes out of a table."""
    variables = inspect.unwrap(function).__code__.co_varnames if statements else ()
    nodes = [node for statement in statements for node in ast.walk(statement)]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        match node:
            case ast.Expr(ast.Call(ast.Attribute(given, "apply"), [called]) | ast.Call(called, [given, *_])):
                is_variable = isinstance(called, ast.Name) and called.id in variables and called.id not in defined
                names = {part.id for part in ast.walk(given) if isinstance(part, ast.Name)}
                if (is_variable or isinstance(called, ast.Subscript)) and "self" in names:
                    return True
    return False


def _tie_sources(statements: list[ast.stmt]) -> Iterator[str]:
    for node in (node for statement in statements for node in ast.walk(statement)):
        match node:
            case ast.Assign([ast.Attribute()], ast.Attribute() as source):
                yield ast.unparse(source).removeprefix("self.").replace("[", ".").replace("]", "").replace("'", "")
