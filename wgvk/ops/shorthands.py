"""Operators that PyTorch would decompose, and that ExecuTorch has kernels for."""

from collections.abc import Sequence

from wgvk.codegen.operands import IndexValue, Operand
from wgvk.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_at_most, require_equal, wrap_dim
from wgvk.layout.symbolic import Size
from wgvk.ops.activations import sigmoid
from wgvk.ops.copies import to_int32
from wgvk.ops.indexing import provided
from wgvk.ops.pointwise import eq, ge, gt, log, lt, mul, sub, true_divide, where
from wgvk.ops.promotion import Scalar, float_type, require_floats, widened
from wgvk.ops.reduction import all_, sum_all
from wgvk.ops.registry import Call, Tensor, composite, operator
from wgvk.ops.scan import scan
from wgvk.ops.sort import count_below
from wgvk.ops.views import select, slice_, split_with_sizes, wrap_position


def _length(x: Operand, dim: int) -> Size:
    return slice_(x, dim).sizes[dim]  # which checks the dim


@operator("aten.narrow_copy")
def narrow(x: Operand, dim: int, start: Size, length: Size) -> Operand:
    size = _length(x, dim)
    first, message = wrap_position(start, size), f"dim {dim} of {x} lacks {length} from {start} on"
    for smaller, larger in ((0, first), (0, length), (first + length, size)):
        require_at_most(smaller, larger, message, OutOfRangeError)
    return x.narrow(wrap_dim(dim, x.rank), first, length)


@operator("aten.split_copy.Tensor")
def split(x: Operand, split_size: int, dim: int = 0) -> list[Operand]:
    size = int(_length(x, dim))
    if split_size < min(size, 1):
        raise ArgumentError(f"cannot split dim {dim} of {x} into parts of size {split_size}")
    starts = range(0, max(size, 1), max(split_size, 1))
    return split_with_sizes(x, [min(split_size, size - start) for start in starts], dim)


@operator("aten.unbind_copy.int")
def unbind(x: Operand, dim: int = 0) -> list[Operand]:
    return [select(x, dim, at) for at in range(int(_length(x, dim)))]


@composite("aten.stack")
def stack(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return call("aten.cat", [call("aten.unsqueeze", x, dim) for x in tensors], dim)


@composite("aten.rsub.Scalar", "aten.rsub.Tensor")
def rsub(call: Call, x: Tensor, other: Tensor | Scalar, alpha: Scalar = 1) -> Tensor:
    return call("aten.sub.Tensor", other, x, alpha)


@operator("aten.glu")
def glu(x: Operand, dim: int = -1) -> Operand:
    require_floats(x)
    size = _length(x, dim)
    require_equal(size % 2, 0, f"dim {dim} of {x} must be even")
    values, gates = split_with_sizes(x, [size // 2] * 2, dim)
    return mul(values, sigmoid(gates))


@operator("aten.logit")
def logit(x: Operand, eps: float | None = None) -> Operand:
    dtype = float_type(x)
    p = x.to(widened(dtype))
    if eps is not None and eps >= 0:
        p = where(lt(p, eps), eps, where(gt(p, 1 - eps), 1 - eps, p))
    return log(true_divide(p, sub(1, p))).to(dtype)


@operator("aten.repeat_interleave.Tensor")
def repeat_interleave(repeats: Operand, output_size: Size | None = None) -> Operand:
    """Each number `i`, `repeats[i]` times."""
    if repeats.rank != 1 or repeats.dtype not in (ScalarType.Int, ScalarType.Long):
        raise ArgumentTypeError(f"the repeats must be a vector of int32 or int64, not {repeats}")
    if output_size is None:
        raise UnsupportedError("the size of its result depends on data; give it an output_size")
    counts = to_int32(repeats)
    numbers = count_below(scan(counts, 0, "sum"), 0, IndexValue([output_size], lambda i: i[0] + 1))
    is_valid = mul(all_(ge(counts, 0)), eq(sum_all(counts, ScalarType.Int), output_size))
    complaint = "the repeats are negative, or do not add up to output_size"
    return provided(is_valid, numbers, complaint).to(repeats.dtype)
