import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import wgvk
from tests.ops.spatial import check_dynamic
from tests.support import (
    BUFFER,
    CHANNELS,
    TEXTURE_3D,
    WIDTH,
    assert_matches,
    check_op,
    check_op_everywhere,
    get_test_context,
    launches,
    randn,
    run_program,
    smallest_context,
)
from wgvk.codegen.builder import Builder

OP = "aten.convolution"


def arguments(x, w, stride=1, padding=0, dilation=1, extra=None, groups=1, dtype=torch.float32):
    """For tensors of sizes `x` and `w`. An output padding, `extra`, makes it transposed."""
    bias = randn(w[0] if extra is None else w[1] * groups, dtype=dtype)
    stride, padding, dilation, extras = (
        [value] * (len(x) - 2) if isinstance(value, int) else list(value)
        for value in (stride, padding, dilation, extra or 0)
    )
    tensors = randn(*x, dtype=dtype), randn(*w, dtype=dtype, seed=1), bias
    return *tensors, stride, padding, dilation, extra is not None, extras, groups


@st.composite
def convolutions(draw, transposed):
    rank = draw(st.sampled_from([2, 1, 3]))

    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    batch, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    inputs, outputs = draw(st.sampled_from([5, 1, 3, 4, 7])), draw(st.sampled_from([3, 1, 4, 6]))
    kernel, stride = each(1, 5 - rank), each(1, 5 - rank)
    padding, dilation = each(0, 3), each(1, 3)
    margins = [d * (k - 1) - 2 * p for k, p, d in zip(kernel, padding, dilation, strict=True)]
    if transposed:
        sizes = each(1, 6)
        assume(all((n - 1) * s + m >= 0 for n, s, m in zip(sizes, stride, margins, strict=True)))
        extra = [draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)]
        w = (groups * inputs, outputs, *kernel)
    else:
        sizes = [n + max(m, 0) for n, m in zip(each(1, 7), margins, strict=True)]
        extra, w = None, (groups * outputs, inputs, *kernel)
    return (batch, groups * inputs, *sizes), w, stride, padding, dilation, extra, groups


@pytest.mark.parametrize("transposed", [False, True])
@settings(max_examples=14)
@given(data=st.data(), adapter_class=st.sampled_from(["cpu", "discrete"]), fixed=st.booleans())
def test_random_geometry(transposed, data, adapter_class, fixed):
    args = arguments(*data.draw(convolutions(transposed)))
    check_op(OP, *args, context=get_test_context(adapter_class), constants=(1, 2) * fixed)


@pytest.mark.parametrize(("channels", "multiplier"), [(5, 1), (3, 2), (2, 4)])
def test_depthwise(channels, multiplier, either_class):
    args = arguments((2, channels, 9, 11), (channels * multiplier, 1, 3, 2), (2, 1), 1, (1, 2))
    check_op(OP, *args[:-1], channels, context=either_class, constants=(1, 2))


@pytest.mark.parametrize(
    ("x", "w", "groups"),
    [
        ((2, 5, 9, 53), (10, 1, 3, 2), 5),
        ((1, 3, 3, 5, 55), (3, 1, 2, 3, 2), 3),
        ((2, 12, 7, 51), (24, 4, 3, 2), 3),
        ((2, 16, 9, 5), (8, 8, 2, 3), 2),
        ((1, 24, 31), (8, 12, 5), 2),
        ((1, 48, 6, 7), (24, 16, 3, 3), 3),
    ],
)
@pytest.mark.parametrize("busy_invocations", [1, 1 << 16])  # long and short spans
def test_few_channels_in_a_group(x, w, groups, busy_invocations, monkeypatch):
    monkeypatch.setattr(wgvk.gpu.adapter.Traits, "busy_invocations", busy_invocations)
    rank = len(x) - 2
    args = arguments(x, w, (1, 1, 2)[-rank:], (0, 2, 1)[-rank:], (1, 2, 1)[-rank:], groups=groups)
    placements = [(BUFFER, WIDTH), (BUFFER, CHANNELS)]
    context, names, dispatch = get_test_context("discrete"), set(), Builder.dispatch
    monkeypatch.setattr(Builder, "dispatch", lambda *a, **k: names.add(a[1]) or dispatch(*a, **k))
    check_op_everywhere(OP, *args, placements=placements, context=context)
    assert ("convolution/direct.wgsl" in names) == (busy_invocations == 1 or w[1] <= 4)


