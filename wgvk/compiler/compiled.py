"""CompiledProgram: a Program with its Executables and its weights on the GPU."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wgvk.compiler.lowering import Lowered, lower
from wgvk.compiler.program import Program
from wgvk.compiler.schedule_cache import lower_or_recall
from wgvk.compiler.seeds import Library, new_seed
from wgvk.compiler.weights_and_state import WeightsAndState
from wgvk.errors import ArgumentError
from wgvk.gpu.context import Context
from wgvk.gpu.staging import Transfer, prefault
from wgvk.gpu.tickets import Ticket
from wgvk.layout.dtypes import Array
from wgvk.layout.meta import TensorMeta, cached_meta
from wgvk.layout.symbolic import Symbols
from wgvk.ops.tracing import Tracer
from wgvk.runtime.allocation import Allocation
from wgvk.runtime.copies import copy_on_gpu
from wgvk.runtime.executable import Executable
from wgvk.runtime.host import HostTensor, new_torch_tensor
from wgvk.runtime.prepack import Prepack, TensorRef
from wgvk.tensor.copy import copy_
from wgvk.tensor.vtensor import vTensor

_KEPT_VARIANTS = 8
Allocate = Callable[[Context, TensorMeta], Allocation]


class Variant(NamedTuple):
    """One lowering. Sizes that break its schedule's assumptions need another."""

    lowered: Lowered
    executable: Executable


class Download(NamedTuple):
    """A result on its way to the host."""

    meta: TensorMeta
    transfer: Transfer | None  # an empty one needs none

    def read(self, into: Array | None = None) -> Array:
        """Waits for it, and fills `into` or a new array."""
        if into is None:
            into = np.empty(tuple(map(int, self.meta.sizes)), self.meta.dtype.numpy)
            prefault(into)  # while the GPU works
        if self.transfer:
            self.transfer.read(into)
        return into

    def as_torch(self) -> Any:
        """Waits for it, and gives a new torch tensor."""
        tensor, elements = new_torch_tensor([*map(int, self.meta.sizes)], self.meta.dtype)
        prefault(elements)
        self.read(elements)
        return tensor


class Run(NamedTuple):
    """A call that has started. Its outputs are the results, and then the inputs' updates."""

    ticket: Ticket
    outputs: Sequence[Download | vTensor]


