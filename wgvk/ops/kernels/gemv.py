"""The product of a vector and a matrix, on a GPU."""

from typing import NamedTuple

from wgvk.codegen.builder import Builder, KernelArgument
from wgvk.codegen.operands import Operand
from wgvk.gpu.adapter import LOOP_BUDGET, Traits
from wgvk.layout.symbolic import ceil_div, product, round_up
from wgvk.ops.pointwise import mul

_MOST_TRIPS = 64  # beyond this, the product is better split along k


class RmsNorm(NamedTuple):
    """`x * gain` over the root of `mean(x ** 2) + eps`. The division can follow a product."""

    x: Operand
    gain: Operand
    eps: float


def emit_gemv(builder: Builder, y: Operand, a: Operand | RmsNorm, b: Operand) -> bool:
    """`emit_gemm` for a single row, unless that suits the adapter or the sizes better."""
    *batch, k, n = b.sizes
    if builder.traits.is_cpu or k == 0:
        return False
    vectors, depth = (max(builder.typical(size), 1) for size in (product(batch) * n // 4, k))
    across, slices, run = choose_split(vectors, depth, builder.traits)
    per_trip = 4 * run * slices
    if depth > per_trip * _MOST_TRIPS or not builder.at_most(k, per_trip * LOOP_BUDGET):
        return False
    padding, trips = round_up(k, 4 * run) - k, ceil_div(k, 4 * run)

    def only_row(x: Operand) -> Operand:
        while x.rank > len(batch) + 1:
            x = x.select(len(batch), 0)
        return x

    rows = {"a": mul(a.x, a.gain), "x": a.x} if isinstance(a, RmsNorm) else {"a": a}
    reads = {name: only_row(x).pad(len(batch), 0, padding) for name, x in rows.items()}
    reads["b"] = b.pad(len(batch), 0, padding).reshape(*batch, trips, 4 * run, n)
    with builder.port_to_rows(y, only_row, len(batch)) as port:
        builder.dispatch(
            "gemm/gemv.wgsl",
            "gemv",
            reads={name: KernelArgument(x, x.rank - 1) for name, x in reads.items()},
            writes={"y": port},
            groups=product(batch) * ceil_div(n, 4 * across),
            workgroup=across * slices,
            flops=2 * b.numel,
            dtype=y.dtype,
            eps=a.eps if isinstance(a, RmsNorm) else None,
            K=k,
            batch_sizes=batch,
            across=across,
            slices=slices,
            run=run,
            trips=trips,
            N4=ceil_div(n, 4),
            column_blocks=ceil_div(n, 4 * across),
        )
    return True


def choose_split(vectors: int, k: int, traits: Traits) -> tuple[int, int, int]:
    """Invocations across the columns and along k, and the vectors of k that each takes at once.

    A large matrix is read in long runs. A small one is spread over the adapter, for latency.
    """
    cores = traits.busy_invocations // 512
    across = next((count for count in (8, 4) if vectors >= count * cores // 2), 2)
    run = next((r for r in (8, 4, 2) if vectors * k >= 2 * r * traits.busy_invocations), 1)
    workgroup = min(traits.workgroup_size, 512 if run > 2 and vectors < 16 * cores else 256)
    slices = min(workgroup // across, 1 << (ceil_div(k, 4 * run) - 1).bit_length())
    return max(across, 32 // slices), slices, run
