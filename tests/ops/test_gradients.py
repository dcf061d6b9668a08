import math

import pytest
import torch

import wgvk
from tests.support import (
    assert_matches,
    aten_op,
    check_op,
    check_op_everywhere,
    get_test_context,
    launches,
    randn,
    relative_error,
    run_program,
)
from wgvk.errors import ArgumentError


def cases(names, **rows):
    return pytest.mark.parametrize(names, rows.values(), ids=rows)


def convolution_arguments(
    sizes, filters, stride=(1,), padding=(0,), dilation=(1,), groups=1, extra=None, dtype=None
):
    """Transposed if there is an output padding, `extra`."""
    x, weight = (randn(*s, dtype=dtype or torch.float32) for s in (sizes, filters))
    options = [*map(list, (stride, padding, dilation)), bool(extra), extra or [0], groups]
    y = torch.convolution(x, weight, None, *options)
    return randn(*y.shape, dtype=y.dtype, seed=1), x, weight, [y.shape[1]], *options, [True] * 3


@cases(
    "case",
    signal=[(3, 5, 12), (7, 5, 4), [3], [2]],
    strided=[(3, 3, 8, 11), (5, 3, 3, 3), [2, 3], [1, 0]],
    pointwise_padded=[(1, 8, 6, 5), (4, 8, 1, 1), [2], [1]],
    one_channel=[(3, 1, 7, 6), (1, 1, 3, 2)],
    grouped_dilated=[(1, 6, 9, 10), (10, 3, 3, 2), [2, 1], [2, 1], [2, 3], 2],
    depthwise=[(3, 5, 8, 7), (5, 1, 3, 3), [2, 1], [1], [1], 5],
    multiplier=[(1, 3, 9), (6, 1, 3), [1], [1], [2], 3],
    volume=[(1, 3, 4, 5, 7), (2, 3, 2, 3, 2), [1, 1, 2], [1, 0, 1]],
    transposed=[(3, 6, 4, 5), (6, 5, 3, 2), [2, 3], [1, 0], [1], 2, [1, 2]],
    transposed_past_the_stride=[(1, 3, 5), (3, 1, 3), [1], [1], [3], 3, [2]],
    long_sum=[(3, 2, 41, 43), (3, 2, 2, 2)],
    empty_batch=[(0, 3, 5), (2, 3, 3)],
)
def test_convolution(case, either_class):
    check_op("aten.convolution_backward", *convolution_arguments(*case), context=either_class)


