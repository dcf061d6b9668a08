import math

import pytest
import torch

import wgvk
from tests.ops.spatial import check_dynamic
from tests.support import (
    assert_matches,
    check_op,
    check_op_everywhere,
    randn,
    run_program,
)

SIZES = {1: (2, 5, 11), 2: (2, 5, 7, 10), 3: (1, 3, 5, 6, 7)}
RANKS = pytest.mark.parametrize("rank", SIZES)


@RANKS
def test_max_pool_takes_the_first_of_equals(rank, either_class):
    x, window = randn(*SIZES[rank]).round(), [[3] * rank, [2] * rank, [1] * rank]
    dilation = [2, 1, 1][:rank]
    check_op(f"aten.max_pool{rank}d_with_indices", x, *window, dilation, True, context=either_class)


def test_max_pool_with_nan_and_infinity(either_class):
    x = randn(1, 2, 6, 6)
    x[0, 0], x[0, 1, 2, 1:3] = -math.inf, math.nan
    check_op("aten.max_pool2d_with_indices", x, [3], [2], [1], context=either_class)
    check_op("aten.adaptive_max_pool2d", x, [4, 5], context=either_class)


@RANKS
@pytest.mark.parametrize("counts_padding", [False, True])
def test_avg_pool(rank, counts_padding, either_class):
    args = randn(*SIZES[rank]), [3] * rank, [2] * rank, [1] * rank, True, counts_padding
    check_op(f"aten.avg_pool{rank}d", *args, context=either_class)


@RANKS
@pytest.mark.parametrize("kind", ["avg", "max"])
def test_adaptive(rank, kind, either_class):
    x = randn(*SIZES[rank]).round()
    check_op(f"aten.adaptive_{kind}_pool{rank}d", x, [4, 13, 1][:rank], context=either_class)


def test_adaptive_windows_past_32_bits():
    check_op("aten.adaptive_max_pool1d", randn(1, 1, 100_003), [70_001])


def test_window_longer_than_the_loop_budget(either_class):
    x = randn(1, 2, 300, 301) + 1
    got = run_program("aten.avg_pool2d", x, [300, 300], context=either_class)
    assert_matches(got, x[..., :300].mean((2, 3), keepdim=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64])
def test_dtypes(dtype):
    x = randn(3, 7, 6, dtype=dtype)
    check_op("aten.max_pool2d_with_indices", x, [3], [2], [1])
    check_op("aten.avg_pool2d", x, [3], [2], [1], False, True, -4)


def test_half_sums_do_not_overflow():
    check_op("aten.avg_pool2d", torch.full((1, 1, 4, 4), 6e4, dtype=torch.float16), [4])


@pytest.mark.parametrize(
    "call",
    [("max_pool2d", [3], [2], [1]), ("avg_pool2d", [2]), ("_adaptive_avg_pool2d", [3, 4])],
    ids=lambda call: call[0],
)
def test_everywhere_and_empty(call):
    name, *args = call
    check_op_everywhere(f"aten.{name}", randn(*SIZES[2]), *args)
    check_op(f"aten.{name}", randn(0, 3, 4, 4), *args)


@pytest.mark.parametrize(
    "call",
    [
        ("max_pool2d_with_indices", [3], [2], [1], [1], True),
        ("avg_pool2d", [3], [2], [1], True, False),
        ("_adaptive_avg_pool2d", [3, 1]),
        ("adaptive_max_pool2d", [3, 5]),
    ],
    ids=lambda call: call[0],
)
def test_dynamic_sizes(call, either_class):
    shapes = [(2, 5, 9, 8), (1, 5, 1, 2), (3, 5, 14, 21)]
    check_dynamic(f"aten.{call[0]}", ("n", 5, "h", "w"), shapes, *call[1:], context=either_class)


@pytest.mark.parametrize(
    ("args", "message"),
    [(([9],), "does not fit"), (([2], [1], [2]), "over half"), (([2, 2, 2],), "does not suit")],
)
def test_refusals(args, message):
    with pytest.raises(wgvk.errors.ArgumentError, match=message):
        run_program("aten.max_pool2d", randn(1, 4, 4), *args)
