"""Reading at places that a tensor gives."""

import pytest
import torch

import wgvk
from tests.support import (
    Function,
    assert_matches,
    check_op,
    check_op_everywhere,
    get_test_context,
    launches,
    randn,
    run_program,
    smallest_context,
)


def places(low, high, *sizes, dtype=torch.int64):
    return torch.randint(low, high, sizes, generator=torch.Generator().manual_seed(1), dtype=dtype)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("aten.embedding", (randn(11, 7), places(0, 11, 2, 5))),
        ("aten.gather", (randn(3, 5, 6), 1, places(0, 5, 2, 9, 6, dtype=torch.int32))),
        ("aten.index_select", (randn(3, 5, 6), 2, places(0, 6, 7))),
        ("aten.index.Tensor", (randn(3, 5, 6), [places(-3, 3, 2, 1), None, places(-6, 6, 5)])),
    ],
)
def test_every_placement(name, args):
    check_op_everywhere(name, *args)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int8, torch.int16])
def test_narrow_dtypes_on_the_smallest_adapter(dtype):
    index = places(-5, 5, 3, dtype=torch.int32)
    x = randn(3, 5, 7, dtype=dtype)
    check_op("aten.index.Tensor", x, [None, index], context=smallest_context())


def test_rank_8():
    x = randn(2, 1, 3, 2, 2, 1, 3, 2)
    check_op("aten.index.Tensor", x, [None, None, places(-3, 3, 4, 1), places(0, 2, 2)])
    check_op("aten.gather", x, 6, places(0, 3, 2, 1, 2, 2, 1, 1, 5, 2))


def test_a_weight_taller_than_a_texture(either_class):
    weight, ids = randn(16385, 4), torch.tensor([0, 1, 16384])
    got = run_program("aten.embedding", weight, ids, context=either_class, constants=[0])
    assert torch.equal(got, weight[ids])


@pytest.mark.parametrize("bad", [5, -6, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_raises(bad):
    x, index = randn(5, 5), torch.tensor([1, bad, 2])
    for name, *args in [
        ("aten.embedding", x, index),
        ("aten.index_select", x, 1, index),
        ("aten.gather", x, 0, index[None]),
        ("aten.index.Tensor", x, [None, index]),
    ]:
        with pytest.raises(IndexError, match="an index is out of range"):
            run_program(name, *args)


def test_only_subscripts_count_from_the_end():
    with pytest.raises(IndexError):
        run_program("aten.embedding", randn(5, 4), torch.tensor([-1]))


def test_nothing_is_in_range_of_an_empty_dim():
    with pytest.raises(IndexError):
        run_program("aten.index_select", randn(0, 4), 0, torch.tensor([0]))
    check_op("aten.index_select", randn(0, 4), 0, torch.tensor([], dtype=torch.int64))


def test_refusals():
    with pytest.raises(IndexError, match="mask"):
        run_program("aten.index.Tensor", randn(3), [randn(4) > 0])
    with pytest.raises(TypeError, match="int32 or int64"):
        run_program("aten.embedding", randn(3, 2), randn(3))


def test_a_dynamic_embedding_is_one_kernel_at_every_length(context):
    weight, program = randn(10, 6), wgvk.Program()
    ids = program.input("ids", [1, program.symbol("n", 16, max=16)], "int64")
    program.output(program.call("aten.neg", program.call("aten.embedding", weight, ids)))
    model = wgvk.compile(program, context=context)
    model(places(0, 10, 1, 16))
    compiled = context.compiled_shaders
    for length in (5, 16, 0, 5):
        ids = places(0, 10, 1, length)
        assert_matches(model(ids), -weight[ids])
    assert context.compiled_shaders == compiled
    assert len(launches(model)) == 1


def test_subscripts_through_export():
    def subscripts(x, i):
        return x[:, i], x[i, :, i], x[..., i[:, None], i], x[torch.arange(2), -1]

    args = randn(4, 5, 6), places(-4, 4, 3)
    model = wgvk.compile(Function(subscripts), args, context=get_test_context())
    assert_matches(model(*args), subscripts(*args))


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_embedding_bag_with_empty_long_and_padded_bags(mode):
    args = randn(9, 5), places(0, 9, 9000), torch.tensor([0, 0, 1, 4, 4, 8990])
    args += (False, mode, False, None, False, int(args[1][0]))
    want = torch.ops.aten._embedding_bag(args[0].double(), *args[1:])[0].float()
    assert_matches(run_program("aten._embedding_bag", *args)[0], want)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 5], [0, 2**32]])
def test_embedding_bag_checks_its_offsets(offsets):
    with pytest.raises(IndexError, match="offsets"):
        run_program("aten._embedding_bag", randn(9, 5), places(0, 9, 4), torch.tensor(offsets))


def test_one_hot_checks_its_classes():
    check_op("aten.one_hot", randn(3, 5, dtype=torch.int64) % 7, 7)
    for stray in (-1, 7):
        with pytest.raises(IndexError, match="out of range"):
            run_program("aten.one_hot", torch.tensor([0, stray]), 7)
