"""float8, uint16 and uint32, which can be moved and converted."""

import numpy as np
import pytest
import torch

import wgvk
from tests.support import randn, run_program
from wgvk.runtime.host import as_host, to_numpy

FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2]


def assert_same(got, want):
    assert got.dtype is want.dtype
    np.testing.assert_array_equal(got.double(), want.double())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_float8_and_every_tie_converts_as_in_pytorch(dtype, context):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert_same(run_program("aten._to_copy", codes, torch.float32), codes.float())
    np.testing.assert_array_equal(to_numpy(*as_host(codes)[:2]), codes.float())
    values = codes.float()
    ties = (values[1:] + values[:-1]) / 2
    values = torch.cat([values, ties, ties * (1 + 2**-20), ties * (1 - 2**-20), randn(99) / 50])
    assert_same(run_program("aten._to_copy", values, dtype), values.to(dtype))
    assert_same(run_program("aten.t", codes.view(8, 32)[:5]), codes.view(8, 32)[:5].T)
    assert torch.equal(run_program("aten.view.dtype", codes, torch.int16), codes.view(torch.int16))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32], ids=str)
@pytest.mark.parametrize("other", [torch.float32, torch.int64, torch.int8], ids=str)
def test_unsigned_integers_convert_as_in_pytorch(dtype, other):
    half = 1 << 8 * dtype.itemsize - 1
    x = torch.tensor([0, 1, 200, half - 128, half, half + 256, 2 * half - 256]).to(dtype)
    assert_same(run_program("aten._to_copy", x, other), x.to(other))
    assert_same(run_program("aten._to_copy", x.to(other), dtype), x.to(other).to(dtype))


def test_arithmetic_is_refused_by_name():
    with pytest.raises(wgvk.Error, match="uint32 can only be moved"):
        run_program("aten.amax", torch.ones(3, dtype=torch.uint32))
