"""The one matrix product behind mm, bmm, linear and convolution."""

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import Fill, KernelResult, Operand
from wgvk.gpu.adapter import LOOP_BUDGET
from wgvk.layout.symbolic import Size, ceil_div, product, round_up
from wgvk.ops.kernels.reduce import reduce
from wgvk.ops.kernels.tiling import Problem, Tiling, rank_tilings
from wgvk.ops.promotion import widened

# Beyond this, a product is split along k into parts that a second kernel adds up. That keeps
# within lavapipe's loop budget, and keeps a running sum accurate.
_MOST_TRIPS = 4096
_K_PER_PART = 2048


def emit_gemm(
    builder: Builder, y: Operand, a: Operand, b: Operand, name: str, m: int | None = None
) -> None:
    """`y[*batch, *row, n] = sum(a[*batch, *row, k] * b[*batch, k, n] for k in ...)`.

    Both operands are read many times, by fours along their last dim. The schedule is for `m`
    rows, by default as many as there are now.
    """
    batch, rows = b.sizes[:-2], a.sizes[b.rank - 2 : -1]
    k, n = b.sizes[-2:]
    if k == 0:
        return builder.assign(y, Fill(y.sizes, y.dtype, 0))
    typical = (builder.typical(size) for size in (product(batch), m or product(rows), n, k))
    count, m, columns, depth = (max(size, 1) for size in typical)
    halves = builder.multiplies_halves(a, b)
    problem = Problem(count, m, columns, depth, y.dtype.itemsize, halves)
    label = f"{name} {count} x {m} x {columns} x {depth} {y.dtype}" + " in halves" * halves
    tile = builder.choose(label, rank_tilings(problem, builder.traits))

    invocations = builder.typical(_groups(tile, a, b)) * tile.workgroup * tile.parts
    is_idle = 8 * invocations < builder.traits.busy_invocations
    longest = max(tile.k_per_trip * (128 if is_idle else _MOST_TRIPS), _K_PER_PART)
    if 4 * count * m * columns <= builder.traits.busy_invocations:  # too few results to share out
        longest = min(longest, 4 * _K_PER_PART)
    if tile.parts == 1 and depth <= longest and builder.at_most(k, tile.k_per_trip * LOOP_BUDGET):
        return _dispatch(builder, y, a, b, name, tile)

    length = ceil_div(depth, tile.parts)
    length = length if tile.parts > 1 and length <= longest else _K_PER_PART
    length += -length % tile.k_per_trip
    parts = ceil_div(k, length)
    a, b = _padded(a, b, length)
    a = a.reshape(*batch, *rows, parts, length).move(-2, 0)
    b = b.reshape(*batch, parts, length, n).move(-3, 0)
    partial = KernelResult(
        (parts, *y.sizes),
        widened(y.dtype),
        lambda builder, target: _dispatch(builder, target, a, b, name, tile),
        lanes=y.rank,
    )
    builder.assign(y, reduce(partial, [0], "sum"))


def _dispatch(
    builder: Builder, y: Operand, a: Operand, b: Operand, name: str, tile: Tiling
) -> None:
    rows, (k, n) = a.sizes[b.rank - 2 : -1], b.sizes[-2:]
    a, b = _padded(a, b, tile.k_per_trip if tile.steps else 4)
    builder.dispatch(
        "gemm/gemm.wgsl",
        name,
        reads={"a": KernelArgument(a, a.rank - 1), "b": KernelArgument(b, b.rank - 1)},
        writes={"y": KernelArgument(y, y.rank - 1)},
        groups=_groups(tile, a, b),
        workgroup=tile.workgroup,
        flops=2 * y.numel * k,
        t=tile,
        T=y.dtype.wgsl,
        batch_sizes=b.sizes[:-2],
        row_sizes=rows,
        M=product(rows),
        N4=ceil_div(n, 4),
        K4=ceil_div(a.sizes[-1], 4),
        row_blocks=ceil_div(product(rows), tile.block_rows),
        column_blocks=ceil_div(n, 4 * tile.block_vectors),
    )


def _groups(tile: Tiling, a: Operand, b: Operand) -> Size:
    row_blocks = ceil_div(product(a.sizes[b.rank - 2 : -1]), tile.block_rows)
    return product(b.sizes[:-2]) * row_blocks * ceil_div(b.sizes[-1], 4 * tile.block_vectors)


def _padded(a: Operand, b: Operand, multiple: int) -> tuple[Operand, Operand]:
    padding = round_up(a.sizes[-1], multiple) - a.sizes[-1]
    return a.pad(a.rank - 1, 0, padding), b.pad(b.rank - 2, 0, padding)
