import pytest
import torch

import wgvk
from tests.ops.spatial import check_dynamic
from tests.support import check_op, check_op_everywhere, randn, run_program


@pytest.mark.parametrize(
    ("batch", "window", "dtype"),
    [  # kernel size, dilation, padding, stride
        ((2,), ([3, 2], [1, 1], [1, 0], [2, 1]), torch.float32),
        ((), ([2, 4], [2, 2], [3, 1], [4, 3]), torch.float16),
        ((1,), ([2, 1], [1, 1], [0, 0], [2, 3]), torch.bool),
        ((0,), ([3, 3], [1, 1], [1, 1], [1, 1]), torch.float32),
    ],
)
def test_im2col_and_back(batch, window, dtype, either_class):
    x = randn(*batch, 3, 7, 10, dtype=dtype)
    check_op("aten.im2col", x, *window, context=either_class)
    columns = randn(*torch.ops.aten.im2col(x, *window).shape, dtype=dtype)
    check_op("aten.col2im", columns, [7, 10], *window, context=either_class)


@pytest.mark.parametrize("batch", [(), (2, 1, 2)])
def test_shuffles(batch):
    check_op("aten.pixel_shuffle", randn(*batch, 18, 2, 5, dtype=torch.int64), 3)
    check_op("aten.pixel_unshuffle", randn(*batch, 2, 6, 9, dtype=torch.float16), 3)


def test_shuffles_of_an_empty_batch():
    x = randn(0, 4, 2, 6)
    assert run_program("aten.pixel_shuffle", x, 2).shape == (0, 1, 4, 12)
    assert run_program("aten.pixel_unshuffle", x, 2).shape == (0, 16, 1, 3)


def test_everywhere():
    check_op_everywhere("aten.pixel_shuffle", randn(2, 12, 3, 5), 2)
    check_op_everywhere("aten.col2im", randn(2, 12, 9), [4, 5], [2, 2], [1, 1], [0, 1], [1, 2])


@pytest.mark.parametrize(
    "call",
    [("pixel_shuffle", 2), ("pixel_unshuffle", 2), ("im2col", [3, 2], [1, 1], [1, 0], [2, 1])],
    ids=lambda call: call[0],
)
def test_dynamic_sizes(call):
    shapes = [(2, 4, 6, 8), (1, 4, 2, 2), (3, 4, 10, 6)]
    check_dynamic(f"aten.{call[0]}", ("n", 4, "h", "w"), shapes, *call[1:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("pixel_shuffle", 2), "not a multiple"),
        (("pixel_unshuffle", 2), "not multiples"),
        (("pixel_shuffle", 0), "positive factor"),
        (("col2im", [4, 4], [2, 2], [1, 1], [0, 0], [1, 1]), "9 patches"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(wgvk.errors.ArgumentError, match=message):
        run_program(f"aten.{call[0]}", randn(3, 4, 5), *call[1:])
