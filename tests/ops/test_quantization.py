"""Quantization operators against PyTorch's, torchao's and ExecuTorch's own."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed

import wgvk
from tests.support import PLACEMENTS, assert_matches, randn, run_graph, run_program
from wgvk.errors import ArgumentError

pytest.importorskip("torchao")

INT8, UINT8, INT32 = (-128, 127, torch.int8), (0, 255, torch.uint8), (-70000, 70000, torch.int32)
RANGES = [INT8, UINT8, (-8, 7, torch.int8), INT32]
BLOCKS = [(1, 1, 10), (1, 1, 5), (3, 4, 10), (1, 2, 2), (3, 1, 1), (1, 1, 1)]


def reference(name, *args):
    space, base, *overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, space), base), *overload or ["default"])(*args)


def check_exactly(name, *args, **options):
    got, want = run_program(name, *args, **options), reference(name, *args)
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=False)


def codes(*sizes, low=-128, high=127, dtype=torch.int8):
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(low, high + 1, sizes, generator=generator)
    if values.numel() > 1:
        values.view(-1)[:2] = torch.tensor([low, high])
    return values.to(dtype)


def scales(*sizes, dtype=torch.float32):
    return (randn(*sizes).abs() / 20 + 0.01).to(dtype)


def near_ties(scale, *sizes):
    """Where dividing, or rounding halves another way, gives other codes."""
    return ((codes(*sizes, low=-150, high=150, dtype=torch.int32) + 0.5) * scale).float()


@pytest.mark.parametrize("limits", RANGES)
@pytest.mark.parametrize("scale", [1, 0.5, 0.1, 0.0371])
def test_quantize_per_tensor_rounds_ties_as_pytorch_does(scale, limits):
    x = near_ties(scale, 7, 143)
    x[0, :6] = torch.tensor([torch.inf, -torch.inf, 3e38, -3e38, 1e-30, -0.0])
    check_exactly("quantized_decomposed.quantize_per_tensor", x, scale, 3, *limits)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_quantize_per_tensor_computes_in_float32(dtype):
    x = near_ties(0.3, 301).to(dtype)
    check_exactly("quantized_decomposed.quantize_per_tensor", x, 0.3, -5, *INT8)


@pytest.mark.parametrize("sizes", [(), (0, 3), (5, 7)])
def test_parameters_in_tensors(sizes):
    parameters = torch.tensor([0.1], dtype=torch.float64), torch.tensor([-7])
    x, name = near_ties(0.1, *sizes), "quantized_decomposed.{}_per_tensor.tensor"
    check_exactly(name.format("quantize"), x, *parameters, *INT8)
    check_exactly(name.format("dequantize"), codes(*sizes), *parameters, *INT8)


@pytest.mark.parametrize(("low", "high", "dtype"), RANGES)
def test_dequantize_per_tensor_does_not_wrap(low, high, dtype):
    x = codes(3, 11, low=low, high=high, dtype=dtype)
    check_exactly("quantized_decomposed.dequantize_per_tensor", x, 0.037, high, low, high, dtype)


def test_every_storage_and_layout():
    x = near_ties(0.1, 2, 3, 5, 7)
    for name in ("quantize", "dequantize"):
        args = f"quantized_decomposed.{name}_per_tensor", x, 0.1, 3, *INT8
        x = reference(*args)
        for storage, layout in PLACEMENTS:
            assert_matches(run_graph(*args, like=x, storage=storage, layout=layout), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_per_channel(axis, dtype):
    sizes = (3, 5, 7)
    scale, zero = scales(sizes[axis], dtype=dtype), codes(sizes[axis]).long()
    x = near_ties(scale.view(-1, *[1] * (2 - axis % 3)), *sizes)
    check_exactly("quantized_decomposed.quantize_per_channel", x, scale, zero, axis, *INT8)
    for zeros in (zero, None):
        args = codes(*sizes), scale, zeros, axis, *INT8
        check_exactly("quantized_decomposed.dequantize_per_channel", *args)


def test_per_token_adds_the_zero_point_before_rounding():
    scale, zero = torch.full((2, 3, 1), 0.25), codes(2, 3, 1, low=-3, high=3).long()
    x = near_ties(0.25, 2, 3, 33)
    check_exactly("quantized_decomposed.quantize_per_token", x, scale, zero, *INT8)
    args = codes(2, 3, 33), scales(2, 3, 1), zero, *INT8, torch.float32
    check_exactly("quantized_decomposed.dequantize_per_token", *args)


@pytest.mark.parametrize(("group_size", "groups"), [(5, 3), (128, 1)])
def test_dequantize_per_channel_group(group_size, groups):
    args = codes(7, 15), scales(7, groups), codes(7, groups).int(), *INT8, group_size
    check_exactly("quantized_decomposed.dequantize_per_channel_group", *args, torch.float32)


def rows_of_every_kind():
    x = randn(6, 37)
    x[0], x[1], x[2], x[3], x[4] = 0, x[1].abs() + 1, -x[2].abs() - 1, x[3] * 1e30, x[4] * 1e-9
    return x


@pytest.mark.parametrize("limits", [INT8, UINT8])
def test_choose_qparams(limits):
    low, high, dtype = limits
    for x in (*rows_of_every_kind(), randn(3, 5, 701)):
        check_exactly("quantized_decomposed.choose_qparams.tensor", x, low, high, 1e-7, dtype)


def test_choose_qparams_per_token(either_class):
    name, x = "quantized_decomposed.choose_qparams_per_token_asymmetric", rows_of_every_kind()
    if either_class.traits.is_cpu and "llvmpipe" not in either_class.name:
        pytest.skip("the schedules for a CPU count on its exact division")
    check_exactly(name, x.view(2, 3, 37), torch.int8, context=either_class)


@pytest.mark.parametrize("mapping", ["ASYMMETRIC", "SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR"])
def test_choose_qparams_affine(mapping):
    name, x = "torchao.choose_qparams_affine", rows_of_every_kind()
    for limits in ((torch.int8, None, None, None), (torch.int8, -8, 7, 1e-3)):
        check_exactly(name, x, mapping, (1, 37), *limits, torch.float32, torch.int8)
    check_exactly(name, randn(5, 9).half(), mapping, (1, 3), torch.int8, *[None] * 4, torch.int32)


@pytest.mark.parametrize("block", BLOCKS[:-1])
@pytest.mark.parametrize("keepdim", [False, True])
def test_choose_qparams_affine_in_blocks(block, keepdim):
    args = randn(3, 4, 10), "ASYMMETRIC", block, torch.uint8, *[None] * 5, keepdim
    check_exactly("torchao.choose_qparams_affine", *args)


@pytest.mark.parametrize("block", BLOCKS)
def test_affine_in_blocks(block):
    counts = [size // n for size, n in zip((3, 4, 10), block, strict=True)]
    parameters = block, scales(*counts), codes(*counts), torch.int8
    check_exactly("torchao.quantize_affine", randn(3, 4, 10) * 3, *parameters)
    check_exactly("torchao.dequantize_affine", codes(3, 4, 10), *parameters)


def test_quantize_affine_rounds_each_step_of_halves():
    scale = scales(9, dtype=torch.float16)
    x = near_ties(scale[:, None], 9, 41).half()
    check_exactly("torchao.quantize_affine", x, (1, 41), scale, codes(9), torch.int8)


def test_a_block_may_be_the_bound_of_a_dynamic_size(context):
    program = wgvk.Program()
    x = program.input("x", [3, program.symbol("n", 5, 1, 16)])
    parameters = program.call("torchao.choose_qparams_affine", x, "ASYMMETRIC", (1, 16), None)
    program.output(program.call("torchao.quantize_affine", x, (1, 16), *parameters, None))
    model = wgvk.compile(program, context=context)
    for n in (16, 2, 7):
        x = randn(3, n)
        parameters = reference("torchao.choose_qparams_affine", x, "ASYMMETRIC", (1, n), torch.int8)
        want = reference("torchao.quantize_affine", x, (1, n), *parameters, torch.int8)
        assert_matches(model(x), want)


@pytest.mark.parametrize("limits", RANGES)
def test_without_a_dtype_the_limits_decide(limits):
    args = "quantized_decomposed.quantize_per_tensor", randn(9) * 99, 0.5, 1
    assert_matches(run_program(*args, *limits[:2], None), reference(*args, *limits))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("sizes", "has_zeros"), [((7,), False), ((7, 3), True)])
def test_embedding(bits, sizes, has_zeros):
    table = codes(7, 18, low=-(2 ** (bits - 1)), high=2 ** (bits - 1) - 1)
    scale, indices = scales(*sizes), torch.tensor([[6, 0, 3], [3, 1, 6]])
    zero = codes(*sizes, low=-3, high=3).float() if has_zeros else torch.zeros(sizes)
    want = (table.view(7, zero[0].numel(), -1) - zero.view(7, -1, 1)) * scale.view(7, -1, 1)
    if bits == 4:
        table = (table[:, ::2] + 8).byte() * 16 + (table[:, 1::2] + 8).byte()
    name = f"quantized_decomposed.embedding_{'4bit' if bits == 4 else 'byte'}"
    args = table, scale, zero if has_zeros else None, 0, 0, indices
    assert_matches(run_program(name, *args, constants=(0, 1, 2)), want.view(7, 18)[indices])
    got = run_program(f"{name}.dtype", *args, torch.float16)
    assert_matches(got, want.view(7, 18)[indices].half())


@pytest.mark.parametrize(
    ("name", "args"),
    [
        (
            "quantized_decomposed.dequantize_per_tensor",
            (0.1, 3, *INT8),
        ),
        ("quantized_decomposed.dequantize_per_channel", (scales(7), codes(7).long(), 0, *INT8)),
        ("torchao.dequantize_affine", ((1, 5), scales(7, 3), codes(7, 3), torch.int8)),
        ("torchao.dequantize_affine", ((1, 15), scales(7), None, torch.int8)),
    ],
)
def test_a_dequantized_weight_stays_packed(context, name, args):
    program, weight, x = wgvk.Program(), codes(7, 15), randn(2, 15)
    plain = [wgvk.convert_dtype(arg) if isinstance(arg, torch.dtype) else arg for arg in args]
    values = program.call(name, weight, *plain)
    program.output(program.call("aten.linear", program.input("x", x.shape), values))
    model = wgvk.compile(program, context=context)
    assert_matches(model(x), x @ reference(name, weight, *args).T)
    assert [node.base_name for node in model.program.nodes] == ["dequantize", "linear"]


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("quantized_decomposed.quantize_per_tensor", (0.0, 0, *INT8), "the scale 0"),
        ("quantized_decomposed.quantize_per_tensor", (1.0, 0, 0, 255, torch.int8), "0 to 255"),
        ("quantized_decomposed.quantize_per_channel", (scales(3), codes(3), 1, *INT8), "view"),
        ("torchao.quantize_affine", ((1, 3), scales(3, 2), None, torch.int8), "blocks"),
        ("torchao.quantize_affine", ((8,), scales(3), None, torch.int8), "blocks"),
        ("torchao.choose_qparams_affine", ("LOG", (1, 8), torch.int8), "mapping type"),
    ],
)
def test_bad_arguments(name, args, message):
    with pytest.raises(ArgumentError, match=message):
        run_program(name, randn(3, 8), *args)
