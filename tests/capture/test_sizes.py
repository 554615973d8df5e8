"""Arithmetic on sizes that change. The oracle is the plain model."""

import math
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import autopar
from autopar.capture import cache
from autopar.ir.region import compute_size, is_computable
from autopar.ir.values import size_of
from autopar.torch_compat.symbols import Symbols
from tests.capture.support import Around, eager_modules
from tests.oracle import assert_close, engine_of
from tests.ranks import on_ranks

SIZES = {
    "abs": lambda n: abs(n - 8) + 1,
    "ceil": lambda n: math.ceil(n / 2),
    "int": lambda n: int(n / 2),
    "round": lambda n: round(n / 3),
    "window": lambda n: math.ceil(n / 4) * 4,
    "root": lambda n: math.floor(n**0.5),
    "shift": lambda n: 1 << (n % 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZES)
@on_ranks(1)
def test_a_computed_size_is_the_eager_one(rank, name):
    def function(self, x):
        padded = functional.pad(x, (0, 0, 0, SIZES[name](x.shape[1])))
        return padded / padded.shape[1]

    assert not eager_modules(function, lengths=(7, 6, 5, 9))


@on_ranks(1)
def test_interpolation_by_a_factor(rank):
    for factor in (1.5, 0.5):
        assert not eager_modules(lambda _, x, factor=factor: functional.interpolate(x.mT, scale_factor=factor).mT)


@on_ranks(1)
def test_floats_are_rounded_in_pythons_order(rank):
    lengths = (5, 7, 9, 10, 20)
    assert any(int(n * 0.7 * 0.1 * 100) != int(n * (0.7 * 0.1 * 100)) for n in lengths)

    def function(self, x):
        ones = torch.ones(int(x.shape[1] * 0.7 * 0.1 * 100)).repeat(2)
        return x * ones.shape[0] / 500

    eager_modules(function, lengths=lengths)


_STEPS = [
    *SIZES.values(),
    *(lambda n: n // 3 + 2, lambda n: n * n, lambda n: n % 5 + 2, lambda n: torch.sym_max(n - 4, 2)),
]


@given(st.lists(st.sampled_from(_STEPS[:5] + _STEPS[7:]), min_size=1, max_size=3), st.integers(2, 40))
def test_a_formula_computes_what_the_code_did(steps, example):
    _, number = Symbols().dimension("n", example)
    expected = example
    for step in steps:
        number, expected = step(number), step(expected)
    formula = size_of(number) if isinstance(number, torch.SymInt) else number
    assert is_computable(formula)
    if not isinstance(formula, int):
        assert compute_size(formula, lambda _: example, lambda function, *operands: function(*operands)) == expected


@on_ranks(1)
def test_a_size_that_changes_is_still_an_int(rank):
    def matches(self, x):
        match x.shape[1]:
            case int():
                return x * 2
        return x

    functions = [
        lambda _, x: x * (2 if isinstance(x.shape[1], int) else 1),
        lambda _, x: x * (2 if type(x.shape[1]) is int else 1),
        lambda _, x: x * len(f"{x.shape[1]}"),
        matches,
    ]
    for function in functions:
        eager_modules(function, lengths=(5, 7))
    assert "isinstance" not in globals()


@pytest.mark.slow
@on_ranks(1)
def test_many_shapes_warn_once_and_then_stop_causing_captures(rank):
    model = Around(lambda _, x: x / len(x))  # `len` fixes the size
    plain = Around(model.middle.function)
    plain.load_state_dict(model.state_dict())
    autopar.compile(model, {})
    with warnings.catch_warnings(record=True, action="always") as caught, torch.no_grad():
        for rows in [*range(2, cache.MAX_CAPTURES + 10)] * 2:
            assert_close(model(x := torch.randn(rows, 4)), plain(x))
    captures = engine_of(model).captures
    assert len(captures.reasons) <= cache.MAX_CAPTURES
    assert {path for found in captures for path in found.opaque} == {"middle"}
    assert [(each.category, "for the 16th time" in str(each.message)) for each in caught] == [
        (RuntimeWarning, True),
        (autopar.OpaqueWarning, False),
    ]


def test_a_pass_may_not_fix_a_size():
    @autopar.register_pass("fixes_the_rows", before="form_regions")
    def fixes_the_rows(plan):
        for node in plan.trace.graph.nodes if plan.trace else ():
            list(map(int, getattr(node.meta.get("val"), "shape", ())))

    with pytest.raises(autopar.PassError, match="fixes the size"):
        autopar.plan(nn.Linear(4, 4), dict(passes=["fixes_the_rows"]), torch.ones(3, 4), 2, symbolic=True)


def _in_chunks(self, x):
    length = x.shape[1]
    return torch.cat([x[:, start : min(start + 8, length)].softmax(1) for start in range(0, length, 8)], 1)


def _keeping_the_range(self, x):
    starts = range(0, x.shape[1], 8)
    return x * starts.stop


def _asking_for_a_range(self, x):
    for start in range(0, x.shape[1], 8):
        x = x + start
    return x * 2 if type(range(3)) is range else x


@on_ranks(1)
def test_a_loop_over_chunks_fixes_only_their_number(rank):
    lengths = (11, 12, 13, 14, 19, 20, 10, 21)
    for function in (_in_chunks, _keeping_the_range, _asking_for_a_range):
        assert eager_modules(function, lengths=lengths if function is _in_chunks else lengths[:3]) == set()
    model = autopar.compile(Around(_in_chunks), {})
    for length in lengths:
        model(torch.ones(3, length, 4))
    assert len(autopar.explain(model).captures) == 3  # the first shape, two chunks and three
