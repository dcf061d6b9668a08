"""Transcendental functions, against PyTorch in float64 and relative to each value."""

import math

import pytest
import torch

from tests.support import (
    assert_matches,
    aten_op,
    check_op,
    check_op_everywhere,
    randn,
    run_program,
)
from wgvk.errors import ArgumentError, UnsupportedError

INF, NAN = math.inf, math.nan
SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 33, -33, 40, INF, -INF, NAN])

# The error of exp grows with its argument, which is rounded when it is scaled to base 2.
TOLERANCES = {
    **dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan", "erf", "exp2"], 5e-7),
    **dict.fromkeys(["log", "log2", "log10", "log1p", "tanh", "asinh", "acosh", "atanh"], 5e-7),
    **dict.fromkeys(["sqrt", "rsqrt", "reciprocal"], 3e-7),
    **dict.fromkeys(["exp", "expm1", "sinh", "cosh", "erfc"], 1e-5),
    **dict.fromkeys(["sigmoid", "silu", "mish", "softplus", "elu"], 1e-5),
}


def all_magnitudes():
    """Each binade, the range of activations, the neighbours of 1, and the zeros of sin and cos."""
    x = torch.cat(
        [
            torch.logspace(-37, 38, 4001),
            torch.linspace(0, 12, 4001),
            torch.linspace(80, 90, 101),
            1 + torch.arange(-50, 50) * 2.0**-23,
            (torch.arange(1, 3000, dtype=torch.float64) * math.pi / 2).float(),
        ]
    )
    return torch.cat([x, -x, SPECIAL])


def assert_close(got, want, rtol):
    got, want = torch.as_tensor(got), want.float()
    torch.testing.assert_close(got, want, rtol=rtol, atol=1e-36, equal_nan=True)
    zeros = (want == 0) & (got == 0)
    assert torch.equal(got[zeros].signbit(), want[zeros].signbit())


@pytest.mark.parametrize("name", TOLERANCES)
def test_accuracy_over_all_floats(name):
    x = all_magnitudes()
    want = aten_op(f"aten.{name}")(x.double())
    assert_close(run_program(f"aten.{name}", x), want, TOLERANCES[name])


@pytest.mark.parametrize("name", ["erf", "erfc"])
def test_float64_is_refused(name):
    with pytest.raises(UnsupportedError, match="no float64"):
        run_program(f"aten.{name}", randn(3, dtype=torch.float64))


def test_logarithm_of_subnormals():
    check_op("aten.log", torch.tensor([1e-40, 1.4e-45, -1e-40]), floor=0)


@pytest.mark.parametrize(("name", "base", "count"), [("log2", 2, 120), ("log10", 10, 37)])
def test_logarithms_of_powers_are_whole(name, base, count):
    powers = torch.arange(-count, count + 1).float()
    got = run_program(f"aten.{name}", (base ** powers.double()).float())
    assert torch.equal(got, powers)


def test_atan2_in_every_quadrant():
    values = torch.cat([SPECIAL, torch.tensor([1e-20, 3e38, -3e38]), randn(40)])
    y, x = values[:, None], values
    assert_close(run_program("aten.atan2", y, x), torch.atan2(y.double(), x.double()), 5e-7)


def test_pow_of_tensors():
    values = torch.cat([SPECIAL, torch.tensor([1e30, -1e30, 1.0001, 16777215]), randn(40) * 3])
    x, y = values[:, None], values
    assert_close(run_program("aten.pow.Tensor_Tensor", x, y), x.double() ** y.double(), 2e-5)


def test_small_whole_powers_are_exact():
    x, y = torch.arange(-10.0, 11)[:, None], torch.arange(8.0)
    assert torch.equal(run_program("aten.pow.Tensor_Tensor", x, y), x**y)


@pytest.mark.parametrize("exponent", [0, 1, 2.0, 3, 7, -1, -2, 0.5, -0.5, 1.5, 35, INF, NAN])
def test_pow_by_a_number(exponent):
    assert_close(run_program("aten.pow.Tensor_Scalar", SPECIAL, exponent), SPECIAL**exponent, 2e-5)


@pytest.mark.parametrize("exponent", [2, 3])
def test_pow_of_negative_bases(exponent):
    check_op_everywhere("aten.pow.Tensor_Scalar", torch.tensor([-2.0, -3, 0]), exponent)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integer_pow_wraps_and_truncates(dtype):
    x = torch.tensor([-3, -1, 0, 1, 2, 7], dtype=dtype)
    y = torch.tensor([-3, -2, 0, 1, 5, 30, 62, 127], dtype=dtype)
    check_op("aten.pow.Tensor_Tensor", x[:, None], y)
    check_op("aten.pow.Tensor_Scalar", x, 27)


def test_integers_have_no_negative_powers():
    with pytest.raises(ArgumentError, match="negative integer powers"):
        run_program("aten.pow.Tensor_Scalar", torch.arange(3), -1)


def test_float64_pow_by_a_number():
    x = randn(9, dtype=torch.float64).abs() / 3
    for exponent in (3, -2, 0.5, -0.5, 0.3):
        assert_matches(run_program("aten.pow.Tensor_Scalar", x, exponent), x**exponent, floor=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float16, torch.bfloat16])
def test_other_dtypes(dtype):
    check_op("aten.cos", randn(3, 5, dtype=dtype))
    check_op("aten.pow.Scalar", 1.05, randn(3, 5, dtype=dtype))
