"""The product of a vector and a matrix, on a GPU."""

from wgvk.gpu.adapter import LOOP_BUDGET, Traits
from wgvk.layout.symbolic import ceil_div, product, round_up
from wgvk.shaders.builder import Builder, Port
from wgvk.shaders.operands import Operand

_MOST_TRIPS = 64  # beyond this, the product is better split along k


def emit_gemv(builder: Builder, y: Operand, a: Operand, b: Operand) -> bool:
    """`y[*batch, n] = sum(a[*batch, k] * b[*batch, k, n] for k in ...)`, unless k is too long."""
    *batch, k, n = b.sizes
    vectors, depth = (max(builder.typical(size), 1) for size in (product(batch) * n // 4, k))
    across, slices, run = choose_split(vectors, depth, builder.traits)
    per_trip = 4 * run * slices
    if depth > per_trip * _MOST_TRIPS or not builder.at_most(k, per_trip * LOOP_BUDGET):
        return False
    padding, trips = round_up(k, 4 * run) - k, ceil_div(k, 4 * run)
    a = a.pad(len(batch), 0, padding)
    b = b.pad(len(batch), 0, padding).reshape(*batch, trips, 4 * run, n)
    builder.dispatch(
        "gemm/gemv.wgsl",
        "gemv",
        reads={"a": Port(a, a.rank - 1), "b": Port(b, b.rank - 1)},
        writes={"y": Port(y, y.rank - 1)},
        groups=product(batch) * ceil_div(n, 4 * across),
        workgroup=across * slices,
        T=y.dtype.wgsl,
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
    cores, workgroup = traits.busy_invocations // 512, min(traits.workgroup_size, 256)
    across = next((count for count in (8, 4) if vectors >= count * cores // 2), 2)
    run = next((r for r in (8, 4, 2) if vectors * k >= 2 * r * traits.busy_invocations), 1)
    slices = min(workgroup // across, 1 << (-(-k // (4 * run)) - 1).bit_length())
    return max(across, 32 // slices), slices, run
