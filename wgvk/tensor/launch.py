"""Turns a Dispatch into a Launch, given the memory in each slot and the value of each symbol."""

import struct
from collections.abc import Mapping, Sequence

from wgvk.codegen.module import Dispatch
from wgvk.errors import UnsupportedError
from wgvk.gpu.commands import Launch
from wgvk.gpu.context import Context
from wgvk.gpu.memory import Allocation
from wgvk.gpu.native import BufferRange
from wgvk.gpu.resources import Buffer
from wgvk.layout.symbolic import Symbols, ceil_div

Slots = Mapping[int, Allocation] | Sequence[Allocation]
_WORK_PER_INVOCATION = 512  # the operations that a few loads and a store are worth


class Launcher:
    """A compiled Dispatch. It keeps its bind group for as long as the memory stays the same."""

    def __init__(self, context: Context, dispatch: Dispatch) -> None:
        self.dispatch = dispatch
        self._context = context
        self._pipeline = context.pipeline(dispatch.shader, dispatch.name)
        self._bound: tuple[list[object], object] = ([], None)

    def launches(self, slots: Slots, symbols: Symbols) -> list[Launch]:
        """None if there is nothing to compute, and several if one would run for too long."""
        dispatch = self.dispatch
        groups = symbols.evaluate(dispatch.groups)
        if not groups:
            return []
        limit = self._context.traits.workgroups_per_axis
        rows = ceil_div(groups, limit)
        if rows > limit or groups * dispatch.workgroup > 1 << 32:
            raise UnsupportedError(f"the kernel {dispatch.name!r} needs {groups:,} workgroups")
        values = [symbols.evaluate(size) & 0xFFFFFFFF for size in dispatch.sizes]
        work = (
            symbols.evaluate(dispatch.cost.flops)
            + _WORK_PER_INVOCATION * groups * dispatch.workgroup
        )
        group, workgroup = self._bind_group(slots), (dispatch.workgroup, 1, 1)

        def launch(grid: tuple[int, int, int], work: int) -> Launch:
            sizes, faults = struct.pack(f"{len(values)}I", *values), dispatch.faults
            return Launch(
                dispatch.name,
                self._pipeline,
                group,
                grid,
                workgroup,
                sizes,
                faults,
                work,
                dispatch.cost,
            )

        most = groups * self._context.traits.work_per_submit // work
        if most >= groups or not dispatch.is_divisible:
            return [launch((ceil_div(groups, rows), rows, 1), work)]
        parts, step = [], min(max(most, 1), limit)
        for first in range(0, groups, step):
            values[-1], count = first, min(step, groups - first)
            parts.append(launch((count, 1, 1), work * count // groups))
        return parts

    def unbind(self) -> None:
        """Lets go of the bind group, and so of the memory."""
        self._bound = ([], None)

    def _bind_group(self, slots: Slots) -> object:
        dispatch, context = self.dispatch, self._context
        resources: list[object] = [slots[window.slot].resource for window in dispatch.windows]
        if resources != self._bound[0] or not resources:
            entries: list[tuple[int, object]] = []
            for (number, slot, offset), resource in zip(dispatch.windows, resources, strict=True):
                if isinstance(resource, Buffer):
                    offset = offset if offset < resource.size else 0  # a window not yet in use
                    size = min(resource.size - offset, context.traits.binding_bytes) // 4 * 4
                    entries.append((number, BufferRange(resource, offset, size)))
                else:
                    entries.append((number, slots[slot].view))
            queue = context.queue
            for binding in dispatch.shader.bindings[len(entries) :]:
                is_sizes = binding.kind == "sizes"
                entries.append(
                    (binding.number, queue.sizes_range if is_sizes else queue.status_range)
                )
            self._bound = resources, self._pipeline.bind(entries)
        return self._bound[1]


def static_launches(context: Context, dispatches: Sequence[Dispatch], slots: Slots) -> list[Launch]:
    """The launches for dispatches whose sizes are all fixed."""
    return [
        launch for d in dispatches for launch in Launcher(context, d).launches(slots, Symbols())
    ]
