"""PyTorch's and torchao's conversions between floats and integer codes.

A Vulkan delegate gives None for every dtype, and has no 64-bit tensors.
"""

from collections.abc import Sequence
from functools import partial

from wgvk.codegen.operands import Operand
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_equal, wrap_dim
from wgvk.layout.symbolic import Size, Sizes, surely_less
from wgvk.ops.pointwise import (
    add,
    clamp,
    mul,
    reciprocal,
)
from wgvk.ops.promotion import OperandLike, integer_range, require_floats, rounded, widened
from wgvk.ops.quantized.packed import codes_per_byte
from wgvk.ops.registry import Call, Tensor, composite, operator
from wgvk.ops.rounding import round_half_to_even
from wgvk.ops.views import view

Char, Int, Float = ScalarType.Char, ScalarType.Int, ScalarType.Float


class Blocks:
    """Views of a tensor and of its parameters, in which those broadcast over their blocks."""

    def __init__(self, sizes: Sizes, block_size: Sequence[Size]) -> None:
        message = f"sizes {list(sizes)} do not divide into blocks of {list(block_size)}"
        if len(block_size) != len(sizes) or any(surely_less(block, 1) for block in block_size):
            raise ArgumentError(message)
        self.counts, self.elements = list[Size](), list[Size]()
        self.inner = list[int]()  # the dims of `elements` that run along a block
        for size, block in zip(sizes, block_size, strict=True):
            # For all of a dynamic size, a file may give its upper bound.
            if not isinstance(size, int) and surely_less(size, block + 1):
                block = size
            self.counts.append(count := 1 if block == size else size // block)
            require_equal(count * block, size, message)
            if block == 1 or block != size:
                self.elements.append(count)
            if block != 1:
                self.inner.append(len(self.elements))
                self.elements.append(block)
        self.parameters = [1 if dim in self.inner else n for dim, n in enumerate(self.elements)]


def _channels(x: Tensor, axis: int) -> list[Size]:
    """The sizes of a parameter per channel."""
    axis = wrap_dim(axis, len(x.sizes))
    return [size if dim == axis else 1 for dim, size in enumerate(x.sizes)]


def _tokens(x: Tensor) -> Sizes:
    return *x.sizes[:-1], 1


def given(dtype: ScalarType | None, default: ScalarType) -> ScalarType:
    return default if dtype is None else dtype  # `or` would pass over uint8, which is number 0


def code_limits(dtype: ScalarType | None, low: int | None, high: int | None) -> tuple[int, int]:
    codes = integer_range(given(dtype, Char))
    return codes[0] if low is None else low, codes[-1] if high is None else high


def _to_codes(levels: Operand, low: int, high: int, dtype: ScalarType | None) -> Operand:
    for option in [Char, ScalarType.Byte, Int] if dtype is None else [dtype]:
        codes = integer_range(option)
        if not option.is_floating_point and codes[0] <= low <= high <= codes[-1]:
            return clamp(levels, low, high).to(option)
    raise ArgumentError(f"{option} cannot hold codes from {low} to {high}")


def _descaled(x: Operand, scale: OperandLike) -> Operand:
    """PyTorch multiplies by the inverse, which can round to another code than dividing does."""
    require_floats(x)
    if isinstance(scale, Operand):
        return mul(rounded(x), rounded(reciprocal(scale)))
    if not isinstance(scale, int | float) or scale == 0:
        raise ArgumentError(f"cannot quantize with the scale {scale}")
    return mul(x, 1 / scale)


def _in_float32(x: Operand) -> Operand:
    return rounded(x).to(widened(x.dtype))


def _levels(x: Operand, scale: OperandLike, zero_point: OperandLike) -> Operand:
    return add(round_half_to_even(_descaled(_in_float32(x), scale)), zero_point)


@operator("quantized_decomposed.quantize_per_tensor")
@operator("quantized_decomposed.quantize_per_tensor.tensor")
def quantize_per_tensor(
    x: Operand,
    scale: OperandLike,
    zero_point: OperandLike,
    quant_min: int,
    quant_max: int,
    dtype: ScalarType | None,
) -> Operand:
    scale, zero_point = (view(p, ()) if isinstance(p, Operand) else p for p in (scale, zero_point))
    return _to_codes(_levels(x, scale, zero_point), quant_min, quant_max, dtype)


@operator("quantized_decomposed.quantize_per_channel")
def quantize_per_channel(
    x: Operand,
    scales: Operand,
    zero_points: Operand,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: ScalarType | None,
) -> Operand:
    scales, zero_points = (view(p, _channels(x, axis)) for p in (scales, zero_points))
    return _to_codes(_levels(x, scales, zero_points), quant_min, quant_max, dtype)


@operator("quantized_decomposed.quantize_per_token")
def quantize_per_token(
    x: Operand,
    scales: Operand,
    zero_points: Operand,
    quant_min: int,
    quant_max: int,
    dtype: ScalarType | None,
) -> Operand:
    """Unlike the others, it adds the zero point before it rounds."""
    scales, zero_points = (view(p, _tokens(x)) for p in (scales, zero_points))
    levels = round_half_to_even(add(rounded(_descaled(x, scales)), zero_points))
    return _to_codes(levels, quant_min, quant_max, dtype)


@operator("torchao.quantize_affine")
def quantize_affine(
    x: Operand,
    block_size: Sequence[Size],
    scale: Operand,
    zero_point: Operand | None,
    output_dtype: ScalarType | None,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> Operand:
    blocks = Blocks(x.sizes, block_size)
    levels = round_half_to_even(_descaled(view(x, blocks.elements), view(scale, blocks.parameters)))
    if zero_point is not None and zero_point.numel != 0:
        levels = add(levels, view(zero_point, blocks.parameters))
    limits = code_limits(output_dtype, quant_min, quant_max)
    return view(_to_codes(levels, *limits, output_dtype), x.sizes)


def dequantized(
    call: Call,
    codes: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int | None,
    sizes: Sequence[Size] = (),
    dtype: ScalarType | None = None,
) -> Tensor:
    """With tensor parameters viewed as `sizes`, in the form that keeps a weight packed."""
    if isinstance(zero_point, int) and zero_point:
        # NVIDIA would multiply `(x - a) * b` out, and the zero point would no longer give 0.
        if codes.dtype.itemsize < 4:
            codes = call("aten.sub.Tensor", call("aten._to_copy", codes, Int), zero_point)
        else:
            codes = call("aten.round", call("aten.sub.Tensor", codes, float(zero_point)))
        zero_point = None
    y = call("aten._to_copy", codes, Float)
    for op, parameter, neutral in (("sub", zero_point, 0), ("mul", scale, 1)):
        if hasattr(parameter, "sizes"):
            parameter = call("aten._to_copy", call("aten.view", parameter, sizes), Float)
        if parameter not in (None, neutral):
            y = call(f"aten.{op}.Tensor", y, parameter)
    return y if dtype in (None, Float) else call("aten._to_copy", y, dtype)


@composite("quantized_decomposed.dequantize_per_tensor")
@composite("quantized_decomposed.dequantize_per_tensor.tensor")
def dequantize_per_tensor(
    call: Call,
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    quant_min: int,
    quant_max: int,
    dtype: ScalarType | None,
    out_dtype: ScalarType | None = None,
) -> Tensor:
    return dequantized(call, x, scale, zero_point, (), out_dtype)


@composite("quantized_decomposed.dequantize_per_channel")
def dequantize_per_channel(
    call: Call,
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: ScalarType | None,
    out_dtype: ScalarType | None = None,
) -> Tensor:
    return dequantized(call, x, scales, zero_points, _channels(x, axis), out_dtype)


@composite("quantized_decomposed.dequantize_per_token")
def dequantize_per_token(
    call: Call,
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    quant_min: int,
    quant_max: int,
    dtype: ScalarType | None,
    output_dtype: ScalarType | None,
) -> Tensor:
    return dequantized(call, x, scales, zero_points, _tokens(x), output_dtype)


@composite("quantized_decomposed.dequantize_per_channel_group")
def dequantize_per_channel_group(
    call: Call,
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    quant_min: int,
    quant_max: int,
    dtype: ScalarType | None,
    group_size: int,
    output_dtype: ScalarType | None,
) -> Tensor:
    block = 1, min(group_size, int(x.sizes[-1]))
    return dequantize_affine(call, x, block, scales, zero_points, dtype, output_dtype=output_dtype)


@composite("torchao.dequantize_affine")
def dequantize_affine(
    call: Call,
    x: Tensor,
    block_size: Sequence[Size],
    scale: Tensor,
    zero_point: Tensor,
    input_dtype: ScalarType | None,
    quant_min: int | None = None,
    quant_max: int | None = None,
    output_dtype: ScalarType | None = None,
) -> Tensor:
    blocks = Blocks(x.sizes, block_size)
    codes = call("aten.view", x, blocks.elements)
    y = dequantized(call, codes, scale, zero_point, blocks.parameters, output_dtype)
    return call("aten.view", y, x.sizes)


def _embedding(
    packing: str,
    call: Call,
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    quant_min: int,
    quant_max: int,
    indices: Tensor,
    dtype: ScalarType | None = None,
) -> Tensor:
    rows, width = weight.sizes[0], int(weight.sizes[-1]) * codes_per_byte(packing)
    scales, zero_points = (p and call("aten.view", p, (rows, -1)) for p in (scales, zero_points))
    group_size, dtype = width // int(scales.sizes[1]), given(dtype, scales.dtype)
    table = call("wgvk.dequantize", weight, scales, zero_points, group_size, packing, dtype)
    return call("aten.embedding", table, indices)


for _name, _packing in {"byte": "bytes", "4bit": "high_first", "2bit": "2bit"}.items():
    _names = (f"quantized_decomposed.embedding_{_name}.{form}" for form in ("default", "dtype"))
    composite(*_names)(partial(_embedding, _packing))
