"""How the GEMM kernel divides a product among invocations."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from wgvk.gpu.adapter import Traits
from wgvk.layout.dtypes import Array
from wgvk.ops.kernels.cost import RATES, Columns, Work, fastest, microseconds

_PARTS = np.array([1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256])
_RANKED = 32


class Tiling(NamedTuple):
    """The parameters of wgsl/gemm/gemm.wgsl. A vector is four neighbours in a row."""

    rows: int  # per invocation
    vectors: int  # per invocation and row
    down: int  # invocations along the rows
    across: int  # invocations along the columns
    steps: int = 0  # vectors of k per slice that pass through workgroup memory at a time
    slices: int = 1  # invocations along k
    memory_vectors: int = 1024  # the workgroup memory that there is
    halves: bool = False  # whether it multiplies pairs of fp16 values
    parts: int = 1  # workgroups along k, whose sums a second kernel adds up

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
        return (8 if self.halves else 4) * self.slices * max(self.steps, 1)

    @property
    def is_paired(self) -> bool:
        return self.steps > 0 and self.down % 2 == 0

    @property
    def a_pitch(self) -> int:
        """Padded, so that the invocations that store one row's vectors hit different banks."""
        return self.block_rows + max(8 // (self.slices * max(self.steps, 1)), 1)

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

    @property
    def fetches(self) -> float:
        """The vectors that a trip takes from memory, for each invocation."""
        vectors = max(self.steps, 1) * (self.block_rows + 4 * self.block_vectors)
        return vectors / (self.down * self.across)

    @property
    def registers(self) -> int:
        """A guess at how many an invocation needs."""
        sums = self.rows * self.vectors * (2 if self.halves else 1)
        operands = self.vectors + math.ceil(self.fetches) if self.steps else 4 * self.vectors
        return 24 + 4 * (sums + self.rows + operands)


# (rows, vectors, down, across, steps), with their counts of slices. Each is the fastest for some
# shapes of real models, and takes about the time that the cost model expects.
GPU_TILES = {
    "direct": {
        (1, 1, 1, 8, 0): [4, 8, 16, 32, 64],
        (4, 1, 1, 8, 0): [4, 8, 16, 32, 64],
        (4, 1, 4, 4, 0): [2],
        (4, 1, 4, 8, 0): [1, 2, 4, 8],
        (4, 2, 16, 4, 0): [1],
        (4, 2, 32, 1, 0): [1],
        (8, 1, 2, 8, 0): [32],
    },
    "staged": {
        (2, 1, 8, 8, 2): [4],
        (2, 2, 8, 4, 2): [8],
        (4, 1, 4, 8, 1): [16],
        (4, 1, 4, 8, 2): [4],
        (4, 1, 8, 4, 1): [8],
        (4, 1, 8, 8, 2): [1, 2, 4, 8],
        (4, 2, 8, 8, 2): [2],
        (4, 2, 8, 16, 2): [1],
        (4, 2, 16, 8, 2): [1, 4],
        (5, 2, 4, 8, 2): [4, 8],
        (5, 2, 8, 4, 2): [4, 8],
        (5, 2, 8, 16, 2): [1, 4],
        (5, 2, 16, 8, 2): [1, 4],
        (5, 3, 8, 8, 2): [4],
        (6, 2, 4, 8, 1): [16],
        (6, 2, 4, 8, 2): [4],
        (6, 2, 8, 4, 2): [4],
        (6, 2, 8, 8, 2): [4],
        (6, 2, 8, 16, 2): [1],
        (6, 2, 16, 8, 2): [4],
        (7, 2, 8, 8, 2): [4],
        (8, 1, 16, 8, 2): [1],
        (8, 2, 4, 16, 2): [4],
        (8, 2, 8, 16, 2): [1, 2],
        (8, 2, 16, 8, 2): [1],
    },
    "halves": {
        (4, 1, 4, 8, 2): [4],
        (4, 1, 8, 4, 2): [8],
        (4, 1, 8, 8, 2): [1, 4],
        (4, 1, 8, 8, 4): [1, 4],
        (4, 1, 8, 16, 4): [1],
        (4, 1, 16, 8, 4): [2],
        (4, 2, 16, 8, 2): [1],
        (4, 2, 16, 16, 4): [1],
        (6, 2, 8, 4, 2): [4],
        (6, 2, 16, 16, 4): [1],
    },
}

CPU_TILINGS = [
    Tiling(rows, vectors, down, 8 // down)
    for rows, vectors in ((8, 2), (7, 4), (4, 4), (12, 2), (4, 2))
    for down in (1, 8)
]


class Problem(NamedTuple):
    """`batch` products of an m x k and a k x n matrix."""

    batch: int
    m: int
    n: int
    k: int
    itemsize: int = 4
    halves: bool = False  # whether it may be multiplied in fp16


@lru_cache(maxsize=64)
def gpu_tilings(kind: str, itemsize: int, traits: Traits) -> Columns:
    """The tilings of one kind that fit the adapter."""
    memory, halves = traits.workgroup_bytes // (4 * max(itemsize, 4)), kind == "halves"
    tilings = (
        Tiling(*x, n, memory, halves) for x, counts in GPU_TILES[kind].items() for n in counts
    )
    fitting = (t for t in tilings if t.workgroup <= traits.workgroup_size)
    return Columns([t for t in fitting if t.shared_vectors <= memory])


def rank_tilings(problem: Problem, traits: Traits) -> list[Tiling]:
    """The most promising tilings, the likeliest first."""
    if traits.is_cpu:
        return list(dict.fromkeys([_cpu_tiling(problem.m, problem.n), *CPU_TILINGS]))
    return [tiling for _, tiling in timed_tilings(problem, traits)]


@lru_cache(maxsize=1024)
def timed_tilings(problem: Problem, traits: Traits) -> list[tuple[float, Tiling]]:
    """The most promising tilings for a GPU, each after its estimated microseconds."""
    batch, m, n, k, itemsize, halves = problem
    parts, found = _PARTS[max(k // 64, 1) >= _PARTS, None], []
    for kind in ("direct", "staged", "halves")[: 2 + halves]:
        if (tilings := gpu_tilings(kind, itemsize, traits)).schedules:
            work = work_of(tilings, batch * parts, m, n, np.ceil(k / parts))
            times = microseconds(work, RATES[kind], traits)
            found += fastest(tilings, parts, times, 4.0 * batch * m * n, traits, _RANKED)
    return sorted(found)[:_RANKED]


def work_of(t: Columns, batch: Array | int, m: int, n: int, k: Array | int) -> Work:
    """What the kernel does with each of the tilings."""
    trips, steps, sums = np.ceil(k / t.k_per_trip), np.maximum(t.steps, 1), t.rows * t.vectors
    return Work(
        workgroups=batch * np.ceil(m / t.block_rows) * np.ceil(n / (4 * t.block_vectors)),
        workgroup=t.workgroup,
        shared_bytes=16 * t.shared_vectors,
        memory_bytes=batch * ((4 - 2 * t.halves) * k * (m + n) + 4 * m * n),
        registers=t.registers,
        barriers=trips,
        products=trips * sums * (16 * steps + 12 * t.halves),
        shared_loads=trips * steps * (t.rows + 4 * t.vectors),
        fetches=trips * t.fetches,
        stores=sums / t.slices,
        others=sums * (t.slices > 1),
    )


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
