"""Running totals: the scan kernel, its schedule and its operators."""

from functools import partial

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import KernelResult, Operand, Pointwise
from wgvk.layout.dtypes import ScalarType
from wgvk.layout.guards import wrap_dim
from wgvk.layout.symbolic import ceil_div, maximum, product, round_up
from wgvk.ops.indexing import at_least_1d, ramp
from wgvk.ops.kernels.reduce import Monoid, monoid
from wgvk.ops.pointwise import add, eq, gt, isnan, lt, mul, sub, where
from wgvk.ops.promotion import pointwise
from wgvk.ops.reduction import accumulating, as_terms
from wgvk.ops.registry import operator

# Beyond this, one invocation is slow and its running sum loses accuracy.
_LONGEST_STRETCH = 128
_LONGEST_DYNAMIC_STRETCH = 1024  # a kernel that is compiled already is kept for longer
_STRETCH_IN_BLOCKS = 16
_NEIGHBOURS = 32


def scan(x: Operand, dim: int, name: str) -> Operand:
    """The running "sum", "prod", "max" or "min" along `dim`."""
    if x.sizes[dim] == 1:
        return x

    def emit(builder: Builder, target: Operand) -> None:
        others = sorted((d for d in range(x.rank) if d != dim), key=lambda d: d == x.lanes)

        def as_rows(operand: Operand) -> Operand:
            rows = product(x.sizes[d] for d in others)
            return operand.permute(*others, dim).reshape(rows, x.sizes[dim])

        combine, by_columns = monoid(name, x.dtype), x.lanes in others
        _emit(builder, as_rows(target), as_rows(x), combine, by_columns)

    return KernelResult(x.sizes, x.dtype, emit, x.lanes)


def _emit(
    builder: Builder,
    target: Operand,
    x: Operand,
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
        wanted = max(wanted, _NEIGHBOURS)  # neighbours should read side by side
    most = workgroup // min(typical_rows, 8) if by_columns else workgroup
    is_fixed = isinstance(length, int)  # else a short example says little about later lengths
    slices = min(wanted, most, typical_length // 4) if is_fixed else min(max(wanted, 32), most)
    slices = 1 << max(slices, 1).bit_length() - 1

    is_long = typical_length > slices * _LONGEST_STRETCH
    if not whole and (is_long or not builder.at_most(length, slices * _LONGEST_DYNAMIC_STRETCH)):
        _emit_in_blocks(builder, target, x, combine, by_columns, most * _STRETCH_IN_BLOCKS)
        return
    builder.dispatch(
        "scan/scan.wgsl",
        f"scan_{combine.name}",
        reads={"x": KernelArgument(x.pad(1, 0, round_up(length, 4) - length, combine.identity), 1)},
        writes={"y": KernelArgument(target, 1)},
        groups=ceil_div(rows, workgroup // slices),
        workgroup=workgroup,
        rows=rows,
        vectors=ceil_div(length, 4),
        slices=slices,
        by_columns=by_columns,
        dtype=x.dtype,
        code=combine.code,
        identity=combine.identity,
    )


def _emit_in_blocks(
    builder: Builder,
    target: Operand,
    x: Operand,
    combine: Monoid,
    by_columns: bool,
    block: int,
) -> None:
    """Scans each block, then the blocks' totals, and adds to each block what came before it."""
    rows, length = x.sizes
    blocks = ceil_div(length, block)

    def cut(operand: Operand) -> Operand:
        operand = operand.pad(1, 0, blocks * block - length).reshape(rows, blocks, block)
        return operand.move(1, 0).reshape(blocks * rows, block)

    def joined(operand: Operand) -> Operand:
        return operand.view(x.sizes, lambda i: (i[1] // block * rows + i[0], i[1] % block))

    def lasts(operand: Operand) -> Operand:
        return operand.narrow(1, block - 1, maximum(blocks - 1, 0), block)

    def previous(per_block: Operand) -> Operand:
        shifted = per_block.pad(1, 1, 0, combine.identity)
        return shifted.view(x.sizes, lambda index: (index[0], index[1] // block))

    def emit_blocks(builder: Builder, dest: Operand) -> None:
        _emit(builder, dest, cut(x), combine, by_columns, whole=True)

    local = joined(
        KernelResult((blocks * rows, block), x.dtype, emit_blocks, 0 if by_columns else None)
    )
    carried = previous(scan(lasts(local), 1, combine.name))
    builder.assign(target, pointwise(combine.code, carried, local), f"scan_{combine.name}_carry")


@operator("aten.cumsum", is_unbounded=True)
def cumsum(x: Operand, dim: int, dtype: ScalarType | None = None) -> Operand:
    terms, dtype = accumulating(at_least_1d(x), dtype)
    return scan(terms, wrap_dim(dim, x.rank), "sum").reshape(*x.sizes).to(dtype)


@operator("aten.cumprod", is_unbounded=True)
def cumprod(x: Operand, dim: int, dtype: ScalarType | None = None) -> Operand:
    (factors, dtype), dim = accumulating(at_least_1d(x), dtype), wrap_dim(dim, x.rank)
    if factors.dtype is not ScalarType.Float:
        return scan(factors, dim, "prod").reshape(*x.sizes).to(dtype)
    # A stretch of factors may overflow where no product from the start does, as in 0, 1, ..., 99.
    # So powers of two are taken out, which is exact, to keep every stretch's product near 1.
    logs = where(_is_ordinary(factors), pointwise("log2(abs({0}))", factors), 0)
    exponents = pointwise("round({0})", scan(logs, dim, "sum"))
    earlier = exponents.pad(dim, 1, 0).narrow(dim, 0, factors.sizes[dim])
    products = scan(_scaled(factors, sub(earlier, exponents)), dim, "prod")
    return _scaled(products, exponents).reshape(*x.sizes).to(dtype)


def _running_extreme(name: str, x: Operand, dim: int) -> tuple[Operand, Operand]:
    """The extreme so far, and the last place where it stands. NaN is the most extreme."""
    terms, dim = as_terms(at_least_1d(x)), wrap_dim(dim, x.rank)
    extremes = scan(terms, dim, name)
    is_record = add(eq(terms, extremes), isnan(terms))
    places = scan(where(is_record, ramp(terms.sizes, dim), 0), dim, "max")
    return extremes.reshape(*x.sizes).to(x.dtype), places.reshape(*x.sizes).to(ScalarType.Long)


for _name in ("max", "min"):
    operator(f"aten.cum{_name}")(partial(_running_extreme, _name))


def _is_ordinary(x: Operand) -> Operand:
    """Whether a float32 is finite and normal, which only its bits can tell."""
    biased = Pointwise("{fn.basic.exponent}({0})", [x], ScalarType.Int)
    return mul(gt(biased, 0), lt(biased, 255))


def _scaled(x: Operand, exponent: Operand) -> Operand:
    """`x * 2 ** exponent`, in two steps that are each in the range of `ldexp`."""
    half = pointwise("clamp(trunc({0} / 2.0), {V}(-126.0), {V}(126.0))", exponent)
    rest = pointwise("clamp({0} - {1}, {V}(-126.0), {V}(126.0))", exponent, half)
    scaled = pointwise("ldexp(ldexp({0}, vec4i({1})), vec4i({2}))", x, half, rest)
    return where(_is_ordinary(x), scaled, x)
