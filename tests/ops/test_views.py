"""Operators that rearrange elements."""

import pytest
import torch

import wgvk
from tests.support import (
    Function,
    assert_matches,
    aten_op,
    check_op,
    check_op_everywhere,
    launches,
    randn,
    run_program,
)

REARRANGEMENTS = [
    ("aten.flip", ([0, 2],)),
    ("aten.repeat", ([2, 1, 2, 3],)),
    ("aten.roll", ([-8, 2], [2, 1])),
    ("aten.diagonal", (-1, 2, 0)),
    ("aten.unfold", (2, 1, 2)),
    ("aten.as_strided", ([2, 3], [7, 2], 1)),
]


@pytest.mark.parametrize(("name", "args"), REARRANGEMENTS)
def test_every_placement(name, args):
    check_op_everywhere(name, randn(3, 5, 6), *args)


@pytest.mark.parametrize(("name", "args"), REARRANGEMENTS)
def test_a_new_length_compiles_nothing(name, args, context):
    program = wgvk.Program()
    program.output(program.call(name, program.input("x", [3, 5, program.symbol("n", 6)]), *args))
    model, compiled = wgvk.compile(program, context=context), set()
    for length in (6, 1, 9):
        assert_matches(model(randn(3, 5, length)), aten_op(name)(randn(3, 5, length), *args))
        compiled.add(context.compiled_shaders)
    assert len(compiled) == len(launches(model)) == 1


def test_replacing_a_part():
    x = randn(3, 5, 9)
    check_op_everywhere("aten.slice_scatter", x, randn(3, 5, 3), 2, -8, 8, 3)
    check_op("aten.slice_scatter", x, randn(3, 0, 9), 1, 4, 2, 2)
    check_op("aten.select_scatter", x, randn(3, 9), 1, -2)
    with pytest.raises(ValueError, match="needs a tensor of sizes"):
        run_program("aten.slice_scatter", x, randn(3, 5, 1), 2, 0, 2)


def test_assigning_to_a_slice_of_dynamic_length(context):
    def assign(x):
        y = x.clone()
        y[:, 1::2] = -x[:, 1::2]
        y[0] = x[1]
        return y

    shapes = [({1: torch.export.Dim.DYNAMIC},)]
    model = wgvk.compile(Function(assign), (randn(3, 8),), dynamic_shapes=shapes, context=context)
    for length in (8, 5, 11):
        assert_matches(model(randn(3, length)), assign(randn(3, length)))


def test_as_strided_stays_inside_its_tensor():
    with pytest.raises(ValueError, match="do not lie in"):
        run_program("aten.as_strided", randn(6), [2, 3], [3, 1], 1)


def test_resize_keeps_the_first_elements():
    got = run_program("aten.resize", torch.tensor([1.0, 2, 3]), [2, 2])
    assert got.tolist() == [[1, 2], [3, 0]]
