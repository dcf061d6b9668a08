"""Logic on bits and on truth values."""

import math

import pytest
import torch

from tests.support import check_op, check_op_everywhere, randn, run_program
from wgvk.errors import ArgumentTypeError

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def ends(dtype):
    limits = torch.iinfo(dtype)
    return torch.tensor([limits.min, limits.max, 0, 1, 93, -1, -7]).to(dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bits_of_each_width(dtype):
    check_op("aten.bitwise_not", ends(dtype))
    check_op("aten.bitwise_xor.Tensor", ends(dtype)[:, None], ends(torch.int8))
    check_op("aten.bitwise_and.Scalar", ends(dtype), -2)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("name", ["bitwise_left_shift", "bitwise_right_shift"])
def test_shifts_past_the_width(name, dtype):
    counts = torch.tensor([0, 1, 7, 8, 15, 16, 31, 32, 33, 63, 64, 100, -1]).to(dtype)
    check_op(f"aten.{name}.Tensor", ends(dtype)[:, None], counts)


@pytest.mark.parametrize("name", ["__lshift__", "__rshift__", "__and__", "__or__", "__xor__"])
def test_python_spellings(name):
    check_op(f"aten.{name}.Scalar", ends(torch.int64), 35)


@pytest.mark.parametrize("name", ["logical_and", "logical_or", "logical_xor"])
def test_truth_is_taken_before_promotion(name):
    x = torch.tensor([0.0, -0.0, 0.25, math.nan, math.inf])
    check_op(f"aten.{name}", x[:, None], torch.tensor([0, 1, 2**32]))


def test_bools_in_every_placement():
    x, y = randn(2, 3, 5, dtype=torch.bool), randn(3, 1, dtype=torch.bool)
    check_op_everywhere("aten.bitwise_xor.Tensor", x, y)
    check_op_everywhere("aten.logical_not", x)


def test_floats_have_no_bits():
    with pytest.raises(ArgumentTypeError, match="needs integers or bools, not float32"):
        run_program("aten.bitwise_or.Tensor", randn(3), torch.arange(3))