@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation", "extra"),
    [(16, 8, 4, 1, 0), (2, 3, 0, 1, 2), (4, 3, 5, 2, 1), (3, 4, 1, 6, 5), (3, 2, 3, 2, 1)],
)
def test_transposed_phases(size, stride, padding, dilation, extra):
    check_op(OP, *arguments((2, 3, 6), (3, 5, size), stride, padding, dilation, extra))


def test_transposed_volume_within_the_smallest_limits():
    args = arguments((1, 3, 3, 3, 4), (3, 5, 3, 3, 3), 2, 1, extra=1)
    check_op(OP, *args, context=smallest_context())


def test_transposed_depthwise(either_class):
    args = arguments((1, 5, 4, 3), (5, 2, 4, 4), 2, 1, extra=0, groups=5)
    check_op(OP, *args, context=either_class)


@pytest.mark.parametrize("channels", [5, 7, 8])
def test_transposed_with_channels_left_over(channels):
    check_op(OP, *arguments((1, channels, 3, 3), (channels, 2, 2, 2), extra=0))


def test_transposed_keeps_an_infinity_in_its_window():
    x, *rest = arguments((1, 1, 5), (1, 2, 3), 2, extra=0)
    x[0, 0, 2] = math.inf
    want = torch.ops.aten.convolution(x.double(), *(t.double() for t in rest[:2]), *rest[2:])
    assert_matches(run_program(OP, x, *rest), want.float())


def test_tiling_transposed_convolution_is_one_kernel():
    layers = torch.nn.ConvTranspose2d(8, 4, 2, 2), torch.nn.ReLU()
    module = torch.nn.Sequential(*layers).eval()
    x = randn(1, 8, 5, 6)
    model = wgvk.compile(module, (x,), context=get_test_context())
    assert_matches(model(x), module(x))
    assert [name for name in launches(model) if name != "copy"] == ["convolution"]


@pytest.mark.parametrize(
    "args",
    [
        arguments((2, 5, 6, 7), (6, 5, 3, 3), 2, 1),
        arguments((2, 5, 3, 4), (5, 3, 2, 2), 2, extra=0),
        arguments((2, 5, 3, 4), (5, 3, 4, 2), 2, 1, extra=1),
    ],
    ids=["forward", "tiling", "overlapping"],
)
def test_everywhere(args):
    check_op_everywhere(OP, *args)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64])
@pytest.mark.parametrize("extra", [None, 1])
def test_dtypes(dtype, extra):
    args = arguments((2, 5, 7), (5, 5, 3), 2, 1, extra=extra, dtype=dtype)
    check_op(OP, *args)


@pytest.mark.parametrize("extra", [None, 1])
def test_empty_batch(extra):
    check_op(OP, *arguments((0, 3, 5, 5), (3, 3, 3, 3), 2, extra=extra))


def test_short_argument_lists():
    x, w, bias, *_ = arguments((1, 3, 8, 8), (4, 3, 3, 3))
    check_op(OP, x, w, bias, [1], [0], [1], False, [0], 1)


def test_more_workgroups_than_an_axis_holds():
    args = arguments((1, 4, 1536, 1536), (3, 4, 3, 3), 1, 1)
    check_op_everywhere(OP, *args, placements=[(BUFFER, WIDTH), (TEXTURE_3D, CHANNELS)])


@pytest.mark.parametrize(
    ("w", "extra", "groups"),
    [((6, 3, 3, 3), None, 1), ((3, 1, 3, 3), None, 3), ((3, 5, 4, 3), 1, 1)],
)
def test_dynamic_sizes(w, extra, groups, either_class):
    shapes = [(2, 3, 9, 8), (1, 3, 1, 2), (0, 3, 4, 4), (3, 3, 14, 21)]
    _, *args = arguments(shapes[0], w, 2, 1, extra=extra, groups=groups)
    check_dynamic(OP, ("n", 3, "h", "w"), shapes, *args, context=either_class)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (arguments((1, 3, 5), (4, 2, 3)), "do not suit"),
        (arguments((1, 3, 5), (4, 2, 3), extra=0), "do not suit"),
        (arguments((1, 3, 2), (4, 3, 3)), "does not fit"),
        (arguments((1, 3, 5), (4, 3, 3), 0), "too small a stride"),
        (arguments((1, 3, 5), (3, 2, 3), 2, extra=2), "output padding"),
        (arguments((1, 3, 2), (3, 2, 3), 1, 2, extra=0), "leaves no output"),
    ],
)
def test_refusals(args, message):
    with pytest.raises(wgvk.errors.ArgumentError, match=message):
        run_program(OP, *args)
