"""The product of a vector, or a few, and a matrix, on a GPU."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import Operand, PackedConstant
from wgvk.gpu.adapter import LOOP_BUDGET, Traits
from wgvk.layout.symbolic import Size, ceil_div, product, round_up
from wgvk.ops.pointwise import mul

_MOST_TRIPS = 64  # beyond this, the product is better split along k
_MOST_ROWS, _MOST_ROWS_AT_ONCE = 16, 8
_SHORTEST_STAGED_RUN = 4  # a smaller product is bound by latency, which barriers add to
_SMALLEST_MATRIX = 1 << 16  # for several rows; the GEMM suits a smaller one better


class Split(NamedTuple):
    """The parameters of wgsl/gemm/gemv.wgsl."""

    across: int  # invocations along the columns
    slices: int  # invocations along k
    run: int  # vectors of k that an invocation takes at once
    rows: int = 1  # per invocation
    stages: bool = False


class RmsNorm(NamedTuple):
    """`x * gain` over the root of `mean(x ** 2) + eps`. The division can follow a product."""

    x: Operand
    gain: Operand
    eps: float


class Factored(NamedTuple):
    """A matrix as `levels * scales + offsets`. Both are the same for each `block` rows."""

    levels: Operand
    scales: Operand
    offsets: Operand
    block: int


class BlockMatrix(PackedConstant):
    """A packed matrix whose transpose `factor` gives. A product then scales a block's sum once."""

    def __init__(
        self,
        plain: Operand,
        prepare: Callable[[Builder], Operand],
        factor: Callable[[Builder], Factored],
    ) -> None:
        super().__init__(plain, prepare)
        self.factor = factor


def emit_gemv(
    builder: Builder,
    y: Operand,
    a: Operand | RmsNorm,
    b: Operand,
    m: int,
    weight: Operand | None = None,
) -> bool:
    """`emit_gemm` for typically `m` rows, unless that suits the adapter or the sizes better.

    If `m` is 1, it stores only the first row. `weight`, if given, is the transpose of `b`.
    """
    *batch, k, n = b.sizes
    depth, width = builder.typical(k), builder.typical(n)
    has_few_rows = m == 1 or (m <= _MOST_ROWS and depth * width >= _SMALLEST_MATRIX)
    if builder.traits.is_cpu or k == 0 or not has_few_rows:
        return False
    vectors = max(builder.typical(product(batch) * n // 4), 1)
    t = choose_split(m, vectors, max(depth, 1), y.dtype.itemsize, builder.traits)
    is_computed = isinstance(a, RmsNorm) or not builder.is_stored(a)
    if is_computed and t.run >= _SHORTEST_STAGED_RUN:
        t = staged(t, y.dtype.itemsize, builder.traits)
    per_trip = 4 * t.run * t.slices
    if depth > per_trip * _MOST_TRIPS or not builder.at_most(k, per_trip * LOOP_BUDGET):
        return False
    padding = round_up(k, 4 * t.run) - k
    rows = 1 if m == 1 else product(y.sizes[len(batch) : -1])

    def as_matrices(x: Operand) -> Operand:
        for dim in range(len(batch), x.rank - 1 if m == 1 else 0):
            x = x.narrow(dim, 0, 1)
        return x.reshape(*batch, rows, x.sizes[-1])

    factors = {"a": mul(a.x, a.gain), "x": a.x} if isinstance(a, RmsNorm) else {"a": a}
    reads = {name: as_matrices(x).pad(len(batch) + 1, 0, padding) for name, x in factors.items()}
    eps = a.eps if isinstance(a, RmsNorm) else None
    with builder.port_to_rows(y, as_matrices, len(batch) + 1) as port:
        ports = {name: KernelArgument(x, x.rank - 1) for name, x in reads.items()}
        is_factored = isinstance(weight, BlockMatrix) and m == 1 and t.run > 1
        matrix = weight.factor(builder) if is_factored else b  # type: ignore[union-attr]
        dispatch_gemv(
            builder, "gemm/gemv.wgsl", "gemv", t, rows, matrix, ports, {"y": port}, eps=eps
        )
    return True


def dispatch_gemv(
    builder: Builder,
    template: str,
    name: str,
    t: Split,
    rows: Size,
    matrix: Operand | Factored,
    reads: Mapping[str, KernelArgument],
    writes: Mapping[str, KernelArgument],
    **others: Any,
) -> None:
    """Adds wgsl/gemm/gemv.wgsl, or a kernel that includes it, for so many rows of a."""
    parts, block = {}, 0
    if isinstance(matrix, Factored):
        parts = {"scale": matrix.scales, "offset": matrix.offsets}
        matrix, block = matrix.levels, min(matrix.block // 4, t.run)
    *batch, k, n = matrix.sizes
    trips, row_blocks = ceil_div(k, 4 * t.run), ceil_div(rows, t.rows)

    def in_runs(x: Operand) -> KernelArgument:
        runs = x.pad(len(batch), 0, 4 * t.run * trips - k).reshape(*batch, trips, 4 * t.run, n)
        return KernelArgument(runs, runs.rank - 1)

    builder.dispatch(
        template,
        name,
        reads={**reads, **{key: in_runs(x) for key, x in ({"b": matrix} | parts).items()}},
        writes=writes,
        groups=product(batch) * row_blocks * ceil_div(n, 4 * t.across),
        workgroup=t.across * t.slices,
        flops=2 * rows * matrix.numel,
        t=t,
        dtype=matrix.dtype,
        block=block,
        M=rows,
        K=k,
        N4=ceil_div(n, 4),
        batch_sizes=batch,
        trips=trips,
        row_blocks=row_blocks,
        column_blocks=ceil_div(n, 4 * t.across),
        **others,
    )


def choose_split(m: int, vectors: int, k: int, itemsize: int, traits: Traits) -> Split:
    """A large matrix is read in long runs. A small one is spread over the adapter, for latency."""
    is_large = vectors * k >= 8 * traits.busy_invocations
    rows = ceil_div(m, ceil_div(m, _MOST_ROWS_AT_ONCE if is_large or traits.is_cpu else 4))
    if traits.is_cpu:
        return Split(8, 1, 1, rows)
    run = next((r for r in (8, 4, 2) if vectors * k >= 2 * r * traits.busy_invocations), 1)
    workgroups = traits.cores if is_large else traits.cores // 2
    across = next((count for count in (8, 4) if vectors >= count * workgroups), 2)
    room = 1 << (traits.workgroup_bytes // (5 * max(itemsize, 4) * rows)).bit_length() - 1
    most = 512 if run > 2 and vectors < 16 * traits.cores else 256
    workgroup = min(traits.workgroup_size, room, most)
    slices = min(workgroup // across, 1 << (ceil_div(k, 4 * run) - 1).bit_length())
    return Split(max(across, 32 // slices), slices, run, rows)


def staged(t: Split, itemsize: int, traits: Traits) -> Split:
    """The same split with stages, if they fit."""
    nbytes = t.rows * t.slices * (4 * max(t.run, t.across) + t.across) * max(itemsize, 4)
    return t._replace(stages=nbytes <= traits.workgroup_bytes)
