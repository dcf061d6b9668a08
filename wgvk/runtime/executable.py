"""Executable: a compiled Schedule, which runs on the caller's memory without waiting."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import attrgetter
from typing import NamedTuple

from wgvk.caches import Cache
from wgvk.codegen.schedule import Schedule
from wgvk.errors import UnsupportedError
from wgvk.gpu.allocator import Allocator, Binder, Block, Room, check_limits
from wgvk.gpu.commands import Launch
from wgvk.gpu.context import Context
from wgvk.gpu.native import BufferRange
from wgvk.gpu.queue import Recording
from wgvk.gpu.resources import Buffer
from wgvk.gpu.staging import Transfer
from wgvk.gpu.tickets import Ticket
from wgvk.layout.symbolic import Symbols, ceil_div
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.memory_plan import lifetimes, plan_memory

_KEPT_LAUNCHES = 1 << 16  # for earlier sizes and other memory
_NO_SYMBOLS = Symbols()
_token_of, _tickets_of, _faults_of = map(attrgetter, ("block.token", "tickets", "faults"))


class _Template(NamedTuple):
    """The launches for one set of sizes. Those at `unbound` reach the caller's memory."""

    launches: list[Launch]
    unbound: list[int]
    scratch: Mapping[int, weakref.ref[Block]]


