"""Factories and masks."""

import math

import pytest
import torch

import wgvk
from tests.support import (
    PLACEMENTS,
    Function,
    assert_matches,
    check_op,
    check_op_everywhere,
    get_test_context,
    randn,
    run_graph,
    run_program,
)
from wgvk.errors import Error


@pytest.mark.parametrize(("storage", "layout"), PLACEMENTS)
def test_full_of_int32(storage, layout):
    want = torch.full((3, 5), -7, dtype=torch.int32)
    got = run_graph("aten.full", [3, 5], -7, torch.int32, like=want, storage=storage, layout=layout)
    assert_matches(got, want)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (True, None),
        (-(2**63), None),
        (-math.inf, None),
        (torch.finfo(torch.float32).min, None),
        (math.nan, torch.float16),
        (0.1, torch.bfloat16),
        (0.1, torch.float64),
        (-2.9, torch.int16),
        (-1, torch.uint8),
        (0.5, torch.bool),
    ],
)
def test_full(value, dtype):
    want = torch.full((2, 3), value, dtype=dtype)
    got = run_program("aten.full", [2, 3], value, dtype)
    want = want.float() if dtype is torch.bfloat16 else want  # NumPy has none
    torch.testing.assert_close(torch.as_tensor(got), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "args",
    [
        (0, 0, 1, None),
        (7, -6, -3, None),
        (-1, 1, 0.1, None),
        (5.5, -3, -0.7, torch.float64),
        (0, 4099, 1, torch.float16),
        (0.0, 64, 2, None),
        (2**40, 2**40 + 9, 2, None),
        (-(2**31), 2**31, 2**29, None),
        (0, 5.5, 1, torch.int32),
    ],
)
def test_arange(args):
    want = torch.arange(*args[:3], dtype=torch.float64).to(
        torch.arange(*args[:3], dtype=args[3]).dtype
    )
    assert_matches(run_program("aten.arange.start_step", *args), want, floor=1e-3)


@pytest.mark.parametrize(
    ("name", "args", "complaint"),
    [
        ("aten.full", ([2], 300, torch.uint8), "without overflow"),
        ("aten.full", ([2], math.nan, torch.int32), "cannot be converted"),
        ("aten.zeros", ([2, -1],), "cannot be negative"),
        ("aten.arange.start_step", (0, 5, 0), "cannot count"),
        ("aten.arange.start_step", (0, 5, -1), "cannot count"),
        ("aten.arange", (math.inf,), "cannot count"),
        ("aten.tril", (randn(3),), "at least 2 dims"),
        ("aten.native_dropout", (randn(3), 1.5, True), "from 0 to 1"),
    ],
)
def test_bad_arguments(name, args, complaint):
    with pytest.raises(Error, match=complaint):
        run_program(name, *args)


def test_dropout_in_evaluation():
    check_op("aten.native_dropout", randn(3, 5), 0.5, False)


def test_masks_in_every_placement():
    x = randn(2, 5, 7).index_fill(2, torch.tensor([6]), math.nan)
    check_op_everywhere("aten.masked_fill.Scalar", x, randn(5, 7, dtype=torch.bool), -math.inf)
    check_op_everywhere("aten.tril", x, -1)


def test_masked_softmax():
    module = Function(lambda x: x.masked_fill(x == 2, -math.inf).softmax(0))
    x = torch.tensor([1.0, 2, 3])
    assert_matches(wgvk.compile(module, (x,), context=get_test_context())(x), module(x))


def test_dynamic_sizes_as_numbers():
    def forward(x):
        n = x.shape[0]
        return (
            torch.arange(n - 9, 2 * n, 3),
            torch.arange(n, 0, -2, dtype=torch.float32),
            torch.full((n, n), n).triu(n - 4),
            x / n + x.long() % n,
            torch.arange(n) < n - 2,
        )

    module, shapes = Function(forward), {"args": ({0: torch.export.Dim.DYNAMIC},)}
    model = wgvk.compile(module, (randn(8),), dynamic_shapes=shapes, context=get_test_context())
    for n in (5, 16, 3):
        assert_matches(model(randn(n) * 9), module(randn(n) * 9))
