"""Counts in bins."""

import math

import pytest
import torch

from tests.support import assert_matches, randn, run_program
from wgvk.errors import ArgumentError, OutOfRangeError

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        *(pytest.param(x, marks=slow) for x in (torch.half, torch.bfloat16, torch.double)),
    ],
)
def test_elements_on_an_edge_get_pytorchs_bin(dtype, either_class):
    for bins, low, high in ((7, -0.3, 0.9), (60, 0, 59)):
        edges = torch.linspace(low, high, bins + 1, dtype=dtype)
        others = torch.tensor([math.nan, math.inf, -math.inf, *range(70)], dtype=dtype)
        x = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), others])
        got = run_program("aten.histc", x, bins, low, high, context=either_class)
        assert torch.equal(got.to(dtype), torch.histc(x, bins, low, high))


@slow
@pytest.mark.parametrize("x", [randn(211, 301), torch.full([5], 2.0), randn(0), randn()])
def test_the_range_of_the_elements(x, either_class):
    got = run_program("aten.histc", x, 101, context=either_class)
    assert torch.equal(got, torch.histc(x, 101))


@slow
@pytest.mark.parametrize("ends", [(0, 2), (-2, 0), (0, 0)])
def test_subnormals_beside_an_end_of_zero(ends):
    x = torch.tensor([-1e-45, -0.0, 0.0, 1e-45, 1e-39, 1.5])
    assert torch.equal(run_program("aten.histc", x, 3, *ends), torch.histc(x, 3, *ends))


def test_integers():
    x = randn(500, dtype=torch.int32)
    assert torch.equal(run_program("aten.histc", x, 60, 0, 59), x.float().histc(60, 0, 59).int())


def test_bad_ranges():
    for arguments in ((0, 0, 1), (4, 2, 1), (4, 0, math.inf), (4, math.nan, 1)):
        with pytest.raises(ArgumentError, match="finite range"):
            run_program("aten.histc", randn(3), *arguments)
    with pytest.raises(OutOfRangeError, match="not finite"):
        run_program("aten.histc", torch.tensor([1, math.nan]), 4)


@slow
@pytest.mark.parametrize(("count", "size"), [(0, 3), (9, 5), (5003, 301)])
def test_bincount(count, size, either_class):
    x = randn(count, dtype=torch.int64) % size
    for weights in (None, randn(count)) if count else (None,):
        got = run_program("wgvk.bincount", x, weights, size, context=either_class)
        assert_matches(got, x.bincount(weights, size))


@pytest.mark.parametrize("stray", [-1, 4])
def test_bincount_never_drops_an_element(stray):
    with pytest.raises(OutOfRangeError):
        run_program("wgvk.bincount", torch.tensor([1, stray]), None, 4)
