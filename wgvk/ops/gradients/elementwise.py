"""The gradients of activations, dropout and slices, which fuse into their neighbours."""

from collections.abc import Sequence

from wgvk.codegen.operands import Fill, Operand
from wgvk.errors import ArgumentError, UnsupportedError
from wgvk.layout.meta import as_sizes
from wgvk.layout.symbolic import Size
from wgvk.ops.pointwise import absolute, add, ge, gt, le, lt, mul, sub, where
from wgvk.ops.promotion import Scalar, approximation, pointwise, require_floats, result_type
from wgvk.ops.registry import operator
from wgvk.ops.views import select_scatter, slice_scatter


def _stopped(condition: Operand, grad: Operand, x: Operand) -> Operand:
    """No gradient where `condition` holds, not even a NaN."""
    return where(condition, False, grad).to(result_type(grad, x))


@operator("aten.threshold_backward")
def threshold_backward(grad: Operand, x: Operand, threshold: Scalar) -> Operand:
    return _stopped(le(x, threshold), grad, x)


@operator("aten.hardtanh_backward")
def hardtanh_backward(grad: Operand, x: Operand, min_val: Scalar, max_val: Scalar) -> Operand:
    return _stopped(add(le(x, min_val), ge(x, max_val)), grad, x)


@operator("aten.hardshrink_backward", "aten.softshrink_backward")
def shrink_backward(grad: Operand, x: Operand, lambd: Scalar) -> Operand:
    return _stopped(le(absolute(x), lambd), grad, x)


@operator("aten.leaky_relu_backward")
def leaky_relu_backward(
    grad: Operand, x: Operand, negative_slope: Scalar, self_is_result: bool
) -> Operand:
    if self_is_result and float(negative_slope) < 0:
        raise UnsupportedError("a leaky_relu in place with a negative slope has no gradient")
    return where(gt(x, 0), grad, mul(grad, negative_slope)).to(result_type(grad, x))


@operator("aten.hardswish_backward")
def hardswish_backward(grad: Operand, x: Operand) -> Operand:
    require_floats(grad, x)
    sloped = pointwise("{0} * ({1} / 3.0 + 0.5)", grad, x)
    return where(le(x, -3), 0, where(lt(x, 3), sloped, grad))


@operator("aten.sigmoid_backward")
def sigmoid_backward(grad: Operand, output: Operand) -> Operand:
    require_floats(grad, output)
    return mul(mul(grad, sub(1, output)), output)


@operator("aten.tanh_backward")
def tanh_backward(grad: Operand, output: Operand) -> Operand:
    require_floats(grad, output)
    return mul(grad, sub(1, mul(output, output)))


@operator("aten.silu_backward")
def silu_backward(grad: Operand, x: Operand) -> Operand:
    require_floats(grad, x)
    return mul(grad, approximation("silu", "{fn.activations.silu_slope}({0})", x))


@operator("aten.gelu_backward")
def gelu_backward(grad: Operand, x: Operand, approximate: str = "none") -> Operand:
    require_floats(grad, x)
    forms = {
        "none": "{fn.gaussian.gelu_slope}({0})",
        "tanh": "{fn.gaussian.gelu_by_tanh_slope}({0})",
    }
    if approximate not in forms:
        raise ArgumentError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return mul(grad, approximation("gelu", forms[approximate], x))


@operator("aten.native_dropout_backward")
def dropout_backward(grad: Operand, mask: Operand, scale: float) -> Operand:
    return mul(mul(grad, mask), scale)


@operator("aten.slice_backward")
def slice_backward(
    grad: Operand, input_sizes: Sequence[Size], dim: int, start: Size, end: Size, step: Size
) -> Operand:
    return slice_scatter(Fill(as_sizes(input_sizes), grad.dtype, 0), grad, dim, start, end, step)


@operator("aten.select_backward")
def select_backward(grad: Operand, input_sizes: Sequence[Size], dim: int, index: Size) -> Operand:
    return select_scatter(Fill(as_sizes(input_sizes), grad.dtype, 0), grad, dim, index)
