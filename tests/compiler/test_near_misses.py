"""Programs that look like a pass's pattern, and mean something else."""

import math

import numpy as np
import pytest
import torch

import wgvk
from tests.support import Function, assert_matches, launches, randn
from wgvk.ops import pointwise

DISTANCE = (torch.arange(5.0)[:, None] - torch.arange(5.0)).abs()

SCORES = {
    "mask_over_infinity": (lambda s, d: (s + 1 / d).masked_fill(d == 0, -math.inf), True),
    "bias_after_a_mask": (lambda s, d: s.masked_fill(d == 1, -math.inf) + d, True),
    "two_bool_biases": (lambda s, d: s + (d > 0) + (d > 1), True),
    "two_half_biases": (lambda s, d: s + (d + 2000).half() + (d / 3).half() + (d * 0 - 2000), True),
    "rounded_to_half": (lambda s, d: (s * 30).half().float(), False),
    "rounded_to_bfloat16": (lambda s, d: s.bfloat16().float(), False),
    "float64_bias": (lambda s, d: (s + (d.double() + 1e9) - 1e9).float(), False),
}


@pytest.mark.parametrize("name", SCORES)
def test_attention_scores(name):
    change, is_fused = SCORES[name]

    def function(q, k, v, d):
        return change(q @ k.mT, d).softmax(-1) @ v

    args = *(randn(3, 2, 5, 8) * 4).round().div(4), DISTANCE
    model = wgvk.compile(Function(function), args)
    tolerance = 1e-3 if name == "two_half_biases" else 2e-5  # floats near 2000 are that far apart
    torch.testing.assert_close(model(*args), function(*args), rtol=tolerance, atol=tolerance)
    assert ("attention" in launches(model)) == is_fused


@pytest.mark.parametrize(
    ("function", "dtype", "scale"),
    [
        (lambda q, k, v: (q @ k.mT).float().softmax(-1).double() @ v, torch.float64, 1),
        (lambda q, k, v: (q @ k.mT).softmax(-1).bfloat16().float() @ v, torch.float32, 1),
        (lambda q, k, v: ((q * 1e-20) @ (k * 1e-20).mT).softmax(-1) @ v, torch.float32, 1e20),
    ],
)
def test_attention_with_casts_and_extreme_scales(function, dtype, scale):
    args = tuple(randn(3, 2, 5, 8).to(dtype) * scale)
    got = wgvk.compile(Function(function), args)(*args)
    assert got.dtype is dtype
    assert_matches(got.float(), function(*args).float())


@pytest.mark.parametrize("step", [("aten.mul.Tensor", 1.0001), ("aten.transpose.int", 1, 2)])
def test_long_chains_before_a_softmax(step):
    program, data = wgvk.Program(), randn(2, 8, 8)
    x, want = program.input("x", [2, 8, 8]), data * (1.0001**1200 if len(step) == 2 else 1)
    for _ in range(1200):
        x = program.call(step[0], x, *step[1:])
    weights = program.call("aten._softmax", program.call("aten.bmm", x, x), -1, False)
    program.output(
        [program.call("aten.bmm", y, x) for y in (weights, program.call("aten._softmax", x, -1))]
    )
    got = wgvk.compile(program)(data)
    wanted = [(want @ want).softmax(-1) @ want, want.softmax(-1) @ want]
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def test_a_weight_keeps_a_cast_that_rounds_it():
    codes, scales = randn(6, 8, dtype=torch.int8), randn(6, 1).abs()

    def function(x):
        weight = (codes.float() * scales).bfloat16().float()
        return torch.nn.functional.linear(x, weight), x @ (codes * scales.half().float()).t()

    assert_matches(
        wgvk.compile(Function(function), (randn(3, 8),))(randn(3, 8)), function(randn(3, 8))
    )


def test_an_operator_of_another_namespace_is_no_match():
    wgvk.operator("near_miss.rsqrt")(pointwise.sqrt)
    program, data = wgvk.Program(), randn(3, 8).numpy()
    x = program.input("x", [3, 8])
    mean = program.call("aten.mean.dim", program.call("aten.mul.Tensor", x, x), [-1], True)
    root = program.call("near_miss.rsqrt", program.call("aten.add.Tensor", mean, 0.5))
    program.output(program.call("aten.mul.Tensor", x, root))
    want = data * np.sqrt((data * data).mean(-1, keepdims=True) + 0.5)
    assert_matches(wgvk.compile(program)(data), torch.from_numpy(want))
