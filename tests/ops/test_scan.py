"""Running sums and products."""

import pytest
import torch

import wgvk
from tests.support import (
    assert_matches,
    check_op,
    check_op_everywhere,
    launches,
    randn,
    run_program,
    smallest_context,
)


@pytest.mark.parametrize("dim", [0, 2])
def test_every_placement(dim):
    check_op_everywhere("aten.cumsum", randn(5, 3, 7), dim)


@pytest.mark.parametrize(
    ("sizes", "dim"),
    [
        ((3, 257), 1),
        ((1025, 9), 0),
        ((300_000,), 0),
        ((70_001, 3), 0),
        ((2, 1, 2, 1, 3, 5, 1, 2), 5),
    ],
)
def test_exact_in_int64(sizes, dim, either_class):
    check_op("aten.cumsum", randn(*sizes, dtype=torch.int64) << 30, dim, context=either_class)


def test_a_long_float_sum_stays_accurate():
    x = torch.full((2, 300_000), 0.1)
    check_op("aten.cumsum", x, 1, context=smallest_context(), floor=0)


def test_half_precision_adds_up_in_float32():
    for dtype in (torch.float16, torch.bfloat16):
        got = run_program("aten.cumsum", torch.ones(5000, dtype=dtype), 0)
        assert torch.equal(got, torch.arange(1.0, 5001).to(dtype))


def test_nan_and_infinity_reach_only_what_follows(either_class):
    x = randn(2, 100)
    x[0, 40], x[1, 30], x[1, 70] = torch.nan, torch.inf, -torch.inf
    check_op("aten.cumsum", x, 1, context=either_class)
    check_op("aten.cumprod", x, 1, context=either_class)


def test_a_product_overflows_only_where_the_result_does(either_class):
    for factors in (
        range(100),
        range(1, 100),
        [1e-30, 1e30, -1e30, 1e-30] * 9,
        [1e30, 1e30, 1e-37],
    ):
        check_op("aten.cumprod", torch.tensor(factors).float(), 0, context=either_class, floor=0)


def test_a_narrow_total_wraps_before_the_next_operator(context):
    x, program = torch.full((9,), 100, dtype=torch.int8), wgvk.Program()
    total = program.call("aten.cumsum", program.input("x", [9], "int8"), 0, wgvk.ScalarType.Char)
    program.output(program.call("aten.lt.Scalar", total, 0))
    assert_matches(wgvk.compile(program, context=context)(x), x.cumsum(0, dtype=torch.int8) < 0)


def test_a_new_length_compiles_nothing(either_class):
    program = wgvk.Program()
    x = program.input("x", [program.symbol("b", 1), program.symbol("n", 4)], "bool")
    program.output(program.call("aten.cumsum", x, 1))
    model, compiled = wgvk.compile(program, context=either_class), set()
    for sizes in [(1, 4), (3, 1), (2, 0), (0, 2), (2, 4099), (1, 33)]:
        x = randn(*sizes, dtype=torch.bool)
        assert_matches(model(x), x.cumsum(1))
        compiled.add(either_class.compiled_shaders)
    assert len(compiled) == len(launches(model)) == 1
    for length in (300_000, 5):
        x = randn(2, length, dtype=torch.bool)
        assert_matches(model(x), x.cumsum(1))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_long_example_serves_short_lengths(dim, either_class):
    def sizes(length):
        return [length, 3] if dim == 0 else [3, length]

    program = wgvk.Program()
    x = program.input("x", sizes(program.symbol("n", 50_000)), "int32")
    program.output(program.call("aten.cumsum", x, dim))
    model = wgvk.compile(program, context=either_class)
    for length in (50_000, 0, 1, 4096, 4097, 300_000):
        x = randn(*sizes(length), dtype=torch.int32)
        assert_matches(model(x), x.cumsum(dim))
