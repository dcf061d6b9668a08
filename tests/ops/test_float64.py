"""The elementary functions in float64, which Vulkan lacks."""

import math

import numpy as np
import pytest
import torch
from torch.export import Dim

import wgvk
from tests.support import Function, assert_matches, aten_op, check_op, randn, run_program
from wgvk.errors import UnsupportedError

Double, slow = torch.float64, pytest.mark.slow
SPECIAL = torch.tensor([0, 1, 0.5, 2, 3, 33, 40, 1e-310, 1.7e308, math.inf, math.nan], dtype=Double)
TOLERANCE = 2e-15

USUAL, ANGLES = ["exp", "log", "sin"], ["sin", "cos", "tan"]
OTHERS = (
    "cos exp2 expm1 log2 log10 log1p sinh cosh tanh asinh acosh atanh tan asin acos atan sigmoid"
)


def all_magnitudes():
    """Each binade, the neighbours of 1 and of overflow, and the zeros of sin and cos."""
    x = torch.cat(
        [
            torch.logspace(-320, 308, 6001, dtype=Double),
            torch.linspace(0, 40, 8001, dtype=Double),
            torch.linspace(700, 1100, 2001, dtype=Double),
            1 + torch.arange(-50, 50, dtype=Double) * 2.0**-52,
            torch.logspace(0, 14, 3000, dtype=Double).round() * (math.pi / 2),
            SPECIAL,
        ]
    )
    return torch.cat([x, -x])


def unflushed(got, want, *inputs):
    """Without subnormal cases, on a driver that flushes them, as Mesa 26's lavapipe does."""
    tiny = torch.tensor([1e-310], dtype=Double)
    if run_program("aten.mul.Tensor", tiny, torch.full_like(tiny, 0.5)).item():
        return got, want
    sizes = torch.stack(torch.broadcast_tensors(want, *inputs)).abs()
    is_kept = ~((sizes > 0) & (sizes < torch.finfo(Double).tiny)).any(0)
    return got[is_kept], want[is_kept]


def assert_close(got, want, rtol=TOLERANCE):
    torch.testing.assert_close(got, want, rtol=rtol, atol=1e-322, equal_nan=True)
    zeros = (want == 0) & (got == 0)
    assert torch.equal(got[zeros].signbit(), want[zeros].signbit())


@pytest.mark.parametrize("name", [*USUAL, *(pytest.param(x, marks=slow) for x in OTHERS.split())])
def test_accuracy_over_all_floats(name, either_class):
    x = all_magnitudes()
    x = x[(x.abs() <= 2**48) | ~x.isfinite()] if name in ANGLES else x
    # PyTorch's vectorised sinh and cosh overflow early.
    with np.errstate(all="ignore"):
        want = (
            torch.from_numpy(getattr(np, name)(x.numpy()))
            if name in ("sinh", "cosh")
            else aten_op(f"aten.{name}")(x)
        )
    assert_close(*unflushed(run_program(f"aten.{name}", x, context=either_class), want, x))


def test_an_angle_that_is_too_large_raises():
    check_op("aten.sin", torch.tensor([1, 2.0**48], dtype=Double))
    with pytest.raises(UnsupportedError, match=r"beyond 2\^48"):
        run_program("aten.sin", torch.tensor([1, 1e15], dtype=Double))


@slow
def test_pow_and_atan2(either_class):
    values = torch.cat([SPECIAL, -SPECIAL, randn(60, dtype=Double) * 3])
    x = torch.cat([values, torch.tensor([1e4, 1e-200, 1e200], dtype=Double)])[:, None]
    # The error of a power grows with the exponent.
    got = run_program("aten.pow.Tensor_Tensor", x, values, context=either_class)
    assert_close(*unflushed(got, x**values, x, values), 5e-15)
    got = run_program("aten.atan2", x, values, context=either_class)
    assert_close(*unflushed(got, x.atan2(values), x, values))


@slow
def test_whole_results_are_exact():
    k = torch.arange(-300.0, 301, dtype=Double)
    assert torch.equal(
        run_program("aten.log10", torch.tensor([float(f"1e{n:.0f}") for n in k], dtype=Double)), k
    )
    assert torch.equal(run_program("aten.log2", 2**k), k)
    assert torch.equal(run_program("aten.pow.Scalar", 2, k), 2**k)


@slow
def test_what_is_built_on_them(either_class):
    x = randn(5, 301, dtype=Double) * 9
    x[0], x[1, 0] = x[0] - 1e300, -math.inf
    for name in ("_softmax", "_log_softmax"):
        check_op(f"aten.{name}", x, 1, False, context=either_class)
    check_op("aten._safe_softmax", x, 1, context=either_class)
    for name in ("silu", "mish", "softplus", "elu"):
        check_op(f"aten.{name}", x[2:], context=either_class, floor=0)


@pytest.mark.parametrize("shapes", [None, pytest.param([({0: Dim.DYNAMIC},)], marks=slow)])
def test_a_position_table(shapes):
    def function(x):
        rates = 1 / 10000 ** (torch.arange(0, 16, 2, dtype=Double) / 16)
        angles = torch.arange(1e6, 1e6 + 64, dtype=Double)[: x.shape[0], None] * rates
        return x + torch.cat([angles.sin(), angles.cos()], 1).float()

    x = randn(9, 16)
    assert_matches(wgvk.compile(Function(function), (x,), dynamic_shapes=shapes)(x), function(x))


@slow
def test_attention(either_class):
    query, key, value = randn(3, 2, 2, 9, 7, dtype=Double)
    for mask in (randn(9, 9, dtype=Double), randn(9, 9, dtype=torch.bool)):
        check_op("aten.scaled_dot_product_attention", query, key, value, mask, context=either_class)


def test_a_function_that_is_lacking_needs_a_precision():
    module, x = torch.nn.GELU(), randn(9, dtype=Double)
    with pytest.raises(UnsupportedError, match=r"no float64 gelu.*precision='fp32'"):
        wgvk.compile(module, (x,))
    assert_matches(wgvk.compile(module, (x,), precision="fp32")(x).float(), module(x).float())


@slow
@pytest.mark.parametrize("name", ["fmod.Tensor", "remainder.Tensor", "floor_divide"])
def test_remainders_are_exact(name, either_class):
    special = torch.tensor([0, 0.1, 1, 3, 2 * math.pi, 1e6, math.inf, math.nan], dtype=Double)
    y = torch.cat([special, -special, randn(99, dtype=Double)])
    x = torch.cat([y, y * 12345, randn(300, dtype=Double) * 1e10])[:, None]
    got, want = (
        run_program(f"aten.{name}", x, y, context=either_class),
        aten_op(f"aten.{name}")(x, y),
    )
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(UnsupportedError, match=r"quotient below 2\^48"):
        run_program(f"aten.{name}", x * 1e9, y, context=either_class)
