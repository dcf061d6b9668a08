"""Writing at places that a tensor gives."""

import pytest
import torch

import wgvk
from tests.ops.test_indexing import places
from tests.support import (
    Function,
    assert_matches,
    check_op,
    check_op_everywhere,
    launches,
    randn,
    run_program,
    smallest_context,
)

# Few updates are compared with every place, and many are sorted.
BOTH_ROUTES = pytest.mark.parametrize(("size", "count"), [(7, 13), (1500, 1301)])


def test_every_placement():
    x, index = randn(3, 5, 6), places(0, 5, 2, 9, 5, dtype=torch.int32)
    check_op_everywhere("aten.scatter.src", x, 1, index, randn(3, 9, 7))
    check_op_everywhere("aten.index_put", x, [None, index[0, :, 0]], randn(9, 6), True)


@BOTH_ROUTES
def test_the_last_duplicate_wins(size, count, either_class):
    x, index, src = randn(size, 3), places(0, size, count), randn(count, 3)
    want = x.clone()
    for place, row in zip(index, src, strict=True):
        want[place] = row
    assert torch.equal(run_program("aten.index_put", x, [index], src, context=either_class), want)


@BOTH_ROUTES
@pytest.mark.parametrize("reduction", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize(("dtype", "include_self"), [(torch.float32, False), (torch.int8, True)])
def test_reductions(size, count, reduction, dtype, include_self):
    x, src = randn(size, 2, dtype=dtype), randn(count, 2, dtype=dtype)
    if dtype.is_floating_point:
        src[:3, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    index = places(0, size, count, 2, dtype=torch.int32)
    want = x.scatter_reduce(0, index.long(), src, reduction, include_self=include_self)
    args = x, 0, index, src, reduction, include_self
    assert_matches(run_program("aten.scatter_reduce.two", *args, context=smallest_context()), want)


@pytest.mark.parametrize("size", [1, 5, 200_000])
def test_long_rows(size, either_class):
    x, index = randn(size, dtype=torch.int64), places(0, size, 300_000)
    src = randn(300_000, dtype=torch.int64) << 33
    check_op("aten.scatter_add", x, 0, index, src, context=either_class)


def test_many_rows_added_to_few(either_class):
    x, src = randn(70, 9, dtype=torch.int32), randn(20_000, 9, dtype=torch.int32)
    check_op("aten.index_add", x, 0, places(0, 70, 20_000) // 7 * 7, src, context=either_class)


def test_float_sums_are_accurate_and_repeat_bit_for_bit():
    args = torch.zeros(300), 0, places(0, 3, 20_000), randn(20_000) + 1
    first = run_program("aten.scatter_add", *args)
    assert_matches(first, args[0].double().scatter_add(0, args[2], args[3].double()).float())
    assert torch.equal(first, run_program("aten.scatter_add", *args))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.uint8])
def test_narrow_dtypes_when_sorted(dtype):
    x, src = randn(1100, 3, dtype=dtype), randn(1000, 3, dtype=dtype)
    check_op("aten.index_put", x, [places(-1100, 1100, 1000)], src, True)


def test_separated_indices_at_rank_8():
    x, indices = randn(2, 3, 1, 2, 2, 1, 3, 2), [None, places(-3, 3, 2, 1), None, places(0, 2, 2)]
    check_op("aten.index_put", x, indices, randn(2, 2, 2, 1, 2, 1, 3, 2), True)


@BOTH_ROUTES
@pytest.mark.parametrize("accumulate", [False, True])
def test_an_index_out_of_range_raises(size, count, accumulate):
    for bad in (size, -size - 1, 2**32):
        index = places(0, size, count).index_fill(0, torch.tensor(3), bad)
        with pytest.raises(IndexError, match="an index is out of range"):
            run_program("aten.index_put", randn(size), [index], randn(count), accumulate)


def test_masks():
    x, mask = randn(3, 5, 6, 2), randn(5, 6) > 0
    count = int(mask.sum())
    for values in (randn(), randn(3, 1, 2), randn(count, 1)):
        check_op("aten.index_put", x, [None, mask], values, values.ndim == 3)
    for wrong in (count - 1, count + 1):
        with pytest.raises(IndexError, match="a mask selects"):
            run_program("aten.index_put", x, [None, mask], randn(wrong, 2))


def test_masked_scatter_needs_enough_elements():
    x, mask = randn(70_000), randn(70_000) > 1
    check_op("aten.masked_scatter", x, mask, randn(int(mask.sum())))
    with pytest.raises(IndexError, match="selects more elements"):
        run_program("aten.masked_scatter", x, mask, randn(int(mask.sum()) - 1))


@pytest.mark.parametrize(("rows", "kernels"), [(1, 1), (5, 2)])
def test_a_cache_update_takes_few_kernels(rows, kernels, either_class):
    def update(cache, at, new):
        cache = cache.clone()
        cache[:, :, at] = new
        return cache

    args = randn(1, 2, 300, 8), torch.arange(7, 7 + rows), randn(1, 2, rows, 8)
    model = wgvk.compile(Function(update), args, context=either_class)
    assert torch.equal(model(*args), update(*args))
    assert len(launches(model)) == kernels


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("most", [16, 10**6])
def test_a_new_count_compiles_nothing(most, accumulate, either_class):
    program = wgvk.Program()
    n, size = program.symbol("n", 9, max=most), program.symbol("size", 50)
    inputs = program.input("x", [size, 6]), program.input("i", [n], "int64")
    src = program.input("src", [n, 6])
    program.output(program.call("aten.index_put", inputs[0], [inputs[1]], src, accumulate))
    model, compiled = wgvk.compile(program, context=either_class), set()
    for count, size in [(9, 50), (1, 1), (0, 4), (min(most, 1500), 2000), (3, 7)]:
        x, index = randn(size, 6), places(0, size, count)
        src = randn(count, 6) if accumulate else randn(size, 6, seed=1)[index]
        assert_matches(model(x, index, src), x.index_put([index], src, accumulate))
        compiled.add(either_class.compiled_shaders)
    assert len(compiled) == 1
