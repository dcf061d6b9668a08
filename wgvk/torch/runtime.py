"""Queues an operator's kernels. `Runtime.run` is all the host work of a repeated call."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from wgvk.errors import DeviceError, Error, OutOfMemoryError, UnsupportedError
from wgvk.gpu.commands import Launch
from wgvk.gpu.context import Context, get_context
from wgvk.gpu.memory import Allocation
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Symbols
from wgvk.tensor.copy import copy_
from wgvk.tensor.launch import static_launches
from wgvk.torch.chains import Chain, Link, fuse, unfused
from wgvk.torch.plans import Kernel, NeedsContiguous, Plan
from wgvk.torch.pool import Memory, Pool
from wgvk.torch.tensors import new_tensor
from wgvk.torch.work import Work
from wgvk.trees import leaves

_KEPT_PLANS = 4096
_KEPT_LAUNCHES = 16384
_BATCH = 24  # launches per submit: the GPU works on these while the host queues the next
_NO_SYMBOLS = Symbols()
_EXACT, _INTEGERS = frozenset([bool, int, type(None)]), frozenset([int])
Tensor = torch.Tensor


class OnHost(Exception):
    """One of a call's tensors is not on the device."""


class Declined(Exception):
    """The operator cannot take these arguments. `args[0]` is the error that says why."""


