"""ExecuTorch's int8 layers against exact sums of codes."""

import sys

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_matches, randn, run_program
from wgvk.errors import ArgumentError

# Scales are powers of two, so that no float rounds and every code must be right, ties included.
X_SCALE, X_ZERO, OUT_ZERO = 2**-4, -19, 5


def codes(*sizes, seed=0):
    return randn(*sizes, dtype=torch.int32, seed=seed).clamp(-128, 127).char()


def padded(x, multiple=4):
    """The filler is not zero, so that reading it shows."""
    return F.pad(x, (0, -x.shape[-1] % multiple), value=77)


def quantized(x, scale, zero):
    return ((x / scale).round() + zero).clamp(-128, 127).char()


def values(x, scale=X_SCALE, zero=X_ZERO):
    return (x.double() - zero) * scale


def run(name, *args, **options):
    return run_program(f"et_vk.{name}", *args, constants=range(1, len(args)), **options)


class Layer:
    """Weights with the output channels first, and their arguments as a file has them."""

    def __init__(self, *sizes, bias=True, distinct_scales=None):
        n = sizes[0]
        self.codes = codes(*sizes, seed=1)
        self.scales = 2.0 ** -(torch.arange(n) % (distinct_scales or n) % 3 + 6)
        self.weight = self.codes.double() * self.scales.view(n, *[1] * (len(sizes) - 1))
        self.bias = codes(n, seed=2).double() / 8 if bias else None
        self.stored_bias = padded(self.bias.float()) if bias else None
        self.rows = self.codes.movedim(1, -1).flatten(1)
        self.sums = padded(self.rows.sum(1).int())
        self.parameters = X_SCALE, X_ZERO, padded(self.rows), self.sums, padded(self.scales)


@pytest.mark.parametrize(
    ("name", "sizes", "n", "activation"),
    [
        ("q8ta_linear", (2, 5, 37), 7, "none"),
        ("q8ta_linear", (9, 1), 1, "relu"),
        ("q8ta_linear_gemv", (1, 130), 19, "relu"),
    ],
)
def test_linear(either_class, name, sizes, n, activation):
    x, layer = codes(*sizes), Layer(n, sizes[-1], bias=n > 1)
    want = F.linear(values(x), layer.weight, layer.bias)
    args = *layer.parameters, 0.25, OUT_ZERO, layer.stored_bias, activation
    got = run(name, x, *args, context=either_class)
    assert_matches(got, quantized(want.relu() if activation == "relu" else want, 0.25, OUT_ZERO))


def test_the_largest_products_add_up_exactly():
    x, weight = torch.full((2, 512), -128).char(), torch.tensor([[-128], [127]]).repeat(1, 512)
    weight[:, 0] = 1
    args = 1, 127, weight.char(), weight.sum(1).int(), torch.ones(2)
    assert torch.equal(run("linear_q8ta_q8csw", x, *args).long(), (x.long() - 127) @ weight.T)


def test_linear_with_a_float_result_takes_floats_or_codes():
    x, layer = randn(3, 21) * 5, Layer(6, 21)
    x_codes = quantized(x, X_SCALE, X_ZERO)
    want = F.linear(values(x_codes), layer.weight, layer.bias).float()
    for given in (x, x_codes):
        assert_matches(run("linear_q8ta_q8csw", given, *layer.parameters, layer.stored_bias), want)


def test_linear_with_dynamic_activations_quantizes_each_row():
    x, nibbles, bias = randn(1, 3, 24), codes(5, 24).int() % 16, randn(5)
    x_scales, x_zeros = torch.tensor([[0.5, 0.125, 2**-7]]), torch.tensor([[3, -128, 90]]).char()
    scales, per_row = randn(3, 5), (x_scales[..., None], x_zeros[..., None])
    weight = (nibbles - 8) * scales.T.repeat_interleave(8, 1)
    want = F.linear(values(quantized(x, *per_row), *per_row).float(), weight, bias)
    packed = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).byte()
    args = x_scales, x_zeros, packed, torch.zeros(3, 8).int(), padded(scales), 8, padded(bias)
    assert_matches(run("linear_dq8ca_q4gsw", x, *args), want)


