"""How the attention kernels divide queries and keys among invocations."""

import itertools
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from wgvk.gpu.adapter import Traits
from wgvk.layout.dtypes import Array
from wgvk.layout.symbolic import ceil_div
from wgvk.ops.kernels.cost import RATES, Columns, Work, fastest, microseconds

_LARGEST_TEAM_HEAD = 256  # beyond this, a team's sums do not fit in registers
_FEWEST_TILED_QUERIES = 17
_PARTS = np.array([1, 2, 3, 4, 6, 8, 12, 16])
_FEWEST_KEYS_IN_PART = 96
_MOST_TEAM_PARTS = 32
_MOST_UNSPLIT_TRIPS = 6  # fewer do not pay for a kernel that merges
_RANKED = 24
# For each `down`, (keys, columns): each is the fastest for some sizes, or the only one that fits.
_TILES = {
    4: [(2, 4), (4, 1), (4, 2), (6, 1), (6, 2), (6, 4)],
    8: [(4, 1), (4, 4), (6, 1), (6, 4), (8, 1)],
    16: [(4, 2), (6, 1), (6, 4)],
    32: [(6, 1), (6, 2), (6, 3), (6, 4)],
}


class Team(NamedTuple):
    """The parameters of wgsl/attention/teams.wgsl."""

    across: int
    slices: int
    down: int
    parts: int = 1

    @property
    def workgroup(self) -> int:
        return self.across * self.slices * self.down

    @property
    def block_rows(self) -> int:
        return 4 * self.down

    @property
    def block_keys(self) -> int:
        return 4 * self.slices


