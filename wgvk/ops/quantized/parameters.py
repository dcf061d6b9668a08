"""Chooses scales and zero points from the range of a tensor."""

from collections.abc import Sequence

from wgvk.codegen.operands import Fill, Operand
from wgvk.errors import ArgumentError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.symbolic import Size
from wgvk.ops.pointwise import (
    add,
    clamp,
    gt,
    maximum,
    neg,
    sub,
    true_divide,
    where,
)
from wgvk.ops.promotion import require_floats, rounded
from wgvk.ops.quantized.codes import Blocks, code_limits, given
from wgvk.ops.reduction import amax, amin
from wgvk.ops.registry import operator
from wgvk.ops.rounding import round_half_to_even
from wgvk.ops.views import view

Char, Int, Float = ScalarType.Char, ScalarType.Int, ScalarType.Float
_FLOAT_EPS = 2.0**-23


def _extent(x: Operand, dims: Sequence[int]) -> tuple[Operand, Operand]:
    """The least and the greatest of zero and the elements along `dims`, which may be none."""
    require_floats(x)
    least, most = (amin(x, dims, True), amax(x, dims, True)) if dims else (x, x)
    return clamp(least, max=0), clamp(most, min=0)


def _step(span: Operand, steps: float, eps: float) -> Operand:
    return rounded(maximum(true_divide(rounded(span), steps), eps))


def _asymmetric(
    least: Operand, most: Operand, low: int, high: int, eps: float
) -> tuple[Operand, Operand]:
    scale = _step(sub(most, least), high - low, eps)
    return scale, clamp(sub(low, round_half_to_even(true_divide(least, scale))), low, high)


def _as_declared(
    scale: Operand, zero_point: Operand, dtype: ScalarType | None
) -> tuple[Operand, Operand]:
    if dtype is None:
        return scale.to(Float), zero_point.to(Int)
    return scale.to(ScalarType.Double), zero_point.to(ScalarType.Long)


@operator("quantized_decomposed.choose_qparams.tensor")
def choose_qparams(
    x: Operand, quant_min: int, quant_max: int, eps: float, dtype: ScalarType | None
) -> tuple[Operand, Operand]:
    least, most = _extent(view(x, (-1,)), [0])
    return _as_declared(*_asymmetric(least, most, quant_min, quant_max, eps), dtype)


@operator("quantized_decomposed.choose_qparams_per_token_asymmetric")
def choose_qparams_per_token_asymmetric(
    x: Operand, dtype: ScalarType | None
) -> tuple[Operand, Operand]:
    (least, most), (low, high) = _extent(x, [-1]), code_limits(Char, None, None)
    scale = _step(sub(most, least), high - low, _FLOAT_EPS)
    least, most = true_divide(least, scale), true_divide(most, scale)
    is_from_least = gt(add(add(least, low), add(most, high)), 0)
    zero_point = where(is_from_least, sub(low, least), sub(high, most))
    return _as_declared(scale, round_half_to_even(clamp(zero_point, low, high)), dtype)


@operator("torchao.choose_qparams_affine")
def choose_qparams_affine(
    x: Operand,
    mapping_type: str,
    block_size: Sequence[Size],
    target_dtype: ScalarType | None,
    quant_min: int | None = None,
    quant_max: int | None = None,
    eps: float | None = None,
    scale_dtype: ScalarType | None = None,
    zero_point_dtype: ScalarType | None = None,
    keepdim: bool = False,
) -> tuple[Operand, Operand]:
    blocks, (low, high) = (
        Blocks(x.sizes, block_size),
        code_limits(target_dtype, quant_min, quant_max),
    )
    if eps is None:
        eps = 2.0**-14 if x.dtype is ScalarType.Half else 2.0**-126  # the smallest normal number
    least, most = _extent(view(x, blocks.elements), blocks.inner)
    if mapping_type == "ASYMMETRIC":
        scale, zero_point = _asymmetric(least, most, low, high, eps)
    else:
        if mapping_type == "SYMMETRIC":
            scale = _step(maximum(neg(least), most), (high - low) / 2, eps)
        elif mapping_type == "SYMMETRIC_NO_CLIPPING_ERR":
            scale = maximum(_step(least, low, eps), _step(most, high, eps))
        else:
            raise ArgumentError(f"there is no mapping type {mapping_type!r}")
        zero_point = Fill(scale.sizes, scale.dtype, int((low + high + 1) / 2))
    outer = [size for dim, size in enumerate(blocks.elements) if dim not in blocks.inner]
    sizes = blocks.counts if keepdim else outer
    return (
        view(scale, sizes).to(given(scale_dtype, x.dtype)),
        view(zero_point, sizes).to(given(zero_point_dtype, Int)),
    )
