import pytest
import torch

import wgvk
from tests.ops.spatial import check_dynamic
from tests.support import check_op, check_op_everywhere, randn, run_program

KINDS = pytest.mark.parametrize("kind", ["reflection", "replication"])


@KINDS
@pytest.mark.parametrize(
    ("sizes", "padding", "dtype"),
    [
        ((3, 5), [4, 4], torch.float16),
        ((2, 3, 5), [-3, 4], torch.int64),
        ((3, 4, 6), [5, -4, -1, 2], torch.uint8),
        ((0, 3, 4, 6), [1, 1, 1, 1], torch.float32),
        ((2, 3, 1, 4, 5), [1, 2, 3, -1, 0, 0], torch.float32),
    ],
)
def test_ranks_dtypes_and_crops(kind, sizes, padding, dtype):
    check_op(f"aten.{kind}_pad{len(padding) // 2}d", randn(*sizes, dtype=dtype), padding)


@KINDS
def test_everywhere(kind):
    check_op_everywhere(f"aten.{kind}_pad2d", randn(2, 5, 4, 7), [3, 2, -1, 3])


@KINDS
def test_dynamic_sizes(kind):
    shapes = [(2, 3, 6, 7), (1, 3, 3, 4), (3, 3, 11, 5)]
    check_dynamic(f"aten.{kind}_pad2d", ("n", 3, "h", "w"), shapes, [3, -1, 1, 2])


@pytest.mark.parametrize(
    ("padding", "message"), [([4, 0], "less than"), ([-3, -2], "removes"), ([1], "a pair")]
)
def test_refusals(padding, message):
    with pytest.raises(wgvk.errors.ArgumentError, match=message):
        run_program("aten.reflection_pad1d", randn(2, 4), padding)
