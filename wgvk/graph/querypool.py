"""GPU time per kernel."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from wgvk.gpu.commands import Command, Launch, TextureCopy
from wgvk.gpu.context import Context
from wgvk.gpu.timestamps import Timestamps


class ShaderResult(NamedTuple):
    """When one kernel or blit ran, in nanoseconds from the start of the first."""

    kernel_name: str
    node_id: int
    start_time_ns: int
    end_time_ns: int


class Timed(NamedTuple):
    """A command to time, and the node that it came from."""

    command: Launch | TextureCopy
    node_id: int


class QueryPool:
    """Times a graph's runs. Unless it is enabled, it does nothing and lists nothing."""

    def __init__(self, context: Context, enabled: bool) -> None:
        self._timestamps = Timestamps(context) if enabled else None
        self.last_run: Sequence[Timed] = ()
        self._results: list[tuple[Timed, ShaderResult]] = []

    def __repr__(self) -> str:
        state = f"of {len(self._results)} results" if self._timestamps else "that is not enabled"
        return f"<wgvk.QueryPool {state}>"

    def instrument(self, command: Command, node_id: int, timed: list[Timed]) -> list[Command]:
        """`command` between two timestamps, noted in `timed`."""
        if not self._timestamps or not isinstance(command, Launch | TextureCopy):
            return [command]
        start, end = (self._timestamps.command(2 * len(timed) + k) for k in range(2))
        timed.append(Timed(command, node_id))
        return [start, command, end]

    def extract_results(self) -> None:
        """Reads the times of the last run."""
        times = self._timestamps.read(2 * len(self.last_run)) if self._timestamps else []
        self._results = [
            (timed, ShaderResult(timed.command.name, timed.node_id, start, end))
            for timed, start, end in zip(self.last_run, times[::2], times[1::2], strict=True)
        ]

    def get_shader_timestamp_data(self) -> list[ShaderResult]:
        """What `extract_results` has read, in the order of the run."""
        return [result for _, result in self._results]

    def get_total_shader_ns(self, kernel_name: str) -> int:
        """The time of all launches of a kernel."""
        return sum(self._durations(kernel_name))

    def get_mean_shader_ns(self, kernel_name: str) -> int:
        """The mean time of a kernel's launches, or 0 if there were none."""
        return round(statistics.fmean(self._durations(kernel_name) or [0]))

    def generate_string_report(self) -> str:
        """A table of each launch's name, global size, local size and duration."""
        rows = [("Kernel", "Global size", "Local size", "Duration (ns)")] if self._results else []
        for (command, _), result in self._results:
            grid = local = (0, 0, 0)
            if isinstance(command, Launch):
                grid, local = command.grid, command.workgroup
            total = tuple(a * b for a, b in zip(grid, local, strict=True))
            duration = result.end_time_ns - result.start_time_ns
            rows.append((repr(command.name)[1:-1], str(total), str(local), f"{duration:,}"))
        width = max((len(row[0]) for row in rows), default=0)
        return "\n".join(f"{a:{width}} {b:>20} {c:>14} {d:>14}" for a, b, c, d in rows)

    def print_results(self) -> None:
        """Prints the report."""
        if self._results:
            print(self.generate_string_report())

    def _durations(self, kernel_name: str) -> list[int]:
        results = self.get_shader_timestamp_data()
        return [r.end_time_ns - r.start_time_ns for r in results if r.kernel_name == kernel_name]
