"""The cost model that ranks the schedules of tiled kernels on a GPU.

It knows a core that issues 128 instructions a cycle, and has 64K registers. Its rates are a
least-squares fit to timings: `python -m benchmarks.fit_costs` takes them anew.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wgvk.gpu.adapter import Traits
from wgvk.layout.dtypes import Array

_REGISTERS, _SHARED_BYTES, _INVOCATIONS = 65536, 64 << 10, 2048  # of a core
_CYCLES_PER_MICROSECOND = 1750
_LAUNCH_MICROSECONDS = 4.6
_BYTES_PER_CORE_CYCLE = 12


class Columns:
    """Many schedules as one, whose attributes are arrays."""

    def __init__(self, schedules: Sequence[Any]) -> None:
        self.schedules = schedules

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, np.array([getattr(schedule, name) for schedule in self.schedules]))
        return getattr(self, name)


class Work(NamedTuple):
    """What a kernel does, for each of many schedules. From `registers` on, for one invocation."""

    workgroups: Array
    workgroup: Array
    shared_bytes: Array
    memory_bytes: Array | int  # that the whole kernel moves if caches are perfect
    registers: Array
    barriers: Array  # or other waits for memory
    products: Array
    shared_loads: Array  # these and the rest count vectors
    fetches: Array
    stores: Array
    others: Array  # of the work that is particular to the kernel


class Rates(NamedTuple):
    """The cycles that each kind of Work takes of three resources, which overlap in part."""

    issue: tuple[float, ...]  # products, shared loads, fetches, stores, others, barriers, start
    load_path: tuple[float, ...]  # shared loads, fetches, stores
    latency: tuple[float, ...]  # instructions, barriers, start
    rest: tuple[float, ...]  # the launch in microseconds, cycles per byte, and the overlap


RATES = {
    "direct": Rates(
        (2.17, 0.249, 3.68, 5.73, 28.3, 0.0996, 67.6),
        (0.0498, 29.0, 0.398),
        (1.92, 319.0, 40.6),
        (4.87, 0.0995, 3.25),
    ),
    "staged": Rates(
        (1.15, 0.174, 3.68, 59.6, 65.6, 40.2, 120.0),
        (0.0498, 73.8, 0.398),
        (1.19, 335.0, 4.98),
        (4.62, 0.0893, 2.99),
    ),
    "halves": Rates(
        (1.26, 4.12, 4.98, 61.0, 83.1, 0.0996, 348.0),
        (0.0498, 140.0, 0.398),
        (1.35, 249.0, 271.0),
        (4.46, 0.0848, 3.21),
    ),
    "attention": Rates(
        (0.785, 4.88, 3.68, 69.2, 41.2, 30.8, 340.0),
        (2.53, 71.4, 0.398),
        (0.586, 133.0, 2010.0),
        (3.79, 0.199, 2.88),
    ),
}


def microseconds(work: Work, rates: Rates, traits: Traits) -> Array:
    """The time that a kernel takes."""
    cores, subgroups = traits.cores, np.ceil(work.workgroup / 32)
    per_core = np.ceil(work.workgroups / cores)
    room = np.minimum(_REGISTERS // np.minimum(work.registers, 255), _INVOCATIONS)
    resident = np.minimum(room // (32 * subgroups), _SHARED_BYTES // (work.shared_bytes + 1024))
    waves = np.ceil(per_core / np.maximum(resident, 1))

    moves = work.shared_loads, work.fetches, work.stores
    instructions = _weighed(rates.issue, work.products, *moves, work.others, work.barriers, 1)
    launch, cycles_per_byte, overlap = rates.rest
    limits = (
        np.ceil(per_core * subgroups / 4) * instructions,
        per_core * subgroups / 4 * _weighed(rates.load_path, *moves),
        waves * _weighed(rates.latency, instructions, work.barriers, 1),
        work.memory_bytes / cores * cycles_per_byte,
    )
    cycles: Array = np.linalg.norm(np.broadcast_arrays(*limits), overlap, axis=0)
    return launch + cycles / _CYCLES_PER_MICROSECOND


def streaming_microseconds[T: (float, Array)](nbytes: T, traits: Traits) -> T:
    """The time of a kernel that only moves so many bytes."""
    rate = traits.cores * _BYTES_PER_CORE_CYCLE * _CYCLES_PER_MICROSECOND
    return _LAUNCH_MICROSECONDS + nbytes / rate


def fastest(
    columns: Columns, parts: Array, times: Array, result_bytes: float, traits: Traits, count: int
) -> list[tuple[float, Any]]:
    """The `count` best pairings of a schedule and a number of parts, each after its microseconds.

    `times` has a row for each row of `parts`. Merging the parts' results is added here.
    """
    times = times + (parts > 1) * streaming_microseconds(result_bytes * (parts + 1), traits)
    best = np.unravel_index(np.argsort(times, None, "stable")[:count], times.shape)
    return [
        (float(times[row, at]), columns.schedules[at]._replace(parts=int(parts[row, 0])))
        for row, at in zip(*best, strict=True)
    ]


def _weighed(rates: Sequence[float], *counts: Array | int) -> Any:
    return sum(rate * count for rate, count in zip(rates, counts, strict=True))