@pytest.mark.parametrize(
    ("name", "channels", "n", "kernel", "geometry"),
    [
        ("q8ta_conv2d", 3, 5, (3, 2), ((2, 1), (1, 2), (1, 2), 1)),
        ("q8ta_conv2d", 6, 10, (3, 3), ((1, 1), (1, 1), (1, 1), 2)),
        ("q8ta_conv2d_pw", 7, 9, (1, 1), ((1, 1), (0, 0), (1, 1), 1)),
        ("q8ta_conv2d_dw", 6, 6, (3, 5), ((1, 2), (2, 2), (2, 1), 6)),
        ("conv2d_q8ta_q8csw_q8to", 4, 3, (2, 2), ((1, 1), (1, 0), (1, 1), 1)),
        ("conv2d_q8ta_q8csw_q8to_dw", 4, 4, (3, 3), ((1, 1), (1, 1), (1, 1), 4)),
    ],
)
def test_convolution(either_class, name, channels, n, kernel, geometry):
    x, layer = codes(2, channels, 7, 9), Layer(n, channels // geometry[-1], *kernel)
    want = F.conv2d(values(x), layer.weight, layer.bias, *geometry)
    args = [*layer.parameters, 0.25, OUT_ZERO, layer.stored_bias, kernel, *geometry]
    if name.endswith("dw"):
        args[2] = padded(layer.codes[:, 0].movedim(0, -1))
    if name.startswith("q8ta"):
        args, want = [*args, "relu"], want.relu()
    assert_matches(run(name, x, *args, context=either_class), quantized(want, 0.25, OUT_ZERO))


@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_convolution(either_class, groups):
    x, layer = codes(1, 3 * groups, 4, 5), Layer(5 * groups, 3, 3, 2, distinct_scales=5)
    weight = layer.weight.unflatten(0, (groups, 5)).transpose(1, 2).flatten(0, 1)
    want = F.conv_transpose2d(values(x), weight, layer.bias, (2, 3), (1, 0), (1, 2), groups)
    args = *layer.parameters[:-1], padded(layer.scales[:5]), 0.25, OUT_ZERO, layer.stored_bias
    geometry = (3, 2), (2, 3), (1, 0), (1, 2), (1, 1), groups, "none"
    got = run("q8ta_conv2d_transposed", x, *args, *geometry, context=either_class)
    assert_matches(got, quantized(want, 0.25, OUT_ZERO))


def test_retired_convolution_on_floats():
    x, layer, geometry = randn(1, 3, 5, 6) * 4, Layer(5, 3, 2, 3), ((1, 1), (1, 1), (1, 1), 1)
    want = F.conv2d(values(quantized(x, X_SCALE, X_ZERO)), layer.weight, layer.bias, *geometry)
    got = run("conv2d_q8ta_q8csw", x, *layer.parameters, layer.stored_bias, (2, 3), *geometry)
    assert_matches(got, want.float())


@pytest.mark.parametrize(("name", "alpha"), [("q8ta_add", 1.0), ("add_q8ta_q8ta_q8to", -0.5)])
def test_add_of_every_pair_of_codes(name, alpha):
    b = torch.arange(-128, 128).char()
    a = b[:, None]
    want = quantized(values(a) + alpha * values(b, 0.125, 127), 0.125, OUT_ZERO)
    assert_matches(run(name, a, b, X_SCALE, X_ZERO, 0.125, 127, 0.125, OUT_ZERO, alpha), want)


def test_relu_of_every_code():
    x = torch.arange(-128, 128).char()
    got = run("q8ta_relu", x, X_SCALE, X_ZERO, 0.125, -100)
    assert_matches(got, quantized(values(x).relu(), 0.125, -100))


def test_pixel_shuffle_takes_the_inverse_scale():
    x = codes(2, 27, 3, 5)
    got = run("q8ta_pixel_shuffle", x, X_SCALE, X_ZERO, 8, OUT_ZERO, 3)
    assert_matches(got, quantized(F.pixel_shuffle(values(x), 3), 1 / 8, OUT_ZERO))


def test_retired_conversions():
    x = randn(1, 3, 5, 7) * 5
    want = quantized(x, X_SCALE, X_ZERO)
    assert_matches(run("quantize_q8ta_for_conv2d", x, X_SCALE, X_ZERO), want)
    assert_matches(run("dequantize_q8to_from_conv2d", want, X_SCALE, X_ZERO), values(want).float())


@pytest.mark.parametrize("op", ["add", "sub", "mul", "div"])
def test_retired_binary_with_clamp(op):
    a, b = randn(3, 5), randn(5)
    got = run(f"binary_{op}_with_clamp", a, b, 0.0, sys.float_info.max)
    assert_matches(got, getattr(torch, op)(a, b).relu())


@pytest.mark.parametrize("op", ["add", "mul"])
def test_retired_operators_with_a_binary(op):
    x, weight, other = randn(1, 3, 4, 5), randn(3, 3, 1, 1), randn(1, 3, 4, 5, seed=1)
    binary, geometry = getattr(torch, op), ((1, 1), (0, 0), (1, 1), False, (0, 0), 1)
    got = run(f"clamp_with_binary_{op}", x, None, 0.5, other)
    assert_matches(got, binary(x.clamp(max=0.5), other))
    got = run(f"conv_with_binary_{op}", x, weight, None, *geometry, other)
    assert_matches(got, binary(F.conv2d(x, weight), other))


def test_bad_arguments():
    layer = Layer(3, 8)
    with pytest.raises(ArgumentError, match="no activation 'gelu'"):
        run("q8ta_linear", codes(2, 8), *layer.parameters, 1, 0, None, "gelu")
    with pytest.raises(ArgumentError, match="cannot multiply"):
        run("q8ta_linear", codes(2, 9), *layer.parameters, 1, 0)