class Runtime:
    """The memory pool and the caches for one context."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.plans: dict[Hashable, Plan | Exception] = {}
        self.fused: dict[tuple[Link, ...], Work | None] = {}
        self.launches: dict[tuple[object, ...], list[Launch]] = {}
        self.pool = Pool(context, self.launches.clear)

    def run(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        key: list[Any] = [id(kernel.op), torch.get_default_dtype(), *kwargs]
        memories: list[Memory] = []
        queue = self.context.queue
        with queue.lock:
            _describe((*args, *kwargs.values()) if kwargs else args, key, memories)
            plan = self.plans.get(described := tuple(key))
            if plan is None:
                plan = self._trace(described, kernel, args, kwargs, memories)
            if not isinstance(plan, Plan):
                return self._run_otherwise(plan, kernel, args, kwargs)

            first = len(memories)
            memories += map(Memory, plan.layouts)
            if plan.leads:
                # Allocated now, so that running out of memory raises here and not in a later call.
                reserved = self._own_memories(plan.work, memories)
                queue.hold_back(Chain(self._launch_chain, plan, memories, reserved))
            else:
                chain = queue.held_back
                has_joined = plan.follows and type(chain) is Chain and chain.extend(plan, memories)
                if not has_joined:
                    self._launch(plan.work, memories)
            if not kernel.in_place:
                if plan.is_single:
                    return new_tensor(memories[first], *plan.tensors[0])
                made = map(new_tensor, memories[first:], *zip(*plan.tensors, strict=True))
                return [result and next(made) for result in plan.results]
            if plan.results:
                args[0].untyped_storage().memory = memories[first]
            else:
                memories[0].packed = None
            return args[0]

    def forget(self, allocation: Allocation) -> None:
        """Drops the launches that keep memory alive which has left the pool."""
        for key in [key for key in self.launches if allocation in key]:
            del self.launches[key]

    @contextmanager
    def contiguous(self, tensor: Tensor, is_written: bool) -> Iterator[Memory]:
        """Moves a tensor's storage into a contiguous buffer: for good, unless it is shared."""
        storage: Any = tensor.untyped_storage()
        with self.context.queue.lock:
            old = storage.memory
            meta = old.layout.meta
            if meta.is_contiguous:
                yield old
                return
            new = Memory(self.pool.layout(TensorMeta(meta.sizes, meta.dtype)))
            copy_(new.as_vtensor(), old.as_vtensor())
            try:
                storage.memory = new
                yield new
                if old.shared and is_written:
                    copy_(old.as_vtensor(), storage.memory.as_vtensor())
            finally:
                if old.shared:
                    storage.memory = old

    def _trace(
        self,
        key: Hashable,
        kernel: Kernel,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        memories: Sequence[Memory],
    ) -> Plan | Exception:
        allocations = [memory.allocation for memory in memories]
        storages: Iterator[Any] = (x.untyped_storage() for x in leaves((args, kwargs), Tensor))
        slots = [allocations.index(storage.memory.allocation) for storage in storages]
        plan: Plan | Exception
        try:
            plan = Plan(kernel, args, kwargs, slots, self.pool)
        except (DeviceError, OutOfMemoryError):
            raise
        except (Error, NeedsContiguous) as error:
            plan = type(error)(*error.args)  # without the traceback, which holds tensors
        if len(self.plans) >= _KEPT_PLANS:
            self.launches.clear()
            self.plans.clear()
        self.plans[key] = plan
        return plan

    def _run_otherwise(
        self, reason: Exception, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if not isinstance(reason, NeedsContiguous):
            raise Declined(reason)
        (at,) = reason.args
        with self.contiguous(list(leaves((args, kwargs), Tensor))[at], kernel.in_place):
            return self.run(kernel, args, kwargs)

    def _launch_chain(self, links: tuple[Link, ...], memories: list[Memory]) -> None:
        if len(links) == 1:
            return self._launch(links[0][0].work, memories)
        if work := self.fused.get(links) or self._fuse(links):
            return self._launch(work, memories)
        for step in unfused(links, memories):
            self._launch(*step)

    def _fuse(self, links: tuple[Link, ...]) -> Work | None:
        """None if together they need more than one kernel can bind."""
        if len(self.fused) >= _KEPT_PLANS:
            self.fused.clear()
        if links not in self.fused:
            try:
                self.fused[links] = fuse(links, self.pool)
            except UnsupportedError:
                self.fused[links] = None
        return self.fused[links]

    def _launch(self, work: Work, memories: list[Memory]) -> None:
        slots = len(memories)
        if work.own_slots:
            memories = memories + self._own_memories(work, memories)
        bound = (work, *[memory.allocation for memory in memories])
        launches = self.launches.get(bound) or self._bind(bound, work, memories, slots)
        self.context.queue.enqueue(launches, _BATCH)

    def _own_memories(self, work: Work, memories: list[Memory]) -> list[Memory]:
        """The scratch and the packed weights that come after the inputs and results."""
        own = [*map(Memory, work.scratch)]
        for key, layout, dispatches in work.packed:
            weight = memories[work.weight]
            weight.packed = weight.packed or {}
            own.append((known := weight.packed.get(key)) or Memory(layout))
            if not known:
                placed = _by_slot(work, memories + own, len(memories))
                self.context.queue.enqueue(static_launches(self.context, dispatches, placed))
                weight.packed[key] = own[-1]
        return own

    def _bind(
        self, key: tuple[object, ...], work: Work, memories: Sequence[Memory], slots: int
    ) -> list[Launch]:
        if len(self.launches) >= _KEPT_LAUNCHES:
            self.launches.clear()
        placed = _by_slot(work, memories, slots)
        launches = [
            x for launcher in work.launchers for x in launcher.launches(placed, _NO_SYMBOLS)
        ]
        for launcher in work.launchers:
            launcher.unbind()
        if all(memory.layout.shelf for memory in memories):  # else it would keep others' alive
            self.launches[key] = launches
        return launches


def _by_slot(work: Work, memories: Sequence[Memory], slots: int) -> dict[int, Allocation]:
    """The first `slots` memories are the inputs and the results."""
    numbered = zip([*range(slots), *work.own_slots], memories, strict=False)
    return {slot: memory.allocation for slot, memory in numbered}


def _describe(args: Sequence[Any], key: list[Any], memories: list[Memory]) -> None:
    """Notes all that a plan depends on, and each distinct memory."""
    for arg in args:
        kind = type(arg)
        if kind in _EXACT or (kind is float and arg > 0):
            key += (kind, arg)  # 1, 1.0 and True differ
        elif kind is list:
            if _INTEGERS.issuperset(map(type, arg)):
                key.append(tuple(arg))
            else:
                key.append(len(arg))
                _describe(arg, key, memories)
        elif isinstance(arg, Tensor):
            storage: Any = arg.untyped_storage()
            try:
                memory = storage.memory
            except AttributeError:
                raise OnHost from None
            key += (memory.layout, kind, arg.dtype, arg.shape, arg.stride(), arg.storage_offset())
            if memory.shared:  # several can then have one allocation
                memory = next((x for x in memories if x.allocation is memory.allocation), memory)
            if memory in memories:
                key.append(~memories.index(memory))  # unlike the length of a list
            else:
                memories.append(memory)
        else:
            key.append(repr(arg))  # 0.0 and -0.0 differ, and NaN equals itself


_current: Runtime | None = None


def get_runtime() -> Runtime:
    """The device's runtime, on the default context unless `set_context` has given another."""
    return _current or set_context(get_context())


def set_context(context: Context) -> Runtime:
    global _current
    if not (_current and _current.context is context):
        _current = Runtime(context)
    return _current
