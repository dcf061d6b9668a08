"""Elementwise operators of three tensors, which optimizers are made of."""

from wgvk.codegen.operands import Operand
from wgvk.ops.pointwise import absolute, add, lt, mul, sub, true_divide, where
from wgvk.ops.promotion import (
    OperandLike,
    as_operand,
    require_floats,
    require_one_dtype,
    result_type,
    widened,
)
from wgvk.ops.registry import operator


@operator("aten.lerp.Scalar", "aten.lerp.Tensor", takes_runtime_floats=True)
def lerp(start: Operand, end: Operand, weight: OperandLike) -> Operand:
    """It starts from the nearer end, so that both are met exactly."""
    require_floats(start)
    require_one_dtype(start, end)
    sizes, wide = weight.sizes if isinstance(weight, Operand) else (), widened(start.dtype)
    weight = as_operand(weight, wide, sizes).retyped(start.dtype)
    is_near = lt(absolute(weight).to(wide), 0.5)
    steps = where(is_near, weight, sub(weight, 1.0))
    return add(where(is_near, start, end), mul(sub(end, start), steps))


@operator("aten.addcmul", takes_runtime_floats=True, is_unbounded=True)
def addcmul(x: Operand, a: Operand, b: Operand, value: OperandLike = 1) -> Operand:
    dtype = result_type(x, a, b)
    return add(x, mul(mul(a.to(dtype), value), b)).to(dtype)


@operator("aten.addcdiv", takes_runtime_floats=True, is_unbounded=True)
def addcdiv(x: Operand, a: Operand, b: Operand, value: OperandLike = 1) -> Operand:
    dtype = result_type(x, a, b)
    require_floats(a if a.dtype.is_floating_point else b)
    return add(x, true_divide(mul(a.to(dtype), value), b)).to(dtype)
