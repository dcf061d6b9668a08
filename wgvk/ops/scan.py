"""Running totals: the scan kernel, its schedule and its operators."""

from wgvk.gpu.adapter import LOOP_BUDGET
from wgvk.graph.registry import operator
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import wrap_dim
from wgvk.layout.symbolic import ceil_div, product
from wgvk.ops.indexing import at_least_1d, take_or
from wgvk.ops.pointwise import eq, lt, where
from wgvk.ops.promotion import pointwise
from wgvk.ops.reduce import Monoid, monoid
from wgvk.ops.reduction import accumulating
from wgvk.shaders.builder import Builder, Port
from wgvk.shaders.operands import Deferred, Number, Operand

# Beyond this, one invocation is slow and its running sum loses accuracy.
_LONGEST_STRETCH = 128
_STRETCH_IN_BLOCKS = 16


def scan(x: Operand, dim: int, name: str, keys: Operand | None = None) -> Operand:
    """The running "sum", "prod", "max" or "min" along `dim`.

    It starts afresh wherever the int32 `keys` change, which broadcast to `x` and are sorted.
    """
    if x.sizes[dim] == 1:
        return x

    def emit(builder: Builder, target: Operand) -> None:
        others = sorted((d for d in range(x.rank) if d != dim), key=lambda d: d == x.lanes)

        def as_rows(operand: Operand) -> Operand:
            rows = product(x.sizes[d] for d in others)
            return operand.expand(*x.sizes).permute(*others, dim).reshape(rows, x.sizes[dim])

        combine, by_columns = monoid(name, x.dtype), x.lanes in others
        _emit(builder, as_rows(target), as_rows(x), keys and as_rows(keys), combine, by_columns)

    return Deferred(x.sizes, x.dtype, emit, x.lanes)


def segment_totals(x: Operand, dim: int, name: str, keys: Operand, edges: Operand) -> Operand:
    """Reduces each segment along `dim`. Segment `k` has the key `k`, and starts at `edges[k]`."""
    identity = monoid(name, x.dtype).identity
    return take_or(identity, scan(x, dim, name, keys), dim, segment_ends(edges, dim))


def segment_ends(edges: Operand, dim: int) -> Operand:
    """The place of each segment's last element counted from 1, or 0 if it has none."""
    starts, ends = segment_ranges(edges, dim)
    return where(lt(starts, ends), ends, 0)


def segment_ranges(edges: Operand, dim: int) -> tuple[Operand, Operand]:
    """Where each segment starts, and where the next one does."""
    count = edges.sizes[dim] - 1
    return edges.narrow(dim, 0, count), edges.narrow(dim, 1, count)


def _emit(
    builder: Builder,
    target: Operand,
    x: Operand,
    keys: Operand | None,
    combine: Monoid,
    by_columns: bool,
    whole: bool = False,
) -> None:
    """Scans the rows of a matrix: in one kernel if `whole` or if they are short."""
    (rows, length), traits = x.sizes, builder.traits
    workgroup = min(64 if traits.is_cpu else 256, traits.workgroup_size)
    typical_rows, typical_length = max(builder.typical(rows), 1), builder.typical(length)

    wanted = max(traits.busy_invocations // typical_rows, 2 * typical_length // _LONGEST_STRETCH)
    if not traits.is_cpu and not by_columns:
        wanted = max(wanted, typical_length // 4)  # neighbours should read side by side
    most = workgroup // min(typical_rows, 8) if by_columns else workgroup
    is_fixed = isinstance(length, int)  # else a short example says little about later lengths
    slices = min(wanted, most, typical_length // 2) if is_fixed else min(max(wanted, 32), most)
    slices = 1 << max(slices, 1).bit_length() - 1

    is_long = typical_length > slices * _LONGEST_STRETCH
    if not whole and (is_long or not builder.at_most(length, slices * LOOP_BUDGET // 16)):
        _emit_in_blocks(builder, target, x, keys, combine, workgroup * _STRETCH_IN_BLOCKS)
        return
    builder.dispatch(
        "scan/scan.wgsl",
        f"scan_{combine.name}",
        reads={"x": Port(x)} | ({"keys": Port(keys)} if keys else {}),
        writes={"y": Port(target)},
        groups=ceil_div(rows, workgroup // slices),
        workgroup=workgroup,
        rows=rows,
        length=length,
        slices=slices,
        stretch=ceil_div(length, slices),
        by_columns=by_columns,
        segmented=keys is not None,
        dtype=x.dtype,
        code=combine.code,
        identity=combine.identity,
    )


def _emit_in_blocks(
    builder: Builder, target: Operand, x: Operand, keys: Operand | None, combine: Monoid, block: int
) -> None:
    """Scans each block, then the blocks' totals, and adds to each block what came before it."""
    rows, length = x.sizes
    blocks = ceil_div(length, block)

    def cut(operand: Operand) -> Operand:
        return operand.pad(1, 0, blocks * block - length).reshape(rows * blocks, block)

    def joined(operand: Operand) -> Operand:
        return operand.reshape(rows, blocks * block).narrow(1, 0, length)

    def lasts(operand: Operand) -> Operand:
        return operand.narrow(1, block - 1, blocks - 1, block)

    def previous(per_block: Operand, first: Number) -> Operand:
        shifted = per_block.pad(1, 1, 0, first)
        return shifted.view(x.sizes, lambda index: (index[0], index[1] // block))

    def emit_blocks(builder: Builder, dest: Operand) -> None:
        _emit(builder, dest, cut(x), keys and cut(keys), combine, by_columns=False, whole=True)

    local = joined(Deferred((rows * blocks, block), x.dtype, emit_blocks))
    carried = previous(scan(lasts(local), 1, combine.name, keys and lasts(keys)), combine.identity)
    if keys:
        carried = where(eq(keys, previous(lasts(keys), 0)), carried, combine.identity)
    builder.assign(target, pointwise(combine.code, carried, local), f"scan_{combine.name}_carry")


def _cumulative(x: Operand, dim: int, name: str, dtype: ScalarType | None) -> Operand:
    terms, dtype = accumulating(x, dtype)
    return scan(at_least_1d(terms), wrap_dim(dim, x.rank), name).reshape(*x.sizes).to(dtype)


@operator("aten.cumsum")
def cumsum(x: Operand, dim: int, dtype: ScalarType | None = None) -> Operand:
    return _cumulative(x, dim, "sum", dtype)


@operator("aten.cumprod")
def cumprod(x: Operand, dim: int, dtype: ScalarType | None = None) -> Operand:
    return _cumulative(x, dim, "prod", dtype)
