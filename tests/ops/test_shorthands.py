"""Operators that ExecuTorch has kernels for, at the edges that PyTorch's samples leave out."""

import math

import pytest
import torch

import wgvk
from tests.support import assert_matches, check_op, randn, run_program

EDGES = torch.tensor([-math.inf, -1.0, 0.0, 0.0, 2.5, math.inf])
VALUES = torch.tensor([[0.0, -0.0, math.nan, 2.5, 3.0], [math.inf, -math.inf, -1.0, 1e-40, -2.0]])


@pytest.mark.parametrize("right", [False, True])
def test_bucketize(right, either_class):
    for x, edges in [(VALUES, EDGES), (torch.arange(-2, 5), EDGES), (VALUES, EDGES[:0])]:
        got = run_program("aten.bucketize.Tensor", x, edges, True, right, context=either_class)
        assert_matches(got, torch.bucketize(x, edges, out_int32=True, right=right))
    got = run_program("aten.bucketize.Scalar", 2.5, torch.arange(5), False, right)
    assert_matches(got, torch.bucketize(2.5, torch.arange(5), right=right))


@pytest.mark.parametrize("name", ["cummin", "cummax"])
def test_running_extremes(name, either_class):
    for x, dim in [(VALUES.round(), 1), (randn(3, 5003).round(), -1), (randn(67, 3) > 1, 0)]:
        check_op(f"aten.{name}", x, dim, context=either_class)


@pytest.mark.parametrize("counts", [[2, 0, 0, 3, 1, 0], [4], [1, 2, 0] * 700])
def test_repeat_interleave(counts, either_class):
    repeats = torch.tensor(counts)
    got = run_program("aten.repeat_interleave.Tensor", repeats, sum(counts), context=either_class)
    assert_matches(got, torch.repeat_interleave(repeats))


@pytest.mark.parametrize("eps", [None, 0.1, 0.7])
def test_logit(eps):
    check_op("aten.logit", torch.tensor([0.0, 1.0, 0.3, 0.999, 1e-30, -1.0, 2.0, math.nan]), eps)


@pytest.mark.parametrize(
    ("name", "args", "complaint"),
    [
        ("narrow_copy", (randn(3, 5), 1, 3, 3), "lacks 3 from 3 on"),
        ("split_copy.Tensor", (randn(3), 0), "parts of size 0"),
        ("glu", (randn(2, 5),), "must be even"),
        ("bucketize.Tensor", (randn(3), randn(2, 2)), "must be a vector"),
        ("repeat_interleave.Tensor", (torch.tensor([3, -2]),), "negative"),
        ("repeat_interleave.Tensor", (torch.tensor([1, 2]), 4), "do not add up"),
        ("repeat_interleave.Tensor", (torch.tensor([4, -1]), 3), "negative"),
    ],
)
def test_bad_arguments(name, args, complaint):
    with pytest.raises(wgvk.Error, match=complaint):
        run_program(f"aten.{name}", *args)
