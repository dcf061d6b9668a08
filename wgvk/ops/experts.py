"""Products for mixtures of experts, in which data chooses each row's matrix.

Only the chosen matrices are read, and none is copied: the GEMM's loads look them up.
"""

from wgvk.codegen.builder import Builder
from wgvk.codegen.operands import Fill, KernelResult, Lookup, Operand
from wgvk.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import require_equal
from wgvk.layout.symbolic import minimum
from wgvk.ops.indexing import provided, ramp, take
from wgvk.ops.kernels.gemm import emit_gemm
from wgvk.ops.kernels.gemv import emit_gemv
from wgvk.ops.kernels.segments import segment_ranges
from wgvk.ops.matmul import bmm
from wgvk.ops.pointwise import add, le, lt, mul, sub, where
from wgvk.ops.promotion import pointwise, require_one_dtype
from wgvk.ops.reduction import all_
from wgvk.ops.registry import operator
from wgvk.ops.scan import scan
from wgvk.ops.sort import count_below

# The rows in a block, for up to so many rows per expert. A tall block reads its matrix for more
# rows at once, and wastes more on the unfilled block at the end of each group.
_HEIGHTS, _TALLEST = {2: 1, 64: 8, 512: 32}, 128


@operator("wgvk.expert_linear")
def expert_linear(x: Operand, weights: Operand, chosen: Operand) -> Operand:
    """For each index in `chosen`, its vector of `x` times that one of `weights`, [experts, n, k].

    It reads only the weights that are chosen.
    """
    require_one_dtype(x, weights)
    if weights.rank != 3:
        raise ArgumentError(f"needs a stack of matrices, not {weights}")
    (experts, n, k), batch = weights.sizes, chosen.sizes
    a = x.expand(*batch, k).unsqueeze(len(batch))

    def emit(builder: Builder, target: Operand) -> None:
        matrices = builder.vectorised(weights, 1).permute(0, 2, 1)
        b = _chosen(matrices, chosen, f"an expert's number is not below {experts}")
        y = target.unsqueeze(len(batch))
        if not emit_gemv(builder, y, a, b, 1):
            rows = builder.vectorised(x, x.rank - 1).expand(*batch, k).reshape(*a.sizes)
            emit_gemm(builder, y, rows, b, "matmul")

    return KernelResult((*batch, n), x.dtype, emit, lanes=len(batch))


@operator("aten._grouped_mm", "transformers.grouped_mm_fallback", factors=(0, 1), weight=1)
def grouped_mm(
    x: Operand,
    mat2: Operand,
    offs: Operand | None = None,
    bias: Operand | None = None,
    out_dtype: ScalarType | None = None,
) -> Operand:
    """Each group of rows times its own matrix. Group `e` ends at `offs[e]`; later rows are 0."""
    require_one_dtype(x, mat2)
    if bias is not None or out_dtype not in (None, x.dtype):
        raise ArgumentError("as in PyTorch, it takes neither a bias nor another dtype")
    if offs is None:
        return bmm(x, mat2)
    if offs.rank != 1 or offs.dtype not in (ScalarType.Int, ScalarType.Long):
        raise ArgumentTypeError(f"the offsets must be a vector of int32 or int64, not {offs}")
    if (x.rank, mat2.rank) == (2, 2):
        raise UnsupportedError("groups along the summed dim are not supported")
    if (x.rank, mat2.rank) == (3, 2):
        return grouped_mm(mat2.permute(1, 0), x.permute(0, 2, 1), offs).permute(1, 0)
    message = f"cannot multiply {x} by {mat2} in the groups {offs}"
    if (x.rank, mat2.rank) != (2, 3):
        raise ArgumentError(message)
    (rows, k), (experts, _, n) = x.sizes, mat2.sizes
    require_equal(k, mat2.sizes[1], message)
    require_equal(experts, offs.numel, message)
    if 0 in (rows, k, experts):
        return Fill((rows, n), x.dtype, 0)

    def emit(builder: Builder, target: Operand) -> None:
        edges = builder.stored(_edges(offs, x))
        fitting = (h for most, h in _HEIGHTS.items() if builder.at_most(rows, most * int(experts)))
        height = next(fitting, _TALLEST)
        owners = builder.stored(count_below(segment_ranges(edges, 0)[1], 0, ramp([rows], 0, 1)))
        if height == 1:
            y = expert_linear(x, mat2.permute(0, 2, 1), where(lt(owners, experts), owners, 0))
        else:
            y = _by_blocks(x, mat2, edges, owners, height)
        builder.assign(target, where(lt(owners, experts).unsqueeze(1), y, 0))

    return KernelResult((rows, n), x.dtype, emit, lanes=1)


def _edges(offs: Operand, x: Operand) -> Operand:
    """0 and then the offsets, checked, in int32."""
    edges = offs.pad(0, 1, 0)
    is_valid = mul(le(*segment_ranges(edges, 0)), le(offs, x.sizes[0]))
    complaint = f"the offsets of the groups fall, or lie outside the rows of {x}"
    return provided(all_(is_valid), edges.to(ScalarType.Int), complaint)


def _by_blocks(
    x: Operand, matrices: Operand, edges: Operand, owners: Operand, height: int
) -> Operand:
    """Deals each group's rows into blocks of their own, and multiplies those as a batch.

    What fills a group's last block is multiplied too, and never read.
    """
    (rows, k), (experts, _, n) = x.sizes, matrices.sizes
    count = (rows + minimum(experts, rows) * (height - 1)) // height  # at most
    starts, ends = segment_ranges(edges, 0)
    needed = pointwise("{0} / {1}", add(sub(ends, starts), height - 1), height)
    block_ends = scan(needed, 0, "sum")
    shifts = sub(mul(sub(block_ends, needed), height), starts)  # from a row to its place in blocks
    chosen = count_below(block_ends, 0, ramp([count], 0, 1))

    def emit(builder: Builder, target: Operand) -> None:
        places = ramp([count * height], 0).reshape(count, height)
        sources = sub(places, take(shifts, 0, chosen).unsqueeze(1)).reshape(count * height, 1)
        a = builder.copy_of(take(x, 0, builder.stored(sources)), 1).reshape(count, height, k)
        b = _chosen(builder.vectorised(matrices, 2), chosen)
        y = target.reshape(count, height, n)
        if not emit_gemv(builder, y, a, b, height):
            emit_gemm(builder, y, a, b, "matmul")

    products = KernelResult((count * height, n), x.dtype, emit, lanes=1)
    return take(products, 0, add(ramp([rows], 0), take(shifts, 0, owners)).unsqueeze(1))


def _chosen(matrices: Operand, chosen: Operand, complaint: str | None = None) -> Operand:
    """The matrix for each index in `chosen`."""
    experts, *sizes = matrices.sizes
    indices = chosen.reshape(*chosen.sizes, 1, 1).expand(*chosen.sizes, *sizes)
    return Lookup(matrices, [indices], [experts], lambda i, at: (at[0], *i[-2:]), complaint)