class CompiledProgram:
    """Any number of threads may start runs, which then overlap their host work with the GPU's."""

    def __init__(self, program: Program, memory: WeightsAndState) -> None:
        self.program, self.memory, self.context = program, memory, memory.context
        self.examples, context = Symbols(program.examples), memory.context
        self._tracer = Tracer(context.traits, context.start_compiling, program.precision == "fp16")
        self.constants = [TensorRef(HostTensor(y, x.dtype)) for x, y in program.constants.items()]
        self.states = [memory.state(first, x.dtype) for x, first in program.states.items()]
        self._draw = program.next_draw()
        self.variants: list[Variant] = []
        lowering = lower_or_recall if memory.keeps_schedules else lower
        lowered = self._add_variant(
            lowering(program, self._tracer, self.examples), self.examples
        ).lowered
        self._metas = [_as_it_lies(lowered.tensors[x]) for x in (*lowered.inputs, *lowered.outputs)]
        self._is_dynamic = not all(meta.is_static for meta in self._metas)
        self.staged = self._new_staged()
        for notice in lowered.notices:
            warnings.warn(notice, stacklevel=2)

    def shrink(self) -> None:
        """Frees the memory that has grown with the sizes of calls."""
        self.staged = self._new_staged()
        self.memory.allocator.trim()

    def variant(self, symbols: Symbols) -> Variant:
        """One that suits these sizes. Hold the memory's lock."""
        for variant in self.variants:
            if variant.lowered.schedule.suits(symbols):
                return variant
        return self._add_variant(lower(self.program, self._tracer, symbols), symbols)

    def start(
        self,
        inputs: Sequence[HostTensor | vTensor],
        symbols: Symbols,
        allocate: Allocate | None = None,
        library: Library = "numpy",
    ) -> Run:
        """Submits a run. Its outputs are downloaded, unless `allocate` gives them GPU memory.

        Any random numbers follow the generator of `library`.
        """
        if not allocate:
            return self.submit(inputs, symbols, None, library)
        metas = self.metas(symbols)[len(inputs) :]
        own = [allocate(self.context, meta) for meta in metas]
        ticket, _ = self.submit(inputs, symbols, own, library)
        return Run(ticket, [*map(vTensor.over, own, metas)])

    def submit(
        self,
        inputs: Sequence[HostTensor | vTensor | Allocation],
        symbols: Symbols,
        outputs: Sequence[Allocation] | None,
        library: Library,
        is_deferred: bool = False,
    ) -> Run:
        """`start`, with any outputs' memory given. An Allocation holds a contiguous tensor."""
        staging, metas = self.memory.staging, self.metas(symbols)
        moved = {at: x for at, x in enumerate(inputs) if not isinstance(x, Allocation)}
        sends = {
            at: staging.send(x.array)
            for at, x in moved.items()
            if isinstance(x, HostTensor) and x.array.size
        }
        with self.memory.lock:
            executable = self.variant(symbols).executable
            with self.context.queue.lock:
                if self._draw:
                    state, count = self._draw
                    seed = HostTensor(new_seed(library, count), state.dtype)
                    copy_(self.memory.state(self.program.states[state], state.dtype), seed)
                memory: list[Any] = [*inputs, *(outputs or ())]
                for at, given in moved.items():
                    memory[at] = self._input(at, given, metas[at])
                uploads = [transfer.to(memory[at].buffer) for at, transfer in sends.items()]
                downloads = []
                for at in range(len(memory), len(metas)):
                    memory.append(self._staged(at, metas[at]))
                    downloads.append(self._download(memory[at], metas[at]))
                fetches = [x.transfer for x in downloads if x.transfer]
                memory += [state.allocation for state in self.states]
                ticket = executable.submit(memory, symbols, uploads, fetches, is_deferred)
                return Run(ticket, downloads)

    def metas(self, symbols: Symbols) -> Sequence[TensorMeta]:
        """Those of a run's inputs, and then of its outputs."""
        return [_evaluated(x, symbols) for x in self._metas] if self._is_dynamic else self._metas

    def stage(self, inputs: Sequence[HostTensor | vTensor], symbols: Symbols) -> list[Allocation]:
        """The memory of a run with these inputs in it, for a caller that launches the kernels."""
        metas = self.metas(symbols)
        memory = [self._staged(at, meta) for at, meta in enumerate(metas)]
        for given, allocation, meta in zip(inputs, memory, metas, strict=False):
            copy_(vTensor.over(allocation, meta), given)
        return memory + [state.allocation for state in self.states]

    def _new_staged(self) -> list[Allocation]:
        """For the inputs and outputs that are not in the caller's own GPU memory."""
        return [Allocation(self.context, x.evaluated(self.examples)) for x in self._metas]

    def _input(self, at: int, given: HostTensor | vTensor, meta: TensorMeta) -> Allocation:
        if isinstance(given, HostTensor):
            return self._staged(at, meta)
        if given.context is not self.context:
            raise ArgumentError(
                "an input and the model belong to different contexts; give tensors and models "
                "the same context="
            )
        if given.meta.is_contiguous:
            return given.allocation
        copy_on_gpu(staged := self._staged(at, meta), meta, given.allocation, given.meta, "copy")
        return staged

    def _staged(self, at: int, meta: TensorMeta) -> Allocation:
        if meta is not self._metas[at]:
            self.staged[at].reserve(meta)
        return self.staged[at]

    def _download(self, allocation: Allocation, meta: TensorMeta) -> Download:
        nbytes = int(meta.numel) * meta.dtype.itemsize
        return Download(
            meta, self.memory.staging.fetch(allocation.buffer, nbytes) if nbytes else None
        )

    def _add_variant(self, lowered: Lowered, symbols: Symbols) -> Variant:
        context, schedule, memory = self.context, lowered.schedule, self.memory
        constants = dict(zip(lowered.constants, self.constants, strict=True))
        weights = Prepack(context, schedule)(constants, memory.weights)
        arguments = [*lowered.inputs, *lowered.outputs, *lowered.states]
        executable = Executable(context, schedule, arguments, weights, memory.allocator, symbols)
        context.synchronize()  # packing can fault, and a mapped file can change
        logging.getLogger("wgvk").debug(
            "lowered %d operators to %d kernels", len(self.program.nodes), len(schedule.dispatches)
        )
        self.variants.append(Variant(lowered, executable))
        del self.variants[1 : -_KEPT_VARIANTS + 1]
        return self.variants[-1]


def _as_it_lies(meta: TensorMeta) -> TensorMeta:
    return TensorMeta(tuple(meta.sizes[dim] for dim in meta.dim_order[: meta.rank]), meta.dtype)


def _evaluated(meta: TensorMeta, symbols: Symbols) -> TensorMeta:
    return (
        meta
        if meta.is_static
        else cached_meta(tuple(map(symbols.evaluate, meta.sizes)), meta.dtype)
    )
