"""Without shader-int64, an int64 result is exact or an error."""

import itertools

import pytest
import torch

from tests.support import aten_op, randn, run_program, smallest_context

EDGES = [2**15, 2**30 - 1, 2**30, 2**31 - 2, 2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**63 - 1]
VALUES = [0, 1, -1, *EDGES, *(-x for x in EDGES), -(2**63)]


def is_exact(name, *args):
    try:
        got = run_program(name, *args, context=smallest_context())
    except NotImplementedError as error:
        assert "shader-int64" in str(error)
        return False
    want = args[0].to(args[1]) if name == "aten._to_copy" else aten_op(name)(*args)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    return True


@pytest.mark.parametrize("name", ["add.Tensor", "sub.Tensor", "mul.Tensor", "lt.Tensor", "maximum"])
def test_arithmetic(name):
    for a, b in itertools.product(VALUES, VALUES[::3]):
        assert (
            is_exact(f"aten.{name}", torch.tensor([a, 5]), torch.tensor([b])) or a * a + b * b > 2
        )


@pytest.mark.parametrize("value", VALUES)
def test_one_large_value(value):
    x = torch.tensor([3, value, -4, value, 7])
    outcomes = [
        is_exact("aten.sum", x),
        is_exact("aten.prod", x),
        is_exact("aten.cumsum", x, 0),
        is_exact("aten.amin", x, [0]),
        is_exact("aten.argmax", x),
        is_exact("aten.neg", x),
        is_exact("aten.floor_divide", x, torch.tensor(-3)),
        is_exact("aten.add.Tensor", x[:1], value),
        is_exact("aten._to_copy", x, torch.float32),
        is_exact("aten._to_copy", x, torch.int32),
        is_exact("aten._to_copy", x.int(), torch.int64),
        is_exact("aten._to_copy", x.float() / 2, torch.int64),
    ]
    assert all(outcomes) or abs(value) > 1
    is_exact("aten.mm", x[None], x[:, None])
    is_exact("aten.bitwise_left_shift.Tensor_Scalar", x, 31)


@pytest.mark.parametrize("adapter_class", ["cpu", "discrete"])
def test_products_are_refused(adapter_class):
    x, geometry = torch.full((4, 4, 4), 50_000), ([1], [0], [1])
    for call in [
        ("aten.mm", x[0], x[0]),
        ("aten.mm", x[0, :1], x[0]),
        ("aten.matmul", x[0], x[0, 0]),
        ("aten.convolution", x, x, None, *geometry, False, [0], 1),
        ("aten.convolution", x, x, None, *geometry, True, [0], 1),
        ("aten.convolution", x, x[:, :1], None, *geometry, False, [0], 4),
    ]:
        with pytest.raises(NotImplementedError, match="shader-int64"):
            run_program(*call, context=smallest_context(adapter_class))


def test_token_ids():
    table = randn(9, 5)
    assert is_exact("aten.embedding", table, torch.tensor([[8, 0, 3]]))
    with pytest.raises((IndexError, NotImplementedError)):
        run_program("aten.embedding", table, torch.tensor([2**32 + 1]), context=smallest_context())
