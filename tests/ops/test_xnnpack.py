"""Dynamic quantization of rows, against PyTorch's own conversions."""

import pytest
import torch
from torch.ao.quantization.fx import _decomposed as reference

from tests.support import assert_matches, randn, run_program


@pytest.mark.parametrize(
    ("sizes", "dims"),
    [((5, 37), [1]), ((3, 1), [1]), ((2, 1031), [1]), ((3, 4, 5, 7), [1, 2, 3]), ((7, 6), [0])],
)
def test_round_to_int8_range(sizes, dims, either_class):
    x = randn(*sizes)
    last = list(range(-len(dims), 0))
    moved = x.movedim(dims, last)
    moved[0], moved[1] = 0, moved[1].abs() * 50  # the range always holds zero
    rows = moved.flatten(last[0])
    parameters = *reference.choose_qparams_per_token_asymmetric(rows, torch.int8), -128, 127
    codes = reference.quantize_per_token(rows, *parameters, torch.int8)
    want = reference.dequantize_per_token(codes, *parameters, torch.int8, torch.float32)
    got = run_program("wgvk.round_to_int8_range", x, dims, context=either_class)
    assert_matches(got, want.view(moved.shape).movedim(last, dims), floor=0)
