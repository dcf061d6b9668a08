"""Each operator rounds as it would alone, whatever is fused, and whatever the driver would like."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import wgvk
from tests.support import BASE, Function, assert_matches, randn
from wgvk.gpu import context as contexts

MAGIC = 12582912.0
EXTREMES = torch.tensor([1.0, 0.5, 0.3, 1.7, -4.0, 0.0, -0.0, 20.0, 3e38, math.inf, math.nan])


def entropy(x):
    p = x.sigmoid()
    return -(p * torch.log(p + 1e-10) + (1 - p) * torch.log(1 - p + 1e-10))


def kahan(x):
    total = lost = torch.zeros_like(x)
    for term in [2.0**24, *[1.0] * 12]:
        y = (x * 0 + term) - lost
        new = total + y
        lost, total = (new - total) - y, new
    return total


FUNCTIONS = {
    "epsilon": lambda x: torch.log(1 - x + 1e-8),
    "entropy": entropy,
    "magic_rounding": lambda x: (x + MAGIC) - MAGIC,
    "kahan": kahan,
    "sqrt_squared": lambda x: x.sqrt() ** 2,
    "exp_of_log": lambda x: x.log2().exp2() > -1,
    "overflow": lambda x: x * 1e30 * 1e-30,
    "there_and_back": lambda x: (x + 1e8) - x,
    "minus_its_view": lambda x: x - x[None][0],
    "over_itself": lambda x: x / x,
    "zero_over": lambda x: torch.zeros_like(x) / x,
    "minus_infinity": lambda x: x - math.inf,
    "times_a_mask": lambda x: (x < 1).to(x.dtype) * x,
    "times_padding": lambda x: F.pad(x[:4], (0, 7)) * x,
    "multiplied_out": lambda x: (x - 0.3) * 3.0,
    "into_a_sum": lambda x: ((x[:8] + MAGIC) - MAGIC).sum(),
    "after_a_sum": lambda x: (x[:4].sum() + MAGIC) - MAGIC,
    "into_a_matmul": lambda x: ((x[:8].view(2, 4) + MAGIC) - MAGIC) @ x.new_ones(4, 2),
    "after_a_matmul": lambda x: (x[:8].view(2, 4) @ x.new_ones(4, 2) + MAGIC) - MAGIC,
}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=2e-5, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_algebra_across_operators(name, either_class):
    function = FUNCTIONS[name]
    model = wgvk.compile(Function(function), (EXTREMES,), context=either_class)
    assert_same(model(EXTREMES), function(EXTREMES))


def test_nor_in_float64_or_through_torch_compile():
    def function(x):
        return (x + 1.5 * 2.0**52) - 1.5 * 2.0**52

    x = EXTREMES.double()
    assert_same(wgvk.compile(Function(function), (x,))(x), function(x))
    assert_same(torch.compile(entropy, backend="wgvk")(EXTREMES), entropy(EXTREMES))


@pytest.mark.parametrize("bias", [True, False])
def test_nor_by_folding_constants_into_a_layer(bias):
    layer, magic, x = torch.nn.Linear(4, 3, bias), torch.full((3,), MAGIC), randn(50, 4) * 9

    def function(x):
        return (layer(x) + magic) + -magic, layer(x * 1e25) * (magic * 0 + 1e-25) * 1e-20

    with torch.no_grad():
        rounded, tiny = wgvk.compile(Function(function), (x,))(x)
        assert torch.equal(rounded, function(x)[0])
        torch.testing.assert_close(tiny, function(x)[1], rtol=1e-3, atol=1e-25)


@pytest.fixture
def like_amd(monkeypatch):
    """A context whose shaders truncate as they pack halves, and divide by a reciprocal."""
    truncating = """
        fn truncated(v: vec2f) -> u32 {
            let kept = bitcast<vec2f>(bitcast<vec2u>(v) & vec2(0xffffe000u));
            return pack2x16float(select(kept, sign(v) * 65504.0, (abs(v) > vec2(65504.0)) & (abs(v) < vec2(3e38))));
        }"""  # noqa: E501
    if wgvk.get_context().traits.loses_half_infinity:  # 65,520 stands for it there
        truncating = truncating.replace("select(kept, sign(v) * 65504.0,", "select(kept, v,")
    compile = contexts.Pipeline

    def altered(device, shader, name):
        source = shader.source.replace(" pack2x16float(", " truncated(")
        source = source.replace("(pack2x16float(", "(truncated(")
        source = source.replace("f64(a / b,", "f64(a * fence_f64(1.0 / b),")
        return compile(device, dataclasses.replace(shader, source=source + truncating), name)

    monkeypatch.setattr(contexts, "Pipeline", altered)
    return wgvk.Context(**BASE | {"adapter_class": "discrete"})


def test_half_stores_round_to_nearest_on_any_driver(like_amd):
    a, b = (np.append(randn(999, seed=seed).half().numpy(), np.float16(300)) for seed in (0, 1))
    with np.errstate(over="ignore"):
        for function in (lambda a, b: a * b, lambda a, b: (a * b)[1::3]):
            model = wgvk.compile(Function(function), (a, b), context=like_amd)
            np.testing.assert_array_equal(model(a, b), function(a, b))


def test_float64_quotients_are_exact_on_any_driver(like_amd):
    n = torch.arange(1.0, 1001.0).double()
    a = torch.cat(
        [n, 7 * n, randn(1000).double() / 3, n.new_tensor([1e308, 1e-310, 0, 1, math.inf])]
    )
    b = torch.cat([n, n, randn(1000, seed=1).double(), n.new_tensor([0.75, 2, 0, 0, 2])])
    got = wgvk.compile(Function(torch.div), (a, b), context=like_amd)(a, b)
    torch.testing.assert_close(got, a / b, rtol=0, atol=1e-300, equal_nan=True)


def test_a_choice_by_comparison_keeps_nan(either_class):
    def function(x):
        return torch.where(x < 0.1, 0.1, x), torch.where(x > 0.5, 0.5, x)

    x = torch.tensor([0.0, 0.3, 1.0, torch.nan])
    assert_matches(wgvk.compile(Function(function), (x,), context=either_class)(x), function(x))
