"""Activation functions."""

from wgvk.codegen.operands import Operand
from wgvk.errors import ArgumentError
from wgvk.ops.pointwise import clamp, maximum, mul
from wgvk.ops.promotion import (
    Scalar,
    approximation,
    float_pointwise,
    pointwise,
    require_floats,
    stepwise,
)
from wgvk.ops.registry import operator


@operator("aten.relu")
def relu(x: Operand) -> Operand:
    return maximum(x, False)


@operator("aten.hardtanh")
def hardtanh(x: Operand, min_val: Scalar = -1, max_val: Scalar = 1) -> Operand:
    return clamp(x, min_val, max_val).to(x.dtype)


@operator("aten.leaky_relu")
def leaky_relu(x: Operand, negative_slope: Scalar = 0.01) -> Operand:
    require_floats(x)
    return pointwise("select({1}, {0}, {0} > {V}())", x, mul(x, negative_slope))


@operator("aten.sigmoid")
def sigmoid(x: Operand) -> Operand:
    return float_pointwise("{fn.activations.sigmoid}({0})", x)


@operator("aten.tanh")
def tanh(x: Operand) -> Operand:
    return float_pointwise("{fn.exponential.tanh}({0})", x)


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


@operator("aten.gelu")
def gelu(x: Operand, approximate: str = "none") -> Operand:
    require_floats(x)
    forms = {"none": "{fn.gaussian.gelu}({0})", "tanh": "{fn.gaussian.gelu_by_tanh}({0})"}
    if approximate not in forms:
        raise ArgumentError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return approximation("gelu", forms[approximate], x)


@operator("aten.elu")
def elu(x: Operand, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Operand:
    require_floats(x)
    code = "{2} * select({0}, {1} * {fn.exponential.expm1}({0} * {3}), {V}() > {0})"
    return float_pointwise(code, x, alpha, scale, input_scale)


@operator("aten.softplus")
def softplus(x: Operand, beta: Scalar = 1, threshold: Scalar = 20) -> Operand:
    require_floats(x)
    smooth = "{fn.exponential.log1p}({fn.exponential.exp}({0} * {1})) / {1}"
    return float_pointwise("select(" + smooth + ", {0}, {0} * {1} > {2})", x, beta, threshold)


@operator("aten.mish")
def mish(x: Operand) -> Operand:
    require_floats(x)
    return float_pointwise("{fn.activations.mish}({0})", x)


@operator("aten.hardshrink")
def hardshrink(x: Operand, lambd: Scalar = 0.5) -> Operand:
    require_floats(x)
    return stepwise("select({0}, {V}(), abs({0}) <= {1})", x, lambd)
