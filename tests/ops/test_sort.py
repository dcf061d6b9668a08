"""Sorting, and the first few of a sort."""

import pytest
import torch

import wgvk
from tests.support import (
    assert_matches,
    check_op,
    check_op_everywhere,
    randn,
    run_program,
    smallest_context,
)

EXTREMES = [0.0, torch.nan, -torch.inf, 1e-45, -0.0, -torch.nan, torch.inf, -1e-45, 0.0, -3e38, 1.0]


def first(x, k, dim=-1, largest=True):
    """`topk`, with ties in their original order."""
    return [y.narrow(dim, 0, k) for y in x.sort(dim=dim, descending=largest, stable=True)]


def test_every_placement():
    check_op_everywhere("aten.sort", randn(3, 7, 5), 1)
    check_op_everywhere("aten.topk", randn(3, 7, 5), 3)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_nan_is_largest_and_zeros_are_equal(dtype, descending):
    x = torch.tensor(EXTREMES, dtype=dtype)
    assert_matches(run_program("aten.sort", x, 0, descending), first(x, len(x), 0, descending))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint8])
def test_the_ends_of_an_integer_range(dtype, descending):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = torch.tensor([high, low, 1, high - 1, low, high, 0] * 150, dtype=dtype)
    assert_matches(run_program("aten.sort", x, 0, descending), first(x, len(x), 0, descending))


@pytest.mark.parametrize("sizes", [(700, 3), (2, 1024), (3, 1025), (2, 8193), (300_000,)])
def test_sorts_are_stable(sizes):
    x = randn(*sizes, dtype=torch.int16)
    assert_matches(run_program("aten.sort", x), first(x, sizes[-1], largest=False))


@pytest.mark.parametrize(("length", "k"), [(50_257, 50), (70_000, 1), (9000, 65), (9000, 1030)])
def test_topk(length, k):
    x = randn(2, length, dtype=torch.float16)
    assert_matches(run_program("aten.topk", x, k), first(x, k))


def test_rank_8():
    check_op("aten.sort", randn(2, 1, 2, 5, 1, 2, 3, 2), 3)


def test_values_need_no_int64():
    x, program = randn(2, 3000), wgvk.Program()
    program.output(program.call("aten.sort", program.input("x", x.shape))[0])
    assert torch.equal(wgvk.compile(program, context=smallest_context())(x), x.sort().values)


def test_sampling_from_a_vocabulary_sorts_a_small_part_of_it(either_class):
    program = wgvk.Program()
    program.output(program.call("aten.topk", program.input("x", [1, 50_257]), 50))
    graph = wgvk.compile(program, context=either_class).graph
    written = sum(y.numel for node in graph.execute_nodes for y in node.writes)
    assert written < 50_257 // 4


@pytest.mark.parametrize("most", [100, 10**6])
def test_a_new_length_compiles_nothing(most, context):
    program = wgvk.Program()
    x = program.input("x", [3, program.symbol("n", 9, max=most)])
    k = program.symbol("k", 2)
    program.input("as_long_as_k", [k])
    program.output([program.call("aten.sort", x, 1, True), program.call("aten.topk", x, k)])
    model, compiled = wgvk.compile(program, context=context), []
    for n, k in [(9, 2), (1, 1), (0, 0), (64, 0), (min(most, 5000), 70), (min(most, 20_000), 99)]:
        x = randn(3, n)
        assert_matches(model(x, randn(k)), [first(x, n), first(x, k)])
        compiled.append(context.compiled_shaders)
    assert len(set(compiled[:-1])) == 1  # the last one needs a second round of merging
    with pytest.raises(ValueError, match="does not have"):
        model(randn(3, 2), randn(3))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int32], ids=str)
def test_a_few_of_a_long_row_with_ties(dtype, largest, either_class):
    x = (randn(2, 9001, 3) * 3).round().to(dtype)
    x[1, :, 0] = torch.iinfo(dtype).max if not dtype.is_floating_point else torch.nan
    x[0, 77::1000, 1] = x[1, 0, 0]
    values, places = x.sort(dim=1, descending=largest, stable=True)
    got = run_program("aten.topk", x, 37, 1, largest, context=either_class)
    assert_matches(got, (values[:, :37], places[:, :37]))


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_in_each_row(side, either_class):
    rows, x = randn(2, 3, 37).round(), randn(2, 3, 11).round()
    x[0, 0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0])
    ordered, sorter = rows.sort()
    for edges, order in ((ordered, None), (rows, sorter), (ordered[0, 0], None)):
        arguments = edges, x, False, False, side, order
        got = run_program("aten.searchsorted.Tensor", *arguments, context=either_class)
        assert torch.equal(got, torch.searchsorted(edges, x, side=side, sorter=order))


def test_searchsorted_checks_its_arguments():
    with pytest.raises(ValueError, match="agree with right"):
        run_program("aten.searchsorted.Tensor", randn(3), randn(3), False, True, "left")
    with pytest.raises(ValueError, match="cannot search the rows"):
        run_program("aten.searchsorted.Tensor", randn(2, 3), randn(3))
