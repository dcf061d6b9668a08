"""Where a call's time goes."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from wgvk.gpu.commands import Command, Launch
from wgvk.gpu.context import Context
from wgvk.gpu.timestamps import Timestamps
from wgvk.model.runner import Runner
from wgvk.terminal import printable

_RUNS = 7
_WARMING_SECONDS = 0.3  # a GPU that has been idle starts at a fraction of its clock rate


class KernelTime(NamedTuple):
    """One kernel of a call. `operators` are those that were fused into it."""

    kernel: str
    operators: str
    results: str  # their dtypes and sizes
    source: str
    node: int  # among the graph's execute nodes
    microseconds: float
    bytes: int
    flops: int

    @property
    def gb_per_s(self) -> float:
        """Counting each element that it reads or writes once."""
        return self.bytes / max(self.microseconds, 1e-3) / 1e3

    @property
    def gflop_per_s(self) -> float:
        """Counting only the arithmetic of products."""
        return self.flops / max(self.microseconds, 1e-3) / 1e3


@dataclass(frozen=True)
class Profile:
    """Median times. It prints as a table, the slowest kernels first.

    The kernels add up to the GPU's time for a run. The rest of `wall_ms` is the host's work, and
    the transfers. Where the data decides how much a kernel skips, its bytes and flops are 0.
    """

    adapter: str
    wall_ms: float
    kernels: list[KernelTime]

    @property
    def gpu_ms(self) -> float:
        """The sum over the kernels."""
        return sum(kernel.microseconds for kernel in self.kernels) / 1e3

    def __repr__(self) -> str:
        lines = [
            f"{self.wall_ms:.3f} ms a call on {self.adapter}; "
            f"{len(self.kernels)} kernels take {self.gpu_ms:.3f} ms",
            f"{'us':>10} {'GB/s':>8} {'GFLOP/s':>8}  kernel (operators) -> results at source",
        ]
        for k in sorted(self.kernels, key=lambda kernel: -kernel.microseconds):
            rates = (f"{x:8.1f}" if x else " " * 8 for x in (k.gb_per_s, k.gflop_per_s))
            text = k.kernel if k.operators == k.kernel else f"{k.kernel} ({k.operators})"
            text += f" -> {k.results} at {k.source}" if k.source else f" -> {k.results}"
            lines.append(f"{k.microseconds:10.1f} {' '.join(rates)}  {printable(text)}")
        return "\n".join(lines)

    def as_dict(self) -> dict[str, Any]:
        """For JSON."""
        kernels = [
            {**k._asdict(), "gb_per_s": k.gb_per_s, "gflop_per_s": k.gflop_per_s}
            for k in self.kernels
        ]
        return {
            "adapter": self.adapter,
            "wall_ms": self.wall_ms,
            "gpu_ms": self.gpu_ms,
            "kernels": kernels,
        }

    def trace(self) -> dict[str, Any]:
        """The kernels one after another, in the JSON form that Perfetto opens."""
        events, start = [], 0.0
        for kernel, details in zip(self.kernels, self.as_dict()["kernels"], strict=True):
            where = {"ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": kernel.microseconds}
            events.append({"name": kernel.kernel, "cat": "kernel", **where, "args": details})
            start += kernel.microseconds
        return {"traceEvents": events, "displayTimeUnit": "ms"}


def profile(runner: Runner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Profile:
    """Calls the runner many times."""
    compiled, walls = runner.compiled, []
    context = compiled.context
    warm = time.perf_counter() + (0 if context.traits.is_cpu else _WARMING_SECONDS)
    while time.perf_counter() < warm:
        runner.start(args, kwargs)()
    for _ in range(2 + _RUNS):
        start = time.perf_counter()
        runner.start(args, kwargs)()
        context.synchronize()
        walls.append(1e3 * (time.perf_counter() - start))
    inputs, symbols = runner.signature.check(runner.signature.flatten(args, kwargs))
    lowered, executable = compiled.variant(symbols)
    with context.queue.lock:
        memory = compiled.stage(inputs, symbols)
        launches = executable.recording(memory, symbols).commands
    microseconds = defaultdict[int, float](float)  # a long dispatch has several launches
    for launch, own in zip(launches, _time_each(context, launches), strict=True):
        assert isinstance(launch, Launch)
        microseconds[launch.dispatch] += own
    kernels = []
    for node, step in enumerate(x for x in lowered.steps if not lowered.is_prepack(x)):
        metas = (lowered.tensors[slot].evaluated(symbols) for slot in step.outputs)
        origin = step.name, ", ".join(f"{y.dtype}{list(y.sizes)}" for y in metas), step.source, node
        for at in (at for at in step.dispatches if at in microseconds):
            cost = (dispatch := lowered.schedule.dispatches[at]).cost
            counts = cost.bytes_moved(symbols), symbols.evaluate(cost.flops)
            counts = (0, 0) if cost.is_upper_bound else counts
            kernels.append(KernelTime(dispatch.name, *origin, microseconds[at], *counts))
    return Profile(context.name, statistics.median(walls[2:]), kernels)


def _time_each(context: Context, launches: Sequence[Command]) -> list[float]:
    """Each launch's microseconds, without the stall that a timestamp adds to each alike."""
    if not launches:
        return []
    clock = Timestamps(context)
    alone = np.median([clock.time([[x] for x in launches]) for _ in range(_RUNS)], axis=0)
    whole = np.median([clock.time([launches]) for _ in range(_RUNS)])
    own = np.maximum(alone - max(alone.sum() - whole, 0) / len(launches), alone / 8)
    return list(map(float, own * whole / max(own.sum(), 1e-9)))
