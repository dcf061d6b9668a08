import math

import pytest
import torch

import wgvk
from tests.ops.spatial import compile_dynamic
from tests.support import assert_matches, check_op, check_op_everywhere, randn, run_program

OP = "aten.grid_sampler_2d"
BILINEAR, NEAREST, BICUBIC = ZEROS, BORDER, REFLECTION = range(3)


@pytest.mark.parametrize("mode", range(3))
@pytest.mark.parametrize("padding", range(3))
@pytest.mark.parametrize("align_corners", [False, True])
def test_modes(mode, padding, align_corners):
    grid = 2 * randn(2, 6, 17, 2)
    grid[:, 0] = torch.linspace(-2, 2, 17)[:, None]  # on pixels' centres and edges
    check_op(OP, randn(2, 2, 5, 8), grid, mode, padding, align_corners)


@pytest.mark.parametrize(("mode", "padding"), [(BILINEAR, ZEROS), (NEAREST, REFLECTION)])
def test_volumes(mode, padding):
    check_op(
        "aten.grid_sampler_3d", randn(2, 3, 4, 1, 5), randn(2, 3, 2, 5, 3), mode, padding, True
    )


@pytest.mark.parametrize(
    ("mode", "padding"), [(BILINEAR, ZEROS), (NEAREST, ZEROS), (BILINEAR, BORDER)]
)
def test_wild_coordinates(mode, padding):
    values = torch.tensor([math.nan, math.inf, -math.inf, 1e20, -1e20, 0.3])
    x, grid = randn(1, 1, 4, 4), torch.cartesian_prod(values, values).reshape(1, 6, 6, 2)
    x[..., 0, 0] = math.inf
    check_op(OP, x, grid, mode, padding, False)


def test_half_is_computed_in_float32():
    x, grid = randn(1, 3, 50, 70).half(), randn(1, 4, 5, 2).half()
    want = torch.grid_sampler_2d(x.float(), grid.float(), BILINEAR, BORDER, False)
    assert_matches(run_program(OP, x, grid, BILINEAR, BORDER, False), want.half())


def test_everywhere_and_empty():
    check_op_everywhere(OP, randn(2, 5, 4, 7), randn(2, 3, 5, 2), BILINEAR, ZEROS, False)
    check_op(OP, randn(0, 5, 4, 7), randn(0, 3, 5, 2), BILINEAR, ZEROS, False)


def test_dynamic_sizes(either_class):
    def build(program, x):
        grid = program.call("aten.permute", x, [0, 2, 3, 1])
        return program.call(OP, x, grid, BILINEAR, REFLECTION, True)

    model = compile_dynamic(build, ("n", 2, "h", "w"), (2, 2, 5, 6), context=either_class)
    compiled = either_class.compiled_shaders
    for x in randn(2, 2, 5, 6), randn(1, 2, 1, 9):
        want = torch.grid_sampler_2d(x, x.permute(0, 2, 3, 1), BILINEAR, REFLECTION, True)
        assert_matches(model(x), want)
    assert either_class.compiled_shaders == compiled


@pytest.mark.parametrize(
    ("grid", "mode", "message"),
    [((1, 2, 2, 3), 0, "not a grid"), ((2, 2, 2, 2), 0, "not a grid"), ((1, 2, 2, 2), 3, "modes")],
)
def test_refusals(grid, mode, message):
    with pytest.raises(wgvk.errors.ArgumentError, match=message):
        run_program(OP, randn(1, 1, 4, 4), randn(*grid), mode, 0, False)
