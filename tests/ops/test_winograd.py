import pytest
import torch

import wgvk
from tests.support import (
    CHANNELS,
    TEXTURE_3D,
    Function,
    assert_matches,
    check_op,
    check_op_everywhere,
    get_test_context,
    launches,
    randn,
    relative_error,
)
from wgvk.ops.images import convolution
from wgvk.ops.kernels import winograd

conv2d = torch.nn.functional.conv2d


@pytest.fixture(params=[2, 4])
def gpu(request, monkeypatch):
    """A GPU's context, on which each size of tile is forced."""
    monkeypatch.setattr(convolution, "choose_tile_size", lambda *_: request.param)
    return get_test_context("discrete")


@pytest.mark.parametrize(
    ("image", "padding", "dilation"),
    [
        ((2, 5, 9, 14), [1, 1], [1, 1]),
        ((1, 8, 3, 3), [0, 0], [1, 1]),
        ((1, 3, 13, 11), [2, 0], [2, 3]),
        ((1, 4, 7, 5), [12, 13], [12, 12]),
    ],
    ids=str,
)
def test_paddings_and_dilations(gpu, image, padding, dilation):
    tensors = randn(*image), randn(7, image[1], 3, 3), randn(7)
    for constants in ((), (1, 2)):
        check_op("aten.conv2d", *tensors, [1], padding, dilation, context=gpu, constants=constants)


def test_a_result_in_a_texture(gpu):
    tensors, placements = (randn(1, 5, 6, 7), randn(6, 5, 3, 3)), [(TEXTURE_3D, CHANNELS)]
    check_op_everywhere("aten.conv2d", *tensors, placements=placements, context=gpu)


def test_dynamic_sizes_an_epilogue_and_several_rounds(gpu, monkeypatch):
    monkeypatch.setattr(winograd, "_MOST_SCRATCH_BYTES", 30_000)
    weight, size = randn(8, 8, 3, 3), torch.export.Dim.DYNAMIC
    module = Function(lambda x: (conv2d(x, weight, padding=2, dilation=2) + x).relu())
    shapes = {"args": ({0: size, 2: size, 3: size},)}
    model = wgvk.compile(module, (randn(2, 8, 17, 13),), dynamic_shapes=shapes, context=gpu)
    assert launches(model).count("winograd_output") > 1
    for x in (randn(2, 8, 17, 13), randn(3, 8, 2, 5), randn(2, 8, 33, 30)):
        assert_matches(model(x), module(x))


def test_it_is_chosen_for_a_wide_layer_and_stays_accurate():
    layer, x = torch.nn.Conv2d(256, 256, 3, padding=1), randn(2, 256, 32, 32).relu()
    model = wgvk.compile(layer, (x,), context=get_test_context("integrated"))
    assert launches(model)[1:] == ["winograd_input", "winograd_product", "winograd_output"]
    assert relative_error(model(x), layer.double()(x.double())) < 3e-6
