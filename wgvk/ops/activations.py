"""Activation functions."""

from wgvk.graph.registry import operator
from wgvk.ops.pointwise import clamp, maximum, mul
from wgvk.ops.promotion import Scalar, float_pointwise, pointwise, require_floats
from wgvk.shaders.operands import Operand


@operator("aten.relu")
def relu(x: Operand) -> Operand:
    if not x.dtype.is_floating_point:
        return maximum(x, False)
    return pointwise("select({0}, {V}(), {0} <= {V}())", x)  # NaN compares false, and stays


@operator("aten.hardtanh")
def hardtanh(x: Operand, min_val: Scalar = -1, max_val: Scalar = 1) -> Operand:
    return clamp(x, min_val, max_val).to(x.dtype)


@operator("aten.leaky_relu")
def leaky_relu(x: Operand, negative_slope: Scalar = 0.01) -> Operand:
    require_floats(x)
    return pointwise("select({0} * {1}, {0}, {0} > {V}())", x, negative_slope)


@operator("aten.sigmoid")
def sigmoid(x: Operand) -> Operand:
    return float_pointwise("{fn.basic.sigmoid}({0})", x)


@operator("aten.tanh")
def tanh(x: Operand) -> Operand:
    return float_pointwise("{fn.basic.tanh}({0})", x)


@operator("aten.silu")
def silu(x: Operand) -> Operand:
    require_floats(x)
    return mul(x, sigmoid(x))


@operator("aten.hardsigmoid")
def hardsigmoid(x: Operand) -> Operand:
    require_floats(x)
    return pointwise("{0} / 6.0", clamp(pointwise("{0} + 3.0", x), 0, 6))


@operator("aten.hardswish")
def hardswish(x: Operand) -> Operand:
    return mul(x, hardsigmoid(x))
