import math

import pytest
import torch

from tests.support import (
    assert_matches,
    check_op,
    check_op_everywhere,
    randn,
    run_program,
    smallest_context,
)


def test_masked_softmax():
    x = torch.tensor(
        [[1, -math.inf, 3], [-math.inf] * 3, [1, math.nan, 2], [1e4, -1e4, 0], [math.inf, 0, 0]]
    )
    for op in ("aten._softmax", "aten._log_softmax"):
        check_op_everywhere(op, x, 1, False)
    check_op_everywhere("aten._safe_softmax", x, 1)


@pytest.mark.parametrize("sizes", [(3, 1), (70, 5), (2, 387), (1, 5001), (2, 300_001)], ids=str)
def test_rows_of_any_length(either_class, sizes):
    x, weight, bias = randn(*sizes), randn(sizes[1]), randn(sizes[1], seed=1)
    for op, args in [
        ("aten._softmax", (x, -1, False)),
        ("aten.native_layer_norm", (x, sizes[1:], weight, bias, 1e-5)),
        ("aten.rms_norm", (x, sizes[1:], weight, None if sizes[1] > 1 else 1e-5)),
    ]:
        precise = [arg.double() if torch.is_tensor(arg) else arg for arg in args]
        want = getattr(torch.ops.aten, op[5:])(*precise)
        want = [y.float() for y in want] if isinstance(want, tuple) else want.float()
        assert_matches(
            run_program(op, *args, context=either_class), want, floor=None if "soft" in op else 1
        )


def test_halves_do_not_overflow_inside_a_norm():
    x = torch.tensor([[800, -800, 1, -1], [24000, 3, -2, 1]], dtype=torch.float16)
    check_op_everywhere("aten.native_layer_norm", x, [4], None, None, 1e-5, floor=1e-2)
    check_op_everywhere("aten.rms_norm", x, [4], None, 1e-5, floor=1e-2)


def test_a_large_mean_does_not_cancel_the_variance(either_class):
    x = torch.round(randn(3, 64) * 8) + 100_000
    got, *_ = run_program("aten.native_layer_norm", x, [64], None, None, 1e-5, context=either_class)
    assert_matches(got, torch.layer_norm(x.double(), [64]).float())


def test_group_and_batch_norm_everywhere():
    x, weight, bias = randn(2, 6, 3, 5), randn(6), randn(6, seed=1)
    check_op_everywhere("aten.native_group_norm", x, weight, bias, 2, 6, 15, 2, 1e-5)
    check_op_everywhere("aten._native_batch_norm_legit.no_stats", x, weight, bias, True, 0.1, 1e-5)
    check_op(
        "aten.native_layer_norm",
        randn(3, 2000),
        [2000],
        None,
        None,
        1e-5,
        context=smallest_context(),
    )
