"""ExecuTorch's own operators, against its Python references and its CPU kernels."""

import math

import pytest
import torch
import torch.nn.functional as F

import wgvk
from tests.pte.lowering import write_pte
from tests.support import Function, assert_matches, randn, run_program

# isort: split
# The import above skips these tests where executorch is missing. These register the operators.
import executorch.kernels.quantized  # noqa: F401
from executorch.extension.llm.custom_ops import custom_ops, op_tile_crop_aot  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def reference(name):
    space, base, *overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, space), base), *overload or ["default"])


def check(name, *args, **options):
    assert_matches(run_program(name, *args, **options), reference(name)(*args))


def check_out_variant(name, *args, like, **options):
    """For an operator that has only a kernel."""
    want = reference(f"{name}.out")(*args, out=like)
    assert_matches(run_program(name, *args, **options), want)


@pytest.mark.parametrize(
    "epilogue",
    [
        (None, None, "add", 1, "relu", 0.0, 0.0),
        (None, None, "add", 1, "clamp", -math.inf, 0.25),
        (randn(1, 5, 4, 9), None, "add", 2, "clamp", -0.5, math.inf),
        (randn(1, 5, 4, 9), randn(5, 1, 1), "sub", 0.5, "leaky_relu", 0.2, 0.0),
        (randn(1, 5, 4, 9), randn(1), "mul", 3, "none", 0.0, 0.0),
    ],
)
def test_a_convolution_with_an_epilogue(epilogue):
    layer = randn(1, 3, 7, 9), randn(5, 3, 3, 3), randn(5), [2, 1], [1, 1], [1, 1], False, [0, 0], 1
    check("et_vk.conv2d.with_epilogue", *layer, *epilogue, constants=(1, 2))


def test_swiglu():
    check("et_vk.swiglu", 9 * randn(3, 1, 7), randn(5, 7))


@pytest.mark.parametrize("activation", ["none", "relu"])
def test_pixel_shuffle_with_an_activation(activation):
    codes = randn(1, 12, 3, 5, dtype=torch.int8)
    check("et_vk.q8ta_pixel_shuffle.with_activation", codes, 0.125, -7, 4.0, 3, 2, activation)


def test_a_wholly_masked_row_gives_zeros():
    mask = randn(5, 7).index_fill(0, torch.tensor([2]), -math.inf)
    check("et_vk.sdpa", randn(1, 2, 5, 6), randn(1, 2, 7, 6), randn(1, 2, 7, 3), mask, None)


@pytest.mark.parametrize("sizes", [(2, 3, 5, 7), (1, 6, 1, 9)])
def test_warp(sizes, either_class):
    flow = 3 * randn(sizes[0], 2, *sizes[2:])
    check("et_vk.warp", randn(*sizes), flow, context=either_class)


@pytest.mark.parametrize("pixels", [(6, 7), (3, 2)])
def test_warp_blend(pixels, either_class):
    images = (randn(2, 3, 6, 7, seed=seed) for seed in (0, 1))
    flow, mask = randn(2, 4, *pixels), randn(2, 1, *pixels)
    check("et_vk.warp_blend", *images, flow, mask, context=either_class)


@pytest.mark.parametrize("size", [1, 2, 64, 128, 8192, 28, 56, 14336])
def test_hadamard_transform(size, either_class):
    check("llama.fast_hadamard_transform", randn(3, 1, size), context=either_class)


def delta_rule_inputs(heads, tokens, depth, is_channelwise):
    key = F.normalize(randn(2, 2, tokens, depth, seed=1), dim=-1)
    decay = randn(*key.shape[: 3 + is_channelwise], seed=2).sigmoid()
    query, value = randn(2, heads, tokens, depth), randn(2, 2, tokens, 7, seed=3)
    return query, key, value, decay, randn(2, 2, tokens).sigmoid(), randn(2, 2, depth, 7, seed=4)


@pytest.mark.parametrize("sizes", [(2, 1, 5, True), (6, 35, 9, False), (4, 3, 32, True)])
def test_gated_delta_rule(sizes, either_class):
    check("llama.gated_delta_rule", *delta_rule_inputs(*sizes), context=either_class)


def per_token(x):
    """Codes, zero points and scales."""
    ops = torch.ops.quantized_decomposed
    scales, zeros = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
    codes = ops.quantize_per_token(x, scales, zeros, -128, 127, torch.int8)
    return codes, zeros.char(), scales.float()


@pytest.mark.parametrize("is_seq_at_dim_2", [False, True])
@pytest.mark.parametrize("mask", [None, randn(3, 11)], ids=["causal", "masked"])
def test_quantized_attention(mask, is_seq_at_dim_2):
    tensors = randn(2, 3, 4, 10), randn(2, 11, 2, 10), randn(2, 11, 2, 10, seed=1)
    q, k, v = (per_token(x.transpose(1, 1 + is_seq_at_dim_2).contiguous()) for x in tensors)
    options = 5, mask, 0.0, mask is None, None, *q[1:], *k[1:], *v[1:], is_seq_at_dim_2
    check("llama.custom_quantized_sdpa", q[0], k[0], v[0], *options)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_ring_buffer_in_a_file(batch, tmp_path):
    class Ring(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(batch, 5, 2, 3))

        def forward(self, rows, indices):
            torch.ops.llama.update_cache_with_indices(rows, self.cache, 0, indices)
            return self.cache * 2

    indices = torch.tensor([[4, 0], [1, 3]])[:batch]
    model = wgvk.load(write_pte(tmp_path, Ring(), (randn(batch, 2, 2, 3), indices), delegate=False))
    ring = Ring()
    for step in range(3):
        inputs = randn(batch, 2, 2, 3, seed=step), (indices + 2 * step) % 5
        assert_matches(model(*inputs), ring(*inputs))


