"""How the GEMM kernel divides a product among invocations."""

import math
from functools import lru_cache
from typing import NamedTuple

from wgvk.gpu.adapter import Traits


class Tiling(NamedTuple):
    """The parameters of wgsl/gemm/gemm.wgsl. A vector is four neighbours in a row."""

    rows: int  # per invocation
    vectors: int  # per invocation and row
    down: int  # invocations along the rows
    across: int  # invocations along the columns
    steps: int = 0  # vectors of k per slice that pass through workgroup memory at a time
    slices: int = 1  # invocations along k
    memory_vectors: int = 1024  # the workgroup memory that there is

    @property
    def workgroup(self) -> int:
        return self.down * self.across * self.slices

    @property
    def block_rows(self) -> int:
        return self.rows * self.down

    @property
    def block_vectors(self) -> int:
        return self.vectors * self.across

    @property
    def k_per_trip(self) -> int:
        return 4 * self.slices * max(self.steps, 1)

    @property
    def a_pitch(self) -> int:
        """Padded, so that the invocations that store one row's vectors hit different banks."""
        return self.block_rows + max(32 // self.k_per_trip, 1)

    @property
    def stage_vectors(self) -> int:
        return self.steps * self.slices * (self.a_pitch + 4 * self.block_vectors)

    @property
    def rows_per_round(self) -> int:
        """How many rows of sums the slices exchange at once."""
        room = min(self.memory_vectors, 2048) // (self.vectors * self.workgroup)
        return max(min(self.rows, room), 1)

    @property
    def shared_vectors(self) -> int:
        exchanged = self.rows_per_round * self.vectors * self.workgroup * (self.slices > 1)
        return max(2 * self.stage_vectors, exchanged)


# (rows, vectors, down, across, steps): each is the fastest for some shapes of real models.
_GPU_TILES = (
    (1, 1, 1, 8, 0),
    (4, 1, 1, 8, 0),
    (4, 1, 4, 4, 0),
    (4, 1, 4, 8, 0),
    (8, 1, 2, 8, 0),
    (4, 2, 16, 4, 0),
    (4, 2, 32, 1, 0),
    (4, 1, 4, 8, 2),
    (4, 1, 8, 8, 2),
    (4, 2, 8, 4, 1),
    (4, 2, 8, 8, 2),
    (5, 2, 8, 4, 1),
    (5, 2, 8, 8, 2),
    (5, 3, 8, 8, 1),
    (8, 2, 8, 16, 2),
    (8, 2, 16, 8, 2),
)


CPU_TILINGS = [
    Tiling(rows, vectors, down, 8 // down)
    for rows, vectors in ((8, 2), (7, 4), (4, 4), (12, 2), (4, 2))
    for down in (1, 8)
]


@lru_cache(maxsize=64)
def gpu_tilings(itemsize: int, traits: Traits) -> list[Tiling]:
    """The tilings that fit the adapter."""
    memory = traits.workgroup_bytes // (4 * max(itemsize, 4))
    tilings = (Tiling(*tile, 1 << k, memory) for tile in _GPU_TILES for k in range(7))
    return [
        t
        for t in tilings
        if 32 <= t.workgroup <= min(512 if t.rows * t.vectors < 16 else 256, traits.workgroup_size)
        and t.shared_vectors <= memory
    ]


def rank_tilings(batch: int, m: int, n: int, k: int, itemsize: int, traits: Traits) -> list[Tiling]:
    """The tilings for `batch` products of an m x k and a k x n matrix, the likeliest first."""
    if traits.is_cpu:
        return list(dict.fromkeys([_cpu_tiling(m, n), *CPU_TILINGS]))
    cores = traits.busy_invocations // 512
    return sorted(gpu_tilings(itemsize, traits), key=lambda t: _cycles(t, batch, m, n, k, cores))


def _cpu_tiling(m: int, n: int) -> Tiling:
    """Loads are dear and barriers dearer: large register tiles, and no workgroup memory.

    The eight SIMD lanes go down the rows where there are many, since a texture holds those side
    by side, and otherwise across the columns.
    """
    down = 8 if m > 512 else 1 if n > 16 else 2
    rows = min(range(1, 9), key=lambda rows: math.ceil(m / (rows * down)) * (rows + 8))
    if down == 8:
        return Tiling(
            rows, min(range(1, 5), key=lambda v: math.ceil(n / (4 * v)) * (2 * v + 3)), 8, 1
        )
    return Tiling(rows, 2 if n > 32 else 1, down, 8 // down)


def _cycles(t: Tiling, batch: int, m: int, n: int, k: int, cores: int) -> float:
    """A rough time on a GPU whose cores each issue 128 instructions per cycle.

    The constants are a least-squares fit to 12,000 timings of convolutions and matrix products.
    """
    workgroups = batch * math.ceil(m / t.block_rows) * math.ceil(n / (4 * t.block_vectors))
    per_core, trips = math.ceil(workgroups / cores), math.ceil(k / t.k_per_trip)
    steps, sums = max(t.steps, 1), t.rows * t.vectors
    loads = steps * (t.rows + 4 * t.vectors)
    fetches = steps * (t.block_rows + 4 * t.block_vectors) / (t.down * t.across)
    per_trip = 16 * steps * sums + (3.5 if t.steps else 5) * loads + 74 * fetches
    instructions = trips * per_trip + sums * (115 / t.slices + 48 * (t.slices > 1))

    live_vectors = sums + (t.rows + t.vectors + math.ceil(fetches) if t.steps else loads)
    resident = max(65536 // (t.workgroup * (24 + 4 * live_vectors)), 1)
    waiting = trips * (420 if t.steps else 790) + 0.75 * instructions
    issuing = per_core * t.workgroup / 128 * instructions
    if t.rows % 2 and t.rows > 1 and per_core > 2:  # they pay only by filling the cores evenly
        issuing *= 1.2
    return math.hypot(issuing, math.ceil(per_core / resident) * waiting)
