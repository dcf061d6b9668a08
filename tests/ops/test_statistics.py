"""Places of extremes, truth, products, variance and distances."""

import math

import pytest
import torch

import wgvk
from tests.support import (
    assert_matches,
    check_op,
    check_op_everywhere,
    launches,
    randn,
    run_program,
    smallest_context,
)

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("aten.max.dim", (-randn(3, 5, 6).abs(), 1)),
        ("aten.all.dim", (randn(3, 5, 3) > -1, 2)),
        ("aten.prod.dim_int", (randn(3, 5, 6), 0)),
        ("aten.var_mean.correction", (randn(3, 5, 6), [0, 2])),
    ],
)
def test_every_placement(name, args):
    check_op_everywhere(name, *args)


@pytest.mark.parametrize("name", ["aten.max.dim", "aten.min.dim"])
def test_the_first_nan_or_else_the_first_extreme(name, either_class):
    rows = [[1, NAN, INF, NAN, -INF], [2, 5, 5, 2, 3], [-INF] * 5, [INF] * 5, [-0.0, 0, 0, 0, 0]]
    check_op(name, torch.tensor(rows), 1, context=either_class)
    check_op(name, torch.tensor(rows).T.contiguous(), 0, context=either_class)


def test_argmax_tells_large_integers_apart():
    check_op("aten.argmax", torch.tensor([2**62, 2**62 + 1, -(2**63), 2**62]))


def test_long_rows(either_class):
    x = randn(2, 300_000, dtype=torch.int8)
    check_op("aten.argmin", x, 1, context=either_class)
    check_op("aten.argmax", x, context=either_class)
    check_op("aten.any", torch.arange(300_000) == 299_999, context=either_class)


def test_argmax_over_a_vocabulary(either_class):
    program = wgvk.Program()
    program.output(
        program.call("aten.argmax", program.input("x", [1, program.symbol("n", 50_000)]))
    )
    model, compiled = wgvk.compile(program, context=either_class), set()
    for length in (50_000, 50_257, 1):
        assert_matches(model(randn(1, length)), randn(1, length).argmax())
        compiled.add(either_class.compiled_shaders)
    assert len(compiled) == 1
    assert len(launches(model)) <= (4 if either_class.traits.is_cpu else 2)
    with pytest.raises(IndexError, match="empty"):
        model(randn(1, 0))


def test_truth():
    check_op("aten.any", torch.tensor([0, NAN]))
    check_op("aten.all.dims", torch.tensor([[2, 0]], dtype=torch.uint8), [])


def test_variance_does_not_cancel():
    x = randn(2, 300_000) + 1000
    got = run_program("aten.var.correction", x, [1], context=smallest_context())
    assert_matches(got, x.double().var(1).float())


def test_half_precision_does_not_overflow():
    check_op("aten.std.correction", torch.tensor([800, -800, 1, -1], dtype=torch.float16))
    got = run_program("aten.prod", torch.tensor([800, 1 / 512, 800], dtype=torch.float16))
    assert got == 1250


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("length", [0, 1])
def test_no_degrees_of_freedom(length):
    check_op("aten.var.correction", randn(3, length), [1])


@pytest.mark.parametrize("p", [0.0, 0.5, 1.0, 2.0, 3.0, INF])
def test_distances(p):
    x = randn(37, 5)
    x[7], x[9, 0] = x[3], INF
    check_op("aten._pdist_forward", x, p)
    check_op("aten._cdist_forward", x, randn(2, 6, 5), p, 2)


@pytest.mark.parametrize("op", ["aten.any.dim", "aten.all.dim", "aten.amax", "aten.amin"])
def test_one_bool_decides_a_row_that_many_invocations_share(op, either_class):
    x = torch.eye(131, 130, dtype=torch.bool)
    for rows in (x, ~x):
        check_op(op, rows, 1 if op.endswith("dim") else [1], context=either_class)


@pytest.mark.parametrize("order", [2, 1, 0, 3, -1.5, torch.inf, -torch.inf])
def test_vector_norms(order):
    check_op("aten.linalg_vector_norm", randn(3, 5, 7).round(decimals=1), order, [0, 2], True)
