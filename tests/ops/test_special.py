"""The gamma functions and the inverse error function, against float64."""

import pytest
import torch

from tests.support import aten_op, check_op, run_program

pytestmark = pytest.mark.slow
WIDE = torch.logspace(-30, 30, 1201)
NEAR_ONE = 1 - torch.logspace(-7.2, 0, 999)
EXTREMES = torch.tensor([0, -0.0, 1, 2, -1, -2, -0.5, 0.5, 6.5, -1e30, 3e38, -3e38, torch.inf])


@pytest.mark.parametrize(
    ("name", "x", "floor"),
    [
        ("lgamma", torch.cat([WIDE, torch.linspace(0, 12, 4001), 2 - NEAR_ONE, 1 + NEAR_ONE]), 0),
        ("lgamma", torch.cat([-WIDE, torch.linspace(-40, 0, 4003)]), 2),  # terms cancel at zeros
        ("digamma", torch.cat([WIDE, -WIDE, torch.linspace(-40, 12, 4003)]), 2),
        ("erfinv", torch.cat([WIDE, -NEAR_ONE, NEAR_ONE, torch.linspace(-1, 1, 4001)]), 0),
    ],
)
def test_each_value_is_accurate(name, x, floor):
    got, want = run_program(f"aten.{name}", x), aten_op(f"aten.{name}")(x.double()).float()
    torch.testing.assert_close(got, want, rtol=2e-6, atol=2e-6 * floor, equal_nan=True)


@pytest.mark.parametrize("name", ["lgamma", "digamma", "erfinv"])
def test_poles_infinities_and_integers(name):
    check_op(f"aten.{name}", torch.cat([EXTREMES, torch.tensor([-torch.inf, torch.nan])]), floor=1)
    check_op(f"aten.{name}", torch.arange(-3, 40), floor=1)


@pytest.mark.parametrize("n", [1, 2, 9])
def test_polygamma(n):
    x = torch.cat([torch.logspace(-2, 3, 501), torch.tensor([0, -0.3, -7.9, -30.2, torch.nan])])
    want = torch.polygamma(n, x.double()).float()
    got = run_program("aten.polygamma", n, x)
    torch.testing.assert_close(got, want, rtol=4e-6, atol=0, equal_nan=True)


@pytest.mark.slow
def test_polygamma_where_its_large_terms_cancel():
    x = torch.tensor([-100.5, -7.5, -0.5])
    for n in (2, 12):  # the reflection formula's other term is 0 there
        want = torch.polygamma(n, 1 - x.double()).float()
        torch.testing.assert_close(run_program("aten.polygamma", n, x), want, rtol=1e-4, atol=1e-37)
