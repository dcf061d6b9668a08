"""How the GEMM kernel divides a product among invocations."""

from dataclasses import dataclass

from wgvk.gpu.adapter import Traits


@dataclass(frozen=True)
class Tiling:
    """The parameters of wgsl/gemm/gemm.wgsl. A vector is four neighbours in a row."""

    rows: int  # per invocation
    vectors: int  # per invocation and row
    down: int  # invocations along the rows
    across: int  # invocations along the columns
    slices: int = 1  # invocations along k
    steps: int = 0  # vectors of k per slice that pass through workgroup memory at a time
    stages: int = 1  # 2 fills one half of that memory while the other is read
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
        return self.block_rows + max(8 // (self.steps * self.slices), 1)

    @property
    def stage_vectors(self) -> int:
        if not self.steps:
            return 0
        return self.steps * self.slices * (self.a_pitch + 4 * self.block_vectors)

    @property
    def rows_per_round(self) -> int:
        """How many rows of sums the slices can exchange at once."""
        return max(min(self.rows, self.memory_vectors // (self.vectors * self.workgroup)), 1)

    @property
    def shared_vectors(self) -> int:
        exchanged = self.rows_per_round * self.vectors * self.workgroup * (self.slices > 1)
        return max(self.stages * self.stage_vectors, exchanged)


def choose_tiling(batch: int, m: int, n: int, k: int, itemsize: int, traits: Traits) -> Tiling:
    vectors = -(-n // 4)
    if traits.is_cpu:
        rows = min(m, 8)
        return Tiling(rows, 2 if vectors >= 16 else 1, 4 if m > 8 else 1, 8)
    tiles = batch * -(-m // 4) * vectors
    if tiles > 200000 and n >= 64:
        return Tiling(8, 2, 16, 16 if n > 64 else 8, steps=2)
    slices = 1 << max(min(traits.busy_invocations // tiles, 8, k // 16), 1).bit_length() - 1
    return Tiling(min(m, 4), 1, 4 if m > 4 else 1, 8, slices)
