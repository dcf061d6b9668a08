"""Queues an operator's kernels. `Runtime.run` is all the host work of a repeated call."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from wgvk.caches import Cache
from wgvk.errors import DeviceError, Error, OutOfMemoryError, ShaderError, UnsupportedError
from wgvk.gpu.context import Context, get_context
from wgvk.layout.meta import TensorMeta
from wgvk.layout.symbolic import Symbols
from wgvk.ops.registry import OperatorCrashError
from wgvk.tensor.copy import copy_
from wgvk.torch.chains import Chain, Link, fuse, unfused
from wgvk.torch.eager_executable import EagerExecutable
from wgvk.torch.generator import generator
from wgvk.torch.list_programs import ListKernels
from wgvk.torch.memory import Layouts, Memory
from wgvk.torch.plans import Kernel, NeedsContiguous, Plan, RuntimeFloat
from wgvk.torch.tensors import new_tensor
from wgvk.trees import leaves

_KEPT_PLANS = 4096
_TRACES_BY_FLOATS = 2  # a fixed float can fuse into a chain, and takes less host time
_NO_SYMBOLS = Symbols()
_EXACT, _INTEGERS = frozenset([bool, int, type(None)]), frozenset([int])
Tensor = torch.Tensor


class OnHost(Exception):
    """One of a call's tensors is not on the device."""


class Declined(Exception):
    """The operator cannot take these arguments. `args[0]` is the error that says why."""


class Runtime:
    """The plans for one context."""

    def __init__(self, context: Context) -> None:
        self.context, self.layouts = context, Layouts(context)
        self.list_kernels = ListKernels(self.layouts)
        self.plans = Cache[Hashable, Plan | Exception](_KEPT_PLANS)
        self._fused = Cache[tuple[Link, ...], EagerExecutable | None](_KEPT_PLANS)
        self._traces_by_floats = Cache[Hashable, int](_KEPT_PLANS)

    def run(
        self,
        kernel: Kernel,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        floats: Symbols = _NO_SYMBOLS,
    ) -> Any:
        key: list[Any] = [id(kernel.op), torch.get_default_dtype(), *kwargs]
        memories: list[Memory] = []
        queue = self.context.queue
        with queue.lock:
            _describe((*args, *kwargs.values()) if kwargs else args, key, memories)
            plan = self.plans.get(described := tuple(key))
            if plan is None:
                if kernel.takes_runtime_floats and (
                    call := self._generalised(kernel, args, kwargs)
                ):
                    return self.run(kernel, *call)
                plan = self._trace(described, kernel, args, kwargs, memories)
            if not isinstance(plan, Plan):
                return self._run_otherwise(plan, kernel, args, kwargs, floats)

            if kernel.draws:
                floats = generator.take_as_symbols()
            first = len(memories)
            memories += map(Memory, plan.layouts)
            if plan.leads:
                # Allocated now, so that running out of memory raises here and not in a later call.
                plan.executable.memory(memories)
                plan.executable.reserve()
                queue.hold_back(Chain(self._launch_chain, plan, memories))
            else:
                chain = queue.held_back
                has_joined = plan.follows and type(chain) is Chain and chain.extend(plan, memories)
                if not has_joined:
                    plan.executable.enqueue(plan.executable.memory(memories), floats)
            if not kernel.in_place:
                if plan.is_single:
                    return new_tensor(memories[first], *plan.tensors[0])
                made = map(new_tensor, memories[first:], *zip(*plan.tensors, strict=True))
                return [result and next(made) for result in plan.results]
            memories[0].note_write()
            if plan.results:
                args[0].untyped_storage().memory = memories[first]
            return args[0]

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
            new = Memory(self.layouts.of(TensorMeta(meta.sizes, meta.dtype)))
            copy_(new.as_vtensor(), old.as_vtensor())
            try:
                old.note_write()  # its watchers would not see what happens to the new one
                storage.memory = new
                yield new
                if old.shared and is_written:
                    copy_(old.as_vtensor(), storage.memory.as_vtensor())
            finally:
                if old.shared:
                    storage.memory = old

    def _generalised(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The call with run-time floats, if they keep changing, as a learning rate does."""
        given = {str(at): x for at, x in enumerate(args)} | kwargs
        floats = {f"float_{key}": x for key, x in given.items() if type(x) is float}
        dtypes = {*leaves(given, torch.dtype), *(x.dtype for x in leaves(given, Tensor))}
        if not floats or dtypes != {torch.float32}:
            return None
        general = [RuntimeFloat(f"float_{k}") if type(x) is float else x for k, x in given.items()]
        _describe(general, key := [id(kernel.op), *kwargs], [])
        traces = self._traces_by_floats
        if traces.keep(tuple(key), traces.get(tuple(key), 0) + 1) <= _TRACES_BY_FLOATS:
            return None
        with np.errstate(over="ignore"):
            bits = np.array([*floats.values()], np.float32).view(np.uint32).tolist()
        named = dict(zip(kwargs, general[len(args) :], strict=True))
        return general[: len(args)], named, Symbols(dict(zip(floats, bits, strict=True)))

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
            plan = Plan(kernel, args, kwargs, slots, self.layouts)
        except (DeviceError, OutOfMemoryError, OperatorCrashError, ShaderError):
            raise
        except (Error, NeedsContiguous) as error:
            plan = type(error)(*error.args)  # without the traceback, which holds tensors
        return self.plans.keep(key, plan)

    def _run_otherwise(
        self,
        reason: Exception,
        kernel: Kernel,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        floats: Symbols,
    ) -> Any:
        if not isinstance(reason, NeedsContiguous):
            raise Declined(reason)
        (at,) = reason.args
        with self.contiguous(list(leaves((args, kwargs), Tensor))[at], kernel.in_place):
            return self.run(kernel, args, kwargs, floats)

    def _launch_chain(self, links: tuple[Link, ...], memories: list[Memory]) -> None:
        whole = (
            links[0][0].executable
            if len(links) == 1
            else self._fused.get(links) or self._fuse(links)
        )
        for executable, own in [(whole, memories)] if whole else unfused(links, memories):
            executable.enqueue(executable.memory(own))

    def _fuse(self, links: tuple[Link, ...]) -> EagerExecutable | None:
        """None if together they need more than one kernel can bind."""
        if links in self._fused:
            return self._fused[links]
        try:
            return self._fused.keep(links, fuse(links, self.layouts))
        except UnsupportedError:
            return self._fused.keep(links, None)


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