def test_quantized_add():
    a, b = (randn(3, 7, dtype=torch.uint8, seed=seed) for seed in (0, 1))
    args = a, 0.125, 100, 0, 255, b, 0.25, 131, 0, 255, 0.5, 20, 3, 90
    check_out_variant("quantized_decomposed.add", *args, like=torch.empty_like(a))


@pytest.mark.parametrize("scales", [randn(5), randn(5, 3)], ids=["rows", "groups"])
def test_mixed_linear(scales):
    args = randn(3, 11), randn(5, 11, dtype=torch.int8), scales, None, None
    like = torch.empty(3, 5)
    check_out_variant("quantized_decomposed.mixed_linear", *args, like=like, constants=(1, 2))


def test_mixed_mm():
    args = randn(3, 11), randn(11, 5, dtype=torch.int8), randn(11), None
    like = torch.empty(3, 5)
    check_out_variant("quantized_decomposed.mixed_mm", *args, like=like, constants=(1, 2))


@pytest.mark.parametrize("constants", [(), (0, 1, 2)])
@pytest.mark.parametrize("zero_points", [None, randn(7, 3).round()], ids=["symmetric", "affine"])
def test_an_embedding_of_two_bits(zero_points, constants):
    table = randn(7, 9, dtype=torch.uint8), randn(7, 3), zero_points, -2, 1
    tokens = torch.tensor([[6, 0, 3], [3, 1, 5]])
    check("quantized_decomposed.embedding_2bit", *table, tokens, constants=constants)


@pytest.mark.parametrize(
    ("change", "equal_nan"),
    [(0.0, True), (0.0, False), (5e-6, True), (1e-3, True), (math.inf, True)],
)
def test_allclose(change, equal_nan):
    x = torch.tensor([1.0, math.inf, math.nan, -3.0])
    other = x + torch.tensor([change, 0, 0, 0])
    got = run_program("executorch.allclose", x, other, 1e-5, 1e-8, equal_nan)
    assert_matches(got, torch.tensor([torch.allclose(x, other, equal_nan=equal_nan)]))


def warps(x, flow):
    ops = torch.ops.et_vk
    return ops.warp(x, flow[:, :2] * 2), ops.warp_blend(x, -x, flow[..., :3, :2], x[:, :1, :3, :2])


def quantized_attention(x):
    codes, zeros, scales = per_token(x)
    return torch.ops.llama.custom_quantized_sdpa(
        codes, codes, codes, 0, None, 0.0, True, None, *(zeros, scales) * 3
    )


CALLS = {
    "quantized_attention": (quantized_attention, randn(1, 5, 2, 6)),
    "warps": (warps, randn(1, 3, 6, 7), randn(1, 4, 6, 7)),
    "delta_rule": (torch.ops.llama.gated_delta_rule, *delta_rule_inputs(4, 3, 5, False)),
    "hadamard": (lambda x: torch.ops.llama.fast_hadamard_transform(x + 1), randn(2, 56)),
}


@pytest.mark.parametrize("delegate", [True, False], ids=["vulkan", "no_delegate"])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_in_a_file(name, delegate, tmp_path, context):
    function, *inputs = CALLS[name]
    path = write_pte(tmp_path, Function(function), tuple(inputs), delegate=delegate)
    for as_exported in (False, True):
        model = wgvk.load(path, as_exported=as_exported, context=context)
        assert_matches(model(*inputs), function(*inputs))


def test_fewer_tiles_than_the_file_allows_for(tmp_path):
    module, image = Function(lambda x: torch.ops.preprocess.tile_crop(x, 3)), randn(2, 3, 9)
    model = wgvk.load(write_pte(tmp_path, module, (image,), delegate=False))
    assert_matches(model(image), module(image))


LAYER = randn(1, 1, 2, 2), randn(1, 1, 1, 1), None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1


@pytest.mark.parametrize(
    ("name", "args", "complaint"),
    [
        ("et_vk.conv2d.with_epilogue", (*LAYER, LAYER[0], None, "div"), "operation 'div'"),
        ("et_vk.conv2d.with_epilogue", (*LAYER, None, None, "add", 1, "tanh"), "activation 'tanh'"),
        ("et_vk.warp", (randn(1, 3, 4, 5), randn(1, 2, 4, 4)), r"sizes \[1, 2, 4, 5\]"),
        ("llama.fast_hadamard_transform", (randn(2, 12),), "power of two"),
        ("llama.gated_delta_rule", delta_rule_inputs(3, 2, 4, True), "cannot attend"),
        ("llama.custom_quantized_sdpa", (*[randn(1, 2, 1, 4, dtype=torch.int8)] * 3, 0), "scales"),
        ("preprocess.tile_crop", (randn(2, 4, 5), 2), "cannot view"),
    ],
)
def test_bad_arguments(name, args, complaint):
    with pytest.raises(wgvk.Error, match=complaint):
        run_program(name, *args)
