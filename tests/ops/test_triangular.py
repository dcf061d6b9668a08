"""Triangular systems."""

import pytest
import torch

from tests.support import assert_matches, randn, run_program
from wgvk.errors import ArgumentError

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("n", "upper", "left", "unit", "dtype"),
    [
        (64, False, True, True, torch.float32),
        pytest.param(65, True, True, False, torch.float32, marks=slow),
        pytest.param(203, False, False, False, torch.float32, marks=slow),
        pytest.param(7, True, False, True, torch.float64, marks=slow),
        pytest.param(0, False, True, False, torch.float32, marks=slow),
    ],
)
def test_only_one_triangle_is_read(n, upper, left, unit, dtype, either_class):
    a = randn(3, n, n, dtype=dtype) / 16 + 2 * torch.eye(n)
    b = randn(2, 1, *((n, 5) if left else (5, n)), dtype=dtype)
    want = torch.linalg.solve_triangular(a, b, upper=upper, left=left, unitriangular=unit)
    unread = torch.ones(n, n, dtype=torch.bool).triu(1 - unit)
    a = a.masked_fill(unread.T if upper else unread, torch.nan)
    got = run_program("aten.linalg_solve_triangular", a, b, upper, left, unit, context=either_class)
    assert_matches(got, want)


def test_sizes_that_do_not_suit():
    with pytest.raises(ArgumentError, match="not a square matrix that suits"):
        run_program("aten.linalg_solve_triangular", randn(3, 3), randn(4, 3), True)
