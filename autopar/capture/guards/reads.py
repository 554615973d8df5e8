"""Finds out what a model's code reads while it is traced, and where it might not do what it does eagerly."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, Protocol

import torch
from torch import Tensor

from ...torch_compat import interception
from ...torch_compat.operators import schema_of
from ...torch_compat.symbols import expression_of
from ...torch_compat.tracing import FOLDED_ELEMENTS, OperatorMode, is_fake, is_tracing, outside_tracing
from ..twins import written_tensors
from ..untraceable import Untraceable, line_of, what_it_does
from .authors import Author, Names, author_of, names_in
from .chunks import chunk_range, only_calls_range
from .execution import at_full_speed, observing
from .snapshot import SMALL, Snapshot

_SEEDING = ("seed", "seed_all", "manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all")
#: Of the `random` module's functions, only those that draw from the operating system are written in Python.
_ENTROPY = ("random", "getrandbits", "randbytes")
#: The modules of Python and torch in which some functions are of interest.
_FLEX = "torch.nn.attention.flex_attention"
_TELLING = ("os", "random", "torch", "torch.random", "torch.cuda.random", _FLEX)
_DEVICE = torch.ops.prim.device.default
_EXAMPLES = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


class TraceLocation(Protocol):
    """Tells which module a trace is in, and whether it is in backward."""

    @property
    def path(self) -> str | None:
        """The module that runs, or None if what runs now is not traced."""

    @property
    def backward(self) -> bool: ...

    def alike(self, path: str) -> list[str]:
        """The modules that would fail as this one does."""


class Reads:
    """Extends `snapshot` by each piece of state just before the traced code can touch it.

    With `compiling`, `torch.compiler.is_compiling()` is true for all callers, and not for familiar libraries alone.
    `integers` are the symbols that stand for integer arguments.
    """

    def __init__(
        self, snapshot: Snapshot, place: TraceLocation, symbolic: bool, compiling: bool, integers: Collection[Any] = ()
    ) -> None:
        self._integers = set(integers)
        self._snapshot, self._place, self._symbolic, self._compiling = snapshot, place, symbolic, compiling
        self._code: dict[tuple[int, str], tuple[CodeType, dict[str, Any]]] = {}
        self._variables: set[tuple[str, str]] = set()
        self._values: dict[Tensor, str] = {}
        self._real: dict[Tensor, None] = {}  # the small real tensors that operators were given
        self._names: set[str] = set()  # the attributes that `getattr` and `hasattr` were given
        self._shadowed: list[tuple[dict[str, Any], str]] = []
        self._real_ranges: set[int] = set()  # the scopes in which `range` must stay the class
        #: The first sign that the code took another path than it does eagerly.
        self.detour: Untraceable | None = None
        #: The modules that were told that nothing is compiling.
        self.asked_if_compiling: set[str] = set()
        #: What the code of custom backward functions and of tensors' hooks names.
        self.names_in_backward: set[str] = set()
        self.may_draw = False
        self._default_dtype = torch.get_default_dtype()

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """A block in which `is_compiling` and `Tensor.tolist` are intercepted. Enter this before the tracer."""
        with interception.compiling_questions(self._is_compiling), interception.list_conversions(self._to_list):
            yield

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """A block in which operators, starting functions and exceptions are observed. Enter this inside the tracer."""
        try:
            with _Operators(self._operator), observing(_is_of_interest, self._started, self._raised):
                yield
        finally:
            for scope, name in self._shadowed:
                del scope[name]

    def extend(self, snapshot: Snapshot) -> None:
        """Make another snapshot guard all that was read."""
        for (_, path), (code, scope) in self._code.items():
            snapshot.add_code(code, scope, path)
        for name in self._names:
            snapshot.add_name(name)
        for name, path in self._variables:
            snapshot.add_variable(name, path)
        for tensor, path in self._values.items():
            snapshot.add_values(tensor, path)

    def _stop(self, why: str, frame: FrameType | None = None) -> Untraceable:
        """Note a reason as a detour, since the model may catch it, and return it."""
        reason = Untraceable(self._place.alike(self._place.path or ""), why, line_of(frame or sys._getframe()))
        self.detour = self.detour or reason
        return reason

    def _started(self, frame: FrameType) -> None:
        path, code, scope = self._place.path, frame.f_code, frame.f_globals
        if path is None:
            return
        author = author_of(scope.get("__name__"))
        if author is Author.FRAMEWORK:
            self._framework_started(frame, path)
        elif code.co_name == "<module>":
            self._snapshot.saw_an_import = True
        elif ((id(code), path) not in self._code or self._place.backward) and not _is_importing(frame):
            self._code[id(code), path] = code, scope
            names = names_in(code)
            self.names_in_backward.update(names.attributes if self._place.backward else ())
            self.may_draw |= "random" in names.attributes
            if author is not Author.FAMILIAR:
                self._snapshot.add_code(code, scope, path)
                if "default_generator" in names.attributes:
                    raise self._stop("uses torch's random generator itself", frame)
                if self._symbolic and names.asks_for_int:
                    raise self._stop("may ask for the type of a size that changes", frame)
                if names.asks_for_tensor:
                    raise self._stop("may ask for a tensor's exact class", frame)
            if author is Author.USER:
                if {"globals", "eval", "exec"}.intersection(names.globals) - scope.keys():
                    raise self._stop("may read globals that its code does not name", frame)
                if names.asks_for_gradient and not self._place.backward:
                    raise self._stop("may use a weight's .grad", frame)
                self._shadow(scope, names, "getattr", functools.partial(self._by_name, getattr))
                self._shadow(scope, names, "hasattr", functools.partial(self._by_name, hasattr))
            if self._symbolic:
                self._shadow(scope, names, "isinstance", _isinstance)
                self._shadow_range(scope, names, code)

    def _shadow_range(self, scope: dict[str, Any], names: Names, code: CodeType) -> None:
        if not only_calls_range(code):  # as in `isinstance(x, range)`
            self._real_ranges.add(id(scope))
            if scope.get("range") is chunk_range:
                scope["range"] = range
        elif id(scope) not in self._real_ranges:
            self._shadow(scope, names, "range", chunk_range)

    def _shadow(self, scope: dict[str, Any], names: Names, name: str, function: Callable[..., Any]) -> None:
        if name in names.globals and name not in scope:
            scope[name] = function
            self._shadowed.append((scope, name))

    def _by_name(self, read: Callable[..., Any], owner: Any, name: str, /, *default: Any) -> Any:
        if is_tracing() and isinstance(name, str) and name not in self._names:
            self._names.add(name)
            self._snapshot.add_name(name)
            self.names_in_backward.update([name] if self._place.backward else ())
        return read(owner, name, *default)

    def _framework_started(self, frame: FrameType, path: str) -> None:
        module, code = frame.f_globals["__name__"], frame.f_code
        if module == "os":
            if code.co_qualname == "_Environ.__getitem__" and _is_the_models(frame) and not _is_importing(frame):
                self._variables.add((frame.f_locals["key"], path))
        elif module == "torch":
            if code.co_name == "__repr__" and code.co_qualname.startswith("Sym") and self._text_matters(frame):
                self._stop("turns a size that changes into text", frame)
        elif module == _FLEX:  # its masks hold functions, and its kernel is compiled for them
            if code.co_name in ("flex_attention", "create_block_mask"):
                raise self._stop("uses flex_attention", frame)
        elif module == "random":
            unseeded = code.co_name in _ENTROPY or (code.co_name == "seed" and frame.f_locals.get("a") is None)
            if unseeded and not _is_importing(frame):
                raise self._stop("draws from the operating system's randomness", frame)
        elif code.co_name in _SEEDING and not self._place.backward:  # a backward that draws is refused anyway
            raise self._stop("sets the random generator", frame)

    def _text_matters(self, frame: FrameType) -> bool:
        """Whether the model may use a symbol's text. Familiar libraries put sizes into messages, but no more."""
        if self._integers and self._integers & expression_of(frame.f_locals["self"]).free_symbols:
            packages = (str(caller.f_globals.get("__name__")).partition(".")[0] for caller in _callers(frame.f_back))
            return next((name for name in packages if name not in sys.stdlib_module_names), "torch") != "torch"
        return _is_the_models(frame)

    def _raised(self, frame: FrameType, error: BaseException) -> None:
        """Note as a detour an exception that tracing may have caused.

        Fake tensors and symbolic sizes raise errors that real ones do not, and the code may handle them.
        """
        if isinstance(error, Untraceable):  # a bare `except` would swallow it
            self.detour = self.detour or error
        if self.detour or self._place.path is None or author_of(frame.f_globals.get("__name__")) is Author.FRAMEWORK:
            return
        of_tracing = isinstance(error, RuntimeError) or (isinstance(error, TypeError) and "Sym" in str(error))
        if of_tracing and not _is_importing(frame):
            self._stop(f"{what_it_does(error)} while it is traced", frame)

    def _is_compiling(self, original: Callable[[], bool]) -> bool:
        if not is_tracing():
            return original()
        caller = sys._getframe(2)
        while caller.f_back and caller.f_code.co_name == "is_compiling":  # one of torch's older names for it
            caller = caller.f_back
        if _wraps_a_context_variable(caller.f_back):  # for compilers it has a plain global, which does not nest
            return False
        if self._compiling or author_of(caller.f_globals.get("__name__")) in (Author.FRAMEWORK, Author.FAMILIAR):
            return True
        self.asked_if_compiling.add(self._place.path or "")
        return False

    def _to_list(self, original: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        if is_tracing() and self._place.path is not None and not is_fake(tensor):
            self._read_values([tensor])
        return original(tensor)

    def _operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        if torch.get_default_dtype() is not self._default_dtype:  # a node does not record it
            torch.set_default_dtype(self._default_dtype)
            raise self._stop("changes the default dtype")
        flat = (x for given in (*args, *kwargs.values()) for x in (given if type(given) in (list, tuple) else [given]))
        real = [x for x in flat if type(x) in (Tensor, torch.nn.Parameter) and not is_fake(x)]
        real = [] if op is torch.ops.aten.lift_fresh.default else real  # a literal
        writes = real and (schema := schema_of(op)) and schema.is_mutable
        with _kept([x for x in written_tensors(op, args, kwargs) if not is_fake(x)] if writes else []):
            result = op(*args, **kwargs)
        self._real |= {tensor: None for tensor in real if tensor.numel() <= FOLDED_ELEMENTS}
        if torch.Tag.data_dependent_output in getattr(op, "tags", ()):
            # The tracer knows the value of a number that is computed from literals and real tensors.
            self._read_values(real or list(self._real))
        return result

    def _read_values(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if not tensor.is_cpu or tensor.numel() > SMALL:  # a guard would wait for the device, or take long
                raise self._stop("reads the values of a tensor")
            self._values[tensor] = self._place.path or ""


def following_code(
    snapshot: Snapshot, path: str, seeding: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """A block in which a snapshot takes in the state of each function that starts, for the module at `path`.

    `seeding` is called before torch's random generator is set.
    """
    seen: set[CodeType] = set()

    def started(frame: FrameType) -> None:
        if frame.f_code.co_name in _SEEDING or "default_generator" in frame.f_code.co_names:
            seeding()
        is_guarded = author_of(frame.f_globals.get("__name__")) in (Author.USER, Author.INSTALLED)
        snapshot.saw_an_import |= is_guarded and frame.f_code.co_name == "<module>"
        if is_guarded and frame.f_code not in seen and not _is_importing(frame):
            seen.add(frame.f_code)
            snapshot.add_code(frame.f_code, frame.f_globals, path)

    return observing(_is_of_interest, started, lambda *_: None)


@contextlib.contextmanager
def _kept(tensors: list[Tensor]) -> Iterator[None]:
    """A block after which these real tensors get their values back.

    Given only real tensors and numbers, the fake mode really runs an in-place op.
    """
    copies = []
    for tensor in tensors:
        with outside_tracing():
            copies.append(tensor.detach().clone())
    yield
    for tensor, copy in zip(tensors, copies):
        with outside_tracing():
            tensor.data.copy_(copy)


class _Operators(OperatorMode):
    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE and is_fake(args[0]):  # most calls are this one, which no other mode needs to see
            return args[0].device
        return at_full_speed(self._handle, func, args, kwargs or {})


@functools.cache
def _is_of_interest(module: str | None) -> bool:
    return module in _TELLING or author_of(module) is not Author.FRAMEWORK


def _isinstance(value: Any, kinds: Any, /) -> bool:
    """Python's `isinstance`, for which a symbolic number is also the number that it stands for."""
    return isinstance(value, kinds) or (type(value) in _EXAMPLES and isinstance(_EXAMPLES[type(value)], kinds))


def _wraps_a_context_variable(frame: FrameType | None) -> bool:
    """Whether this is a method of a familiar library's object that holds a context variable."""
    if not frame or author_of(frame.f_globals.get("__name__")) is not Author.FAMILIAR:
        return False
    owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
    return any(isinstance(value, ContextVar) for value in getattr(owner, "__dict__", {}).values())


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames from this one out to that of the tracer, or of a validation."""
    outermost = ("autopar.capture.tracing.tracer", "autopar.runtime.validation.eager")
    while frame and frame.f_globals.get("__name__") not in outermost:
        yield frame
        frame = frame.f_back


def _is_importing(frame: FrameType) -> bool:
    """Whether an import runs this code, which it does only once."""
    return any(caller.f_code.co_name == "<module>" for caller in _callers(frame))


def _is_the_models(frame: FrameType) -> bool:
    """Whether the model's code called this function, directly or through Python's own."""
    for caller in _callers(frame.f_back):
        module = caller.f_globals.get("__name__")
        if module not in ("os", "collections.abc", "_collections_abc"):
            return author_of(module) in (Author.USER, Author.INSTALLED)
    return False
