"""Products in which data chooses the matrix."""

import pytest
import torch
from torch.export import Dim

import wgvk
from tests.support import assert_matches, check_op, randn, run_program
from wgvk.errors import ArgumentError, ArgumentTypeError, OutOfRangeError


def by_groups(x, matrices, ends):
    y = x.new_zeros(len(x), matrices.shape[2])
    for matrix, start, end in zip(matrices, [0, *ends], ends, strict=False):
        y[start:end] = x[start:end] @ matrix
    return y


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


@pytest.mark.parametrize(
    ("rows", "ends"),
    [
        pytest.param(3, [0, 2, 2, 3], marks=pytest.mark.slow),
        (37, [1, 1, 18, 35]),
        pytest.param(5, [0, 0, 0], marks=pytest.mark.slow),
        pytest.param(36, [9, 18, 27, 36], marks=pytest.mark.slow),  # the most blocks there can be
        pytest.param(300, [0, 299, 300], marks=pytest.mark.slow),
        pytest.param(1100, [129, 1100], marks=pytest.mark.slow),
        pytest.param(9, [9], marks=pytest.mark.slow),
    ],
)
def test_groups_of_any_length(rows, ends, either_class):
    x, matrices = randn(rows, 13), randn(len(ends), 13, 22)
    matrices[torch.tensor([0, *ends]).diff() == 0] = torch.nan  # which no row has chosen
    arguments = x, matrices, offsets(*ends)
    got = run_program("aten._grouped_mm", *arguments, context=either_class, constants=[1])
    assert_matches(got, by_groups(x, matrices, ends))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wide_matrices_in_each_form(dtype, either_class):
    x, matrices = randn(24, 256, dtype=dtype), randn(3, 256, 264, dtype=dtype)
    check_op("aten._grouped_mm", x, matrices, offsets(3, 20, 24), context=either_class)
    check_op("aten._grouped_mm", matrices.mT, x.T, offsets(8, 8, 24), context=either_class)
    check_op("aten._grouped_mm", x.view(3, 8, 256), matrices, context=either_class)


@pytest.mark.slow
@pytest.mark.parametrize("ends", [(3, 2), (-1, 4), (2, 9)])
def test_bad_offsets_raise(ends):
    with pytest.raises(OutOfRangeError, match="offsets of the groups"):
        run_program("aten._grouped_mm", randn(8, 4), randn(2, 4, 4), offsets(*ends))


def test_bad_arguments():
    with pytest.raises(ArgumentError, match="in the groups"):
        run_program("aten._grouped_mm", randn(8, 4), randn(2, 4, 4), offsets(8))
    with pytest.raises(ArgumentTypeError, match="int32 or int64"):
        run_program("aten._grouped_mm", randn(8, 4), randn(2, 4, 4), randn(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [("mixtral", torch.float32, 1e-5), ("qwen3_moe", torch.bfloat16, 2e-2)],
)
def test_mixtures_from_transformers_at_any_length(family, dtype, tolerance):
    from benchmarks.tiny_models import build
    from tests.support import relative_error

    torch.manual_seed(0)
    module = build(f"transformers/{family}")[0].to(dtype).layers[0].mlp
    for parameter in module.parameters():
        parameter.detach().normal_(0, 0.3)
    example = randn(1, 9, 32, dtype=dtype)
    model = wgvk.compile(module, (example,), dynamic_shapes=[{1: Dim.DYNAMIC}])
    for length in (9, 1, 14, 200):
        x = randn(1, length, 32, dtype=dtype)
        assert relative_error(model(x), module(x)) < tolerance
