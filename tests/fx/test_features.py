"""State, precision, guards on dynamic sizes, and the passes that need a module to show."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import wgvk
from tests.support import Function, assert_matches, launches, randn, relative_error


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.ones(6, 3))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x, position):
        before = self.rows.sum(0)
        self.rows.index_copy_(0, position, x)
        self.calls += 1
        return before, self.rows * self.calls


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum() / x.shape[0] ** 2,
        lambda x: x[:3] * (x.shape[0] ** 3 - 7 * x.shape[0] ** 2),
        lambda x: x[:3].long() - x.shape[0] * (x.shape[0] - 1) // 2,
        lambda x: x[:3].long() + (5 - x.shape[0] ** 3),
        lambda x: (x[:3] * 6e4).half() / x.shape[0],
    ],
)
def test_arithmetic_on_a_dynamic_size_may_pass_32_bits(function):
    model = wgvk.compile(Function(function), (torch.ones(9),), dynamic_shapes=(({0: Dim.AUTO},),))
    for length in (5, 1300, 2049, 50_000, 1_000_003):
        assert_matches(model(torch.ones(length)), function(torch.ones(length)), floor=0)


def test_buffers_keep_their_state_until_reset():
    module, length = Cache(), {0: Dim("length", max=6)}
    model = wgvk.compile(
        module, (randn(2, 3), torch.tensor([0, 1])), dynamic_shapes=(length, length)
    )
    assert module.calls == 0
    for _ in range(2):
        reference = Cache()
        for position in ([0, 1], [2], [5, 3, 1]):
            inputs = randn(len(position), 3), torch.tensor(position)
            assert_matches(model(*inputs), reference(*inputs))
            with pytest.raises(IndexError):  # which must leave the state alone
                model(randn(1, 3), torch.tensor([6]))
        model.reset()


def test_an_input_that_the_module_changes_is_changed():
    model, x = wgvk.compile(Function(lambda x: x.relu_() * 2), (randn(5),)), randn(5).numpy()
    assert_matches([model(x), x], [randn(5).relu() * 2, randn(5).relu()])
    x.flags.writeable = False
    with pytest.raises(TypeError, match="changes in place, is read-only"):
        model(x)


def test_a_branch_on_a_dynamic_size_is_checked():
    module = Function(lambda x: x + 1 if x.shape[0] % 4 else x - 1)
    model = wgvk.compile(module, (randn(8),), dynamic_shapes=(({0: Dim.AUTO},),))
    assert_matches(model(randn(12)), randn(12) - 1)
    with pytest.raises(ValueError, match="traced for sizes with"):
        model(randn(9))


def test_an_example_of_size_one_can_be_dynamic():
    module = nn.Sequential(nn.Embedding(10, 6), nn.LayerNorm(6))
    shapes = {"input": {0: Dim("batch"), 1: Dim("length", max=16)}}
    model = wgvk.compile(module, (torch.zeros(1, 16, dtype=torch.long),), dynamic_shapes=shapes)
    for sizes in ([1, 5], [3, 16], [1, 1], [1, 5]):
        ids = torch.arange(math.prod(sizes)).view(sizes) % 10
        assert_matches(model(ids), module(ids))


class Block(nn.Module):
    """A pre-norm transformer block, written out by hand."""

    def __init__(self, style):
        super().__init__()
        torch.manual_seed(0)
        self.style, self.gain = style, nn.Parameter(randn(32))
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x, mask):
        h = self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        q, k, v = (f(h).unflatten(-1, (4, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        if self.style == "sdpa":
            mixed = F.scaled_dot_product_attention(q, k, v, mask)
        elif self.style == "matmul":
            mixed = (q @ k.mT / 8**0.5).masked_fill(~mask, -math.inf).softmax(-1) @ v
        else:
            q, k, v = (t.flatten(0, 1) for t in (q, k, v))
            scores = torch.bmm(q * 0.3, k.mT).unflatten(0, (-1, 4)) + torch.where(mask, 0, -1e9)
            mixed = torch.bmm(scores.flatten(0, 1).softmax(-1), v).unflatten(0, (-1, 4))
        return x + F.gelu(self.out(mixed.transpose(1, 2).flatten(2)))


def block_inputs():
    mask = randn(2, 1, 7, 7) > 0
    mask[1, 0, 3] = False
    return randn(2, 7, 32), mask


@pytest.mark.parametrize("style", ["sdpa", "matmul", "bmm"])
def test_a_transformer_block_takes_four_kernels(style, either_class):
    module, inputs = Block(style), block_inputs()
    model = wgvk.compile(module, inputs, context=either_class)
    assert_matches(model(*inputs), module(*inputs))
    kernels = [
        name for name in launches(model) if "where" not in name and "masked_fill" not in name
    ]
    if either_class.traits.texture_bindings > 4:  # with fewer, a product's output is copied
        assert kernels == ["rms_norm", "matmul", "attention", "matmul"]


def test_attention_that_pytorch_has_decomposed_is_recognised():
    module, inputs = Block("sdpa"), block_inputs()
    model = wgvk.compile(torch.export.export(module, inputs).run_decompositions())
    assert_matches(model(*inputs), module(*inputs))
    assert "attention" in launches(model) and "softmax" not in launches(model)


def test_fp16_survives_large_activations(either_class):
    module, (x, mask) = Block("sdpa"), block_inputs()
    x[:, :, 3] = 24_000
    x[0, 0, 5] = 3e5
    model = wgvk.compile(module, (x, mask), precision="fp16", context=either_class)
    small = [0, 1, 2, 4, 6, 7]
    assert 1e-6 < relative_error(model(x, mask)[..., small], module(x, mask)[..., small]) < 2e-3
    stored = {tensor.dtype.name for tensor in model.graph._tensors}
    assert "Half" in stored


def test_fp16_halves_the_weights_and_never_overflows_silently():
    module, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), randn(5, 64)
    models = [wgvk.compile(module, (x,), precision=p) for p in ("fp32", "fp16")]
    sizes = [sum(a.nbytes for a in model.graph.constants.values()) for model in models]
    assert sizes[1] < 0.55 * sizes[0]
    with pytest.raises(OverflowError, match="fp16"):
        models[1](x * 1e6)
    assert relative_error(models[1](x), module(x)) < 2e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_floats(dtype, either_class):
    module, x = (
        nn.Sequential(nn.Linear(9, 8), nn.LayerNorm(8), nn.Linear(8, 3), nn.Tanh()).to(dtype),
        randn(4, 9).to(dtype),
    )
    want = module.double()(x.double()).to(dtype)
    module.to(dtype)
    for precision in ("fp32", None):
        got = wgvk.compile(module, (x,), precision=precision, context=either_class)(x)
        assert got.dtype is dtype and relative_error(got, want) < max(
            2 * torch.finfo(dtype).eps, 1e-6
        )


def test_bfloat16_reaches_numpy_as_float32():
    x = randn(5)
    got = wgvk.compile(Function(lambda x: x.bfloat16()), (x,))(x.numpy())
    np.testing.assert_array_equal(got, x.bfloat16().float().numpy(), strict=True)


def test_images_go_up_and_come_back_as_uint8():
    def function(photo):
        x = F.interpolate(
            photo.permute(2, 0, 1)[None].float(), (24, 20), mode="bilinear", antialias=True
        )
        x = (x / 255 - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.25
        return x, (x.sigmoid() * 255).round().to(torch.uint8)[0].permute(1, 2, 0)

    def photo(*sizes):
        return randn(*sizes, 3, dtype=torch.uint8)

    model = wgvk.compile(
        Function(function), (photo(50, 60),), dynamic_shapes=(({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),)
    )
    for sizes in ((50, 60), (201, 97)):
        (x, pixels), (want_x, want_pixels) = model(photo(*sizes).numpy()), function(photo(*sizes))
        assert_matches(x, want_x)
        assert pixels.dtype == np.uint8 and np.abs(pixels - want_pixels.int().numpy()).max() <= 1


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)

        def block(a, b):
            return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(2, b), nn.SiLU())

        self.time, self.first, self.down, self.last = (
            nn.Linear(8, 12),
            block(3, 12),
            block(12, 24),
            block(24, 6),
        )
        self.attention = nn.MultiheadAttention(24, 2, batch_first=True)
        self.up = nn.ConvTranspose2d(24, 12, 4, 2, 1)

    def forward(self, x, t):
        angles = t[:, None] * torch.exp(-torch.arange(4))
        skip = (
            self.first(x) + self.time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None]
        )
        low = self.down(F.avg_pool2d(skip, 2))
        tokens = low.flatten(2).mT
        low = low + self.attention(tokens, tokens, tokens)[0].mT.reshape(low.shape)
        return F.interpolate(self.last(torch.cat([self.up(low), skip], 1)), scale_factor=2)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_unet_with_attention(batch, either_class):
    module, inputs = UNet().eval(), (randn(batch, 3, 14, 10), 500 * randn(batch).abs())
    assert (
        relative_error(wgvk.compile(module, inputs, context=either_class)(*inputs), module(*inputs))
        < 1e-4
    )


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: x * 2 if x.shape[0] > 1 else x + 100, Dim.DYNAMIC),
        (lambda x: x.squeeze(), Dim.DYNAMIC),
        (lambda x: x * 2, Dim("n", min=2)),
    ],
)
def test_a_size_of_one_is_refused_where_the_trace_does_not_cover_it(function, size):
    model = wgvk.compile(Function(function), (randn(1, 5),), dynamic_shapes=(({0: size},),))
    assert_matches(model(randn(4, 5)), function(randn(4, 5)))
    with pytest.raises(ValueError, match="cannot be 1"):
        model(randn(1, 5))


def test_floats_that_depend_on_dynamic_sizes():
    def function(x):
        return F.scaled_dot_product_attention(x, x, x) / x.shape[2] ** 0.5 + 3 / x.shape[2]

    model = wgvk.compile(
        Function(function), (randn(1, 4, 8),), dynamic_shapes=(({2: Dim.DYNAMIC},),)
    )
    for width in (8, 1, 13):
        assert_matches(model(randn(1, 4, width)), function(randn(1, 4, width)))


def test_calls_that_would_quietly_differ_from_the_module():
    class Scaled(nn.Module):
        def forward(self, a, b, scale=1.0):
            return a.add_(1) - b * scale

    a, b = randn(3), randn(3, seed=1)
    model = wgvk.compile(Scaled(), kwargs={"b": b, "a": a, "scale": 3.0})
    for call, message in [
        (lambda: model(a, b, scale=3.0), "by position"),
        (lambda: model(a=a, b=b), "'scale' is missing"),
        (lambda: model(a=a, b=a, scale=3.0), "shares its memory"),
    ]:
        with pytest.raises(wgvk.Error, match=message):
            call()


def test_state_in_a_plain_attribute_is_refused():
    class Running(nn.Module):
        def __init__(self, remembers):
            super().__init__()
            self.total, self.remembers = torch.zeros(3), remembers

        def forward(self, x):
            self.total = self.total + x if self.remembers else x * 2
            return self.total

    with pytest.raises(wgvk.Error, match="attribute total; make it a buffer"):
        wgvk.compile(Running(True), (randn(3),))
    assert_matches(wgvk.compile(Running(False), (randn(3),))(randn(3)), randn(3) * 2)


def test_fp16_keeps_tiny_scales_and_large_angles():
    linear, scale, rates = nn.Linear(64, 64), torch.full((64,), 1e-6), randn(8, 1).abs()

    def function(x, positions):
        return linear(x) * scale, (rates @ positions[None].float()).cos()

    inputs = randn(5, 64), torch.arange(3000, 3005)
    results = wgvk.compile(Function(function), inputs, precision="fp16")(*inputs)
    assert max(map(relative_error, results, function(*inputs))) < 2e-3


def test_masked_keys_may_hold_nan():
    def function(q, k, padding):
        return (q @ k.mT).masked_fill(padding, -math.inf).softmax(-1) @ q

    q, k, padding = randn(6, 8), randn(6, 8, seed=1), torch.arange(6) > 3
    k[4:] = math.nan
    model = wgvk.compile(Function(function), (q, k, padding))
    assert_matches(model(q, k, padding), function(q, k, padding))
    assert "attention" in launches(model)
