"""Arithmetic, comparison, rounding and division."""

import itertools
import math

import pytest
import torch

import wgvk
from tests.support import (
    Function,
    aten_op,
    check_op,
    check_op_everywhere,
    get_test_context,
    randn,
    run_program,
)
from wgvk.codegen.operands import Fill
from wgvk.errors import Error
from wgvk.ops.promotion import pointwise, result_type
from wgvk.ops.registry import operator

INF, NAN = math.inf, math.nan
SPECIAL = torch.tensor([0.0, -0.0, 0.1, 0.5, -0.5, 1, 1.5, 2.5, -2.5, -7, 1e30, INF, -INF, NAN])
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64]


def assert_same(got, want, signed_zeros=True):
    got = torch.as_tensor(got)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    if signed_zeros:
        assert torch.equal(got[want == 0].signbit(), want[want == 0].signbit())


def run(function, *args):
    return wgvk.compile(Function(function), args, context=get_test_context())(*args)


def scattered(seed, decades):
    return randn(4001, seed=seed) * 10 ** (randn(4001, seed=seed + 1) * decades).clamp(-25, 30)


def test_promotion_is_pytorchs():
    def lazy(x):
        return Fill(x.shape, wgvk.convert_dtype(x.dtype), 0) if torch.is_tensor(x) else x

    values = [True, 1, 1.0, *(torch.ones(s, dtype=dtype) for dtype in DTYPES for s in ((), (1,)))]
    for x, y in itertools.product(values, repeat=2):
        assert result_type(lazy(x), lazy(y)) is wgvk.convert_dtype(torch.result_type(x, y)), (x, y)


def test_pitfalls_in_every_placement():
    check_op_everywhere("aten.isnan", torch.tensor([1, NAN, INF]))
    check_op_everywhere("aten.abs", randn(3, 5, dtype=torch.int32))
    check_op_everywhere("aten.floor_divide", torch.tensor([-7.0, 7.0]), torch.tensor([2, 2]))
    check_op_everywhere("aten.add.Tensor", randn(2, 0), randn(2, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", ["floor", "ceil", "trunc", "round", "neg", "sign", "signbit", "isinf"]
)
def test_exact_functions(name, dtype):
    ties = (2 ** torch.arange(55))[:, None].double() + torch.tensor([-1.5, -0.5, 0.5, 0.75])
    near = torch.cat([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)]).flatten()
    x = torch.cat([SPECIAL.double(), near, -near, torch.tensor([1e300], dtype=torch.float64)])
    assert_same(run_program(f"aten.{name}", x.to(dtype)), getattr(torch, name)(x.to(dtype)))


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "ge"])
def test_comparisons_with_nan(name):
    check_op(f"aten.{name}.Tensor", SPECIAL[:, None], SPECIAL)


@pytest.mark.parametrize("name", ["copysign.Tensor", "fmax", "fmin"])
def test_choices_between_special_values(name):
    x, y = SPECIAL[:, None], SPECIAL
    want = aten_op(f"aten.{name}")(x, y)
    assert_same(run_program(f"aten.{name}", x, y), want, signed_zeros="sign" in name)


def test_nan_survives_what_compilers_fold():
    def forward(x):
        return x * 0, x - x, torch.zeros_like(x) * x, x.clamp(0, 6) + 1, x.maximum(-x) + 1

    for got, want in zip(run(forward, SPECIAL), forward(SPECIAL), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_steps_see_16_bit_values(dtype):
    def forward(x, tenth):
        return x == 0.1, (x * 10).floor(), (x * 10).int(), x % 0.1, x // 0.1, x / 10 == tenth

    x = (torch.arange(1, 200) / 10).to(dtype)
    for got, want in zip(run(forward, x, x / 10), forward(x, x / 10), strict=True):
        assert_same(got, want)


def test_half_is_scaled_by_a_factor_that_it_cannot_hold():
    x = torch.tensor([1e-3, 0, -0.5], dtype=torch.float16)
    check_op("aten.mul.Tensor", x, torch.tensor(1e5), floor=0)
    check_op("aten.div.Tensor", x * 1e4, torch.tensor(1e5), floor=0)


def test_numbers_wrap_into_narrow_integers():
    x = torch.tensor([0, 44, 255], dtype=torch.uint8)
    check_op("aten.eq.Scalar", x, 300)
    check_op("aten.gt.Scalar", x, -1)
    check_op("aten.add.Scalar", x, -3)


@pytest.mark.parametrize("name", ["fmod", "remainder"])
def test_float_remainders_are_exact(name):
    pairs = torch.cartesian_prod(SPECIAL, SPECIAL).T
    x, y = torch.cat([pairs, torch.stack([scattered(0, 15), scattered(2, 8)])], 1)
    want = getattr(torch, name)(x.double(), y.double()).float()
    assert_same(run_program(f"aten.{name}.Tensor", x, y), want)


@pytest.mark.parametrize("mode", [None, "floor", "trunc"])
def test_float_quotients_are_exact(mode):
    pairs = torch.cartesian_prod(SPECIAL, SPECIAL).T
    x, y = torch.cat([pairs, torch.stack([scattered(0, 2), scattered(2, 2)])], 1)
    got = run_program("aten.div.Tensor_mode", x, y, mode, context=get_test_context("discrete"))
    assert_same(got, torch.div(x, y, rounding_mode=mode))


@operator("test.refine_quotient")
def refine_quotient(q, a, b):
    return pointwise("{fn.division.refine_quotient}({0}, {1}, {2})", q, a, b)


def test_an_estimated_quotient_is_corrected():
    whole = torch.arange(1.0, 200)
    a, b = (whole[:, None] * whole).flatten(), whole.repeat(len(whole))
    a, b = torch.cat([a, scattered(0, 2)]), torch.cat([b, scattered(2, 2)])
    ulps = torch.arange(-3, 4, dtype=torch.int32)[:, None]
    estimates = ((a / b).view(torch.int32) + ulps).view(torch.float32)
    assert_same(run_program("test.refine_quotient", estimates, a, b), (a / b).expand(7, -1))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_signs(dtype):
    def forward(x, y):
        return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x // 3, 100 % y

    limits = torch.iinfo(dtype)
    y = torch.tensor([limits.min + 1, -7, -2, -1, 1, 2, 6, 7, limits.max]).to(dtype)
    x = torch.cat([y, y.new_zeros(1)])[:, None]
    for got, want in zip(run(forward, x, y), forward(x, y), strict=True):
        assert_same(got, want)


def test_integer_division_by_zero_raises():
    x = torch.arange(1, 6)
    for name, divisor in (("Scalar", 0), ("Tensor", x - 5)):
        with pytest.raises(Error, match="integer division by zero"):
            run_program(f"aten.remainder.{name}", x, divisor)


def test_relative_position_buckets():
    """T5 truncates a ratio of logarithms, which is a whole number at the edge of a bucket."""

    def forward(distance):
        return [((distance / n).log() / math.log(128 / n) * n).long() for n in (8, 16)]

    distance = torch.arange(16.0, 2000)
    for got, want in zip(run(forward, distance), forward(distance), strict=True):
        assert_same(got, want)
