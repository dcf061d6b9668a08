"""Activation functions. Their accuracy over all floats is in test_math.py."""

import math

import pytest
import torch
import torch.nn.functional as F

import wgvk
from tests.support import (
    Function,
    assert_matches,
    check_op,
    check_op_everywhere,
    get_test_context,
    launches,
    randn,
    run_program,
)
from wgvk.errors import ArgumentError, ArgumentTypeError, UnsupportedError

EXTREMES = torch.tensor([-3e38, -1e4, -20, -13.25, -0.0, 1e-30, 20, 1e4, 1e38, math.nan])


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu(form):
    x = torch.cat([torch.linspace(-12, 12, 9001), EXTREMES])
    want = F.gelu(x.double(), approximate=form).float()
    got = run_program("aten.gelu", x, form)
    torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-7, equal_nan=True)


def test_gelu_does_not_overflow_in_any_placement():
    check_op_everywhere("aten.gelu", torch.tensor([-20, -13.25, 20]), floor=1e-3)


def test_gelu_refuses_what_it_cannot_compute():
    with pytest.raises(ArgumentError, match="approximate"):
        run_program("aten.gelu", randn(3), "fast")
    with pytest.raises(ArgumentTypeError, match="floating-point"):
        run_program("aten.gelu", torch.arange(3))
    with pytest.raises(UnsupportedError, match="no float64 gelu"):
        run_program("aten.gelu", randn(3).double())


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("relu", ()),
        ("leaky_relu", (0.2,)),
        ("leaky_relu", (0.0,)),
        ("hardtanh", (0, 6)),
        ("hardsigmoid", ()),
        ("hardswish", ()),
        ("hardshrink", (0.3,)),
        ("elu", (1.7, 1.05, 0.5)),
        ("softplus", (-2, 5)),
    ],
)
def test_extreme_values(name, args):
    x = torch.cat([EXTREMES[1:-2], torch.tensor([math.nan, math.inf, -math.inf]), randn(30) * 3])
    check_op(f"aten.{name}", x, *args, floor=1e-2)


@pytest.mark.parametrize("activation", [F.gelu, F.mish, torch.sin, lambda x: x**3 % 2.5])
def test_activations_fuse_into_a_product(activation):
    weight, x = (randn(9, 7) * 2).round(), randn(5, 7).round()
    module = Function(lambda x: activation(F.linear(x, weight)))
    model = wgvk.compile(module, (x,), context=get_test_context())
    assert_matches(model(x), module(x))
    plain = wgvk.compile(Function(lambda x: F.linear(x, weight)), (x,), context=get_test_context())
    assert launches(model) == launches(plain)
