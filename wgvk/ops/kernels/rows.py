"""One kernel for softmax and the norms: reductions whose results go back into every element."""

from collections.abc import Callable, Sequence

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import KernelResult, Operand, Variable
from wgvk.gpu.adapter import LOOP_BUDGET
from wgvk.layout.symbolic import ceil_div, product, round_up
from wgvk.ops.kernels.byproducts import Byproducts, Wanted
from wgvk.ops.kernels.reduce import Monoid, monoid, reduce, sum_each, sums_by_subgroups

# `over_row(term, "sum")` or `over_row(term, "max")`, which broadcasts against the row.
type OverRow = Callable[[Operand, str], Operand]
type RowFunction = Callable[[Operand, OverRow], Operand]
type _Function = Callable[..., Sequence[Operand]]

_MOST_STAGES = 3


def rowwise(x: Operand, dims: Sequence[int], function: RowFunction, name: str) -> Operand:
    """`function(x, over_row)`, where a row is all of `dims`. Apart from that, it is elementwise."""
    return rowwise_with_totals([x], dims, lambda *args: [function(*args)], name)[0]


def rowwise_with_totals(
    tensors: Sequence[Operand],
    dims: Sequence[int],
    function: _Function,
    name: str,
    sums_at_once: bool = False,
) -> Sequence[Operand]:
    """`function(*tensors, over_row)`, whose later results have a single value for each row.

    The tensors broadcast to the first. Those results may depend on them only through `over_row`.
    `sums_at_once` promises that all reductions are sums, of which none depends on another.
    """
    x = tensors[0]
    kept = [dim for dim in range(x.rank) if dim not in dims]
    length, counts = product(x.sizes[dim] for dim in dims), [x.sizes[dim] for dim in kept]
    apart = function(*tensors, _in_separate_kernels(tensors, dims, function, sums_at_once))
    byproducts = Byproducts(*apart[1:])
    if x.lanes not in dims or length == 0:
        return apart[0], *byproducts.results

    def as_rows(operand: Operand) -> Operand:
        return operand.permute(*kept, *sorted(dims, key=lambda d: d == x.lanes)).reshape(
            *counts, length
        )

    def emit(builder: Builder, target: Operand) -> None:
        traits, trips = builder.traits, ceil_div(length, 4)
        rows, typical = max(builder.typical(product(counts)), 1), max(builder.typical(trips), 1)
        workgroup = min(32 if traits.is_cpu else 256, traits.workgroup_size)
        wanted = min(max(traits.busy_invocations // rows, 64, typical // 8), typical, workgroup)
        slices = 1 if traits.is_cpu else 1 << wanted.bit_length() - 1
        is_idle = rows * slices < traits.busy_invocations
        is_long = typical > slices * (64 if is_idle and slices > 1 else 1024)
        if is_long or not builder.at_most(trips, slices * LOOP_BUDGET // _MOST_STAGES):
            # Several workgroups have to share each row.
            return builder.assign(target, apart[0])

        row, last = as_rows(x), len(kept)
        stages, reads = list[Monoid](), dict[str, KernelArgument]()

        def over_row(term: Operand, kind: str) -> Operand:
            stages.append(monoid(kind, term.dtype))
            whole = term.pad(last, 0, round_up(length, 4) - length, stages[-1].identity)
            reads[f"term{len(reads)}"] = KernelArgument(whole, last)
            return Variable(row.sizes, term.dtype, f"total{len(reads) - 1}")

        result, *totals = function(*(as_rows(y.expand(*x.sizes)) for y in tensors), over_row)
        reads["result"] = KernelArgument(result, last)
        workgroup = max(slices, min(workgroup, 64))

        def launch(wanted: Wanted) -> None:
            named = {f"byproduct{at}": pair for at, pair in enumerate(wanted)}
            stores = {key: KernelArgument(y.reshape(*counts)) for key, (_, y) in named.items()}
            builder.dispatch(
                "reduce/rows.wgsl",
                name,
                reads=reads | {key: KernelArgument(totals[n]) for key, (n, _) in named.items()},
                writes={"y": KernelArgument(as_rows(target), last), **stores},
                groups=ceil_div(product(counts), workgroup // slices),
                workgroup=workgroup,
                counts=counts,
                trips=trips,
                slices=slices,
                stages=stages,
                byproducts=named,
                by_subgroups=sums_by_subgroups(traits, x, slices, workgroup),
                dtype=x.dtype,
            )

        byproducts.dispatch(builder, name, launch)

    return KernelResult(x.sizes, x.dtype, emit, x.lanes), *byproducts.results


def _in_separate_kernels(
    tensors: Sequence[Operand], dims: Sequence[int], function: _Function, sums_at_once: bool
) -> OverRow:
    def note(term: Operand, _: str) -> Operand:
        terms.append(term)
        return term

    if not sums_at_once:
        return lambda term, name: reduce(term, dims, name, keepdim=True)
    terms = list[Operand]()
    function(*tensors, note)
    totals = iter(sum_each(terms, dims))
    return lambda *_: next(totals)
