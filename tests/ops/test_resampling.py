import math

import pytest
import torch

import wgvk
from tests.ops.spatial import check_dynamic, compile_dynamic
from tests.support import (
    Function,
    assert_matches,
    aten_op,
    check_op,
    check_op_everywhere,
    get_test_context,
    randn,
    run_program,
)

NEAREST = ["upsample_nearest{}d", "_upsample_nearest_exact{}d"]
FILTERS = [
    "upsample_bilinear2d",
    "upsample_bicubic2d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
]


def image(*sizes):
    return torch.randint(256, sizes, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@pytest.mark.parametrize("name", NEAREST)
@pytest.mark.parametrize(
    ("sizes", "output_size", "scales"),
    [
        ((3,), [123], None),  # 41 * float32(1 / 41) is below 1
        ((10,), None, [2.09]),
        ((10, 10), None, [1.09, 2.09]),
        ((10, 70), None, [1.09, 2.09]),
        ((4, 26, 5), [12, 22, 5], None),
    ],
)
def test_nearest(name, sizes, output_size, scales):
    check_op(f"aten.{name.format(len(sizes))}.vec", image(2, 3, *sizes), output_size, scales)


@pytest.mark.parametrize("name", NEAREST)
def test_nearest_rounds_as_pytorch_at_every_size(name):
    shapes = [(1, 1, 1, length) for length in (*range(2, 120), 4097, 100_001)]
    for output_size in (82, 1110):
        check_dynamic(f"aten.{name.format(2)}", (1, 1, 1, "w"), shapes, [1, output_size])


@pytest.mark.parametrize("scale", [0.7, 0.29, 1.5, 3.0])
def test_dynamic_size_times_a_scale(scale):
    shapes = [(1, 1, length) for length in (10, 7, 30, 90, 100, 170, 200)]
    check_dynamic("aten.upsample_nearest1d.vec", (1, 1, "w"), shapes, None, [scale])


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize(
    ("output_size", "align_corners", "scales"),
    [([4, 29], False, None), ([1, 7], True, None), (None, False, [1.05, 1 / math.pi])],
)
def test_filters(name, output_size, align_corners, scales):
    check_op(f"aten.{name}.vec", randn(2, 3, 11, 17), output_size, align_corners, scales)


@pytest.mark.parametrize("name", ["upsample_linear1d", "_upsample_bicubic2d_aa"])
def test_long_rows_keep_pytorchs_coordinates(name):
    ones = [1] * ("2d" in name)
    check_op(f"aten.{name}", randn(1, 1, *ones, 3001), [*ones, 2222], False)


def test_trilinear(either_class):
    args = randn(2, 3, 4, 1, 7), [9, 2, 5], False, 2.3, None, 0.8
    check_op("aten.upsample_trilinear3d", *args, context=either_class)


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize(("output_size", "align_corners"), [([31, 90], False), ([75, 17], True)])
def test_uint8(name, output_size, align_corners):
    """PyTorch's weights are float64 before it rounds them, so a rare pixel may differ by 1."""
    args = image(1, 3, 47, 61), output_size, align_corners
    got, want = run_program(f"aten.{name}", *args), aten_op(f"aten.{name}")(*args)
    error = (torch.as_tensor(got).int() - want).abs()
    assert got.dtype == want.dtype
    assert error.max() <= 1
    assert error.sum() <= 2


@pytest.mark.parametrize("name", FILTERS)
def test_half_and_empty(name):
    x = randn(1, 2, 9, 8).half()
    want = aten_op(f"aten.{name}")(x.float(), [5, 11], False).half()
    assert_matches(run_program(f"aten.{name}", x, [5, 11], False), want)
    check_op(f"aten.{name}", randn(0, 2, 9, 8), [5, 11], False)


@pytest.mark.parametrize("name", FILTERS[1:3])
def test_float64(name):
    check_op(f"aten.{name}", randn(1, 2, 9, 8).double(), [5, 11], False)


def test_window_longer_than_the_loop_budget():
    check_op("aten._upsample_bilinear2d_aa", randn(1, 1, 2, 100_000) + 1, [1, 1], False)


@pytest.mark.parametrize("name", FILTERS)
def test_infinity_stays_in_its_windows(name):
    x = randn(1, 1, 20, 21)
    x[..., 9, 9] = math.inf
    check_op(f"aten.{name}", x, [13, 16], False)


@pytest.mark.parametrize(
    "call",
    [("upsample_nearest2d",), ("upsample_bilinear2d", True), ("_upsample_bilinear2d_aa", False)],
    ids=lambda call: call[0],
)
def test_everywhere(call):
    check_op_everywhere(f"aten.{call[0]}", randn(2, 5, 9, 6), [4, 11], *call[1:])


@pytest.mark.parametrize("name", FILTERS[::3])
@pytest.mark.parametrize("args", [([8, 7], False, None), (None, False, [1.25, 2.0])])
def test_dynamic_sizes(name, args, either_class):
    shapes = [(2, 3, 19, 30), (1, 3, 2, 1), (1, 3, 8, 7), (3, 3, 100, 45)]
    check_dynamic(f"aten.{name}.vec", ("n", 3, "h", "w"), shapes, *args, context=either_class)


def test_dynamic_uint8():
    name, args = "aten._upsample_bicubic2d_aa", ([8, 7], False)
    model = compile_dynamic(
        lambda p, x: p.call(name, x, *args), (1, 3, "h", "w"), (1, 3, 20, 30), "uint8"
    )
    for x in image(1, 3, 20, 30), image(1, 3, 8, 3):
        assert_matches(model(x), aten_op(name)(x, *args))


@pytest.mark.parametrize("adapter_class", ["cpu", "discrete"])
def test_preprocessing_a_photo_of_any_size(adapter_class):
    mean, deviation = randn(3, 1, 1), randn(3, 1, 1).abs() + 0.5

    def preprocess(photo):
        x = photo.permute(2, 0, 1)[None].float()
        x = torch.nn.functional.interpolate(x, (32, 32), mode="bicubic", antialias=True)
        return (x / 255 - mean) / deviation

    context, dynamic = get_test_context(adapter_class), torch.export.Dim.DYNAMIC
    shapes = {"args": ({0: dynamic, 1: dynamic},)}
    model = wgvk.compile(Function(preprocess), (image(120, 160, 3),), None, shapes, context=context)
    compiled = context.compiled_shaders
    for photo in image(120, 160, 3), image(333, 501, 3), image(17, 32, 3):
        assert_matches(model(photo), preprocess(photo))
    assert context.compiled_shaders == compiled


@pytest.mark.parametrize(
    ("x", "args", "message"),
    [
        (randn(1, 1, 4, 4), ([2, 2], False, [2.0, 2.0]), "either"),
        (randn(1, 1, 4, 4), (None, False, [0.1, 1.0]), "no pixels"),
        (randn(1, 1, 4, 4), ([2], False, None), "2 output size"),
        (randn(1, 4, 4), ([2, 2], False, None), "needs a batch"),
        (randn(1, 1, 4, 4).long(), ([2, 2], False, None), "floating-point"),
    ],
)
def test_refusals(x, args, message):
    with pytest.raises(wgvk.errors.Error, match=message):
        run_program("aten.upsample_bilinear2d.vec", x, *args)