class Tile(NamedTuple):
    """The parameters of wgsl/attention/tiles.wgsl. A vector is four neighbours in a head."""

    down: int  # invocations along the queries, with four each; even
    across: int  # invocations along the keys, and along the columns of v
    keys: int  # per invocation
    columns: int  # vectors of v per invocation
    steps: int  # vectors of q and k in a slab
    parts: int = 1

    @property
    def workgroup(self) -> int:
        return self.down * self.across

    @property
    def block_rows(self) -> int:
        return 4 * self.down

    @property
    def block_keys(self) -> int:
        return self.keys * self.across

    # The pitches are padded, so that neighbouring invocations store to different banks.

    @property
    def q_pitch(self) -> int:
        return self.block_rows + ceil_div(8, self.steps)

    @property
    def k_pitch(self) -> int:
        return self.block_keys + ceil_div(8, self.steps)

    @property
    def weight_pitch(self) -> int:
        return self.down + 2

    @property
    def slab_keys(self) -> int:
        """How many rows of v make a slab that is as long to multiply as one of q and k."""
        most = max(self.steps * self.keys // self.columns, 2)
        return next(n for n in range(min(most, 16), 0, -1) if self.block_keys % n == 0)

    @property
    def stage_vectors(self) -> int:
        per_member = max(self.slab_keys * self.columns, self.weight_pitch)
        return max(self.steps * (self.q_pitch + self.k_pitch), self.across * per_member)

    @property
    def shared_bytes(self) -> int:
        return 16 * (2 * self.stage_vectors + self.block_keys * self.weight_pitch)

    @property
    def registers(self) -> int:
        """A guess at how many an invocation needs."""
        fetches = ceil_div(self.stage_vectors, self.workgroup) + 1
        return 32 + 4 * (self.keys + 4 * self.columns + 7 + fetches)


class Problem(NamedTuple):
    """The sizes of an attention. A query and a key are `depth` long, and a value `width`."""

    heads: int
    queries: int
    keys: int
    depth: int
    width: int
    is_causal: bool = False


def rank_schedules(problem: Problem, traits: Traits) -> list[Team | Tile]:
    """The most promising schedules, the likeliest first. There is none for too large a head."""
    fits_team = max(problem.depth, problem.width) <= _LARGEST_TEAM_HEAD
    teams: list[Team | Tile] = [_team(problem, traits)] * fits_team
    if traits.is_cpu or (teams and problem.queries < _FEWEST_TILED_QUERIES):
        return teams
    return [*_rank_tiles(problem, traits), *teams]


def rank_gradient_schedules(problem: Problem, traits: Traits) -> list[Team | Tile]:
    """The same for a gradient, whose `depth` is that of both its products. It has no teams."""
    fits_alone = max(problem.depth // 2, problem.width) <= _LARGEST_TEAM_HEAD
    alone: list[Team | Tile] = [Team(1, 1, 8 if traits.is_cpu else 32)] * fits_alone
    if traits.is_cpu:
        return alone
    tiles = _rank_tiles(problem, traits)
    # The second product has registers of its own. A tile with no room for them would spill.
    tiles.sort(key=lambda t: t.registers + 4 * t.keys > min(255, 65536 // t.workgroup))
    return [*tiles, *alone]


def _team(problem: Problem, traits: Traits) -> Team:
    """A CPU's invocations each work alone. A GPU's share the keys until it is busy."""
    if traits.is_cpu:
        return Team(1, 1, 8)
    row_groups, vectors = ceil_div(problem.queries, 4), ceil_div(problem.width, 4)
    across = 16 if vectors > 8 else 8
    workgroup = min(256, traits.workgroup_size, traits.workgroup_bytes // 80)
    wanted = traits.busy_invocations // (problem.heads * row_groups * across)
    blocks = ceil_div(problem.keys, 4)
    slices = 1 << max(min(wanted, blocks, workgroup // across), 1).bit_length() - 1
    down = max(min(workgroup // (across * slices), row_groups), 1)
    trips = ceil_div(blocks, slices)
    parts = min(wanted // slices, trips, _MOST_TEAM_PARTS) if trips > _MOST_UNSPLIT_TRIPS else 1
    return Team(across, slices, down, max(parts, 1))


@lru_cache(maxsize=64)
def fitting_tiles(depth: int, width: int, traits: Traits) -> Columns:
    """The tiles that suit a head and fit the adapter."""
    vectors = ceil_div(depth, 4)
    step_counts = sorted({2 if vectors > 1 else 1, *(n for n in (4, 5) if vectors % n == 0)})
    tiles = (
        Tile(down, max(2 * ceil_div(width, 8 * columns), 4), keys, columns, steps)
        for down, shapes in _TILES.items()
        for (keys, columns), steps in itertools.product(shapes, step_counts)
    )
    return Columns(
        [
            t
            for t in tiles
            if 32 <= t.workgroup <= min(320, traits.workgroup_size)
            and t.across <= 32
            and t.shared_bytes <= traits.workgroup_bytes
            and t.registers <= min(240, 65536 // t.workgroup)
        ]
    )


def _rank_tiles(problem: Problem, traits: Traits) -> list[Tile]:
    tiles = fitting_tiles(problem.depth, problem.width, traits)
    if not tiles.schedules:
        return []
    parts = _PARTS[max(problem.keys // _FEWEST_KEYS_IN_PART, 1) >= _PARTS, None]
    result_bytes = 4.0 * problem.heads * problem.queries * problem.width
    times = microseconds(work_of(tiles, problem, parts), RATES["attention"], traits)
    return [tile for _, tile in fastest(tiles, parts, times, result_bytes, traits, _RANKED)]


def work_of(t: Columns, problem: Problem, parts: Array | int) -> Work:
    """What the tiled kernel does with each of the tiles."""
    heads, queries, keys, depth, width, is_causal = problem
    seen = np.minimum(keys, (queries + t.block_rows) / 2) if is_causal else keys
    blocks, slabs = np.ceil(seen / t.block_keys / parts), np.ceil(depth / 4 / t.steps)
    steps, v_vectors = slabs * t.steps, t.block_keys * t.columns
    return Work(
        workgroups=heads * np.ceil(queries / t.block_rows) * parts,
        workgroup=t.workgroup,
        shared_bytes=t.shared_bytes,
        memory_bytes=4 * heads * (keys * (depth + width) + queries * (depth + width * parts)),
        registers=t.registers,
        barriers=blocks * (slabs + 1 + t.block_keys / t.slab_keys),
        products=blocks * 16 * (steps * t.keys + v_vectors),
        shared_loads=blocks * (steps * (4 + t.keys) + t.block_keys + t.across + v_vectors),
        fetches=blocks * (steps * (t.block_rows + t.block_keys) / t.workgroup + v_vectors / t.down),
        stores=4 * t.columns,
        others=blocks * (t.keys + t.columns),
    )
