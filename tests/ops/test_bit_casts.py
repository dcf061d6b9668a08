"""Views of one dtype as another."""

import pytest
import torch

import wgvk
from tests.support import Function, check_op_everywhere, randn, run_program
from wgvk.errors import ArgumentError

DTYPES = [
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


def assert_same_bits(got, want):
    """A float16 NaN that has been stored is still a NaN, and may be another."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype is torch.float16:
        got, want = (x.masked_fill(x.isnan(), torch.nan) for x in (got, want))
    assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))


@pytest.mark.slow
@pytest.mark.parametrize("source", DTYPES)
def test_every_pair_of_dtypes(source, either_class):
    every_16_bits = torch.arange(1 << 16).short()
    x = every_16_bits[torch.randperm(1 << 16)].view(source).view(4, -1)
    program = wgvk.Program()
    value = program.input("x", x.shape, source)
    program.output([program.call("aten.view.dtype", value, wgvk.convert_dtype(y)) for y in DTYPES])
    for got, dtype in zip(wgvk.compile(program, context=either_class)(x), DTYPES, strict=True):
        assert_same_bits(got, x.view(dtype))


def test_bools_and_ragged_rows():
    x = randn(3, 10, dtype=torch.bool)
    assert_same_bits(run_program("aten.view.dtype", x, torch.int16), x.view(torch.int16))
    assert_same_bits(run_program("aten.view.dtype", x.view(torch.int16), torch.bool), x)


@pytest.mark.slow
def test_each_storage_and_layout():
    check_op_everywhere("aten.view_copy.dtype", randn(2, 3, 6, dtype=torch.float16), torch.int32)
    check_op_everywhere("aten.view_copy.dtype", randn(2, 3, 5), torch.uint8)


@pytest.mark.parametrize("precision", [None, pytest.param("fp16", marks=pytest.mark.slow)])
def test_the_bits_are_those_of_the_models_dtypes(precision):
    def function(x, y):
        scaled = (x * 3).view(torch.int16)
        y.view(torch.int32)[:, 1:3] += 3
        return scaled, (scaled >> 1).view(torch.float16).float(), y.view(torch.bfloat16) * 2

    x, y = randn(3, 6, dtype=torch.float16), torch.arange(12.0).view(3, 4)
    model = wgvk.compile(Function(function), (x, y), precision=precision)
    ours, theirs = y.clone(), y.clone()
    got, want = model(x, ours), function(x, theirs)
    for pair in (*zip(got[:2], want[:2], strict=True), (ours, theirs)):
        assert_same_bits(*pair)
    assert torch.equal(got[2][:, 1::2], want[2][:, 1::2])


def test_sizes_that_do_not_divide():
    with pytest.raises(ArgumentError, match="multiple of 2"):
        run_program("aten.view.dtype", randn(2, 3), torch.int64)
    with pytest.raises(ArgumentError, match="no dim"):
        run_program("aten.view.dtype", randn(), torch.int16)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "fp32"])
def test_packed_weights(precision, either_class):
    """Codes that are kept as halves, some of which are NaN, and scales that are kept as bytes."""
    codes = torch.arange(31000, 33048).short().view(torch.float16).view(64, 32)
    scales = randn(64, 1, dtype=torch.float16).view(torch.uint8)

    def function(x):
        weight = codes.view(torch.int16).float() * scales.view(torch.float16).float()
        return x @ weight

    x = torch.eye(64)
    model = wgvk.compile(Function(function), (x,), precision=precision, context=either_class)
    assert torch.equal(model(x), function(x))