@pytest.mark.parametrize("groups", [1, 3])
def test_convolution_of_halves(groups):
    args = convolution_arguments((3, 3, 9), (6, 3 // groups, 3), groups=groups, dtype=torch.float16)
    check_op("aten.convolution_backward", *args)


@pytest.mark.parametrize("wanted", range(3))
def test_convolution_mask(wanted):
    grad, x, weight, _, *options, _ = convolution_arguments((1, 3, 6), (2, 3, 3))
    args = grad, x, weight, None, *options, [at == wanted for at in range(3)]
    got = run_program("aten.convolution_backward", *args)
    assert_matches(got[wanted], aten_op("aten.convolution_backward")(*args)[wanted])


@pytest.mark.slow
@cases(
    "size, case",
    ragged=[4, [(2, 5, 9, 14), (7, 5, 3, 3), [1], [1]]],
    dilated=[2, [(1, 3, 13, 11), (2, 3, 3, 3), [1], [2, 0], [2, 3]]],
    transposed=[4, [(2, 4, 6, 5), (4, 3, 3, 3), [1], [1], [1], 1, [0]]],
)
def test_a_weight_by_winograd_in_several_rounds(size, case, monkeypatch):
    monkeypatch.setattr("wgvk.ops.gradients.convolution.choose_tile_size", lambda *_: size)
    monkeypatch.setattr("wgvk.ops.kernels.winograd._MOST_SCRATCH_BYTES", 15_000)
    args = convolution_arguments(*case)
    check_op("aten.convolution_backward", *args, context=get_test_context("discrete"))


@pytest.mark.slow
def test_winograd_is_chosen_for_a_wide_weight_and_stays_accurate():
    grad, x, weight, *options = convolution_arguments((4, 128, 30, 30), (128, 128, 3, 3))
    program, name = wgvk.Program(), "aten.convolution_backward"
    inputs = program.input("grad", grad.shape), program.input("x", x.shape)
    program.output(program.call(name, *inputs, weight, *options)[1])
    model = wgvk.compile(program, context=get_test_context("integrated"))
    assert "winograd_gradient" in launches(model)
    want = aten_op(name)(grad.double(), x.relu().double(), weight.double(), *options)[1]
    assert relative_error(model(grad, x.relu()), want) < 3e-6


def max_pool_arguments(x, *window):
    y, indices = aten_op(f"aten.max_pool{len(window[0])}d_with_indices")(x, *window)
    return randn(*y.shape, dtype=y.dtype), x, *window, indices


@cases(
    "sizes, window",
    tiles=[(3, 5, 7, 9), ([2, 2], [], [0], [1], False)],
    overlapping=[(1, 5, 8, 10), ([3, 3], [2], [1], [1], True)],
    gaps=[(3, 9, 11), ([2, 1], [4, 3], [1, 0], [1], True)],
    dilated=[(1, 3, 17, 19), ([4, 3], [2, 3], [1], [3, 5], True)],
    common_factor=[(1, 3, 15, 20), ([3, 4], [2, 6], [1], [2, 4], False)],
    volume=[(3, 2, 5, 6, 7), ([2, 3, 3], [1, 2, 2], [1, 0, 1], [2, 1, 1], True)],
)
def test_max_pool(sizes, window, either_class):
    args = max_pool_arguments(randn(*sizes).round(), *window)
    check_op(f"aten.max_pool{len(window[0])}d_with_indices_backward", *args, context=either_class)


def test_max_pool_on_every_placement():
    args = max_pool_arguments(randn(1, 5, 6, 7), [3, 3], [2], [1], [1], False)
    check_op_everywhere("aten.max_pool2d_with_indices_backward", *args)


@cases(
    "sizes, window",
    tiles=[(3, 5, 7, 9), ([2, 2], [], [0], False, True, None)],
    overlapping=[(1, 5, 8, 10), ([3, 3], [2], [1], True, True, None)],
    without_padding=[(3, 8, 11), ([3, 4], [1, 3], [1, 2], True, False, None)],
    gaps_and_divisor=[(1, 3, 9, 11), ([2, 1], [4, 3], [0], False, True, -3)],
    huge_window=[(1, 1, 300, 301), ([300, 300], [1], [0], False, True, None)],
    volume=[(3, 2, 5, 6, 7), ([2, 3, 3], [1, 2, 2], [1, 0, 1], True, False, None)],
)
def test_avg_pool(sizes, window, either_class):
    name, x = f"aten.avg_pool{len(window[0])}d", randn(*sizes)
    grad = randn(*aten_op(name)(x, *window).shape)
    check_op(f"{name}_backward", grad, x, *window, context=either_class)


@cases(
    "sizes, output",
    whole=[(3, 5, 7, 7), [1, 1]],
    uneven=[(5, 7, 10), [4, 13]],
    volume=[(1, 3, 6, 2, 7), [3, 4, 5]],
)
def test_adaptive_pools(sizes, output, either_class):
    x, rank = randn(*sizes), len(output)
    y, indices = aten_op(f"aten.adaptive_max_pool{rank}d")(x, output)
    grad = randn(*y.shape)
    check_op(f"aten._adaptive_avg_pool{rank}d_backward", grad, x, context=either_class)
    check_op(f"aten.adaptive_max_pool{rank}d_backward", grad, x, indices, context=either_class)


@cases(
    "name, sizes, output, options",
    repeated=["upsample_nearest2d", (3, 5, 4, 3), [8, 9], []],
    uneven=["upsample_nearest2d", (1, 3, 5, 11), [13, 4], []],
    scaled=["upsample_nearest2d", (1, 3, 4, 70), [8, 119], [2.2, 1.7]],
    exact=["_upsample_nearest_exact1d", (3, 3, 4), [8], [2.2]],
    bilinear=["upsample_bilinear2d", (3, 5, 4, 11), [9, 4], [False]],
    aligned=["upsample_bilinear2d", (1, 3, 5, 3), [13, 1], [True]],
    linear_scaled=["upsample_linear1d", (1, 3, 7), [11], [False, 1.7]],
    trilinear=["upsample_trilinear3d", (1, 2, 3, 1, 4), [3, 5, 6], [False, 1.2, None, None]],
    bicubic=["upsample_bicubic2d", (1, 3, 5, 6), [8, 4], [False]],
)
def test_resizing(name, sizes, output, options, either_class):
    grad = randn(*sizes[:2], *output)
    check_op(f"aten.{name}_backward", grad, output, list(sizes), *options, context=either_class)


@pytest.mark.slow
@pytest.mark.parametrize("name, output", [("bilinear", [4, 17]), ("bicubic", [5, 6])])
def test_antialiased_resizing(name, output, either_class):
    args = randn(2, 3, *output), output, [2, 3, 11, 6], False
    check_op(f"aten._upsample_{name}2d_aa_backward", *args, context=either_class)


@pytest.mark.slow
@pytest.mark.parametrize("padding", [[3, 0], [2, -1, -2, 5]], ids=str)
def test_replication_padding(padding, either_class):
    name, x = f"aten.replication_pad{len(padding) // 2}d", randn(3, 5, 6)
    grad = randn(*aten_op(name)(x, padding).shape)
    check_op(f"{name}_backward", grad, x, padding, context=either_class)


@pytest.mark.slow
@pytest.mark.parametrize("rank, mode, padding", [(2, 0, 2), (2, 1, 1), (2, 2, 0), (3, 0, 1)])
def test_grid_sampling(rank, mode, padding):
    x, grid = randn(2, 3, *[4, 7, 5][:rank]), 2 * randn(2, *[5, 3, 2][:rank], rank)
    args = randn(2, 3, *grid.shape[1:-1]), x, grid, mode, padding, bool((mode + padding) % 2)
    context = get_test_context(["cpu", "discrete"][padding % 2])
    check_op(f"aten.grid_sampler_{rank}d_backward", *args, [True] * 2, context=context)


@pytest.mark.slow
@pytest.mark.parametrize("p", [0.0, 0.5, 1.0, 2.0, 3.0, math.inf])
def test_distances(p):
    x, others = randn(5, 7), randn(2, 3, 7)
    x[1], x[2, 0] = x[0], x[3, 0]
    others[0, 0] = x[0]
    by_pair, by_row = torch.pdist(x, p), torch.ops.aten._cdist_forward(x, others, p, None)
    check_op("aten._pdist_backward", randn(10), x, p, by_pair)
    check_op("aten._cdist_backward", randn(2, 5, 3), x, others, p, by_row)


def test_an_infinity_reaches_only_its_own_inputs():
    grad, x, *window, indices = max_pool_arguments(randn(1, 1, 7, 7), [3, 3], [2], [1], [1], False)
    grad[0, 0, 1, 1] = math.inf
    check_op("aten.max_pool2d_with_indices_backward", grad, x, *window, indices)
    check_op("aten.avg_pool2d_backward", grad, x, [3], [2], [1], False, True, None)
    check_op("aten._adaptive_avg_pool2d_backward", grad, x)
    check_op("aten.upsample_nearest2d_backward", grad, [4, 4], [1, 1, 3, 3])


@pytest.mark.parametrize(
    "call",
    [
        ("convolution", *convolution_arguments((1, 3, 6), (2, 3, 3))[1:]),
        (
            "max_pool2d_with_indices",
            *max_pool_arguments(randn(1, 4, 4), [2, 2], [], [0], [1], 0)[1:],
        ),
        ("avg_pool2d", randn(1, 4, 4), [2], [], [0], False, True, None),
        ("_adaptive_avg_pool2d", randn(1, 4, 4)),
        ("upsample_linear1d", [4], [1, 3, 2], False),
    ],
    ids=lambda call: call[0],
)
def test_a_gradient_of_other_sizes_is_refused(call):
    name, *args = call
    with pytest.raises(ArgumentError, match="needs a tensor of sizes"):
        run_program(f"aten.{name}_backward", randn(2, 3, 5), *args)
