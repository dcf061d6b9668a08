"""Matrix products."""

from functools import partial

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import KernelResult, Operand
from wgvk.errors import ArgumentError, ArgumentTypeError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_equal
from wgvk.layout.symbolic import product, surely_less
from wgvk.ops.kernels.gemm import emit_gemm
from wgvk.ops.kernels.gemv import RmsNorm, emit_gemv
from wgvk.ops.normalization import rms_norm
from wgvk.ops.pointwise import add, mul
from wgvk.ops.promotion import Scalar, broadcast_sizes, promote_types, require_one_dtype, widened
from wgvk.ops.registry import Call, Tensor, composite, operator
from wgvk.ops.views import t

_FEW_COLUMNS = 16  # with no more, the rows are read once, which repacking them would only add to


@operator("aten.matmul", factors=(0, 1), weight=1)
def matmul(x: Operand, y: Operand) -> Operand:
    return _multiply(x, y)


def _multiply(
    x: Operand, y: Operand, norm: RmsNorm | None = None, weight: Operand | None = None
) -> Operand:
    """For a single row, `norm` says what `x` is made of. `weight` is the transpose of `y`."""
    require_one_dtype(x, y)
    if x.dtype is ScalarType.Bool:
        raise ArgumentTypeError("cannot multiply matrices of bools")
    message = f"cannot multiply {x} by {y}"
    if x.rank == 0 or y.rank == 0:
        raise ArgumentError(message)
    if y.rank == 1:
        result = matmul(x, y.unsqueeze(1))
        return result.reshape(*result.sizes[:-1])
    if x.rank == 1:
        result = matmul(x.unsqueeze(0), y)
        return result.select(result.rank - 2, 0)
    require_equal(x.sizes[-1], y.sizes[-2], message)
    batch = broadcast_sizes(x.sizes[:-2], y.sizes[:-2])

    if x.sizes[-1] == 1:  # an outer product
        return mul(x, y)

    def emit(builder: Builder, target: Operand) -> None:
        b, whole = builder.vectorised(y, y.rank - 1), (*batch, *x.sizes[-2:])
        if all(size == 1 for size in y.sizes[:-2]):  # one matrix for all: the batch is more rows
            b = b.reshape(*y.sizes[-2:])
        else:
            b = b.expand(*batch, *y.sizes[-2:])
        rows = product(whole[b.rank - 2 : -1])
        for m in builder.one_or_many(rows):
            is_vector = m == 1 and surely_less(0, rows)  # read too seldom to be worth storing
            if is_vector and emit_gemv(builder, target, norm or x.expand(*whole), b, m, weight):
                continue
            is_read_once = x.lanes == x.rank - 1 and builder.typical(sizes[-1]) <= _FEW_COLUMNS
            a = builder.stored(x) if is_read_once else builder.vectorised(x, x.rank - 1)
            if m == 1 or not emit_gemv(builder, target, a.expand(*whole), b, m):
                emit_gemm(builder, target, a.expand(*whole), b, "matmul", m)

    sizes = (*batch, x.sizes[-2], y.sizes[-1])
    return KernelResult(sizes, promote_types(x.dtype, y.dtype), emit, lanes=len(sizes) - 1)


@operator("aten.mm", factors=(0, 1), weight=1, weight_dims="kn")
def mm(x: Operand, mat2: Operand) -> Operand:
    if (x.rank, mat2.rank) != (2, 2):
        raise ArgumentError(f"needs two matrices, not {x} and {mat2}")
    return matmul(x, mat2)


@operator("aten._int_mm")
def int_mm(x: Operand, mat2: Operand) -> Operand:
    if x.dtype not in (ScalarType.Char, ScalarType.Byte) or mat2.dtype is not ScalarType.Char:
        raise ArgumentTypeError(f"multiplies int8 or uint8 by int8, not {x} by {mat2}")
    return mm(x.retyped(ScalarType.Int), mat2.retyped(ScalarType.Int))


@operator("aten.bmm", factors=(0, 1))
def bmm(x: Operand, mat2: Operand) -> Operand:
    message = f"needs two equally long batches of matrices, not {x} and {mat2}"
    if (x.rank, mat2.rank) != (3, 3):
        raise ArgumentError(message)
    require_equal(x.sizes[0], mat2.sizes[0], message)
    return matmul(x, mat2)


def _product_as(name: str, call: Call, x: Tensor, mat2: Tensor, out_dtype: ScalarType) -> Tensor:
    if any(out_dtype not in (y.dtype, widened(y.dtype)) for y in (x, mat2)):
        raise ArgumentTypeError(f"the product of {x} and {mat2} cannot be {out_dtype}")
    return call(name, *(call("aten._to_copy", y, out_dtype) for y in (x, mat2)))


for _name in ("aten.mm", "aten.bmm"):
    composite(f"{_name}.dtype")(partial(_product_as, _name))


@operator("aten.addmm", factors=(1, 2), weight=2, weight_dims="kn")
def addmm(x: Operand, mat1: Operand, mat2: Operand, beta: Scalar = 1, alpha: Scalar = 1) -> Operand:
    require_one_dtype(x, mat1)
    result = mm(mat1, mat2)
    offset = x.expand(*result.sizes)
    if not result.dtype.is_floating_point:
        alpha, beta = (int(s) if isinstance(s, float) else s for s in (alpha, beta))
    result = result if alpha == 1 else mul(result, alpha)
    return result if beta == 0 else add(result, offset, beta)  # NaN in `x` is ignored then


@operator("aten.addmv", factors=(1, 2))
def addmv(x: Operand, mat: Operand, vec: Operand, beta: Scalar = 1, alpha: Scalar = 1) -> Operand:
    if (mat.rank, vec.rank) != (2, 1) or x.rank > 1:
        raise ArgumentError(f"needs a vector, a matrix and a vector, not {x}, {mat} and {vec}")
    return addmm(x.reshape(x.numel, 1), mat, vec.unsqueeze(1), beta, alpha).select(1, 0)


@operator("aten.linear", factors=(0, 1), weight=1, weight_dims="nk")
def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Operand:
    require_one_dtype(x, weight, bias)
    result = _multiply(x, t(weight), weight=weight)
    return result if bias is None else add(result, bias.expand(*result.sizes))


@operator("wgvk.normed_linear")
def normed_linear(
    x: Operand, gain: Operand, eps: float, weight: Operand, bias: Operand | None = None
) -> Operand:
    """`linear` after an RMS norm over the last dim, in float32."""
    x, gain = x.to(ScalarType.Float), gain.to(ScalarType.Float)
    result = _multiply(
        rms_norm(x, x.sizes[-1:], gain, eps), t(weight), RmsNorm(x, gain, eps), weight
    )
    return result if bias is None else add(result, bias.expand(*result.sizes))
