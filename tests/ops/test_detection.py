"""torchvision's operators for detection and segmentation."""

import math

import pytest
import torch
from torch.export import Dim
from torchvision import ops

import wgvk
from tests.support import Function, assert_matches, randn, run_program, spoil_model
from wgvk.errors import ArgumentError, OutOfRangeError

slow = pytest.mark.slow


def boxes_of(count, extent, dtype=torch.float32):
    corners = randn(count, 2, dtype=dtype) * extent
    return torch.cat([corners, corners + 8 * randn(count, 2, dtype=dtype, seed=1).abs()], 1)


def regions(count):
    """Also inverted, empty, far away and huge ones, and some with samples on the very border."""
    special = [[9, 7, 2, 1], [3, 3, 3, 3], [90, 90, 99, 99], [-300, -200, 400, 500], [-3, -3, 9, 9]]
    boxes = torch.cat(
        [boxes_of(count, 9) + 9, (boxes_of(count, 9) + 9).round(), torch.tensor(special)]
    )
    return torch.cat([torch.arange(len(boxes))[:, None] % 2, boxes], 1)


@pytest.mark.parametrize(
    ("ratio", "aligned", "dtype"),
    [
        (-1, True, torch.float32),
        pytest.param(0, False, torch.float64, marks=slow),
        pytest.param(2, False, torch.float32, marks=slow),
        pytest.param(3, True, torch.float16, marks=slow),
    ],
)
def test_roi_align(ratio, aligned, dtype, either_class):
    x, rois = randn(2, 7, 13, 11, dtype=dtype), regions(40).to(dtype)
    got = run_program(
        "torchvision.roi_align", x, rois, 0.5, 3, 2, ratio, aligned, context=either_class
    )
    wide = torch.promote_types(dtype, torch.float32)
    assert_matches(
        got, ops.roi_align(x.to(wide), rois.to(wide), (3, 2), 0.5, ratio, aligned).to(dtype)
    )


@slow
def test_bins_with_more_samples_than_a_loop_may_take(either_class):
    x = randn(1, 5, 301, 283) + 1
    rois = torch.tensor([[0, -40, -30, 330, 320.0], [0, 5, 5, 9, 9]])
    got = run_program("torchvision.roi_align", x, rois, 1.0, 1, 1, 0, True, context=either_class)
    assert_matches(got, ops.roi_align(x.double(), rois.double(), 1, 1.0, 0, True).float())


@slow
def test_regions_that_are_wrong():
    def align(*region):
        rois = torch.tensor(region, dtype=torch.float32).view(-1, 5)
        return run_program("torchvision.roi_align", randn(2, 3, 5, 5), rois, 1.0, 2, 2, 0, False)

    assert align().shape == (0, 3, 2, 2)
    for far in (1e30, math.inf, math.nan):  # it ends, and stays within the image
        align(0, -far, 0, far, far)
    for image in (-1, 2):
        with pytest.raises(OutOfRangeError, match="not in the batch"):
            align(image, 0, 0, 1, 1)


@pytest.mark.parametrize(
    ("channels", "groups", "offset_groups", "has_mask"),
    [
        (6, 2, 3, True),
        pytest.param(16, 1, 1, False, marks=slow),
        pytest.param(4, 4, 2, True, marks=slow),
    ],
)
def test_deform_conv2d(channels, groups, offset_groups, has_mask, either_class):
    x, weight = randn(2, channels, 9, 11), randn(12, channels // groups, 3, 2)
    offset, mask = randn(2, 12 * offset_groups, 5, 13) * 3, randn(2, 6 * offset_groups, 5, 13)
    offset[0], offset[1, 0, 0, :3] = offset[0].round(), torch.tensor([1e30, math.inf, -math.inf])
    arguments = (
        x,
        weight,
        offset,
        mask,
        randn(12),
        2,
        1,
        1,
        2,
        1,
        2,
        groups,
        offset_groups,
        has_mask,
    )
    got = run_program("torchvision.deform_conv2d", *arguments, context=either_class, constants=[1])
    assert_matches(got, torch.ops.torchvision.deform_conv2d(*arguments))


@slow
def test_exported_with_dynamic_sizes():
    weight = randn(5, 4, 3, 3)

    def function(x, rois):
        y = ops.deform_conv2d(x, x[:, :2].repeat(1, 9, 1, 1), weight, padding=1)
        return ops.roi_align(y.relu(), rois, 3, 0.5) + 1

    shapes = [({2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, {0: Dim.DYNAMIC})]
    model = wgvk.compile(Function(function), (randn(2, 4, 9, 8), regions(3)), dynamic_shapes=shapes)
    for x, rois in ((randn(2, 4, 9, 8), regions(3)), (randn(2, 4, 14, 5), regions(20))):
        assert_matches(model(x, rois), function(x, rois))


def assert_same_choice(got, boxes, scores, threshold):
    want = ops.nms(boxes, scores, threshold)
    assert_matches(
        got, (torch.cat([want, want.new_zeros(len(boxes) - len(want))]), torch.tensor(len(want)))
    )


@pytest.mark.parametrize(
    ("count", "threshold", "dtype"),
    [
        (0, 0.5, torch.float32),
        (517, 1 / 3, torch.float32),
        *(pytest.param(129, x, torch.float32, marks=slow) for x in (-1, 0, 0.2, 1)),
        pytest.param(1, 0.5, torch.float32, marks=slow),
        pytest.param(300, 0.2, torch.float64, marks=slow),
    ],
)
def test_nms_with_ties_and_overlaps_on_the_threshold(count, threshold, dtype, either_class):
    boxes, scores = (
        (boxes_of(count, 4, dtype) / 2).round(),
        randn(count, dtype=dtype).round(decimals=1),
    )
    boxes[5:6, 0], boxes[7:8, 2], boxes[9:10, 3], scores[11:13] = math.nan, math.inf, -9, math.nan
    got = run_program("wgvk.nms", boxes, scores, threshold, context=either_class)
    assert_same_choice(got, boxes, scores, threshold)


@slow
def test_nms_of_any_count(either_class):
    program = wgvk.Program()
    count = program.symbol("count", example=300)
    inputs = program.input("boxes", (count, 4)), program.input("scores", (count,))
    program.output(program.call("wgvk.nms", *inputs, 0.3))
    model = wgvk.compile(program, context=either_class)
    spoil_model(model)
    # In a chain, each box stays only because the one before it has gone.
    chain = torch.arange(700.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 3, 1])
    cases = [(boxes_of(n, 30), randn(n)) for n in (300, 0, 1, 128, 9_001)]
    for boxes, scores in [*cases, (chain, -torch.arange(700.0))]:
        assert_same_choice(model(boxes, scores), boxes, scores, 0.3)


def test_bad_sizes():
    with pytest.raises(ArgumentError, match="a score for each"):
        run_program("wgvk.nms", randn(3, 4), randn(2), 0.5)
    with pytest.raises(ArgumentError, match=r"\[count, 5\]"):
        run_program("torchvision.roi_align", randn(1, 1, 2, 2), randn(3, 4), 1.0, 2, 2, 0, False)
