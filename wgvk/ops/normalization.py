"""Softmax and the norms."""

from wgvk.graph.registry import operator
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most, require_equal
from wgvk.ops.pointwise import add, div, exp, log, mul, rsqrt, sub
from wgvk.ops.promotion import require_floats, widened
from wgvk.ops.reduce import reduce
from wgvk.ops.reduction import reduced_dims
from wgvk.shaders.operands import Fill, Operand


def _shifted(x: Operand, dims: list[int]) -> Operand:
    require_floats(x)
    x = x.to(widened(x.dtype))
    return sub(x, reduce(x, dims, "max", keepdim=True))


@operator("aten._softmax")
def softmax(x: Operand, dim: int, half_to_float: bool = False) -> Operand:
    dims = reduced_dims(x, dim)
    powers = exp(_shifted(x, dims))
    result = div(powers, reduce(powers, dims, "sum", keepdim=True))
    return result.to(ScalarType.Float if half_to_float else x.dtype)


@operator("aten._log_softmax")
def log_softmax(x: Operand, dim: int, half_to_float: bool = False) -> Operand:
    dims = reduced_dims(x, dim)
    shifted = _shifted(x, dims)
    result = sub(shifted, log(reduce(exp(shifted), dims, "sum", keepdim=True)))
    return result.to(ScalarType.Float if half_to_float else x.dtype)


def per_channel(parameter: Operand, x: Operand) -> Operand:
    """A vector with a value for each channel of `x`, ready to broadcast against it."""
    message = f"needs a value for each channel of {x}, not {parameter}"
    require_at_most(2, x.rank, message)
    require_equal(parameter.numel, x.sizes[1], message)
    return parameter.reshape(x.sizes[1], *[1] * (x.rank - 2)).to(widened(x.dtype))


@operator("aten._native_batch_norm_legit_no_training")
def batch_norm(
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand,
    running_var: Operand,
    momentum: float,
    eps: float,
) -> tuple[Operand, Operand, Operand]:
    require_floats(x)
    y = mul(sub(x, per_channel(running_mean, x)), rsqrt(add(per_channel(running_var, x), eps)))
    y = y if weight is None else mul(y, per_channel(weight, x))
    y = y if bias is None else add(y, per_channel(bias, x))
    unused = Fill((0,), running_mean.dtype, 0)
    return y.to(x.dtype), unused, unused
