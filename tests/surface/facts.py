"""Lists the public surface of the autopar on the path, one fact on each line.

A later release may add facts, and never drops one. At a release, record it:
`python -m tests.surface.facts > tests/surface/released.txt`
"""

import argparse
import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import json
import tempfile
import typing
import zlib
from pathlib import Path
from unittest import mock

import torch

import autopar
from autopar import cli

MODULES = ["autopar", "autopar.ir", "autopar.comm", "autopar.hf"]
MODULES += [f"autopar.integrations.{name}" for name in ("accelerate", "lightning", "fabric")]
OPS = ["run", "start", "wait", "apply", "accumulate", "absent", "free"]
TESTS = Path(__file__).parents[1]
LLAMA = dict(
    model_type="llama", hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=16
)


def _is_ours(value):
    return getattr(inspect.unwrap(value), "__module__", "").startswith("autopar")


def _signature(name, function):
    required = []
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name} takes any {parameter.kind.description} arguments"
            continue
        place = "by keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"at {index}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name} takes {parameter.name}{default} {place}"
        if not default:
            required.append(parameter.name)
    yield f"{name} requires only ({', '.join(required)})"


def _class(name, cls):
    for base in cls.__mro__[1:]:
        if issubclass(base, BaseException):
            yield f"{name} is a {base.__name__}"
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name}" for member in cls)
        return
    if inspect.isfunction(cls.__init__) or inspect.isfunction(cls.__new__):
        yield from _signature(name, cls)
    members = {key for base in cls.__mro__ if _is_ours(base) for key in vars(base)}
    if dataclasses.is_dataclass(cls):
        members |= {field.name for field in dataclasses.fields(cls)}
    for member in (member for member in members if not member.startswith("_")):
        yield f"{name}.{member}"
        if inspect.isroutine(method := getattr(cls, member, None)) and callable(method):
            yield from _signature(f"{name}.{member}", method)


def names():
    for module in map(importlib.import_module, MODULES):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            yield name
            if inspect.isclass(value) and _is_ours(value):
                yield from _class(name, value)
            elif inspect.isfunction(value) and _is_ours(value):
                yield from _signature(name, value)


def ops():
    for name in OPS:
        yield from _signature(f"autopar.ir.ops.{name}", getattr(autopar.ir.ops, name))


def results():
    """What the functions return has no name in `__all__`, yet scripts read it."""
    plan = autopar.plan(torch.nn.Linear(2, 2), {}, torch.ones(3, 2), 2)
    returned = {
        "explain()": type(autopar.explain(plan)),
        "check()": typing.get_type_hints(autopar.check)["return"],
        "trace()": typing.get_args(typing.get_type_hints(autopar.trace)["return"])[0],
    }
    for name, cls in returned.items():
        yield from (fact for fact in _class(name, cls) if fact.startswith(f"{name}."))
    yield f"plan().trace.graph is a {type(plan.trace.graph).__name__}"


def _flags(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from _flags(f"{command} {name}", child)
            continue
        for flag in action.option_strings or [action.dest.upper()]:
            yield f"{command} {flag}"
            yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


def flags():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        cli.main([])
    return _flags("autopar", parse.call_args.args[0])


def _printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main([*map(str, arguments), "--json"]) == 0
    return json.loads(output.getvalue())


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _keys(f"{path}.{key}", item)


def json_keys():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA))
        model = [f"hf:{folder}", "--world-size", 2, "--batch", 2, "--length", 4]
        yield from _keys("plan --json: ", _printed("plan", *model))
        yield from _keys("plan --auto --json: ", _printed("plan", *model, "--auto"))
        yield from _keys("check --json: ", _printed("check", *model))
    yield from _keys("schedule --json: ", _printed("schedule", "1F1B", "--ranks", 2, "--microbatches", 2))
    yield from _keys("checkpoint inspect --json: ", _printed("checkpoint", "inspect", TESTS / "checkpoint/version_1"))
    yield from _keys("passes --json: ", _printed("passes"))


def passes():
    """Plugins anchor on these names, and count on their order."""
    order = [step["name"] for step in _printed("passes")["passes"]]
    for index, name in enumerate(order):
        yield from (f"pass {name} runs before {later}" for later in order[index + 1 :])


def plugin():
    """The tests run the example plugin. It stands for users' plugins only while it stays as it was released."""
    source = (TESTS.parent / "examples/compress_gradients/compress_gradients.py").read_text()
    yield f"the example plugin has the CRC {zlib.crc32(source.encode()):08x}"


def facts():
    return sorted({fact for kind in (names, ops, results, flags, json_keys, passes, plugin) for fact in kind()})


if __name__ == "__main__":
    print(*facts(), sep="\n")
