"""The GPU's own clock."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import wgpu

from wgvk.errors import UnsupportedError
from wgvk.gpu import native
from wgvk.gpu.commands import Command, Timestamp
from wgvk.gpu.context import Context
from wgvk.gpu.queue import Recording
from wgvk.gpu.resources import STORAGE, create_buffer

_PER_SET = 4096  # WebGPU's limit
_SHORTEST_CYCLE = 1 << 36  # Vulkan lets a clock have so few bits


class Timestamps:
    """Any number of moments that commands can note."""

    def __init__(self, context: Context) -> None:
        if "timestamp-query" not in context.traits.features:
            raise UnsupportedError(f"{context.name} has no timestamp queries, so it cannot profile")
        self._context = context
        self._sets: list[wgpu.GPUQuerySet] = []

    def command(self, number: int) -> Timestamp:
        """The command that notes moment `number`."""
        while len(self._sets) <= number // _PER_SET:
            self._sets += [self._context.device.create_query_set(type="timestamp", count=_PER_SET)]
        return Timestamp(self._sets[number // _PER_SET], number % _PER_SET)

    def time(self, stretches: Sequence[Sequence[Command]]) -> list[float]:
        """Runs the stretches of commands in turn, and gives each one's microseconds."""
        commands: list[Command] = [self.command(0)]
        for number, stretch in enumerate(stretches, 1):
            commands += [*stretch, self.command(number)]
        self._context.queue.submit(Recording(commands)).wait()
        return [(end - start) / 1e3 for start, end in pairwise(self.read(len(stretches) + 1))]

    def read(self, count: int) -> list[int]:
        """The first `count` moments, in nanoseconds."""
        device, ticks = self._context.device, np.empty(count, np.uint64)
        resolved = create_buffer(device, 8 * count + 8, STORAGE | wgpu.BufferUsage.QUERY_RESOLVE)
        encoder = device.create_command_encoder()
        for start, queries in zip(range(0, count, _PER_SET), self._sets, strict=False):
            encoder.resolve_query_set(queries, 0, min(count - start, _PER_SET), resolved, 8 * start)
        device.queue.submit([encoder.finish()])
        self._context.transfers.download(resolved, ticks)
        period = native.timestamp_period(device)
        steps = np.diff(ticks.view(np.int64), prepend=ticks[:1].view(np.int64))
        steps[steps < -_SHORTEST_CYCLE // 2] %= _SHORTEST_CYCLE
        return [round(int(tick) * period) for tick in steps.cumsum()]