class Executable:
    """Holds a schedule's pipelines, and its bind groups and launches for the memory it has seen.

    Each run passes `memory` and `symbols`, which give the dynamic sizes and the bits of any floats.
    Hold the queue's lock during a call.

    Args:
        arguments: The slots that a run's `memory` fills, in order.
        weights: The memory of the slots that are the same in every run.
        allocator: Where scratch memory comes from. By default, the context's.
        examples: The sizes to plan the scratch memory for.
    """

    def __init__(
        self,
        context: Context,
        schedule: Schedule,
        arguments: Sequence[int],
        weights: Mapping[int, Allocation] = {},
        allocator: Allocator | None = None,
        examples: Symbols = _NO_SYMBOLS,
    ) -> None:
        self.schedule, self.weights, self._arguments = schedule, weights, arguments
        self._queue, self._traits = context.queue, context.traits
        self._allocator = allocator or context.allocator
        dispatches = schedule.dispatches
        jobs = [context.start_compiling(dispatch.shader, dispatch.name) for dispatch in dispatches]
        self.faults = {fault.code: fault for dispatch in dispatches for fault in dispatch.faults}
        written = {slot for dispatch in dispatches for slot in dispatch.written}
        self._written = [at for at, slot in enumerate(arguments) if slot in written]
        self._is_unbound = [any(x.slot in arguments for x in d.windows) for d in dispatches]
        self._plan = plan_memory(schedule.scratch, lifetimes(schedule), examples)
        self._tenants = [{schedule.scratch[slot] for slot in slots} for slots in self._plan]
        self._scratch: dict[int, weakref.ref[Block]] = {}
        self._scratch_tokens = set[object]()
        kept = max(_KEPT_LAUNCHES // (len(dispatches) + 32), 16)
        self._bind_groups = Cache[tuple[object, ...], object](kept + 2 * len(dispatches))
        self._templates = Cache[tuple[int, ...], _Template](kept)
        self._recordings = Cache[tuple[object, ...], Recording](kept)
        self._binder: weakref.ref[Binder] = weakref.ref(self)
        self._pipelines = [job.result() for job in jobs]

    def enqueue(self, memory: Sequence[Allocation], symbols: Symbols = _NO_SYMBOLS) -> None:
        """Queues a run. Its faults are raised by its thread's next read, or one of its results."""
        if self._queue.held_back:
            self._queue.release_held()
        ticket = self._queue.enqueue(self.recording(memory, symbols).commands, self.faults, True)
        if self._queue.deferred:
            self.pass_tickets(memory, ticket)

    def submit(
        self,
        memory: Sequence[Allocation],
        symbols: Symbols = _NO_SYMBOLS,
        sends: Sequence[Transfer] = (),
        fetches: Sequence[Transfer] = (),
        is_deferred: bool = False,
    ) -> Ticket:
        """Starts a run at once. Its ticket raises its faults; if deferred, as `enqueue` says."""
        ticket = self._queue.submit(self.recording(memory, symbols), sends, fetches)
        if is_deferred and ticket.faults:
            self._queue.defer(ticket)
        if self._queue.deferred:
            self.pass_tickets(memory, ticket if is_deferred else None)
        return ticket

    def recording(self, memory: Sequence[Allocation], symbols: Symbols = _NO_SYMBOLS) -> Recording:
        """The launches of a run."""
        key = (*map(_token_of, memory), *symbols.values.values())
        return self._recordings.get(key) or self._recordings.keep(key, self.record(memory, symbols))

    def record(self, memory: Sequence[Allocation], symbols: Symbols) -> Recording:
        """`recording`, for a caller that has a cache of its own."""
        sizes = tuple(symbols.values.values())
        if not (template := self._templates.get(sizes)):
            _held = self.reserve(symbols)  # until they are bound, whatever else is trimmed
            template = self._templates.keep(sizes, self._make_template(symbols))
        blocks = {slot: x.block for slot, x in zip(self._arguments, memory, strict=False)}
        launches = list(template.launches)
        for at in template.unbound:
            name, pipeline, _, *rest = launch = launches[at]
            group = self._bind_group(launch.dispatch, blocks, template.scratch)
            launches[at] = Launch._make((name, pipeline, group, *rest))
        for block in blocks.values():
            block.binders.add(self._binder)
        return Recording(launches, self.faults)

    def reserve(self, symbols: Symbols = _NO_SYMBOLS) -> list[Block]:
        """The scratch memory for some sizes. It is created now, if it has to be."""
        needs = [
            reduce(Room.grown_for, [Room.of(meta, symbols) for meta in tenants])
            for tenants in self._tenants
        ]
        blocks = list(filter(None, (self._scratch[x[0]]() for x in self._plan if self._scratch)))
        if len(blocks) < len(needs) or not all(map(Room.holds, (x.room for x in blocks), needs)):
            for meta in set().union(*self._tenants):
                check_limits(meta.evaluated(symbols), self._traits)
            blocks = self._allocator.scratch(needs)
            for block in blocks:
                block.binders.add(self._binder)
                self._scratch_tokens.add(block.token)
            placed = zip(self._plan, map(weakref.ref, blocks), strict=True)
            self._scratch = {slot: block for slots, block in placed for slot in slots}
        return blocks

    def forget(self, token: object) -> None:
        """Drops what binds a block that has been freed."""
        if token in self._scratch_tokens:
            self._templates.clear()
            self._recordings.clear()
            self._scratch_tokens.discard(token)
        for cache in (self._recordings, self._bind_groups):
            for key in [key for key in list(cache) if token in key]:
                cache.pop(key, None)

    def pass_tickets(self, memory: Sequence[Allocation], own: Ticket | None) -> None:
        """Makes what a run writes carry the faults of what it reads, and its own."""
        tickets, *others = {*map(_tickets_of, memory), frozenset([own] if own else ())}
        if any(others):
            tickets = frozenset(filter(_faults_of, tickets.union(*others)))
        if tickets:
            for at in self._written:
                memory[at].tickets = tickets

    def _make_template(self, symbols: Symbols) -> _Template:
        launches: list[Launch] = []
        for at in range(len(self._pipelines)):
            launches += self._launches(at, symbols)
        unbound = [at for at, launch in enumerate(launches) if self._is_unbound[launch.dispatch]]
        return _Template(launches, unbound, self._scratch)

    def _launches(self, at: int, symbols: Symbols) -> list[Launch]:
        """Those of one dispatch: none if it is empty, and several if it is long or has turns."""
        dispatch, evaluate = self.schedule.dispatches[at], symbols.evaluate
        groups, turns = evaluate(dispatch.groups), evaluate(dispatch.turns)
        if not groups * turns:
            return []
        limit = self._traits.workgroups_per_axis
        rows = ceil_div(groups, limit)
        if rows > limit or groups * dispatch.workgroup > 1 << 32:
            raise UnsupportedError(f"the kernel {dispatch.name!r} needs {groups:,} workgroups")
        values = [evaluate(size) & 0xFFFFFFFF for size in dispatch.sizes]
        work = max(evaluate(dispatch.cost.work) // turns, 1)
        group = None if self._is_unbound[at] else self._bind_group(at, {}, self._scratch)

        def launch(grid: tuple[int, int, int], work: int, *last: int) -> Launch:
            sizes = struct.pack(f"{len(values)}I", *values[: len(values) - len(last)], *last)
            kernel, workgroup = (dispatch.name, self._pipelines[at], group), dispatch.workgroup
            return Launch(*kernel, grid, (workgroup, 1, 1), sizes, dispatch.faults, work, at)

        whole = (ceil_div(groups, rows), rows, 1)
        most = groups * self._traits.work_per_submit // work
        if dispatch.turns != 1:
            return [launch(whole, work, turn) for turn in range(turns)]
        if most >= groups or not dispatch.is_divisible:
            return [launch(whole, work)]
        step = min(max(most, 1), limit)
        counts = {first: min(step, groups - first) for first in range(0, groups, step)}
        return [launch((n, 1, 1), work * n // groups, first) for first, n in counts.items()]

    def _bind_group(
        self, at: int, given: Mapping[int, Block], scratch: Mapping[int, weakref.ref[Block]]
    ) -> object:
        dispatch = self.schedule.dispatches[at]
        blocks = [
            given.get(slot) or (slot in scratch and scratch[slot]()) or self.weights[slot].block
            for _, slot, _ in dispatch.windows
        ]
        key = (at, *[block.token for block in blocks])
        if group := self._bind_groups.get(key):
            return group
        entries: list[tuple[int, object]] = []
        for (number, _, offset), block in zip(dispatch.windows, blocks, strict=True):
            if isinstance(buffer := block.resource, Buffer):
                offset = offset if offset < buffer.size else 0  # a window not yet in use
                size = min(buffer.size - offset, self._traits.binding_bytes) // 4 * 4
                entries.append((number, BufferRange(buffer, offset, size)))
            else:
                entries.append((number, block.view))
        for binding in dispatch.shader.bindings[len(entries) :]:
            is_sizes, queue = binding.kind == "sizes", self._queue
            entries.append((binding.number, queue.sizes_range if is_sizes else queue.status_range))
        return self._bind_groups.keep(key, self._pipelines[at].bind(entries))
